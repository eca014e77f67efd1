"""A simulated Kafka: ordered partitions, reached over a network that loses, delays and repeats."""

import bisect
import hashlib
from collections import Counter
from typing import NamedTuple

from slotbus.bus import OffsetGoneError
from slotbus.messages import topics
from tests.simulation.world import Signal

EPOCH_S = 1_800_000_000
RETRY_S = 0.4
COMPACTED = (topics.SLOT_TABLE, topics.ASSIGNMENTS, topics.TABLE_CHANGELOG)
_SINGLE = (topics.LEDGER, topics.REQUESTS, topics.COMMANDS, topics.DEAD_LETTERS)
_BY_NODE = (topics.HEARTBEATS, topics.ATTACHMENTS, *COMPACTED)


class Record(NamedTuple):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    partition: int


class Partition:
    def __init__(self, world, topic, number):
        self.topic, self.number = topic, number
        self.records, self.start, self.end = [], 0, 0
        self.outages, self.skew_s = 0, 0.0
        self.grown = Signal(world)

    def read(self, first, end=None):
        """Also what has been trimmed, for the audit."""
        low = bisect.bisect_left(self.records, (first,))
        return self.records[low : end and bisect.bisect_left(self.records, (end,))]

    def fetch(self, first, end=None):
        if first < self.start:
            raise OffsetGoneError(self.topic, self.number, first)
        return self.read(first, end) if end != 0 else []

    def compact(self):
        self.records = sorted({record.key: record for record in self.records}.values())


class Log:
    def __init__(self, world, by_node):
        self.world = world
        self.partition_counts = dict.fromkeys(_SINGLE, 1) | dict.fromkeys(_BY_NODE, by_node)
        self.partition_counts |= {topics.MATCHES: 2, topics.SNAPSHOTS: 2}
        self.partitions = {
            (topic, number): Partition(world, topic, number)
            for topic, count in self.partition_counts.items()
            for number in range(count)
        }
        self.ledger = self.partitions[topics.LEDGER, 0]
        self.on_ledger = lambda record: None
        self.mishap_rate, self.longest_delay_s, self.latency_s = 0.0, 0.0, 0.02
        self.mishaps, self.stragglers = Counter(), 0
        self.digest = hashlib.blake2b(digest_size=8)

    def of(self, topic):
        return [self.partitions[topic, number] for number in range(self.partition_counts[topic])]

    def append(self, partition, key, value):
        time_ms = int((EPOCH_S + self.world.now + partition.skew_s) * 1000)
        record = Record(partition.end, time_ms, key, value, partition.number)
        partition.records.append(record)
        partition.end += 1
        partition.grown.notify()
        self.digest.update(b"%d%b" % (time_ms, value or b""))
        if partition is self.ledger:
            self.on_ledger(record)
        return record

    def hop(self):
        """A trip over the network, which now and then is slow."""
        random = self.world.random.random
        if self.mishap_rate and random() < self.mishap_rate / 4:
            return random() ** 2 * self.longest_delay_s
        return random() * self.latency_s

    def reach(self, process, *partitions):
        while process.is_cut_off or any(partition.outages for partition in partitions):
            yield RETRY_S

    def send(self, process, envelopes):
        """One attempt: the last record as it was appended, or None, which proves nothing."""
        yield self.hop()
        groups, last, has_failed = {}, None, False
        for topic, number, key, value in envelopes:
            groups.setdefault(self.partitions[topic, number], []).append((key, value))
        for partition, group in groups.items():
            mishap = self._mishap(process, partition)
            if mishap in (None, "lost ack", "repeated write"):
                last = [self.append(partition, *pair) for pair in group][-1]
            if mishap in ("late write", "repeated write"):
                self.world.itself.spawn(self._straggle(partition, group))
            has_failed |= mishap not in (None, "repeated write")
        yield self.hop() + has_failed * self.world.random.uniform(0.05, 1.0)
        return None if has_failed else last

    def deliver(self, process, envelopes):
        while (record := (yield from self.send(process, envelopes))) is None:
            yield RETRY_S
        return record

    def follow(self, process, partition, offset, handle):
        while True:
            if offset >= partition.end:
                yield partition.grown
            if process.is_cut_off or partition.outages:
                yield from self.reach(process, partition)
            records, offset = partition.fetch(offset), partition.end
            yield self.hop()
            handle(records)

    def read_to_end(self, process, partition, offset):
        yield from self.reach(process, partition)
        records = partition.fetch(offset)
        yield self.hop()
        return records

    def _mishap(self, process, partition):
        if process.is_cut_off or partition.outages:
            return "unreachable"
        if not self.world.chance(self.mishap_rate):
            return None
        mishap = self.world.random.choice(
            ("lost write", "lost ack", "late write", "repeated write")
        )
        self.mishaps[mishap] += 1
        process.say(mishap, partition.topic)
        return mishap

    def _straggle(self, partition, group):
        self.stragglers += 1
        yield self.world.random.random() ** 2 * 2 * self.longest_delay_s
        self.stragglers -= 1
        for pair in group:
            self.append(partition, *pair)


class InstantBus:
    """As much of `Bus` as slotbus.ledger.store needs. It never waits, so `finish` can drive it."""

    def __init__(self, log):
        self._partitions, self._positions = log.partitions, {}

    @staticmethod
    def finish(coroutine):
        try:
            while True:
                coroutine.send(None)
        except StopIteration as stop:
            return stop.value

    async def start_offsets(self, names):
        return {name: self._partitions[name].start for name in names}

    async def end_offsets(self, names):
        return {name: self._partitions[name].end for name in names}

    def reader(self, positions):
        self._positions = positions
        return self

    async def until(self, ends):
        yield {
            name: self._partitions[name].fetch(self._positions[name], ends[name]) for name in ends
        }

    async def discard(self, _):
        pass
