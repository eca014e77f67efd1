"""A bus that asks brokers directly, for a process that somebody is waiting for.

aiokafka makes two connections, each with its login, for every reader, probe and admin client.
`DirectBus` finds topics, asks for offsets and catches up over one connection to each broker.
It neither retries nor explains: at the first trouble it becomes a plain `Bus`, which does both.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from aiokafka.conn import AIOKafkaConnection, collect_hosts, create_conn
from aiokafka.errors import CorruptRecordException, KafkaError
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.record.memory_records import MemoryRecords

from slotbus.bus.aiokafka_internals import hang_up
from slotbus.bus.connection import Bus
from slotbus.bus.errors import await_token, raise_for_code
from slotbus.bus.offsets import OffsetProbe, Partition
from slotbus.bus.reader import Polled, Reader, Record
from slotbus.bus.settings import BusSettings

T = TypeVar("T")
Address = tuple[str, int]

# A verb must still give up on an outage within 10 s, of which the plain bus may take 9.
_FIRST_CALL_S = 0.7
_LATER_CALL_S = 2.0
# Kafka cannot be told where to stop, so a short range must not bring much more than itself.
_FIRST_FETCH_BYTES = 256 * 1024
_MOST_FETCH_BYTES = 2 * 1024 * 1024
_LATEST = -1
_EARLIEST = -2
_AS_CONSUMER = -1
_READ_UNCOMMITTED = 0


class DirectBus(Bus):
    """`partition_counts` has only the topics that `find_topics` was asked for."""

    def __init__(self, settings: BusSettings) -> None:
        super().__init__(settings)
        self._brokers = _Brokers(settings)

    async def find_topics(self, *needed: str, wait_s: float = 3.0) -> None:
        await await_token(self.settings)
        if counts := await self._brokers.attempt(lambda: self._brokers.find(needed)):
            self.partition_counts |= counts
        else:
            await super().find_topics(*needed, wait_s=wait_s)

    async def start_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        found = await self._brokers.attempt(lambda: self._brokers.offsets(partitions, _EARLIEST))
        return found or await super().start_offsets(partitions)

    async def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        found = await self._brokers.attempt(lambda: self._brokers.offsets(partitions, _LATEST))
        return found or await super().end_offsets(partitions)

    def reader(self, positions: Mapping[Partition, int]) -> Reader:
        if self._probe_for(positions).is_committed:
            return super().reader(positions)
        return self._track(_DirectReader(self.settings, self._probe, positions, self._brokers))

    async def close(self) -> None:
        self._brokers.close()
        await super().close()


class _Record(NamedTuple):
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None


class _Brokers:
    """The connections, and which broker leads each partition."""

    def __init__(self, settings: BusSettings) -> None:
        self._settings = settings
        self._connections: dict[Address, AIOKafkaConnection] = {}
        self._leaders: dict[Partition, Address] = {}
        self._turn = asyncio.Lock()
        self._is_closed = False

    async def attempt(self, call: Callable[[], Awaitable[T]]) -> T | None:
        """None if this call or any before it failed."""
        async with self._turn:
            if self._is_closed:
                return None
            try:
                async with asyncio.timeout(_LATER_CALL_S if self._leaders else _FIRST_CALL_S):
                    return await call()
            except (KafkaError, OSError, KeyError):
                self.close()
                return None

    def close(self) -> None:
        self._is_closed = True
        while self._connections:
            hang_up(self._connections.popitem()[1])

    async def find(self, topics: Collection[str]) -> dict[str, int]:
        names = {self._settings.topic(name): name for name in topics}
        first = next(iter(self._connections), None) or collect_hosts(self._settings.kafka)[0][:2]
        request = MetadataRequest(list(names), allow_auto_topic_creation=False)
        metadata = await self._send(first, request)
        addresses = {broker: (host, port) for broker, host, port, *_ in metadata.brokers}
        counts = {}
        for code, topic, _, partitions in metadata.topics:
            raise_for_code(code)
            counts[names[topic]] = len(partitions)
            for _, number, leader, *_ in partitions:
                self._leaders[names[topic], number] = addresses[leader]
        return counts

    async def offsets(self, partitions: Collection[Partition], at: int) -> dict[Partition, int]:
        answers = await self._ask_leaders(
            dict.fromkeys(partitions, (at,)),
            lambda topics: OffsetRequest(_AS_CONSUMER, _READ_UNCOMMITTED, topics),
        )
        return {partition: offset for partition, (_, offset, *_) in answers.items()}

    async def fetch(
        self, positions: Mapping[Partition, int], size: int
    ) -> dict[Partition, tuple[list[Record], int]]:
        """The records that are there now, and the position after them."""
        answers = await self._ask_leaders(
            {partition: (offset, size) for partition, offset in positions.items()},
            lambda topics: FetchRequest(0, 0, 4 * _MOST_FETCH_BYTES, _READ_UNCOMMITTED, topics),
        )
        return {at: _records(answers[at][-1], at[1], offset) for at, offset in positions.items()}

    async def _ask_leaders(
        self, asked: Mapping[Partition, tuple[int, ...]], request_for: Callable[[list[Any]], Any]
    ) -> dict[Partition, list[Any]]:
        """Each partition's fields after its error code."""
        by_leader: dict[Address, dict[str, list[tuple[int, ...]]]] = {}
        for (name, number), fields in asked.items():
            topics = by_leader.setdefault(self._leaders[name, number], {})
            topics.setdefault(self._settings.topic(name), []).append((number, *fields))
        answers = {}
        for leader, topics in by_leader.items():
            response = await self._send(leader, request_for(list(topics.items())))
            for topic, partitions in response.topics:
                for number, code, *answer in partitions:
                    raise_for_code(code)
                    answers[topic.removeprefix(self._settings.topic("")), number] = answer
        return answers

    async def _send(self, address: Address, request: object) -> Any:
        if address not in self._connections:
            options = self._settings.client_options()
            del options["bootstrap_servers"]
            self._connections[address] = await create_conn(*address, **options)
        return await self._connections[address].send(request)


