"""Keeping room for the oldest blocked request, so that smaller ones cannot pass it for ever.

It goes where the leases in the way are expected to end first. A lease with a time limit ends
then; any other is expected to run as long again as it had at the start of the present round. One
granted since then is not counted on at all, which keeps the reservation in place while a node
drains. Each round is twice as long as the one before, so one is eventually long enough for a node
to drain, and a lease that never ends soon looks worse than those on nodes that turn over.

A first plan looks at the nodes that are nearest to having room. If the reservation lasts, the
whole fleet is searched aside, while the first plan holds.
"""

import heapq
import math
from typing import NamedTuple

from slotbus.core.budget import Search, SearchTask
from slotbus.core.placement import node_index
from slotbus.core.placement.columns import Mask
from slotbus.core.placement.filters import lowest_first
from slotbus.core.queueing.claims import RoomClaim, counts_by_node
from slotbus.core.queueing.clearing import Clearing, Sparing, on_one_node
from slotbus.core.queueing.context import SchedulingContext
from slotbus.core.queueing.nominations import Nominations
from slotbus.core.state.leases import Waiting
from slotbus.core.state.node import Holding, Node, SlotKey
from slotbus.core.state.slots import Slots

_SHORTEST_ROUND_S = 1.0
_AFTER_ALL_OTHERS = 1e11
_FIRST_NODES = 64
# A plan that took more work than this is revised aside, and no more often than this.
_CHEAP_PLAN = 10_000
_REVISE_EVERY_S = 1.0
_LONGEST_WAIT = 50_000


class _ReservationPlan(NamedTuple):
    claim: RoomClaim | None = None
    expected: float = math.inf  # when its nodes should be clear
    is_thorough: bool = False  # no node was left out


