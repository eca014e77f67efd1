"""Who may be preempted for whom, and when to look for victims."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slotbus.core.queueing.admission import Admission
from slotbus.core.queueing.amounts import free_on, most_of, over_limit, taken_by
from slotbus.core.queueing.lanes import PRIORITY, SEARCH, SEARCH_AT, Lane
from slotbus.core.queueing.trials import Holding, counts_by_node
from slotbus.core.queueing.victims import VictimSearch
from slotbus.core.state.leases import Lease, Waiting
from slotbus.core.state.node import Node, SlotKey
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slot, add_units
from slotbus.core.state.terms import Terms

_SEARCH_AGAIN_S = 1.0
_MOST_MEMBERS_PASSED = 64


class Plan(NamedTuple):
    victims: tuple[Lease, ...]  # none if what is leaving anyway makes the room
    slots: tuple[Slot, ...]
    awaited: Mapping[str, Sequence[SlotKey]]


class Preemption:
    def __init__(self, state: PoolState, admission: Admission) -> None:
        self.wake = math.inf  # when a search that was put off is due
        self._state, self._admission = state, admission
        self._borrowers: list[str | None] = []

    def notice(self, touched: Collection[Node]) -> None:
        """Have the lanes search again that might find victims on these nodes."""
        state, table = self._state, self._state.queue.table
        preemptible, rooms = state.tenants.preemptible, []
        if not preemptible:
            return
        if (borrowers := state.tenants.borrowers()) != self._borrowers:
            self._borrowers = borrowers
            table.flags(SEARCH)[:] = True
        for node in touched if not table.flags(SEARCH).all() else ():
            room = free_on(node)
            for key, (_, request_id, slot, _) in node.slots.items():
                if request_id in preemptible or key in state.vacating:
                    add_units(room, slot.profile, 1)
            rooms.append(room)
        if rooms:
            table.flags(SEARCH)[:] |= table.fitting(most_of(rooms))

    def next_plan(self, wall: float) -> tuple[Waiting, Plan] | None:
        state, table, fairness = self._state, self._state.queue.table, self._admission.fairness
        self.wake = math.inf
        if not state.tenants.preemptible or state.settings.queue_order == "fifo":
            return None
        mask = table.flags(SEARCH).copy()
        if not self._borrowers:
            mask &= table.numbers(PRIORITY) > min(state.tenants.preemptible_priorities)
        if not mask.any():
            return None
        mask &= fairness.lanes_within_quota()
        is_due = table.numbers(SEARCH_AT) <= wall
        self.wake = float(np.min(table.numbers(SEARCH_AT), where=mask & ~is_due, initial=math.inf))
        mask &= is_due
        shares = fairness.lane_shares()
        while lane := table.first(mask, shares):
            if waiting := self._next_member(lane, wall):
                if plan := self.plan(waiting.terms, wall, waiting.id):
                    return waiting, plan
                table.numbers(SEARCH_AT)[lane.place] = wall + _SEARCH_AGAIN_S
            mask[lane.place] = table.flags(SEARCH)[lane.place] = False
        return None

    def plan(self, terms: Terms, wall: float, request_id: str | None) -> Plan | None:
        """What to preempt so that the request fits, within its quota. Changes nothing."""
        admission = self._admission
        outlook, headroom = admission.outlooks.of(terms.shape), admission.headroom(terms, None)
        elder = admission.reservations.quota_holder(terms, wall, request_id)
        headroom = admission.reservations.left_beside(elder, headroom)
        if not outlook.can_start or over_limit(outlook.least_taken, headroom):
            return None
        if not (candidates := self._candidates(terms, wall)):
            return None
        holder = admission.reservation_against(terms, wall, request_id)
        reserved = holder and admission.reservations.claim(holder, wall)

        @functools.cache
        def future(name: str) -> tuple[Node, list[Holding]] | None:
            if not outlook.is_usable(name) or (reserved and name in reserved.counts):
                return None
            return admission.promises.outlook_of(self._state.fleet.nodes[name], wall)

        def start(name: str) -> Node | None:
            return found[0] if (found := future(name)) else None

        def allows(victims: Sequence[Lease]) -> bool:
            return len(self._permitted(terms, victims[::-1], wall)) == len(victims)

        roomy = [*(node.name for node in outlook.roomy_nodes()), *self._nodes_being_left(wall)]
        roomy, settings = list(dict.fromkeys(roomy)), self._state.settings
        choice = VictimSearch(terms.shape, settings, candidates, start, allows).fewest(roomy)
        if choice is None and not allows(candidates):
            # The search may have run out of trials on sets that take more than was borrowed.
            fixed = self._permitted(terms, candidates, wall)
            choice = VictimSearch(terms.shape, settings, fixed, start, bool).fewest(roomy)
        if choice is None or over_limit(taken_by(choice.slots), headroom):
            return None
        awaited = {}
        for name in counts_by_node(choice.slots):
            awaited[name] = [held.key for held in (future(name) or (None, []))[1]]
            awaited[name] += _keys_on(name, choice.victims)
        is_of_use = any(awaited.values())
        return Plan(tuple(choice.victims), choice.slots, awaited) if is_of_use else None

    def can_outwait_grace(self, terms: Terms, asked_at: float, wall: float) -> bool:
        return asked_at + terms.wait_s > wall + self._state.settings.preemption_grace_s

    def _next_member(self, lane: Lane, wall: float) -> Waiting | None:
        line, promises = self._state.queue, self._admission.promises
        oldest = (each for each in lane.members if each not in promises.claims)
        newest = (each for each in reversed(lane.members) if each not in promises.claims)
        ids = (*itertools.islice(oldest, _MOST_MEMBERS_PASSED), *itertools.islice(newest, 1))
        members = map(line.__getitem__, ids)
        return next((w for w in members if self.can_outwait_grace(w.terms, w.at, wall)), None)

    def _candidates(self, terms: Terms, wall: float) -> list[Lease]:
        """The lowest priority first, and of those the youngest, which loses the least work."""
        state, borrowers = self._state, set(self._state.tenants.borrowers()) - {terms.tenant}
        leases = [
            lease
            for lease in map(state.leases.__getitem__, reversed(state.tenants.preemptible))
            if lease.terms.priority < terms.priority or lease.terms.tenant in borrowers
            if not self._admission.promises.is_leaving(lease, wall)
        ]
        return sorted(leases, key=lambda lease: lease.terms.priority)

    def _permitted(self, terms: Terms, leases: Sequence[Lease], wall: float) -> list[Lease]:
        """Drops the leases that would be reclaimed from a tenant that no longer borrows."""
        headrooms: dict[str | None, dict[str, int]] = {}
        permitted = []
        for lease in sorted(leases, key=lambda lease: lease.terms.priority >= terms.priority):
            tenant = lease.terms.tenant
            if tenant not in self._state.tenants.limits:
                permitted.append(lease)
                continue
            if tenant not in headrooms:
                headrooms[tenant] = self._headroom_later(tenant, wall)
            headroom, taken = headrooms[tenant], taken_by(lease.slots)
            is_borrowed = any(left < 0 and name in taken for name, left in headroom.items())
            if is_borrowed or lease.terms.priority < terms.priority:
                permitted.append(lease)
                for name in headroom:
                    headroom[name] += taken.get(name, 0)
        return permitted

    def _headroom_later(self, tenant: str | None, wall: float) -> dict[str, int]:
        """Once the leases that it has been told to give up are gone."""
        state = self._state
        warned = (x for x in self._warned(wall) if x.terms.tenant == tenant)
        slots = [held.slot for held in state.vacating.values() if held.terms.tenant == tenant]
        leaving = taken_by([*slots, *(slot for lease in warned for slot in lease.slots)])
        return {
            name: n + leaving.get(name, 0) for name, n in state.tenants.headroom(tenant).items()
        }

    def _warned(self, wall: float) -> Iterator[Lease]:
        leases = map(self._state.leases.__getitem__, self._state.tenants.warned)
        return (lease for lease in leases if self._admission.promises.is_leaving(lease, wall))

    def _nodes_being_left(self, wall: float) -> Iterator[str]:
        yield from (held.slot.node for held in self._state.vacating.values())
        yield from (slot.node for lease in self._warned(wall) for slot in lease.slots)


def _keys_on(name: str, leases: Sequence[Lease]) -> list[SlotKey]:
    return [(x.token, n) for x in leases for n, slot in enumerate(x.slots) if slot.node == name]
