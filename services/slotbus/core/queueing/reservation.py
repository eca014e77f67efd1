"""Keeping room for the oldest blocked request, so that smaller ones cannot pass it for ever.

The reservation is worked out from the state and the time alone, so a new leader finds it again.

It goes where the leases in the way are expected to end first. A lease with a time limit ends
then; any other is expected to run as long again as it had at the start of the present round. One
granted since then is not counted on at all, which keeps the reservation in place while a node
drains. Each round is twice as long as the one before, so one is eventually long enough for a node
to drain, and a lease that never ends soon looks worse than those on nodes that turn over.
"""

import heapq
import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from slotbus.core.queueing.amounts import Amounts, asked_per_slot, covers, free_on, over_limit
from slotbus.core.queueing.claims import Claim
from slotbus.core.queueing.fairness import Fairness
from slotbus.core.queueing.lanes import AT, KIND, NEVER_FITS, SEQ, TENANT, Mask, bare
from slotbus.core.queueing.outlook import Outlooks
from slotbus.core.queueing.promises import Promises
from slotbus.core.queueing.trials import (
    Clearing,
    counts_by_node,
    holding,
    needed_only,
    on_one_node,
)
from slotbus.core.state.leases import Lease, Waiting
from slotbus.core.state.node import Node, SlotKey
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slot, add_units
from slotbus.core.state.terms import Terms

_SHORTEST_ROUND_S = 1.0
_AFTER_ALL_OTHERS = 1e11
_MOST_TENANTS_PASSED = 32
_MOST_LANES_PASSED = 32
_MOST_NODES_REVISITED = 64

_Departure = tuple[float, int, int, str]  # when it is expected, -token, the slot's place, its node


class _Plan(NamedTuple):
    basis: tuple[object, ...]  # it is made anew when this changes
    claim: Claim | None
    expected: float


