"""Kafka's failures, in words that say what to do."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aiokafka import errors as kafka

from slotbus.bus.settings import BusSettings
from slotbus.runtime.errors import SlotbusError

DEADLINE_S = 6.0


class BusError(SlotbusError):
    """A Kafka call failed or ran out of time. A write may still have happened."""


class AccessDeniedError(BusError):
    """Kafka refused these credentials, or their rights do not cover the call."""


class OffsetGoneError(BusError):
    """A reader's position is outside what the partition holds: trimmed, or recreated."""

    def __init__(self, topic: str, partition: int, offset: int) -> None:
        super().__init__(f"{topic} partition {partition} does not hold offset {offset}")
        self.topic, self.partition, self.offset = topic, partition, offset


@contextlib.asynccontextmanager
async def kafka_call(
    settings: BusSettings, doing: str, deadline_s: float = DEADLINE_S
) -> AsyncIterator[None]:
    """Give the calls inside a deadline, which aiokafka's own timeouts do not guarantee."""
    try:
        async with asyncio.timeout(deadline_s):
            yield
    except (kafka.KafkaError, OSError) as error:
        raise translate(settings, doing, error) from error


def translate(settings: BusSettings, doing: str, error: Exception) -> BusError:
    where = f"Kafka at {settings.kafka}"
    if isinstance(error, kafka.TopicAuthorizationFailedError | kafka.SaslAuthenticationFailed):
        return AccessDeniedError(f"{where} denied access while {doing}: check the credentials")
    if isinstance(error, kafka.KafkaConnectionError | kafka.NodeNotReadyError | OSError):
        return BusError(
            f"cannot reach {where} while {doing}. Start a pool with `slotbus up`, or name the "
            "brokers with --kafka or SLOTBUS_KAFKA; if they are up, check TLS and credentials"
        )
    return BusError(f"{where} failed while {doing}: {error}")