class Reservation:
    def __init__(self, context: SchedulingContext, nominations: Nominations) -> None:
        self._context = context
        self._nominations = nominations
        self._basis: tuple[str, float] | None = None  # the holder, and when its round began
        self._plan = _ReservationPlan()
        self._task: SearchTask[_ReservationPlan] | None = None
        self._wait = 0  # how much of the task's work a caller waits for
        self._work = 0  # that the plan took
        self._stamp = 0  # of the node index, when the plan was begun
        self._begun_at = 0.0

    @property
    def present_claim(self) -> RoomClaim | None:
        return self._plan.claim

    def claim(self, holder: Waiting, wall: float) -> Search[RoomClaim | None]:
        """The plan is a task of its own, so a caller that gives up loses none of the work."""
        began, _ = self._round(holder, wall)
        is_changed = self._stamp != self._context.nodes.stamp
        if self._basis != (holder.id, began):
            if self._basis is None or self._basis[0] != holder.id:
                self._plan = _ReservationPlan()
            self._basis = (holder.id, began)
            self._begin(self._plan_anew(holder, began, _FIRST_NODES), holder, wall, _LONGEST_WAIT)
        elif self._task is None and wall >= self._next_plan_aside():
            if self._plan.is_thorough:
                self._begin(self._revise(holder, began), holder, wall, 0)
            else:
                self._begin(
                    self._plan_anew(holder, began, self._context.nodes.size), holder, wall, 0
                )
        elif self._task is None and is_changed and self._work < _CHEAP_PLAN:
            self._begin(self._revise(holder, began), holder, self._begun_at, _LONGEST_WAIT)
        budget = self._context.budget
        while self._task is not None and self._task.spent < self._wait:
            if budget.is_spent:
                yield
            else:
                self.advance(min(budget.limit, budget.spent + self._wait - self._task.spent))
        claim = self._plan.claim
        return claim if claim and claim.waiting.id == holder.id else None

    def advance(self, limit: float | None = None) -> bool:
        """Work on the plan. False if none is under way."""
        task = self._task
        self._task = None
        if task is None or self._context.state.queue.get(str(task.request_id)) is None:
            return False
        if task.advance(self._context.budget, limit):
            self._plan = task.result
            self._work = task.spent
        else:
            self._task = task
        return True

    def abandon(self) -> None:
        self._task = self._basis = None

    def next_change(self, holder: Waiting, wall: float) -> float:
        """When time alone may move the reservation."""
        aside = self._next_plan_aside() if self._task is None else math.inf
        return min(self._round(holder, wall)[1], aside if aside > wall else math.inf)

    def _next_plan_aside(self) -> float:
        is_behind = self._work >= _CHEAP_PLAN and self._stamp != self._context.nodes.stamp
        is_owed = is_behind or not self._plan.is_thorough
        return self._begun_at + _REVISE_EVERY_S if is_owed else math.inf

    def _begin(
        self, search: Search[_ReservationPlan], holder: Waiting, wall: float, wait: int
    ) -> None:
        self._task = SearchTask(search, holder.id)
        self._wait = wait
        self._begun_at = wall

    def _round(self, holder: Waiting, wall: float) -> tuple[float, float]:
        after_s = self._context.state.settings.reserve_after_s
        began = holder.at + after_s
        length_s = max(after_s, _SHORTEST_ROUND_S)
        while began + length_s <= wall:
            began += length_s
            length_s *= 2
        return began, began + length_s

    def _usable(self, holder: Waiting) -> Search[Mask]:
        filters = self._context.filters
        self._stamp = self._context.nodes.stamp
        shape = holder.terms.shape
        mask: Mask = (yield from filters.admitting(shape)) & (filters.room(shape, "empty") > 0)
        return mask & ~self._context.nodes.mask_of(self._nominations.by_node)

    def _plan_anew(
        self, holder: Waiting, began: float, most_nodes: int
    ) -> Search[_ReservationPlan]:
        context = self._context
        shape = holder.terms.shape
        usable = yield from self._usable(holder)
        size = max(most_nodes, 2 * shape.count)
        rows = next(lowest_first(usable, context.filters.shortfall(shape), size, size), [])
        nodes = [context.nodes.members[row].node for row in rows]
        claim, expected = yield from self._clear(holder, began, nodes)
        return _ReservationPlan(claim, expected, is_thorough=len(rows) == usable.sum())

    def _revise(self, holder: Waiting, began: float) -> Search[_ReservationPlan]:
        """Only a node that was freed can have become a better place than those that are held."""
        nodes = self._context.nodes
        plan = self._plan
        if plan.claim is not None:
            held = nodes.mask_of(plan.claim.counts)
            freed = nodes.numbers[node_index.FREED_AT] > self._stamp
            is_touched = (nodes.numbers[node_index.CHANGED_AT][held] > self._stamp).any()
            rivals = (yield from self._usable(holder)) & (held | freed)
            if not is_touched and held.sum() == rivals.sum() == len(plan.claim.counts):
                return plan
            claim, expected = yield from self._clear(holder, began, list(nodes.nodes(rivals)))
            if claim is not None and expected <= plan.expected:
                return _ReservationPlan(claim, expected, plan.is_thorough)
        return (yield from self._plan_anew(holder, began, _FIRST_NODES))

    def _clear(
        self, holder: Waiting, began: float, nodes: list[Node]
    ) -> Search[tuple[RoomClaim | None, float]]:
        """Take slots off these nodes in the order in which they should end, until it fits."""
        by_name = {node.name: node for node in nodes}
        clearing = Clearing(self._context.trials, holder.terms.shape, by_name.__getitem__)
        departures: list[tuple[float, int, int, Holding]] = []
        expected = -math.inf
        slots = None
        for node in nodes:
            with self._context.faults.contained("reserving a node", node.name):
                for (token, place), held in node.slots.items():
                    end = self._expected_end(held, began)
                    heapq.heappush(departures, (end, -token, place, held))
            self._context.budget.charge(3 * len(node.slots))
            if slots := (yield from clearing.consider(node.name)):
                break
        while departures and slots is None:
            expected, *_, held = heapq.heappop(departures)
            slots = yield from clearing.remove(held)
        if (slots := slots or (yield from clearing.slots())) is None:
            return None, math.inf
        return (yield from self._claim_of(holder, slots, clearing, by_name)), expected

    def _expected_end(self, held: Holding, began: float) -> float:
        state = self._context.state
        if held.key in state.vacating:
            return -math.inf
        lease = state.leases[held.request_id]
        if (end := lease.ends_by) is not None:
            return end
        return 2 * began - lease.at if lease.at < began else _AFTER_ALL_OTHERS + lease.at

    def _claim_of(
        self, holder: Waiting, slots: Slots, clearing: Clearing, nodes: dict[str, Node]
    ) -> Search[RoomClaim]:
        """It awaits only the slots that it cannot do without. The last to end are spared first."""
        trials = self._context.trials
        counts = counts_by_node(slots)
        awaited: dict[str, list[SlotKey]] = {}
        ends = []
        for name in (name for name in counts if name in clearing.gone):
            copy = trials.without(nodes[name], clearing.gone[name])
            sparing = Sparing(trials, {name: copy}, on_one_node(holder.terms.shape, counts[name]))
            for held in reversed(clearing.gone[name]):
                if not (yield from sparing.spare([held])):
                    awaited.setdefault(name, []).append(held.key)
                    lease = self._context.state.leases.get(held.request_id)
                    ends.append(lease and lease.ends_by)
        return RoomClaim(holder, slots, counts, awaited, max(filter(None, ends), default=None))