class Reservations:
    def __init__(
        self, state: PoolState, outlooks: Outlooks, fairness: Fairness, promises: Promises
    ) -> None:
        self.is_for_borrower = False  # whether the latest `holder` is over its quota
        self._state, self._outlooks = state, outlooks
        self._fairness, self._promises = fairness, promises
        self._changes = state.fleet.watch()
        self._layout = 0
        self._plan: _Plan | None = None
        self._chosen: tuple[tuple[object, ...], Waiting | None] = ((), None)
        self._quota_basis: tuple[object, ...] = ()
        self._quota_holders: dict[str | None, Waiting | None] = {}

    def holder(self, wall: float) -> Waiting | None:
        """The request that has the reservation or, under `fifo`, that all others wait behind."""
        state, survey = self._state, self._outlooks.survey
        if not state.queue or state.settings.queue_order == "greedy":
            return None
        survey.refresh()
        versions = (state.queue.version, state.tenants.version, self._promises.version)
        if self._chosen[0] != (basis := (wall, survey.layout, versions)):
            self._chosen = basis, self._choose(wall)
        return self._chosen[1]

    def quota_holder(self, terms: Terms, wall: float, request_id: str | None) -> Waiting | None:
        """The request of its own tenant to which this one must leave a part of the quota.

        Else a tenant's small requests could keep it at its limit, and starve its large one.
        """
        state, tenant, survey = self._state, terms.tenant, self._outlooks.survey
        if tenant not in state.tenants.limits or not state.queue.count(tenant):
            return None
        if state.settings.queue_order == "greedy":
            return None
        survey.refresh()
        versions = (state.queue.version, state.tenants.quota_version, self._promises.version)
        if self._quota_basis != (basis := (wall, survey.layout, state.last_ended, versions)):
            self._quota_basis, self._quota_holders = basis, {}
        if tenant not in self._quota_holders:
            self._quota_holders[tenant] = self._choose_within(tenant, wall)
        holder = self._quota_holders[tenant]
        if holder is None or holder.id == request_id or request_id in self._promises:
            return None
        return holder if terms.priority <= holder.terms.priority else None

    def left_beside(self, holder: Waiting | None, headroom: Amounts) -> Amounts:
        """What is left of a quota once `holder` has its part."""
        if holder is None:
            return headroom
        kept = self._outlooks.of(holder.terms.shape).least_taken
        return {name: left - kept.get(name, 0) for name, left in headroom.items()}

    def binds(self, holder: Waiting, terms: Terms, *, is_borrowing: bool) -> bool:
        """Whether a request must leave the holder's room alone."""
        theirs = holder.terms
        if is_borrowing != self.is_for_borrower:
            return is_borrowing
        if terms.priority != theirs.priority:
            return terms.priority < theirs.priority
        if self._state.settings.queue_order == "fifo" or terms.tenant == theirs.tenant:
            return True
        if self._fairness.share(terms.tenant) >= self._fairness.share(theirs.tenant):
            return True
        # A tenant that is owed more goes first, unless that could starve a larger request.
        return not _is_as_large(terms, theirs) and not self._fairness.has_had_a_turn(holder)

    def claim(self, holder: Waiting, wall: float) -> Claim | None:
        began, _ = self._round(holder, wall)
        self._outlooks.survey.refresh()
        basis = (holder.id, began, self._outlooks.survey.layout, self._promises.version)
        plan, changes = self._plan, self._changes
        if plan is not None and plan.basis == basis and not changes.touched:
            return plan.claim
        revised = self._revise(plan, holder, began) if plan and plan.basis == basis else None
        self._plan = revised or _Plan(basis, *self._make(holder, began, None))
        for seen in (changes.touched, changes.gained, changes.reshaped):
            seen.clear()
        return self._plan.claim

    def next_change(self, wall: float) -> float:
        """When time alone may move the reservation, or hand it to another request."""
        holder = self.holder(wall)
        ripe_at = self._state.queue.table.numbers(AT) + self._state.settings.reserve_after_s
        soonest = float(np.min(ripe_at, where=ripe_at > wall, initial=math.inf))
        return min(soonest, self._round(holder, wall)[1]) if holder else soonest

    def _choose(self, wall: float) -> Waiting | None:
        state = self._state
        is_fifo = state.settings.queue_order == "fifo"
        mask = ~self._never_fitting() if is_fifo else self._ripe(wall)
        self.is_for_borrower = False
        if not mask.any():
            return None
        found = self._next_in_turn(mask & self._fairness.lanes_within_quota(), wall)
        if found is None and not is_fifo and state.tenants.limits:
            self.is_for_borrower = True
            found = self._next_in_turn(mask & self._fairness.lanes_that_may_borrow(), wall)
        return found

    def _next_in_turn(self, mask: Mask, wall: float) -> Waiting | None:
        state, table = self._state, self._state.queue.table
        oldest = found = self._oldest(mask, wall)
        if oldest is None or state.settings.queue_order == "fifo" or len(table.tenants) == 1:
            return oldest
        # One tenant's backlog must not keep the reservation from all the others.
        for _ in range(_MOST_TENANTS_PASSED):
            if found is None or found.terms.priority < oldest.terms.priority:
                break
            if not self._fairness.has_had_a_turn(found):
                return found
            if lane := state.queue.lane_of(found.terms):
                mask &= ~table.sharing(TENANT, lane)
            found = self._oldest(mask, wall)
        return oldest

    def _choose_within(self, tenant: str | None, wall: float) -> Waiting | None:
        line, limit = self._state.queue, self._state.tenants.limits[tenant]
        mask = self._ripe(wall) & line.table.of_tenant(tenant)
        for _ in range(_MOST_LANES_PASSED):
            if (lane := line.table.first(mask)) is None:
                break
            outlook, head = self._outlooks.of(lane.terms.shape), line.head(lane)
            could_run = outlook.can_start and not over_limit(outlook.least_taken, limit)
            is_limited = not outlook.least_taken.keys().isdisjoint(limit)
            if could_run and is_limited and head.id not in self._promises:
                return head
            mask[lane.place] = False
        return None

    def _ripe(self, wall: float) -> Mask:
        """The lanes that something may be kept for. Where nothing ends, it would only idle."""
        state, table = self._state, self._state.queue.table
        mask = ~self._never_fitting() & (table.numbers(SEQ) < state.last_ended)
        return mask & (table.numbers(AT) + state.settings.reserve_after_s <= wall)

    def _never_fitting(self) -> Mask:
        table, survey = self._state.queue.table, self._outlooks.survey
        if self._layout != survey.layout:
            self._layout = survey.layout
            table.flags(NEVER_FITS)[:] = ~table.fitting(survey.largest)
        return table.flags(NEVER_FITS)

    def _oldest(self, mask: Mask, wall: float) -> Waiting | None:
        """Drops from `mask` the lanes that it passes over."""
        line = self._state.queue
        while lane := line.table.first(mask):
            outlook, head = self._outlooks.of(lane.terms.shape), line.head(lane)
            headroom = {} if self.is_for_borrower else self._fairness.headroom(lane.terms.tenant)
            if not outlook.can_start:
                line.table.flags(NEVER_FITS)[lane.place] = True
                if not self._outlooks.of(bare(lane.terms.shape)).can_start:
                    line.table.flags(NEVER_FITS)[:] |= (alike := line.table.sharing(KIND, lane))
                    mask &= ~alike
            elif head.id not in self._promises and not over_limit(outlook.least_taken, headroom):
                left = self.left_beside(self.quota_holder(head.terms, wall, head.id), headroom)
                if not over_limit(outlook.least_taken, left):
                    return head
                if self._state.settings.queue_order != "fifo":
                    # Its other lanes are younger still, and may be thousands.
                    mask &= ~line.table.of_tenant(head.terms.tenant)
            mask[lane.place] = False
        return None

    def _round(self, holder: Waiting, wall: float) -> tuple[float, float]:
        after_s = self._state.settings.reserve_after_s
        began, length_s = holder.at + after_s, max(after_s, _SHORTEST_ROUND_S)
        while began + length_s <= wall:
            began, length_s = began + length_s, 2 * length_s
        return began, began + length_s

    def _revise(self, plan: _Plan, holder: Waiting, began: float) -> _Plan | None:
        """Only a node that gained can have become a better place than those that are held."""
        gained = self._changes.gained
        if plan.claim is None or len(gained) > _MOST_NODES_REVISITED:
            return None
        held = [self._state.fleet.nodes[name] for name in plan.claim.counts]
        rivals = [node for node in gained if self._may_clear_by(node, holder, began, plan.expected)]
        if not rivals and not any(node in self._changes.touched for node in held):
            return plan
        claim, expected = self._make(holder, began, dict.fromkeys([*held, *rivals]))
        return _Plan(plan.basis, claim, expected) if claim and expected <= plan.expected else None

    def _may_clear_by(self, node: Node, holder: Waiting, began: float, deadline: float) -> bool:
        free = free_on(node)
        for when, minus_token, place, _ in _on(self._state, [node], began):
            if when > deadline:
                break
            add_units(free, node.slots[-minus_token, place].slot.profile, 1)
        return covers(free, asked_per_slot(holder.terms.shape))

    def _make(
        self, holder: Waiting, began: float, among: Collection[Node] | None
    ) -> tuple[Claim | None, float]:
        state, shape = self._state, holder.terms.shape
        nodes, outlook = state.fleet.nodes, self._outlooks.of(shape)

        def may_hold(name: str) -> bool:
            return outlook.is_usable(name) and not self._promises.on(name)

        clearing = Clearing(shape, state.settings, nodes.__getitem__)
        for node in outlook.roomy_nodes() if among is None else among:
            if may_hold(node.name):
                clearing.consider(node.name)
        slots, expected = clearing.slots(), -math.inf
        departures = _all_departures(state, began) if among is None else _on(state, among, began)
        for when, minus_token, place, name in departures if slots is None else ():
            if may_hold(name):
                expected = when
                if slots := clearing.remove(holding(state, nodes[name], (-minus_token, place))):
                    break
        slots = slots or clearing.slots()
        return self._claim_of(holder, slots, clearing) if slots else None, expected

    def _claim_of(self, holder: Waiting, slots: tuple[Slot, ...], clearing: Clearing) -> Claim:
        state, counts = self._state, counts_by_node(slots)
        awaited: dict[str, list[SlotKey]] = {}
        ends = []
        for name, count in counts.items():
            if gone := clearing.gone.get(name):
                part = on_one_node(holder.terms.shape, count)
                needed = needed_only(state.fleet.nodes[name], gone, part, state.settings)
                awaited[name] = [held.key for held in needed]
                live = (held for held in needed if held.key not in state.vacating)
                ends += [state.leases[held.request_id].ends_by for held in live]
        due = max((end for end in ends if end is not None), default=None)
        return Claim(holder, counts, awaited, due)


