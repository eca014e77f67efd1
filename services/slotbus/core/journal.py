"""Making a decision: number it, apply it, keep its timers, and note it with its answer."""

from typing import Literal, NamedTuple

from slotbus.core import records, replies
from slotbus.core.leases import Closed, Lease, Waiting
from slotbus.core.slots import Slot, amounts_of
from slotbus.core.state import PoolState
from slotbus.core.timers import Timers
from slotbus.core.verify import verify_booked
from slotbus.messages import Outgoing, ledger


class Clock(NamedTuple):
    now: float  # the leader's monotonic clock, for TTLs
    wall: float  # the broker's clock, for what must outlast a takeover


class Journal:
    """Whoever drives the core empties `decisions` and `answers`, and stores before it sends."""

    def __init__(self, state: PoolState, clock: Clock) -> None:
        self.state, self.clock = state, clock
        self.decisions: list[ledger.Decision] = []
        self.answers: list[tuple[int, Outgoing]] = []  # with the partition of `matches`
        self.ttls, self.waits, self.endings = Timers(), Timers(), Timers()
        self.waits.reset({waiting.id: waiting.at + waiting.terms.wait_s for waiting in state.line})
        limited = (x for x in state.leases.values() if x.eviction or x.terms.max_runtime_s)
        self.endings.reset({x.id: x.ends_by for x in limited if x.ends_by is not None})
        self.restart_ttls()

    @property
    def next_seq(self) -> int:
        return self.state.seq + 1

    def decide(self, decision: ledger.Decision) -> None:
        self.state.apply(decision)
        self.decisions.append(decision)

    def tell(self, partition: int, answer: Outgoing) -> Outgoing:
        self.answers.append((partition, answer))
        return answer

    def restart_ttls(self) -> None:
        leases = (x for x in self.state.leases.values() if not (x.processes and x.is_attached))
        self.ttls.reset({lease.id: self.clock.now + lease.terms.ttl_s for lease in leases})

    def restart_ttl(self, lease: Lease) -> None:
        if lease.processes and lease.is_attached:
            self.ttls.cancel(lease.id)
        else:
            self.ttls.set(lease.id, self.clock.now + lease.terms.ttl_s)

    def enqueue(self, asked: Waiting, reason: str, detail: str) -> Outgoing:
        waiting = asked._replace(seq=self.next_seq, reason=reason, detail=detail)
        self.decide(records.queue_record(waiting))
        self.waits.set(waiting.id, waiting.at + waiting.terms.wait_s)
        return self.tell(waiting.reply, replies.queued(waiting))

    def grant(self, asked: Waiting, slots: tuple[Slot, ...]) -> Outgoing:
        nodes = self.state.fleet.nodes
        for slot in slots:
            node = nodes[slot.node]
            if node.machine is not None and (total := node.machine.total) != node.capacity:
                amounts = amounts_of(total)
                self.decide(
                    {"op": "capacity", "seq": self.next_seq, "node": node.name, "total": amounts}
                )
        whose = (asked.id, asked.terms, asked.secret, asked.reply)
        lease = Lease(*whose, self.next_seq, self.clock.wall, asked.at, slots)
        self.state.add_lease(lease)
        for slot in slots:
            verify_booked(nodes[slot.node], slot)
        record = records.grant_record(lease)
        self.decisions.append(record)
        self.waits.cancel(lease.id)
        self.restart_ttl(lease)
        if lease.terms.max_runtime_s is not None:
            self.endings.set(lease.id, lease.at + lease.terms.max_runtime_s)
        return self.tell(lease.reply, replies.granted(lease, record["slots"]))

    def close(
        self, asked: Waiting, answer: Literal["rejected", "ended"], reason: str, detail: str
    ) -> Outgoing:
        whose = (asked.terms.digest, asked.secret, asked.reply)
        closed = Closed(*whose, self.next_seq, answer, reason, detail, None)
        self.decide(records.close_record(asked.id, closed))
        self.waits.cancel(asked.id)
        return self.tell(asked.reply, replies.closed(asked.id, closed))

    def end(self, lease: Lease, reason: str, detail: str = "") -> Outgoing:
        self.decide(
            {
                "op": "end",
                "seq": self.next_seq,
                "id": lease.id,
                "token": lease.token,
                "at": self.clock.wall,
                "reason": reason,
                "detail": detail,
            }
        )
        self.ttls.cancel(lease.id)
        self.endings.cancel(lease.id)
        return self.tell(lease.reply, replies.closed(lease.id, self.state.closed[lease.id]))

    def evict(
        self,
        lease: Lease,
        reason: Literal["preempted", "drained", "revoked"],
        detail: str,
        grace_s: float | None,
        for_id: str | None = None,
    ) -> None:
        """Tell a holder to leave, and end the lease after the grace period if there is one."""
        end_at = None if grace_s is None else self.clock.wall + grace_s
        earlier = lease.eviction.end_at if lease.eviction else None
        if earlier is not None and (end_at is None or earlier <= end_at):
            return
        self.decide(
            {
                "op": "warn",
                "seq": self.next_seq,
                "id": lease.id,
                "reason": reason,
                "detail": detail,
                "end_at": end_at,
                "for_id": for_id,
            }
        )
        lease = self.state.leases[lease.id]
        if lease.ends_by is not None:
            self.endings.set(lease.id, lease.ends_by)
        self.remind(lease)

    def remind(self, lease: Lease) -> None:
        if notice := replies.eviction_notice(lease, self.clock.wall):
            self.tell(lease.reply, notice)
