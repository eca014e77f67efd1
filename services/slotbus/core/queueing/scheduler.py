"""Who goes next. The scheduler reads the state and proposes; the applier verifies and decides.

Its indexes follow the state's `changes`, so there is one scheduler for a state at a time. Call
`catch_up` until it is done before anything else, whenever the state may have changed.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable

from slotbus.core.budget import Budget, Search, SearchError, SearchTask, T
from slotbus.core.faults import Faults
from slotbus.core.placement import node_index
from slotbus.core.queueing import class_index
from slotbus.core.queueing.admission import Admission, Applicant, Refusal
from slotbus.core.queueing.advice import Advisor
from slotbus.core.queueing.context import SchedulingContext
from slotbus.core.queueing.dispatch import Dispatch, Placement
from slotbus.core.queueing.explanations import Explainer
from slotbus.core.queueing.preemption import Preemption
from slotbus.core.state.changes import NodeChange
from slotbus.core.state.leases import EquivalenceClass
from slotbus.core.state.node import Node
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slots
from slotbus.core.state.terms import Party, Terms
from slotbus.messages import Explanation


class Scheduler:
    def __init__(
        self, state: PoolState, budget: Budget | None = None, faults: Faults | None = None
    ) -> None:
        self._state = state
        self._budget = budget or Budget()
        self._faults = faults or Faults()
        self._context = SchedulingContext(state, self._budget, self._faults)
        self._admission = Admission(self._context)
        self._explainer = Explainer(self._context, self._admission)
        self.context, self.admission = self._context, self._admission  # for other searches
        self._settings = state.settings
        self.dispatch = Dispatch(self._context, self._admission)
        self.preemption = Preemption(self._context, self._admission)
        self.reservation = self._admission.reservation
        changes = state.changes
        changes.is_tracked = True
        changes.nodes = OrderedDict.fromkeys(state.fleet.nodes.values(), NodeChange.RESHAPED)
        changes.classes = dict.fromkeys(state.queue.classes.values())
        changes.nominees = dict.fromkeys(state.queue.victims)
        changes.tenants = dict.fromkeys(state.tenants.borrowers)

    def catch_up(self) -> bool:
        """Bring the indexes up to date. False if the budget ran out first."""
        changes = self._state.changes
        budget = self._budget
        if self._state.settings is not self._settings:
            self._follow_settings()
        while changes.nominees or changes.nodes or changes.classes or changes.tenants:
            if budget.spent >= budget.limit:
                return False
            self._context.version += 1
            if changes.nominees:
                self._admission.nominations.follow(changes.nominees.popitem()[0])
            elif changes.nodes:
                self._follow_node(*changes.nodes.popitem(last=False))
            elif changes.classes:
                self._follow_class(changes.classes.popitem()[0])
            elif not (self._state.queue.classes or self._admission.fairness.has_rows):
                changes.owners.clear()  # with nothing waiting, nothing is kept about them
                changes.tenants.clear()
                self.preemption.borrowers.clear()
            elif changes.owners:
                self._follow_owner(changes.owners.popitem()[0])
            else:
                self._follow_tenant(changes.tenants.popitem()[0])
            budget.spent += 2
        return True

    def observe(self, terms: Terms) -> None:
        """Let the placement policy learn from a request that has arrived."""
        self._context.placer.observe(terms.shape)

    def observe_all(self, arrivals: Iterable[Terms]) -> None:
        """For a copy of a pool, whose policy should choose as the leader's has learned to."""
        self._context.placer.observe_all([terms.shape for terms in arrivals])

    def offer(self, terms: Terms, wall: float, most_work: float) -> Slots | Explanation | None:
        """Where a new request starts, or why it does not. None if that takes more work.

        Nothing that waits may be able to start, or this one would pass it.
        """
        return self._run(self._decide(Applicant(terms, wall)), None, self._budget.spent + most_work)

    def explain(
        self, terms: Terms, wall: float, request_id: str | None = None, most_work: float = math.inf
    ) -> Slots | Explanation | None:
        """What `offer` would say. With an id, what holds for that request."""
        search = self._decide(Applicant(terms, wall, request_id))
        return self._run(search, request_id, self._budget.spent + most_work)

    def advise(
        self, terms: Terms, wall: float, request_id: str | None = None, most_work: float = math.inf
    ) -> Slots | Explanation | None:
        """What `explain` says, with as much advice as there is time to try."""
        applicant = Applicant(terms, wall, request_id)
        limit = self._budget.spent + most_work
        outcome = self._run(self._admission.admit(applicant), request_id, limit)
        if not isinstance(outcome, Refusal):
            return outcome
        why = self._run(self._explainer.explain(applicant, outcome), request_id, limit)
        nodes = self._run(self._explainer.count_nodes(terms.shape), request_id, limit)
        if why is None or nodes is None:
            return why
        advisor = Advisor(self._context, self._admission, applicant, outcome, nodes)
        is_barred = why.reason in ("impossible", "over_quota")
        if not is_barred and (prospect := self._run(self._prospect(applicant), request_id, limit)):
            advisor.advice.append(prospect)
        self._run(advisor.run(), request_id, limit)
        return why.model_copy(update={"advice": advisor.advice})

    def could_start(self, terms: Terms) -> bool:
        """Whether the open nodes would hold it if they were empty."""
        found = self._run(self._context.feasibility.of(terms.shape), None, math.inf)
        return found is None or found.can_start

    def recover_nominations(self, wall: float) -> None:
        """For a reader of the ledger, which explains and never dispatches. It needs no limit."""
        nominations = self._admission.nominations
        while self.catch_up() and nominations.unplaced:
            if waiting := self._state.queue.get(nominations.unplaced.popitem()[0]):
                self._run(nominations.recover(waiting, wall), waiting.id, math.inf)
        nominations.due.clear()

    def is_current(self, placement: Placement) -> bool:
        """Whether nothing at all has changed since the search for it began."""
        return placement.seen == (self._state.seq, self._context.nodes.stamp)

    def is_outdated(self, placement: Placement) -> bool:
        """Whether one of its nodes has since become another, which its constraints may rule out."""
        nodes = self._context.nodes
        if nodes.reshaped_at <= placement.seen[1]:
            return False
        used = nodes.mask_of([slot.node for slot in placement.slots])
        return bool((nodes.numbers[node_index.RESHAPED_AT][used] > placement.seen[1]).any())

    def retry(self, placement: Placement) -> None:
        """The proposal was overtaken by events."""
        self.dispatch.retry(self._state.queue.class_of(placement.waiting.terms))
        if placement.waiting.id in self._admission.nominations.claims:
            self._admission.nominations.due[placement.waiting.id] = None

    def abandon_searches(self) -> None:
        """Those that are still needed begin again."""
        self.dispatch.abandon()
        self.preemption.abandon()
        self.reservation.abandon()

    def next_wake(self) -> float:
        """When there may be something to do although nothing else has happened."""
        return min(self.dispatch.wake, self.preemption.wake) if self._state.queue else math.inf

    def _follow_settings(self) -> None:
        context = self._context
        self._settings = self._state.settings
        context.version += 1
        context.placer.follow_settings()
        self._explainer.clear()
        context.classes.flags[class_index.NEVER_FITS][:] = False
        context.classes.wake(context.classes.numbers[class_index.TIER] < class_index.BARRED)
        context.classes.flags[class_index.CAPPED][:] = False
        self._state.changes.owners.update(dict.fromkeys(self._state.queue.classes_per_owner))
        self._state.changes.tenants.update(dict.fromkeys(self._state.queue.per_tenant))
        self.abandon_searches()

    def _follow_node(self, node: Node, change: NodeChange) -> None:
        nodes = self._context.nodes
        size = nodes.size
        try:
            nodes.update(node, change)
        except Exception as error:
            self._faults.note_node("indexing a node", node.name, error, closes=True)
            nodes.remove(node.name)
        if nodes.size != size:
            self.abandon_searches()
        nominations = self._admission.nominations
        for claim in nominations.on(node.name) if change and nominations.claims else ():
            nominations.due[claim.waiting.id] = None

    def _follow_class(self, group: EquivalenceClass) -> None:
        classes = self._context.classes
        _, owner = group.terms.parties
        self._budget.charge(12 if group in classes.rows else 30)
        if not group.members:
            classes.remove(group)
            self._state.changes.note_party(owner)
            return
        try:
            numbers = self._admission.fairness.numbers_of(group.terms)
            is_nominated = group.head.id in self._admission.nominations.claims
            if classes.update(group, numbers, is_nominated=is_nominated):
                self._state.changes.note_party(owner)
        except Exception as error:
            raise SearchError(group.head.id) from error

    def _follow_owner(self, owner: Party) -> None:
        admission = self._admission
        admission.fairness.review_owner(owner)
        for number in admission.cap.review(owner[1]) if admission.cap.is_set else ():
            admission.holders.note(admission.fairness.tenant_named(number))

    def _follow_tenant(self, tenant: str | None) -> None:
        if self._admission.fairness.review(tenant):
            self._budget.charge(10)
            self._admission.holders.note(tenant)
        self.preemption.note_tenant(tenant)

    def _run(self, search: Search[T], request_id: str | None, limit: float) -> T | None:
        task = SearchTask(search, request_id)
        is_done = self._budget.spent < limit and task.advance(self._budget, limit)
        return task.result if is_done else None

    def _decide(self, applicant: Applicant) -> Search[Slots | Explanation]:
        outcome = yield from self._admission.admit(applicant)
        if isinstance(outcome, Refusal):
            return (yield from self._explainer.explain(applicant, outcome))
        return outcome

    def _prospect(self, applicant: Applicant) -> Search[str | None]:
        terms, wall, request_id, *_ = applicant
        if waiting := self._state.queue.get(request_id or ""):
            if self._settings.queue_order == "fair" and waiting.at + terms.wait_s > wall:
                yield from self._admission.holders.refresh(wall)
                if self._admission.holders.holder == waiting:
                    return "it has the reservation: room is kept for it as leases end"
        elif self.preemption.may_preempt(terms, wall, wall):
            plan = yield from self.preemption.planner.plan(applicant)
            if plan and (count := len(plan.victims)):
                return f"if it is sent, {count} preemptible lease(s) are ended to make room"
        return None
