"""The real Replica, Core and snapshots, driven the way that slotbus.allocator.service does it.

The work that the core counts takes simulated time, during which the allocator does nothing else.
"""

import functools

from slotbus.allocator.leader_state import INPUTS
from slotbus.allocator.replica import KEEP_ALIVE_S, PATIENCE_S, DeposedError, Replica, ReplicaConfig
from slotbus.bus import OffsetGoneError
from slotbus.core.faults import Faults, TornStateError
from slotbus.core.state.pool_state import PoolState
from slotbus.ledger import store
from slotbus.ledger.snapshot import oldest_to_keep
from slotbus.ledger.table_feed import table_event
from slotbus.messages import pack, topics
from tests.simulation.bugs import InjectedError, reraise_unless_injected
from tests.simulation.log import InstantBus
from tests.simulation.world import BrokenError, SimulatedProcess, Wakeup

_TICK_S = 0.33
# A turn this long can outlast a standby's patience with no help from any other fault.
_LONG_TURN_S = min(PATIENCE_S) - KEEP_ALIVE_S
_BETWEEN_TURNS_S = 0.001

# Several allocators read each row, and rows are immutable.
_table_event = functools.lru_cache(maxsize=256)(table_event)


class SimulatedAllocator(SimulatedProcess):
    """An allocator from loading its state to dropping it. Its host then starts another."""

    fatal = (DeposedError, OffsetGoneError, TornStateError, InjectedError)

    def __init__(self, host, pool, earlier=None):
        """`earlier` is the one that dropped its state in the same process."""
        super().__init__(pool.world, host.name)
        if earlier:
            self.keep_clock_of(earlier)
        self._faults = earlier._faults if earlier else _CheckedFaults()
        self._work_s = pool.work_s
        self._charged = 0
        self._longest_turn_s = 0.0
        self._may_decide = Wakeup(self.world)
        self._host = host
        self._log = pool.log
        self._truth = pool.truth
        self.replica = None
        self._may_write = Wakeup(self.world)
        self._may_announce = Wakeup(self.world)
        self.spawn(self._run())

    @property
    def leader(self):
        return self.replica and self.replica.leader

    def on_fatal(self, error):
        self.say("begins again", repr(error))
        if isinstance(error, InjectedError):
            raise BrokenError(f"an error about {error} ended an allocator") from error
        if isinstance(error, DeposedError) and self._longest_turn_s > _LONG_TURN_S:
            raise BrokenError(f"a leader was deposed after a turn of {self._longest_turn_s:.1f} s")
        self._truth.seen["deposed"] += isinstance(error, DeposedError)
        self._truth.seen["reload after an error"] += isinstance(error, TornStateError)
        self._host.restart(self)

    def resign(self):
        if self.replica and (raw := self.replica.resignation()):
            self.world.itself.spawn(self._log.send(self, [(topics.LEDGER, 0, None, raw)]))

    def _run(self):
        log = self._log
        world = self.world
        yield from log.reach(self, log.ledger, *log.of(topics.SNAPSHOTS))
        follower = InstantBus.finish(store.restore(InstantBus(log), PoolState()))
        self._truth.seen["start from a snapshot"] += follower.chain.tip.id is not None
        name = f"{self.name}:{world.new_id()}"
        config = ReplicaConfig(
            name, log.partition_counts, world.new_id, world.random.uniform, faults=self._faults
        )
        self.replica = Replica(follower, config, self.now)
        yield from self._catch_up()
        for partition in log.of(topics.SLOT_TABLE):
            yield from log.reach(self, partition)
            self._on_rows(partition.fetch(0))
            self.spawn(log.follow(self, partition, partition.end, self._on_rows))
        yield from self._stand_by()
        self.say("leads from batch", self.replica.chain.tip.number)
        for topic in INPUTS:
            on_inputs = functools.partial(self._on_inputs, topic)
            self.spawn(log.follow(self, log.of(topic)[0], self.leader.handled[topic], on_inputs))
        for task in (self._decide(), self._check_input_ends(), self._write(), self._announce()):
            self.spawn(task)
        while True:
            yield _TICK_S
            self._may_decide.notify()

    def _stand_by(self):
        replica = self.replica
        while replica.leader is None:
            is_impatient = replica.is_impatient(self.now)
            heard_of = is_impatient and replica.newest_heard_of()
            tip = replica.chain.tip
            yield from self._catch_up()
            if is_impatient and replica.chain.tip is tip:
                self.say("campaigns")
                yield from self._append(replica.campaign(self.now, heard_of))
            else:
                yield _TICK_S

    def _catch_up(self):
        log = self._log
        replica = self.replica
        for record in (yield from log.read_to_end(self, log.ledger, replica.chain.next_offset)):
            replica.on_ledger(record.offset, record.timestamp, record.value, self.now)

    def _append(self, raw):
        while self.replica.in_flight is not None:
            ack = yield from self._log.send(self, [(topics.LEDGER, 0, None, raw)])
            if ack and self.replica.on_ack(ack.offset, ack.timestamp, self.now):
                return
            yield from self._catch_up()

    def _on_rows(self, records):
        for record in records:
            self.replica.on_table(_table_event(record.key, record.value))
        self._may_decide.notify()

    def _on_inputs(self, topic, records):
        self.leader.on_inputs(topic, records)
        self._may_decide.notify()

    def _check_input_ends(self):
        inputs = [self._log.of(topic)[0] for topic in INPUTS]
        while True:
            asked_at = self.now
            yield from self._log.reach(self, *inputs)
            ends = {partition.topic: partition.end for partition in inputs}
            yield self._log.hop() + _TICK_S
            self.leader.on_input_ends(ends, asked_at)

    def _decide(self):
        while True:
            has_more = self.replica.work(self.now)
            turn_s = self._charge_for_work()
            self._may_write.notify()
            if has_more:
                self._truth.seen["turn cut short"] += 1
                yield turn_s + _BETWEEN_TURNS_S
            else:
                yield self._may_decide

    def _charge_for_work(self):
        spent = self.leader.core.budget.spent
        seconds = (spent - self._charged) * self._work_s
        self._charged = spent
        self.busy_until = max(self.busy_until, self.world.now) + seconds
        self._longest_turn_s = max(self._longest_turn_s, seconds)
        return seconds

    def _write(self):
        replica = self.replica
        while True:
            replica.wants_snapshot |= self.world.chance(self._host.snapshot_rate)
            while raw := replica.next_write(self.now):
                self._charge_for_work()
                if self.leader.inputs:
                    self._may_decide.notify()  # it may have stopped for want of room
                if snapshot := replica.in_flight.snapshot:
                    self._truth.note_live_state(snapshot.id, replica.state)
                yield from self._append(raw)
                self._may_announce.notify()
            yield self._may_write

    def _announce(self):
        replica = self.replica
        while True:
            while due := list(replica.announcements):
                if envelopes := [e for announcement in due for e in announcement.draft.envelopes]:
                    yield from self._log.deliver(self, envelopes)
                for _ in due:
                    if (announcement := replica.on_announced()).snapshot:
                        self.spawn(self._store_snapshot(announcement))
                self._may_write.notify()
            yield self._may_announce

    def _store_snapshot(self, announcement):
        log = self._log
        bus = InstantBus(log)
        offsets = []
        for key, raw in announcement.snapshot.slices():
            if (ack := (yield from log.send(self, [(*store.SLICES, key, raw)]))) is None:
                return
            offsets.append(ack.offset)
        manifest = announcement.snapshot.manifest(
            announcement.tip, announcement.ledger_bytes, offsets[0], offsets[-1]
        )
        if (slices := bus.finish(store.read_slices(bus, manifest, keep=True))) is None:
            return
        self._truth.check_snapshot(manifest["snapshot"], slices)
        if not (yield from log.send(self, [(*store.MANIFESTS, None, pack(manifest))])):
            return
        manifests = [listed for _, listed in bus.finish(store.read_manifests(bus))]
        if oldest := oldest_to_keep(manifests, history_bytes=0):
            yield log.hop()
            log.ledger.start = max(log.ledger.start, oldest["ledger_offset"])


class AllocatorHost:
    """Runs one allocator at a time."""

    def __init__(self, pool, name, snapshot_rate):
        self._pool = pool
        self.name = name
        self.snapshot_rate = snapshot_rate
        self.process = SimulatedAllocator(self, pool)

    def restart(self, earlier=None):
        self.process.is_alive = False
        self.process = SimulatedAllocator(self, self._pool, earlier)


class _CheckedFaults(Faults):
    def note(self, activity, subject, error):
        if not isinstance(error, TornStateError):  # that is a subject found in quarantine
            reraise_unless_injected(error)
        super().note(activity, subject, error)