def _is_as_large(terms: Terms, other: Terms) -> bool:
    ours, theirs = terms.shape, other.shape
    if ours == theirs:
        return True
    asked, wanted = asked_per_slot(ours), asked_per_slot(theirs)
    return bool(wanted) and (
        ours.count >= theirs.count
        and (ours.gpu_memory or 0) >= (theirs.gpu_memory or 0)
        and all(asked.get(name, 0) >= units for name, units in wanted.items())
    )


def _expected_end(lease: Lease, began: float) -> float:
    if (lease.eviction or lease.terms.max_runtime_s) and (end := lease.ends_by) is not None:
        return end
    return 2 * began - lease.at if lease.at < began else _AFTER_ALL_OTHERS + lease.at


def _on(state: PoolState, nodes: Collection[Node], began: float) -> Iterator[_Departure]:
    def when(key: SlotKey, request_id: str) -> float:
        return (
            -math.inf if key in state.vacating else _expected_end(state.leases[request_id], began)
        )

    held = ((key, node.slots[key].request_id, node.name) for node in nodes for key in node.slots)
    yield from sorted((when(key, owner), -key[0], key[1], name) for key, owner, name in held)


def _all_departures(state: PoolState, began: float) -> Iterator[_Departure]:
    """In order, and lazily: leases are kept oldest first, so only the timed ones need sorting."""
    leases = state.leases.values()

    def departures(order: Iterator[Lease], keep: Callable[[Lease], bool]) -> Iterator[_Departure]:
        for lease in filter(keep, order):
            when = _expected_end(lease, began)
            for place, slot in enumerate(lease.slots):
                yield when, -lease.token, place, slot.node

    yield from sorted((-math.inf, -t, p, x.slot.node) for (t, p), x in state.vacating.items())
    limited = iter([x for x in leases if x.terms.max_runtime_s or x.eviction])
    timed = sorted(departures(limited, lambda x: x.ends_by is not None))
    earlier = departures(reversed(leases), lambda x: x.at < began and x.ends_by is None)
    yield from heapq.merge(timed, earlier) if timed else earlier
    yield from departures(iter(leases), lambda x: x.at >= began and x.ends_by is None)
