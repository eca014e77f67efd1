"""Writes records, and returns once every in-sync replica has them.

A write that fails or runs out of time may still have happened, so callers must tolerate a repeat.
"""

import asyncio
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer
from aiokafka.partitioner import murmur2

from slotbus.bus.aiokafka_internals import stop_producer
from slotbus.bus.errors import DEADLINE_S, BusError, kafka_call
from slotbus.bus.settings import BusSettings
from slotbus.messages.limits import MAX_RECORD_BYTES

_BATCH_BYTES = 900_000

Envelope = tuple[str, int, bytes | None, bytes | None]
"""Topic, partition, key and value."""


class Ack(NamedTuple):
    offset: int
    time_ms: int


@functools.lru_cache(maxsize=65_536)
def partition_for(key: bytes, partitions: int) -> int:
    """The partition that Kafka's own clients choose for a key."""
    return int(murmur2(key) & 0x7FFFFFFF) % partitions


class Writer:
    """After a BusError it is not known what was written; the next call connects afresh."""

    def __init__(self, settings: BusSettings) -> None:
        self._settings = settings
        self._producer: AIOKafkaProducer | None = None
        self._connecting = asyncio.Lock()

    async def send(
        self,
        topic: str,
        value: bytes | None,
        *,
        key: bytes | None = None,
        partition: int = 0,
        deadline_s: float = DEADLINE_S,
    ) -> Ack:
        (ack,) = await self.send_many([(topic, partition, key, value)], deadline_s)
        return ack

    async def send_many(
        self, envelopes: Iterable[Envelope], deadline_s: float = DEADLINE_S
    ) -> list[Ack]:
        """Keeps the order within each partition. One Ack comes for each Kafka batch."""
        grouped: dict[tuple[str, int], list[Envelope]] = {}
        for envelope in envelopes:
            grouped.setdefault(envelope[:2], []).append(envelope)
        topics = ", ".join({self._settings.topic(topic) for topic, _ in grouped})
        producer = self._producer
        pending = []
        try:
            async with kafka_call(self._settings, f"writing {topics}", deadline_s):
                producer = producer or await self._connect()
                for (topic, partition), group in grouped.items():
                    name = self._settings.topic(topic)
                    for batch in _batches(producer, group):
                        pending.append(await producer.send_batch(batch, name, partition=partition))
                results = [await future for future in pending]
        except BusError:
            if producer is self._producer:
                await self.close()
            raise
        finally:
            for future in pending:
                future.cancel()
        return [Ack(result.offset, result.timestamp) for result in results]

    async def connect(self) -> None:
        """Optional: spares the first write the wait."""
        async with kafka_call(self._settings, "connecting"):
            await self._connect()

    async def close(self) -> None:
        """Abandons what is unacknowledged."""
        producer = self._producer
        self._producer = None
        if producer is not None:
            await stop_producer(producer)

    async def _connect(self) -> AIOKafkaProducer:
        async with self._connecting:
            if self._producer is None:
                producer = AIOKafkaProducer(
                    **self._settings.client_options(),
                    acks="all",
                    max_batch_size=_BATCH_BYTES,
                    max_request_size=MAX_RECORD_BYTES,
                    request_timeout_ms=int(DEADLINE_S * 1000),
                )
                try:
                    await producer.start()
                except BaseException:
                    await stop_producer(producer)
                    raise
                self._producer = producer
            return self._producer


def _batches(producer: AIOKafkaProducer, envelopes: list[Envelope]) -> Iterable[Any]:
    batch = producer.create_batch()
    for _, _, key, value in envelopes:
        # The first record of a batch is taken whatever its size.
        if batch.append(key=key, value=value, timestamp=None) is None:
            yield batch
            batch = producer.create_batch()
            batch.append(key=key, value=value, timestamp=None)
    yield batch
