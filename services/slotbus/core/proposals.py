"""Drives the scheduler a step at a time, and hands what it proposes to the applier.

Each step says whether it did any work. A bug in one rejects the request that it was for. One with
nobody to blame pauses that kind of step for a moment, and the others go on.
"""

import math
from collections.abc import Callable

from slotbus.core import replies
from slotbus.core.applier import Applier
from slotbus.core.budget import SearchError
from slotbus.core.guard import FaultGuard
from slotbus.core.queueing.dispatch import Placement
from slotbus.core.queueing.preemption import Preempt
from slotbus.core.queueing.scheduler import Scheduler
from slotbus.core.verify import OverbookedError

_REBUILD_EVERY_S = 10.0
_PAUSE_AFTER_FAULT_S = 1.0


class Proposals:
    def __init__(self, applier: Applier, guard: FaultGuard) -> None:
        self.scheduler = Scheduler(applier.state, applier.budget, guard.faults)
        self._applier = applier
        self._state = applier.state
        self._guard = guard
        self._rebuilt_at = -math.inf
        self._paused_until: dict[str, float] = {}

    def catch_up(self) -> bool:
        """False if the budget ran out before the scheduler's indexes were up to date."""
        try:
            return self.scheduler.catch_up()
        except Exception as error:
            self.on_fault("indexing", error)
            return not self._applier.budget.is_spent

    def dispatch(self) -> bool:
        return self._step("dispatching", self.scheduler.dispatch.step)

    def search_aside(self) -> bool:
        return self._step("searching aside", self.scheduler.dispatch.step_aside)

    def reserve(self) -> bool:
        return self._step("reserving", lambda _: self.scheduler.reservation.advance())

    def preempt(self) -> bool:
        return self._step("preempting", self.scheduler.preemption.step)

    def on_fault(self, step: str, error: Exception) -> None:
        """Searches only read the state, so it is whole. The scheduler's indexes may not be."""
        now = self._applier.clock.now
        request_id = error.args[0] if isinstance(error, SearchError) else None
        self._guard.on_fault("scheduling", request_id or step, error, is_torn=False)
        if request_id is None or not self._reject(request_id):
            self._paused_until[step] = now + _PAUSE_AFTER_FAULT_S
        if now >= self._rebuilt_at + _REBUILD_EVERY_S:
            self._rebuilt_at = now
            self.scheduler = Scheduler(self._state, self._applier.budget, self._guard.faults)
        else:
            self.scheduler.abandon_searches()

    def _step(self, step: str, propose: Callable[[float], Placement | Preempt | bool]) -> bool:
        clock = self._applier.clock
        if self._paused_until and self._paused_until.get(step, clock.now) > clock.now:
            return False
        try:
            if not self.scheduler.catch_up():
                return True
            proposal = bool(self._state.queue.classes) and propose(clock.wall)
        except Exception as error:
            self.on_fault(step, error)
            return True
        if isinstance(proposal, Placement):
            request_id = proposal.waiting.id
            is_handled = self._guard.run("granting", request_id, self._grant, proposal)
            if not is_handled and not self._reject(request_id):
                self._paused_until[step] = clock.now + _PAUSE_AFTER_FAULT_S
        elif isinstance(proposal, Preempt):
            is_handled = self._guard.run("preempting", proposal.victim.id, self._evict, proposal)
            if not is_handled:
                self.scheduler.preemption.spare(proposal)
        return bool(proposal)

    def _grant(self, placement: Placement) -> None:
        """A search that took several turns may have been overtaken. It is then made again."""
        if self._state.queue.get(placement.waiting.id) is not placement.waiting:
            return
        if self.scheduler.is_outdated(placement):
            self.scheduler.retry(placement)
            return
        try:
            self._applier.grant(placement.waiting, placement.slots)
        except OverbookedError:
            if self.scheduler.is_current(placement):
                raise
            self.scheduler.retry(placement)

    def _evict(self, proposal: Preempt) -> None:
        waiting, victim, detail = proposal
        lease = self._state.leases.get(victim.id)
        if lease and lease.token == victim.token and self._state.queue.get(waiting.id):
            grace_s = self._state.settings.preemption_grace_s
            self._applier.evict(lease, "preempted", detail, grace_s, waiting.id)

    def _reject(self, request_id: str) -> bool:
        """False if it still waits."""
        if (waiting := self._state.queue.get(request_id)) is None:
            return True
        why = ("rejected", "internal", replies.FAULTY)
        return self._guard.run("rejecting", request_id, self._applier.close, waiting, *why)