class _DirectReader(Reader):
    """Waiting for new records would hold up the shared connection, so `poll` has its own."""

    def __init__(
        self,
        settings: BusSettings,
        probe: OffsetProbe,
        positions: Mapping[Partition, int],
        brokers: _Brokers,
    ) -> None:
        super().__init__(settings, probe, positions)
        self._brokers = brokers

    async def until(self, ends: Mapping[Partition, int] | None = None) -> AsyncIterator[Polled]:
        brokers = self._brokers
        ends = ends or await brokers.attempt(lambda: brokers.offsets(self.positions, _LATEST))
        size = _FIRST_FETCH_BYTES
        while ends and not self.has_read(ends) and (polled := await self._fetch(ends, size)):
            yield polled
            size = min(2 * size, _MOST_FETCH_BYTES)
        async for polled in super().until(ends):
            yield polled

    async def _fetch(self, ends: Mapping[Partition, int], size: int) -> Polled:
        await self.close()  # a consumer from an earlier poll would not know the new positions
        behind = {at: self.positions[at] for at in ends if self.positions[at] < ends[at]}
        fetched = await self._brokers.attempt(lambda: self._brokers.fetch(behind, size)) or {}
        self.positions |= {at: position for at, (_, position) in fetched.items()}
        return {at: records for at, (records, _) in fetched.items() if records}


def _records(raw: bytes | None, number: int, position: int) -> tuple[list[Record], int]:
    """A fetch begins with the whole batch that holds `position`."""
    records: list[Record] = []
    batches = MemoryRecords(raw or b"")
    while batches.has_next():
        batch = batches.next_batch()
        if not batch.validate_crc():
            raise CorruptRecordException
        if not batch.is_control_batch:
            for record in batch:
                if (offset := record.offset) >= position:
                    fields = (number, offset, record.timestamp, record.key, record.value)
                    records.append(_Record(*fields))
        position = max(position, batch.next_offset)
    return records, position
