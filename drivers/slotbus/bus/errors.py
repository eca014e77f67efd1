"""Gives Kafka calls a deadline, and turns their failures into a `BusError` that says what to do."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator

from aiokafka import errors as kafka
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.metadata import MetadataRequest

from slotbus.bus.settings import BusSettings
from slotbus.runtime.errors import SlotbusError

DEADLINE_S = 6.0
_DIAGNOSIS_S = 3.0
_NO_RIGHT = (
    kafka.TopicAuthorizationFailedError,
    kafka.GroupAuthorizationFailedError,
    kafka.ClusterAuthorizationFailedError,
)


class BusError(SlotbusError):
    """A Kafka call failed or ran out of time. A write may still have happened."""


class AccessDeniedError(BusError):
    """Kafka refused these credentials, or their rights do not cover the call."""


class OffsetGoneError(BusError):
    """A reader's position is outside what the partition holds: trimmed, or recreated."""

    def __init__(self, topic: str, partition: int, offset: int) -> None:
        super().__init__(f"{topic} partition {partition} does not hold offset {offset}")
        self.topic = topic
        self.partition = partition
        self.offset = offset


@contextlib.asynccontextmanager
async def kafka_call(
    settings: BusSettings, doing: str, deadline_s: float = DEADLINE_S
) -> AsyncIterator[None]:
    """Give the calls inside a deadline, which aiokafka's own timeouts do not guarantee."""
    try:
        async with asyncio.timeout(deadline_s):
            yield
    except (kafka.KafkaError, OSError) as error:
        # aiokafka only logs why it could not connect, so find out again.
        is_unexplained = isinstance(error, kafka.KafkaConnectionError) and "bootstrap" in str(error)
        refusal = await _why_refused(settings) if is_unexplained else None
        raise refusal or translate(settings, doing, error) from error


def translate(settings: BusSettings, doing: str, error: Exception) -> BusError:
    where = f"Kafka at {settings.kafka}"
    if isinstance(error, _NO_RIGHT):
        return AccessDeniedError(
            f"{where} denied access to {settings.identity or 'a client with no credentials'} while "
            f"{doing}: its role lacks that right, or it was withdrawn"
        )
    if isinstance(error, kafka.KafkaConnectionError | kafka.NodeNotReadyError | OSError):
        return BusError(
            f"cannot reach {where} while {doing}. Start a pool with `slotbus up`, or name the "
            "brokers with --kafka or SLOTBUS_KAFKA; if they are up, check TLS and credentials"
        )
    return BusError(f"{where} failed while {doing}: {error}")


async def _why_refused(settings: BusSettings) -> BusError | None:
    """What the first broker that answers objects to, if it is TLS or the credentials."""
    options = settings.client_options()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DIAGNOSIS_S):
            error = await _first_objection(options.pop("bootstrap_servers"), options)
            return _explain(settings, error) if error else None
    return None


async def _first_objection(brokers: str, options: dict[str, object]) -> Exception | None:
    for host, port, _ in collect_hosts(brokers):
        try:
            connection = await create_conn(host, port, **options)
            try:
                await connection.send(MetadataRequest([]))
            finally:
                connection.close()
        except (kafka.KafkaError, ssl.SSLError, ConnectionResetError) as error:
            return error
        except OSError:
            continue
        break
    return None


def _explain(settings: BusSettings, error: Exception) -> BusError:
    where = f"Kafka at {settings.kafka}"
    if isinstance(error, kafka.SaslAuthenticationFailed):
        return AccessDeniedError(
            f"{where} refused the password of {settings.identity}: it is wrong, or was withdrawn"
        )
    if isinstance(error, kafka.UnsupportedSaslMechanismError | kafka.IllegalSaslStateError):
        return AccessDeniedError(
            f"{where} does not take {settings.sasl_mechanism} here: check sasl_mechanism"
        )
    if isinstance(error, ssl.SSLCertVerificationError):
        return AccessDeniedError(
            f"the certificate of {where} is not trusted ({error.verify_message.rstrip('.')}): "
            "check the address and tls_ca"
        )
    # A broker that is stopping hangs up in the same way, so this is not a denial.
    return BusError(
        f"cannot reach {where}: it hung up. If it is running, it wants other TLS settings or "
        "credentials; `slotbus join` saves those of a pool started with `up --listen`"
    )
