"""The fewest leases whose ending makes a shape fit."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slotbus.core.placement.gangs import fit_gang
from slotbus.core.queueing.amounts import Amounts, asked_per_slot, covers, free_on, taken_by
from slotbus.core.queueing.trials import Clearing, Holding, Sparing, on_one_node, without
from slotbus.core.state.leases import Lease
from slotbus.core.state.node import Node
from slotbus.core.state.slots import Slot
from slotbus.core.state.terms import Shape
from slotbus.messages import PoolSettings

# Finding the smallest set is NP-hard. Beyond this many trials the greedy choice stands.
_MOST_TRIALS = 2000
_SLOTS_PER_TRIAL = 8


class Choice(NamedTuple):
    victims: Sequence[Lease]
    slots: tuple[Slot, ...]


class VictimSearch:
    """`candidates` come in order of preference, which settles ties.

    `start` gives a node as it will be if nobody more is preempted, or None if it is of no use.
    `allows` says whether a set of candidates may be preempted together.
    """

    def __init__(
        self,
        shape: Shape,
        settings: PoolSettings,
        candidates: Sequence[Lease],
        start: Callable[[str], Node | None],
        allows: Callable[[Sequence[Lease]], bool],
    ) -> None:
        self._shape, self._settings = shape, settings
        self._start, self._allows = start, allows
        self._asked = asked_per_slot(shape)
        self._trials = 0
        self._by_node: dict[str, dict[int, Lease]] = {}
        for lease in candidates:
            for slot in lease.slots:
                self._by_node.setdefault(slot.node, {})[lease.token] = lease

    def fewest(self, roomy: Sequence[str]) -> Choice | None:
        """`roomy` names the nodes that may have room for a slot with no victim at all."""
        if slots := self._fit(roomy, (), self._shape):
            return Choice((), slots)
        if self._shape.count > 1:
            return self._for_gang(roomy)
        best: Choice | None = None
        for name in self._by_node:
            best = self._on_node(name, self._shape, len(best.victims) if best else math.inf) or best
            if best and len(best.victims) == 1:
                break
        return best

    def _on_node(self, name: str, shape: Shape, to_beat: float) -> Choice | None:
        if (node := self._start(name)) is None:
            return None
        free, leases = free_on(node), list(self._by_node[name].values())
        lacking = {r: u - free.get(r, 0) for r, u in self._asked.items() if u > free.get(r, 0)}
        yields = {x.token: taken_by(s for s in x.slots if s.node == name) for x in leases}
        at_least = _least_needed(lacking, list(yields.values()))
        if at_least >= to_beat or self._fit([name], leases, shape) is None:
            return None

        def usefulness(lease: Lease) -> float:
            return sum(min(1, yields[lease.token].get(r, 0) / u) for r, u in lacking.items())

        def is_enough(victims: Sequence[Lease]) -> bool:
            freed: dict[str, int] = {}
            for victim in victims:
                for resource in lacking:
                    freed[resource] = freed.get(resource, 0) + yields[victim.token].get(resource, 0)
            return covers(freed, lacking)

        greedy = self._pruned([name], sorted(leases, key=usefulness, reverse=True), shape)
        if greedy and len(greedy.victims) >= to_beat:
            greedy = None
        below = len(greedy.victims) if greedy else min(to_beat, len(leases) + 1)
        sizes = range(int(at_least), int(below))
        return self._smallest([name], leases, sizes, shape, is_enough) or greedy

    def _for_gang(self, roomy: Sequence[str]) -> Choice | None:
        """Clears nodes in order of what one slot costs there, then spares whom it can."""
        one_slot, firsts = on_one_node(self._shape, 1), []
        for name in self._by_node:
            if choice := self._on_node(name, one_slot, math.inf):
                freed = sum(self._slots_freed(lease) for lease in choice.victims)
                firsts.append((len(choice.victims) / max(1, freed), name, choice.victims))
        firsts.sort(key=lambda first: first[0])
        cheapest = (lease for _, _, victims in firsts for lease in victims)
        others = (lease for _, name, _ in firsts for lease in self._by_node[name].values())
        order = list({lease.token: lease for lease in itertools.chain(cheapest, others)}.values())
        names = list(dict.fromkeys([*roomy, *(name for _, name, _ in firsts)]))
        if (found := self._first_enough(names, order)) is None:
            return None
        used = dict.fromkeys(slot.node for slot in found.slots)
        involved = [x for x in found.victims if any(slot.node in used for slot in x.slots)]
        greedy = self._pruned(list(used), involved, self._shape)
        sizes = range(1, len(greedy.victims) if greedy else len(order) + 1)
        self._trials = 0
        cost = len(names) + self._shape.count // _SLOTS_PER_TRIAL
        return self._smallest(names, order, sizes, self._shape, cost=cost) or greedy

    def _slots_freed(self, lease: Lease) -> int:
        return sum(covers(slot.profile.units, self._asked) for slot in lease.slots)

    def _first_enough(self, names: Sequence[str], order: Sequence[Lease]) -> Choice | None:
        starts = {name: node for name in names if (node := self._start(name))}
        clearing = Clearing(self._shape, self._settings, starts.__getitem__)
        for name in starts:
            clearing.consider(name)
        for count, lease in enumerate(order, 1):
            for held in _holdings(lease):
                if held.slot.node in starts and (slots := clearing.remove(held)):
                    return Choice(order[:count], slots)
        slots = clearing.slots()
        return Choice(order, slots) if slots else None

    def _pruned(self, names: Sequence[str], leases: Sequence[Lease], shape: Shape) -> Choice | None:
        """Spares each lease that the rest make up for, the last first."""
        twins = self._twins(names, leases)
        sparing = Sparing(twins, shape, self._settings)
        victims = [lease for lease in reversed(leases) if not sparing.spare(_holdings(lease))]
        slots = fit_gang(twins.values(), shape, self._settings)
        return Choice(victims[::-1], slots) if slots and self._allows(victims) else None

    def _smallest(
        self,
        names: Sequence[str],
        leases: Sequence[Lease],
        sizes: range,
        shape: Shape,
        is_enough: Callable[[Sequence[Lease]], bool] = bool,
        cost: int = 1,
    ) -> Choice | None:
        for size in sizes:
            for victims in itertools.combinations(leases, size):
                self._trials += cost
                if self._trials > _MOST_TRIALS:
                    return None
                is_worth_trying = is_enough(victims) and self._allows(victims)
                if is_worth_trying and (slots := self._fit(names, victims, shape)):
                    return Choice(victims, slots)
        return None

    def _fit(
        self, names: Sequence[str], victims: Sequence[Lease], shape: Shape
    ) -> tuple[Slot, ...] | None:
        return fit_gang(self._twins(names, victims).values(), shape, self._settings)

    def _twins(self, names: Sequence[str], victims: Sequence[Lease]) -> dict[str, Node]:
        twins = {name: without(node) for name in names if (node := self._start(name))}
        for victim in victims:
            for slot in victim.slots:
                if slot.node in twins:
                    twins[slot.node].book(slot, victim.terms.shape.role, -1)
        return twins


def _holdings(lease: Lease) -> list[Holding]:
    role = lease.terms.shape.role
    return [Holding((lease.token, n), lease.id, slot, role) for n, slot in enumerate(lease.slots)]


def _least_needed(lacking: Amounts, yields: Sequence[Amounts]) -> float:
    """No smaller number of leases frees enough of every resource."""
    least = 1.0
    for name, units in lacking.items():
        sums = itertools.accumulate(sorted((y.get(name, 0) for y in yields), reverse=True))
        least = max(least, next((n for n, total in enumerate(sums, 1) if total >= units), math.inf))
    return least
