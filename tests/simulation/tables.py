"""The real PartitionTable, driven the way that slotbus.table.worker and Faust do it."""

import functools

from slotbus.messages import topics
from slotbus.messages.nodes import NODE_TIMEOUT_S, progress_key
from slotbus.messages.table import TICK_KEY
from slotbus.table.partition import PartitionTable
from tests.simulation.bugs import reraise_unless_injected
from tests.simulation.world import SimulatedProcess, Wakeup

# Twice the real interval, and Progress is still written at each one.
_TICK_S = 1.0
_PAUSE_NOTICED_S = 3.5
_READ = (topics.HEARTBEATS, topics.ASSIGNMENTS)


class SimulatedTable(SimulatedProcess):
    """Owns every partition. A former owner may go on for a while beside it."""

    def __init__(self, pool):
        super().__init__(pool.world, "table")
        self._log = pool.log
        self._committed = pool.committed
        self._tables = []
        self._read_to = {}
        self._outbox = {}
        self._has_mail = Wakeup(self.world)
        self._awake_at = self.now
        self.spawn(self._run())

    def _run(self):
        log = self._log
        count = log.partition_counts[topics.HEARTBEATS]
        yield from log.reach(self, *log.of(topics.SLOT_TABLE), *log.of(topics.TABLE_CHANGELOG))
        for number in range(count):
            table = PartitionTable(number, count, self.world.new_id(), int(NODE_TIMEOUT_S * 1000))
            saved = _latest(log.partitions[topics.TABLE_CHANGELOG, number])
            rows = log.partitions[topics.SLOT_TABLE, number]
            published = _latest(rows)
            published.pop(progress_key(number), None)
            table.restore(saved.items(), published)
            self._tables.append(table)
            self.spawn(log.follow(self, rows, rows.end, functools.partial(_read_back, table)))
            for topic in _READ:
                start = self._committed.get((topic, number), 0)
                process = functools.partial(self._process, table, topic)
                self.spawn(log.follow(self, log.partitions[topic, number], start, process))
        self.spawn(self._send())
        while True:
            self._notice_pause()
            ticks = [
                (topics.HEARTBEATS, t.partition, TICK_KEY, t.make_tick()) for t in self._tables
            ]
            yield from log.send(self, ticks)
            yield _TICK_S
            if self.world.chance(0.3) and not self.is_cut_off:
                self._committed |= self._read_to

    def _process(self, table, topic, records):
        self._notice_pause()
        handle = table.on_heartbeat if topic == topics.HEARTBEATS else table.on_assignment
        for record in records:
            handle(record.key, record.value, record.timestamp)
            self._read_to[topic, table.partition] = record.offset + 1
        output = table.take_output()
        for _, error in output.failures:
            reraise_unless_injected(error)
        for target, pairs in (
            (topics.SLOT_TABLE, output.published),
            (topics.TABLE_CHANGELOG, output.saved),
        ):
            for key, value in pairs:
                if key == progress_key(table.partition):
                    self._outbox.pop((target, key), None)
                self._outbox[target, key] = (target, table.partition, key, value)
        if self._outbox:
            self._has_mail.notify()

    def _send(self):
        while True:
            while self._outbox:
                envelopes = list(self._outbox.values())
                self._outbox = {}
                yield from self._log.deliver(self, envelopes)
            yield self._has_mail

    def _notice_pause(self):
        before = self._awake_at
        self._awake_at = self.now
        if self._awake_at - before > _PAUSE_NOTICED_S:
            for table in self._tables:
                table.fall_behind()


def _latest(partition):
    latest = {record.key: record.value for record in partition.records}
    return {key: value for key, value in latest.items() if value is not None}


def _read_back(table, records):
    for record in records:
        table.on_published(record.key, record.value)
