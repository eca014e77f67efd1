"""Who goes next. The scheduler only proposes; the core makes the decisions."""

import math
from typing import NamedTuple

from slotbus.core.queueing.admission import Admission, Refusal
from slotbus.core.queueing.dispatch import Dispatch, Start
from slotbus.core.queueing.explanations import Explainer
from slotbus.core.queueing.lanes import AWAKE, SEARCH
from slotbus.core.queueing.preemption import Preemption
from slotbus.core.state.leases import Lease, Waiting
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slot
from slotbus.core.state.terms import Terms
from slotbus.messages import Explanation

__all__ = ["Evict", "Scheduler", "Start"]


class Evict(NamedTuple):
    waiting: Waiting
    victims: tuple[Lease, ...]
    detail: str


class Scheduler:
    """It watches the state for good, so make one for each state and keep it."""

    def __init__(self, state: PoolState) -> None:
        self._state, self._line, self._changes = state, state.queue, state.fleet.watch()
        self._admission = Admission(state)
        self._dispatch = Dispatch(state, self._admission)
        self._preemption = Preemption(state, self._admission)
        self._explainer = Explainer(state, self._admission)
        # As of the last time that there was nothing to do:
        self._line_version = self._tenants_version = -1
        self._settings: object = None
        self._quotas: object = None
        self._wake = math.inf

    def offer(self, terms: Terms, wall: float) -> tuple[Slot, ...] | Explanation:
        """Where a new request starts, or why it does not. The queue must be settled."""
        self._admission.placer.observe(terms.shape)
        return self._decide(terms, wall, None)

    def next_move(self, wall: float) -> Start | Evict | None:
        """Apply each move before asking for the next."""
        state, line = self._state, self._line
        if not line.table.lanes or (
            wall < self._wake
            and line.version == self._line_version
            and state.tenants.version == self._tenants_version
            and not self._changes.touched
            and state.settings is self._settings
        ):
            return None
        self._catch_up(wall)
        if move := self._dispatch.next_start(wall) or self._next_eviction(wall):
            self._line_version = -1
            return move
        self._line_version, self._tenants_version = line.version, state.tenants.version
        self._wake = min(self._dispatch.wake, self._preemption.wake)
        return None

    def next_wake(self) -> float | None:
        """When `next_move` may have something to do although nothing else has happened."""
        return self._wake if self._line and self._wake < math.inf else None

    def explain(
        self, terms: Terms, wall: float, request_id: str | None = None
    ) -> tuple[Slot, ...] | Explanation:
        """What `offer` would say. With an id, what holds for that waiting request."""
        outcome = self._decide(terms, wall, request_id)
        if not isinstance(outcome, Explanation) or outcome.reason in ("impossible", "over_quota"):
            return outcome
        if note := self._prospect(terms, wall, request_id):
            return outcome.model_copy(update={"advice": [note, *outcome.advice]})
        return outcome

    def _decide(
        self, terms: Terms, wall: float, request_id: str | None
    ) -> tuple[Slot, ...] | Explanation:
        self._admission.promises.refresh(wall)
        outcome = self._admission.admit(terms, wall, request_id)
        if isinstance(outcome, Refusal):
            return self._explainer.explain(terms, outcome, request_id)
        return outcome

    def _prospect(self, terms: Terms, wall: float, request_id: str | None) -> str | None:
        if self._state.settings.queue_order == "fifo":
            return None
        if request_id is not None:
            waiting = self._line.get(request_id)
            if waiting is None or waiting.at + terms.wait_s <= wall:
                return None
            holder = self._admission.reservations.holder(wall)
            is_holder = holder is not None and holder.id == request_id
            return (
                "it has the reservation: room is kept for it as leases end" if is_holder else None
            )
        if not self._preemption.can_outwait_grace(terms, wall, wall):
            return None
        plan = self._preemption.plan(terms, wall, None)
        if plan is None or not plan.victims:
            return None
        return f"if it is sent, {len(plan.victims)} preemptible lease(s) are ended to make room"

    def _catch_up(self, wall: float) -> None:
        state, table, changes = self._state, self._line.table, self._changes
        if state.settings is not self._settings or state.tenants.quota_version != self._quotas:
            self._settings, self._quotas = state.settings, state.tenants.quota_version
            table.flags(AWAKE)[:] = table.flags(SEARCH)[:] = True
        self._admission.promises.refresh(wall)
        self._dispatch.notice(changes.gained)
        self._preemption.notice(changes.touched)
        for seen in (changes.touched, changes.gained, changes.reshaped):
            seen.clear()

    def _next_eviction(self, wall: float) -> Start | Evict | None:
        while found := self._preemption.next_plan(wall):
            waiting, (victims, slots, awaited) = found
            self._admission.promises.make(waiting, slots, awaited)
            if victims:
                return Evict(waiting, victims, _why_preempted(waiting, victims))
            # What is leaving anyway makes its room. Keeping that may free what was reserved.
            if start := self._dispatch.next_start(wall):
                return start
            if waiting.id not in self._admission.promises:
                break
        return None


def _why_preempted(waiting: Waiting, victims: tuple[Lease, ...]) -> str:
    if all(victim.terms.priority < waiting.terms.priority for victim in victims):
        return f"preempted for {waiting.id}, which has priority {waiting.terms.priority}"
    return f"borrowed capacity is reclaimed for {waiting.id}, which is within its quota"
