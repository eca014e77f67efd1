"""The fewest leases whose ending makes a shape fit on some given nodes."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from slotbus.core.budget import Search
from slotbus.core.placement.gangs import fit_gang
from slotbus.core.placement.trials import Trials
from slotbus.core.queueing.clearing import Clearing, Sparing, on_one_node
from slotbus.core.state.leases import Lease
from slotbus.core.state.node import Holding, Node
from slotbus.core.state.slots import Slots, Units, covers, taken_by
from slotbus.core.state.terms import Shape

# Finding the smallest set is NP-hard. Beyond this many trials the greedy choice stands.
_MOST_TRIALS = 2000
_SLOTS_PER_TRIAL = 8


class Candidate(NamedTuple):
    lease: Lease
    holdings: list[Holding]  # those on the nodes that are searched


class Choice(NamedTuple):
    victims: Sequence[Candidate]
    slots: Slots


class VictimSearch:
    """`candidates` come in order of preference, which settles ties.

    `starts` has copies of the nodes as they will be if nobody more is preempted.
    `allows` says whether a set of candidates may be preempted together.
    """

    def __init__(
        self,
        trials: Trials,
        shape: Shape,
        starts: Mapping[str, Node],
        allows: Callable[[Sequence[Candidate]], bool],
    ) -> None:
        self._trials = trials
        self._shape = shape
        self._starts = starts
        self._allows = allows
        self._tried = 0
        self._by_node: dict[str, dict[int, Candidate]] = {}

    def fewest(self, candidates: Iterable[Candidate], to_beat: float) -> Search[Choice | None]:
        if slots := (yield from fit_gang(self._trials, self._starts.values(), self._shape)):
            return Choice((), slots)
        self._by_node = {}
        for candidate in candidates:
            for held in candidate.holdings:
                self._by_node.setdefault(held.slot.node, {})[candidate.lease.token] = candidate
            if self._trials.budget.charge(1 + len(candidate.holdings)):
                yield
        if self._shape.count > 1:
            return (yield from self._for_gang())
        best = None
        for name in self._by_node:
            if to_beat > 1 and (choice := (yield from self._on_node(name, self._shape, to_beat))):
                best = choice
                to_beat = len(choice.victims)
        return best

    def _on_node(self, name: str, shape: Shape, to_beat: float) -> Search[Choice | None]:
        free = self._starts[name].free()
        here = list(self._by_node[name].values())
        lacking = {r: u - free.get(r, 0) for r, u in shape.asked.items() if u > free.get(r, 0)}
        yields = {
            lease.token: taken_by(held.slot for held in holdings if held.slot.node == name)
            for lease, holdings in here
        }
        if self._trials.budget.charge(sum(6 + len(each.holdings) // 8 for each in here)):
            yield
        at_least = _least_needed(lacking, list(yields.values()))
        if at_least >= to_beat:
            return None

        def usefulness(candidate: Candidate) -> float:
            freed = yields[candidate.lease.token]
            return sum(min(1, freed.get(name, 0) / units) for name, units in lacking.items())

        def is_enough(victims: Sequence[Candidate]) -> bool:
            sums = {r: sum(yields[v.lease.token].get(r, 0) for v in victims) for r in lacking}
            return covers(sums, lacking)

        if (yield from self._fit([name], here, shape)) is None:
            return None
        greedy = yield from self._pruned([name], sorted(here, key=usefulness, reverse=True), shape)
        if greedy and len(greedy.victims) >= to_beat:
            greedy = None
        below = len(greedy.victims) if greedy else min(to_beat, len(here) + 1)
        sizes = range(int(at_least), int(below))
        return (yield from self._smallest([name], here, sizes, shape, is_enough)) or greedy

    def _for_gang(self) -> Search[Choice | None]:
        """Clears nodes in order of what one slot costs there, then spares whom it can."""
        shape = self._shape
        firsts = []
        for name in self._by_node:
            if choice := (yield from self._on_node(name, on_one_node(shape, 1), math.inf)):
                held = [held for victim in choice.victims for held in victim.holdings]
                freed = sum(covers(each.slot.profile.units, shape.asked) for each in held)
                self._trials.budget.charge(len(held))
                firsts.append((len(choice.victims) / max(1, freed), name, choice.victims))
        firsts.sort(key=lambda first: first[0])
        cheapest = (victim for _, _, victims in firsts for victim in victims)
        others = (each for _, name, _ in firsts for each in self._by_node[name].values())
        order = list({c.lease.token: c for c in itertools.chain(cheapest, others)}.values())
        if (found := (yield from self._first_enough(order))) is None:
            return None
        used = dict.fromkeys(slot.node for slot in found.slots)
        involved = [c for c in found.victims if any(h.slot.node in used for h in c.holdings)]
        greedy = yield from self._pruned(list(used), involved, shape)
        sizes = range(1, len(greedy.victims) if greedy else len(order) + 1)
        self._tried = 0
        cost = len(self._starts) + shape.count // _SLOTS_PER_TRIAL
        smallest = yield from self._smallest(list(self._starts), order, sizes, shape, cost=cost)
        return smallest or greedy

    def _first_enough(self, order: Sequence[Candidate]) -> Search[Choice | None]:
        clearing = Clearing(self._trials, self._shape, self._starts.__getitem__)
        for name in self._starts:
            yield from clearing.consider(name)
        for count, candidate in enumerate(order, 1):
            for held in candidate.holdings:
                if slots := (yield from clearing.remove(held)):
                    return Choice(order[:count], slots)
        slots = yield from clearing.slots()
        return Choice(order, slots) if slots else None

    def _pruned(
        self, names: Sequence[str], candidates: Sequence[Candidate], shape: Shape
    ) -> Search[Choice | None]:
        """Spares each lease that the rest make up for, the last first."""
        copies = yield from self._cleared(names, candidates)
        sparing = Sparing(self._trials, copies, shape)
        victims = []
        for candidate in reversed(candidates):
            if not (yield from sparing.spare(candidate.holdings)):
                victims.append(candidate)
        slots = yield from fit_gang(self._trials, copies.values(), shape)
        return Choice(victims[::-1], slots) if slots and self._allows(victims[::-1]) else None

    def _smallest(
        self,
        names: Sequence[str],
        candidates: Sequence[Candidate],
        sizes: range,
        shape: Shape,
        is_enough: Callable[[Sequence[Candidate]], bool] = bool,
        cost: int = 1,
    ) -> Search[Choice | None]:
        for victims in (v for size in sizes for v in itertools.combinations(candidates, size)):
            self._tried += cost
            if self._tried > _MOST_TRIALS:
                return None
            if self._trials.budget.charge(4 + len(victims)):
                yield
            is_worth_trying = is_enough(victims) and self._allows(victims)
            if is_worth_trying and (slots := (yield from self._fit(names, victims, shape))):
                return Choice(victims, slots)
        return None

    def _fit(
        self, names: Sequence[str], victims: Sequence[Candidate], shape: Shape
    ) -> Search[Slots | None]:
        copies = yield from self._cleared(names, victims)
        return (yield from fit_gang(self._trials, copies.values(), shape))

    def _cleared(
        self, names: Sequence[str], victims: Sequence[Candidate]
    ) -> Search[dict[str, Node]]:
        copies = {}
        for name in names:
            copies[name] = self._trials.without(self._starts[name])
            if self._trials.budget.is_spent:
                yield
        for victim in victims:
            for held in victim.holdings:
                if held.slot.node in copies:
                    self._trials.book(copies[held.slot.node], held, -1)
            if self._trials.budget.charge(1 + len(victim.holdings) // 8):
                yield
        return copies


def _least_needed(lacking: Units, yields: Sequence[Units]) -> float:
    """No smaller number of leases frees enough of every resource."""
    least = 1.0
    for name, units in lacking.items():
        sums = itertools.accumulate(sorted((y.get(name, 0) for y in yields), reverse=True))
        least = max(least, next((n for n, total in enumerate(sums, 1) if total >= units), math.inf))
    return least
