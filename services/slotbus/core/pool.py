"""The core's face: the events that a leader, or a simulator, feeds in."""

from collections.abc import Iterable

from slotbus.core import replies
from slotbus.core.applier import Applier, Clock
from slotbus.core.intake import Intake
from slotbus.core.operations import Operations
from slotbus.core.queueing.scheduler import Scheduler, Start
from slotbus.core.reconcile import Reconciler
from slotbus.core.state.pool_state import PoolState
from slotbus.messages import ClientMessage, Command, Explanation, NodeRow, RowUpdate, ledger

# A search for victims looks at every preemptible lease, so it costs as much as many grants.
_MOVES_PER_PREEMPTION = 50


class Core:
    """Takes charge of a state, which restarts every TTL. Its output gathers in `applier`.

    Call `settle` until it is done before each new request, so that none passes those that wait.
    """

    def __init__(self, state: PoolState, clock: Clock) -> None:
        state.fleet.set_time(clock.wall)
        self.state = state
        self.applier = Applier(state, clock)
        for request_id in (*state.leases, *(waiting.id for waiting in state.queue)):
            self.applier.inherit(request_id)
        self.scheduler = Scheduler(state)
        self.operations = Operations(self.applier)
        self.reconciler = Reconciler(self.applier)
        self._intake = Intake(self.applier, self.scheduler)

    def on_time(self, clock: Clock) -> None:
        self.applier.clock = clock
        self.state.fleet.set_time(clock.wall)

    def on_message(self, message: ClientMessage, *, decided: bool = False) -> None:
        self._intake.handle(message, decided=decided)

    def on_command(self, command: Command) -> None:
        self.operations.handle(command)

    def on_row(self, row: NodeRow | RowUpdate) -> None:
        if node := self.state.fleet.observe(row):
            for each in (node, *self.state.fleet.successors(node.name)):
                self.reconciler.reconcile(each)

    def settle(self, most: int = 500) -> bool:
        """Start, or make room for, what waits. False if it stopped at `most` moves."""
        applier = self.applier
        while most > 0:
            most -= 1
            move = self.scheduler.next_move(applier.clock.wall)
            if move is None:
                return True
            if isinstance(move, Start):
                applier.grant(move.waiting, move.slots)
                continue
            most -= _MOVES_PER_PREEMPTION
            grace_s = self.state.settings.preemption_grace_s
            for victim in move.victims:
                applier.evict(victim, "preempted", move.detail, grace_s, move.waiting.id)
        return False

    def expire(self, requests_read_until: float, most: int = 500) -> bool:
        """End what has run out of time. False if it stopped at `most` of them.

        `requests_read_until` is a time before which every request sent has been handled, so a
        renewal that is still in the topic cannot come too late.
        """
        applier, wall = self.applier, self.applier.clock.wall
        for _ in range(most):
            if request_id := applier.ttls.pop_due(requests_read_until):
                lease = self.state.leases[request_id]
                if (due := applier.restarted_at + lease.terms.ttl_s) > requests_read_until:
                    applier.ttls.set(request_id, due)
                else:
                    applier.end(lease, "expired", f"not renewed within {lease.terms.ttl_s:g} s")
            elif request_id := applier.lapses.pop_due(requests_read_until):
                self._lapse(request_id, requests_read_until)
            elif request_id := applier.endings.pop_due(wall):
                self._end_on_time(request_id)
            elif request_id := applier.waits.pop_due(wall):
                self._give_up(request_id)
            else:
                return True
        return False

    def announce_again(self, decisions: Iterable[ledger.Decision]) -> None:
        """Answer for decisions that an earlier leader stored but may not have sent."""
        touched: dict[str, None] = {}
        for decision in decisions:
            if decision["op"] == "command":
                self.applier.tell(decision["reply"], decision["answer"])
            elif decision["op"] in ("queue", "grant", "close", "end", "warn", "reprieve"):
                touched[decision["id"]] = None
        for request_id in touched:
            if (found := self.state.find(request_id)) is not None:
                self.applier.tell(found.reply, replies.present_state(request_id, found))
            if (lease := self.state.leases.get(request_id)) is not None:
                self.applier.remind(lease)

    def _lapse(self, request_id: str, read_until: float) -> None:
        applier = self.applier
        if (lapse_s := applier.lapse_s_of(request_id)) is None:
            return
        detail = f"its sender was not heard from for {lapse_s:g} s"
        if (due := applier.restarted_at + lapse_s) > read_until:
            applier.lapses.set(request_id, due)
        elif waiting := self.state.queue.get(request_id):
            applier.close(waiting, "rejected", "lapsed", detail)
        else:
            applier.end(self.state.leases[request_id], "lapsed", detail)

    def _end_on_time(self, request_id: str) -> None:
        lease = self.state.leases[request_id]
        if lease.eviction and lease.eviction.end_at == lease.ends_by:
            self.applier.end(lease, lease.eviction.reason, lease.eviction.detail)
        else:
            self.applier.end(lease, "max_runtime", f"ran for {lease.terms.max_runtime_s:g} s")

    def _give_up(self, request_id: str) -> None:
        waiting = self.state.queue.get(request_id)
        if waiting is None:
            return
        outcome = self.scheduler.explain(waiting.terms, self.applier.clock.wall, request_id)
        why = outcome if isinstance(outcome, Explanation) else waiting
        detail = f"not granted within {waiting.terms.wait_s:g} s: {why.detail}"
        self.applier.close(waiting, "rejected", why.reason, detail)
