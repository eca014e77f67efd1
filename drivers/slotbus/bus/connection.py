"""`Bus` opens a process's readers and writers for one pool, and closes them all with itself."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Self, TypeVar

from slotbus.bus import admin
from slotbus.bus.errors import BusError, OffsetGoneError
from slotbus.bus.offsets import OffsetProbe, Partition
from slotbus.bus.reader import Reader
from slotbus.bus.settings import BusSettings
from slotbus.bus.writer import Writer

T = TypeVar("T")
Opened = TypeVar("Opened", Reader, Writer)
RETRY_S = 0.25


class Bus:
    """Begin with `ensure_topics` (a service) or `find_topics` (a client). Closes what it opened."""

    def __init__(self, settings: BusSettings) -> None:
        self.settings = settings
        self.partition_counts: dict[str, int] = {}
        self._probe = OffsetProbe(settings)
        self._opened: set[Reader | Writer] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def ensure_topics(self, *needed: str) -> None:
        self.partition_counts = await admin.ensure_topics(self.settings, needed)

    async def find_topics(self, *needed: str, wait_s: float = 3.0) -> None:
        self.partition_counts = await admin.find_topics(self.settings, needed, wait_s)

    def partitions(self, topic: str) -> list[Partition]:
        return [(topic, number) for number in range(self.partition_counts[topic])]

    async def start_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return await self._probe.offsets(partitions, end=False)

    async def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return await self._probe.offsets(partitions, end=True)

    def reader(self, positions: Mapping[Partition, int]) -> Reader:
        return self._track(Reader(self.settings, self._probe, positions))

    def writer(self) -> Writer:
        return self._track(Writer(self.settings))

    async def close(self) -> None:
        await asyncio.gather(self._probe.close(), *(opened.close() for opened in self._opened))
        self._opened.clear()

    async def discard(self, opened: Reader | Writer) -> None:
        """Close a reader or writer that is needed for less long than the bus."""
        self._opened.discard(opened)
        await opened.close()

    def _track(self, opened: Opened) -> Opened:
        self._opened.add(opened)
        return opened


async def persistently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat `call` through an outage, with one log line when it begins and one when it ends."""
    # Only services need it, and structlog would add a tenth of a second to every verb.
    from slotbus.runtime.logs import get_logger

    log = get_logger()
    failures = 0
    while True:
        try:
            result = await call()
        except OffsetGoneError:
            raise
        except BusError as error:
            if not failures:
                log.warning("waiting for Kafka", cause=str(error))
            failures += 1
            await asyncio.sleep(min(RETRY_S * failures, 1.0))
        else:
            if failures:
                log.info("Kafka is back")
            return result
