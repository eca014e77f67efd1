"""One allocator's part in the ledger protocol, with no I/O.

The driver appends what `next_write` gives. If `on_ack` does not settle it, or the write failed,
the driver feeds `on_ledger` from `chain.next_offset` to the log's end, and sends the same bytes
again if `in_flight` is still set. A second copy is void, so that is always safe.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slotbus.allocator.drafts import Draft
from slotbus.allocator.leader_state import INPUTS, LeaderState
from slotbus.allocator.meter import Meter
from slotbus.core.applier import Clock
from slotbus.core.faults import Faults
from slotbus.ledger import Follower, LedgerError
from slotbus.ledger.chain import RESTORE, Tip
from slotbus.ledger.encoding import with_decisions
from slotbus.ledger.mirror import observe
from slotbus.ledger.snapshot import Snapshot
from slotbus.ledger.store import lost_ledger
from slotbus.ledger.table_feed import ROWS, TableEvent
from slotbus.messages import pack
from slotbus.messages.ledger import Batch
from slotbus.messages.limits import MAX_RECORD_BYTES

KEEP_ALIVE_S = 0.3
PATIENCE_S = (1.3, 1.8)
GAP_S = 3.0
STALL_S = 5.0
_MOST_UNANNOUNCED = 16
# Each batch costs several Kafka calls, so a leader that is behind makes fewer and fuller ones.
_FILL_FOR_S = 0.05
_SLOW_ACK_S = 1.0
# With fewer bytes of decisions than this, a batch and a note fit the smallest record.
_ROOM_FOR_A_NOTE = 640 * 1024
_MOST_SLOW_CAMPAIGNS = 3
# Beyond any token that was granted and lost without a node hearing of it.
_LOSS_MARGIN = 10**9


class DeposedError(Exception):
    """Another leader's batch is committed, so this state's newest decisions never will be."""


@dataclass(frozen=True)
class ReplicaConfig:
    name: str
    partition_counts: Mapping[str, int]
    new_id: Callable[[], str]
    uniform: Callable[[float, float], float]
    pool_settings: Mapping[str, Any] = field(default_factory=dict)
    accept_data_loss: bool = False
    record_bytes: int = MAX_RECORD_BYTES
    faults: Faults = field(default_factory=Faults)  # outlives each state
    holds: list[int] = field(default_factory=list)  # so does each `held_through` that it proposed


class Write(NamedTuple):
    batch: Batch  # a leader's decisions are only in `raw`
    raw: bytes
    draft: Draft | None  # None for a campaign
    sent_at: float
    snapshot: Snapshot | None = None
    proves_loss: LedgerError | None = None

    def is_slow(self, now: float) -> bool:
        return now - self.sent_at >= _SLOW_ACK_S


class Announcement(NamedTuple):
    """What to send, now that the batch `tip` is committed."""

    tip: Tip
    ledger_bytes: int
    draft: Draft
    snapshot: Snapshot | None
    committed_at: float


class Replica:
    def __init__(self, follower: Follower, config: ReplicaConfig, now: float) -> None:
        self.follower = follower
        self.chain = follower.chain
        self.state = follower.state
        self.leader: LeaderState | None = None
        self.in_flight: Write | None = None
        self.announcements: deque[Announcement] = deque()
        self.wants_snapshot = False
        self.wants_light_snapshot = False
        self.light_snapshot_at: int | None = None  # the offset of the newest one's manifest
        self.meter = Meter()
        self._config = config
        self._committed_at = now
        self._patience_s = config.uniform(*PATIENCE_S)
        self._announced = (0, self.chain.tip.announced_offsets)
        self._wall_less_now: float | None = None
        self._slow_campaigns: list[str] = []  # their ids
        self._suspicion: LedgerError | None = None

    # Standing by

    def on_ledger(self, offset: int, time_ms: int, raw: bytes | None, now: float) -> None:
        batch = self.chain.judge(offset, raw)
        if batch is None:
            return
        if self.in_flight is not None and batch["id"] == self.in_flight.batch["id"]:
            self._on_committed(self.in_flight, offset, time_ms, now)
        elif self.leader is not None:
            raise DeposedError(batch["leader"])
        else:
            self.follower.apply(batch, offset, time_ms, len(raw or b""))
            self.in_flight = None
            self._committed_at = now

    def on_table(self, event: TableEvent) -> None:
        if self.leader is None:
            observe(self.state, event, self._config.faults)
            return
        if isinstance(event, ROWS) and max(event.applied, event.assigned) > self.state.seq:
            self._suspect(self.leader, event.node, max(event.applied, event.assigned))
        if self._suspicion is None:
            self.leader.on_table(event)

    def is_impatient(self, now: float) -> bool:
        tip = self.chain.tip
        is_vacant = tip.id is None or tip.resigns or tip.id in self._slow_campaigns
        return is_vacant or now - self._committed_at > self._patience_s

    def newest_heard_of(self) -> tuple[int, str]:
        """The newest decision that any row reflects, and that row's node."""
        sightings = ((node.status, name) for name, node in self.state.fleet.nodes.items())
        return max(((max(s.applied, s.assigned), name) for s, name in sightings), default=(0, ""))

    def campaign(self, now: float, heard_of: tuple[int, str]) -> bytes:
        """Call it at the log's end, with `newest_heard_of` from before that end was fetched."""
        seq, node = heard_of
        if seq > self.state.seq and not self._config.accept_data_loss:
            raise self._loss(node, seq)
        tip = self.chain.tip
        self._announced = (tip.announced, tip.announced_offsets)
        self._patience_s = self._config.uniform(*PATIENCE_S)
        batch = self._header(tip.offsets)
        if tip.id is None:
            # Only a pool that this release founds is sure to have no older reader.
            batch["decisions"] = [{"op": "configure", "seq": 1, "settings": {"jobs": True}}]
        decisions = [pack(decision) for decision in batch["decisions"]]
        self.in_flight = Write(batch, with_decisions(batch, decisions), None, now)
        return self.in_flight.raw

    # Leading

    def clock(self, now: float) -> Clock:
        return Clock(now, now + (self._wall_less_now or 0.0))

    def work(self, now: float) -> bool:
        if self.leader is None or self._suspicion is not None:
            return False
        # While nothing commits, holders cannot have been answered, so none may expire.
        return self.leader.work(self.clock(now), may_expire=now - self._committed_at < GAP_S)

    def stalled(self, now: float) -> str | None:
        """What keeps the leader from writing, so that a standby with better luck takes over."""
        if self.announcements and now - self.announcements[0].committed_at > STALL_S:
            return "announcing"
        leader = self.leader
        if leader and not leader.inputs and now - leader.inputs_moved_at > STALL_S:
            return "reading requests"
        return None

    def next_write(self, now: float) -> bytes | None:
        leader = self.leader
        if leader is None or self.in_flight is not None:
            return None
        if self._suspicion is not None:
            # Either a newer leader wrote what the row has heard of, or the ledger lost it.
            batch = self._header(self.chain.tip.offsets)
            self.in_flight = Write(
                batch, with_decisions(batch, []), None, now, None, self._suspicion
            )
            return self.in_flight.raw
        if self.stalled(now) or len(self.announcements) >= _MOST_UNANNOUNCED:
            return None
        if not leader.has_news() and now - self._committed_at < KEEP_ALIVE_S:
            return None
        is_filling = leader.is_behind and len(leader.drafts) == 1
        if is_filling and now - self._committed_at < _FILL_FOR_S:
            return None
        draft, is_last = leader.take_draft(now)
        offsets = {topic: max(draft.handled[topic], leader.decided[topic]) for topic in INPUTS}
        batch = self._header(offsets)
        if self.meter.has_note and sum(map(len, draft.decisions)) < _ROOM_FOR_A_NOTE:
            batch["meter"] = self.meter.take_note()
        is_settled = is_last and offsets == draft.handled and not draft.owes_earlier_answers
        snapshot = self._wanted_snapshot(batch["id"]) if is_settled else None
        self.in_flight = Write(batch, with_decisions(batch, draft.decisions), draft, now, snapshot)
        return self.in_flight.raw

    def resignation(self) -> bytes | None:
        """A last batch that spares the standby its wait. It is void if one in flight commits."""
        if self.leader is None or self._suspicion is not None:
            return None
        return with_decisions({**self._header(self.chain.tip.offsets), "resigns": True}, [])

    def on_ack(self, offset: int, time_ms: int, now: float) -> bool:
        """Whether the offset alone shows that the batch in flight is committed."""
        expected = self.chain.next_offset
        if offset < expected:
            raise lost_ledger(f"a write landed at offset {offset}, and it had reached {expected}")
        if offset > expected or self.in_flight is None:
            return False
        self._on_committed(self.in_flight, offset, time_ms, now)
        return True

    def on_announced(self) -> Announcement:
        """Kafka has acknowledged all of the oldest announcement."""
        announcement = self.announcements.popleft()
        draft = announcement.draft
        if not draft.owes_earlier_answers:
            self._announced = (announcement.tip.number - draft.unanswered, draft.handled)
        return announcement

    def _wanted_snapshot(self, batch_id: str) -> Snapshot | None:
        """One for a batch, since the keys of its slices are made from the batch's id."""
        if self.wants_snapshot:
            self.wants_snapshot = False
            return Snapshot(self.state, batch_id)
        if self.wants_light_snapshot:
            self.wants_light_snapshot = False
            return Snapshot(self.state, batch_id, is_light=True)
        return None

    def _set_clock(self, write: Write, appended_at: float, now: float) -> None:
        """The broker stamped the write at some moment between its sending and `now`."""
        least = appended_at - now
        most = appended_at - write.sent_at
        known = self._wall_less_now
        if not write.is_slow(now):
            self._wall_less_now = (least + most) / 2
        else:
            self._wall_less_now = least if known is None else min(max(known, least), most)

    def _on_committed(self, write: Write, offset: int, time_ms: int, now: float) -> None:
        if write.proves_loss is not None:
            raise write.proves_loss
        self.in_flight = None
        self.chain.extend(write.batch, offset, time_ms, len(write.raw))
        self._set_clock(write, time_ms / 1000, now)
        if self.leader is None:
            for decision in write.batch["decisions"]:
                self.state.apply(decision)
            if write.is_slow(now) and len(self._slow_campaigns) < _MOST_SLOW_CAMPAIGNS:
                # It may have sat out a whole outage, which says little of the clock. Try again.
                self._slow_campaigns.append(write.batch["id"])
                return
            self.leader = self._take_over(now)
        elif now - self._committed_at > GAP_S:
            self.leader.core.on_time(self.clock(now))
            self.leader.applier.restart_ttls()
        self._committed_at = now
        draft = write.draft or self.leader.inheritance
        self.announcements.append(
            Announcement(self.chain.tip, self.chain.size, draft, write.snapshot, now)
        )

    def _take_over(self, now: float) -> LeaderState:
        config = self._config
        leader = LeaderState(
            self.follower,
            self.clock(now),
            config.partition_counts,
            config.pool_settings,
            config.faults,
            config.record_bytes,
        )
        seq, node = self.newest_heard_of()
        is_held = config.holds and self.state.jobs.held_through >= config.holds[0]
        if seq > self.state.seq:
            self._suspect(leader, node, seq)
        elif config.accept_data_loss and not is_held:
            # A job may have run on a node that has yet to be heard. The operator's word is enough.
            self._hold_jobs(leader, seq)
        return leader

    def _suspect(self, leader: LeaderState, node: str, seq: int) -> None:
        if self._config.accept_data_loss:
            self._hold_jobs(leader, seq)
            leader.applier.decide("skip", seq=seq + _LOSS_MARGIN)
        elif self._suspicion is None:
            self._suspicion = self._loss(node, seq)

    def _hold_jobs(self, leader: LeaderState, seq: int) -> None:
        leader.core.operations.hold_jobs(seq)
        self._config.holds.append(self.state.jobs.held_through)

    def _loss(self, node: str, seq: int) -> LedgerError:
        return LedgerError(
            f"the ledger has lost data or was recreated: node {node} has seen decision {seq}, and "
            f"the ledger ends at {self.state.seq}. {RESTORE}. To go on without the lost leases, "
            "whose jobs are then stopped, start once with --accept-data-loss"
        )

    def _header(self, offsets: dict[str, int]) -> Batch:
        tip = self.chain.tip
        batch: Batch = {
            "v": 1,
            "type": "batch",
            "number": tip.number + 1,
            "id": self._config.new_id(),
            "parent": tip.id,
            "leader": self._config.name,
            "offsets": offsets,
            "announced": self._announced[0],
            "announced_offsets": self._announced[1],
            "decisions": [],
        }
        if self.light_snapshot_at is not None:
            batch["light_snapshot"] = self.light_snapshot_at
        return batch
