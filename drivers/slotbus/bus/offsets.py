"""Asks Kafka where partitions begin and end, and reconnects after any failure."""

import asyncio
from collections.abc import Collection

from aiokafka import AIOKafkaConsumer, TopicPartition

from slotbus.bus.aiokafka_internals import stop_consumer
from slotbus.bus.errors import DEADLINE_S, kafka_call
from slotbus.bus.settings import BusSettings

Partition = tuple[str, int]
"""A topic's name after the prefix, and a partition's number."""


class OffsetProbe:
    """A connection of its own, since a reader's would answer only after its long poll."""

    def __init__(self, settings: BusSettings) -> None:
        self._settings = settings
        self._consumer: AIOKafkaConsumer | None = None
        self._lock = asyncio.Lock()

    async def offsets(
        self, partitions: Collection[Partition], *, end: bool, deadline_s: float = DEADLINE_S
    ) -> dict[Partition, int]:
        named = {TopicPartition(self._settings.topic(t), n): (t, n) for t, n in partitions}
        topics = ", ".join(sorted({partition.topic for partition in named}))
        async with kafka_call(self._settings, f"looking at {topics}", deadline_s), self._lock:
            try:
                if self._consumer is None:
                    self._consumer = AIOKafkaConsumer(**self._settings.client_options())
                    await self._consumer.start()
                ask = self._consumer.end_offsets if end else self._consumer.beginning_offsets
                found = await ask(list(named))
            except BaseException:
                # Only a new client goes back to the bootstrap list.
                await self.close()
                raise
        return {named[partition]: offset for partition, offset in found.items()}

    async def close(self) -> None:
        consumer = self._consumer
        self._consumer = None
        await stop_consumer(consumer)
