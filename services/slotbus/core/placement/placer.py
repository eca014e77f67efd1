"""Chooses where a shape goes: filters rule nodes out, the policy ranks, the matcher decides."""

import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator

import numpy as np

from slotbus.core.budget import Search
from slotbus.core.placement import node_index as columns
from slotbus.core.placement.columns import Mask
from slotbus.core.placement.filters import Filters, lowest_first
from slotbus.core.placement.gangs import fit_gang
from slotbus.core.placement.mix import Mix
from slotbus.core.placement.node_index import NodeIndex, Shelf
from slotbus.core.placement.policies import make_policy
from slotbus.core.placement.policy import Lesson
from slotbus.core.placement.ranking import LONGEST_STEP, Ranking, Scorer
from slotbus.core.placement.trials import Trials
from slotbus.core.placement.vacancies import Vacancy, ask_of, is_known_to_kinds
from slotbus.core.state.node import Node
from slotbus.core.state.slots import Slots
from slotbus.core.state.terms import Shape
from slotbus.resources import GPU

_MOST_RANKED_SHAPES = 1024
_MOST_ENTRIES = 250_000
_TRIM_EVERY = 64
_MOST_REFUSED = 50_000
# A shelf that is shorter than this costs less to read through than to filter.
_SHORT_SHELF = 200
# Where no ranking is kept, this many of the nodes that changed last are ranked first.
_FIRST_BATCH = 128
_LARGEST_BATCH = 512
_MOST_VACANCIES_TAUGHT = 1500
_LEARNING = 10_000
_NODE = operator.itemgetter(0)


class Placer:
    def __init__(self, index: NodeIndex, filters: Filters, trials: Trials) -> None:
        self._index = index
        self._filters = filters
        self._trials = trials
        self._settings = trials.state.settings
        self._mix = Mix()
        self._policy = make_policy(self._settings.policy)
        self._is_lesson_due = False
        self._rankings: OrderedDict[Shape, list[tuple[Ranking, Shelf]]] = OrderedDict()
        self._until_trim = _TRIM_EVERY
        self._refused: set[Shape] = set()  # these fitted nowhere, when `_refused_at` was true
        self._refused_at = 0

    def follow_settings(self) -> None:
        settings = self._trials.state.settings
        is_other_policy = settings.policy != self._settings.policy
        self._settings = settings
        self._rankings.clear()
        self._refused.clear()
        if is_other_policy:
            self._policy = make_policy(settings.policy)
            self._forget_costs()
            self._learn()

    def observe(self, shape: Shape) -> None:
        """Learn from a request that has arrived. While it has no chance, that can wait."""
        self._is_lesson_due |= self._mix.add(shape)
        if self._is_lesson_due and not self._is_refused(shape):
            self._learn()

    def observe_all(self, shapes: Iterable[Shape]) -> None:
        """Learn once, from all of these."""
        for shape in shapes:
            self._mix.add(shape)
        self._learn()

    def place(self, shape: Shape, among: Mask | None = None) -> Search[Slots | None]:
        """All the slots of `shape` on open nodes, or None."""
        if self._is_refused(shape):
            return None
        if among is not None:
            return (yield from self._search(shape, among))
        freed_at = self._index.freed_at
        if shape.is_gang or (shape.constraints and not self._is_known(shape)) or shape.node:
            slots = yield from self._search(shape, None)
        else:
            slots = yield from self._place_by_ranking(shape)
        if slots is None:
            if self._refused_at != freed_at or len(self._refused) >= _MOST_REFUSED:
                self._refused.clear()
            # If a node was freed during the search, this is out of date at once.
            self._refused_at = freed_at
            self._refused.add(shape)
        return slots

    def _is_refused(self, shape: Shape) -> bool:
        return self._refused_at == self._index.freed_at and shape in self._refused

    def _is_known(self, shape: Shape) -> bool:
        return all(is_known_to_kinds(c.name, self._index.told_apart) for c in shape.constraints)

    def _learn(self) -> None:
        self._is_lesson_due = False
        vacancies = list(self._index.vacancies())
        sample = vacancies[:: 1 + len(vacancies) // _MOST_VACANCIES_TAUGHT]
        self._trials.budget.charge(_LEARNING)
        if self._policy.learn(Lesson(self._mix.weights, sample, self._index.turnover())):
            self._forget_costs()

    def _forget_costs(self) -> None:
        self._rankings.clear()
        for vacancy in self._index.vacancies():
            vacancy.memo = vacancy.kind.memo = None

    def _place_by_ranking(self, shape: Shape) -> Search[Slots | None]:
        index = self._index
        for ranking, shelf in self._rankings_of(shape):
            if ranking.is_worn_out():
                stamp = index.stamp
                ranking.start_over((yield from self._candidates(shape, shelf)), stamp)
            while (entry := ranking.best(index.stamp)) is None and ranking.unscored:
                if self._trials.budget.is_spent:
                    yield
            if entry is not None:
                slot = yield from self._trials.match(index.members[entry[1]].node, shape, entry[3])
                # A vacancy says nothing of ports, roles or which cards are free.
                return (slot,) if slot else (yield from self._search(shape, None))
        return None

    def _candidates(self, shape: Shape, shelf: Shelf) -> Search[list[Vacancy]]:
        """The shelf, in its order, less what is cheap to rule out."""
        if len(shelf) > _SHORT_SHELF:
            mask = (yield from self._filters.admitting(shape)) & (self._filters.room(shape) > 0)
            if np.count_nonzero(mask) * 8 < len(shelf):
                found = [self._index.members[row].vacancy for row in np.flatnonzero(mask).tolist()]
                on_shelf = {vacancy for vacancy in found if vacancy in shelf}
                self._trials.budget.charge(len(on_shelf))
                return sorted(filter(None, on_shelf), key=lambda vacancy: vacancy.stamp)
        self._trials.budget.charge(len(shelf) // 100)
        return list(shelf)

    def _search(self, shape: Shape, among: Mask | None) -> Search[Slots | None]:
        """Of groups to pack into, the one with the least room to spare is tried first."""
        mask = yield from self._filters.admitting(shape)
        room = self._filters.room(shape) * (mask if among is None else mask & among)
        has_gpus = self._index.amounts(columns.TOTAL, GPU) > 0
        # Each node with GPUs counts for more than any room, so work without them keeps off those.
        costs = room if ask_of(shape).gpu else room * (1 + has_gpus * float(shape.count))
        for group in (yield from self._filters.groups(shape, room, costs)):
            if self._index.charge(20):
                yield
            ranked = self._ranked(shape, group, has_gpus)
            if shape.is_gang:
                if slots := (yield from fit_gang(self._trials, map(_NODE, ranked), shape)):
                    return slots
                continue
            for node, card_room in ranked:
                if slot := (yield from self._trials.match(node, shape, card_room)):
                    return (slot,)
        return None

    def _ranked(self, shape: Shape, mask: Mask, has_gpus: Mask) -> Iterator[tuple[Node, int]]:
        """Each batch best first, with the room that a share goes on; those without GPUs before."""
        index = self._index
        scorer = Scorer(shape, self._policy, self._settings, self._trials.budget)
        scores: dict[Vacancy, tuple[float, int]] = {}
        keys = has_gpus * (index.stamp + 1.0) - index.numbers[columns.CHANGED_AT]
        budget = self._trials.budget
        for rows in lowest_first(mask, keys, _FIRST_BATCH, _LARGEST_BATCH):
            budget.charge(len(rows) + index.size // 100)
            unscored = rows[::-1]
            while unscored:
                batch = []
                # The reader can pause only between nodes, so a costly batch is cut short.
                stop_at = budget.spent + LONGEST_STEP
                while unscored and budget.spent <= stop_at:
                    member = index.members[row := unscored.pop()]
                    if (vacancy := member.vacancy) is not None:
                        if vacancy not in scores:
                            scores[vacancy] = scorer.score(vacancy) or (np.inf, 0)
                        cost, card_room = scores[vacancy]
                        batch.append((member.kind.gpus > 0, cost, row, card_room, member.node))
                yield from [(node, card_room) for *_, card_room, node in sorted(batch)]

    def _rankings_of(self, shape: Shape) -> list[tuple[Ranking, Shelf]]:
        """In order of preference: work without GPUs tries the machines without them first."""
        self._until_trim -= 1
        if not self._until_trim:
            self._trim()
        if found := self._rankings.get(shape):
            self._rankings.move_to_end(shape)
            return found
        index = self._index
        scorer = Scorer(shape, self._policy, self._settings, self._trials.budget)
        shelves = (
            [index.with_free_gpu] if scorer.least.gpu else [index.without_gpus, index.with_gpus]
        )
        found = self._rankings[shape] = [(Ranking(scorer, shelf), shelf) for shelf in shelves]
        return found

    def _trim(self) -> None:
        """Forget the rankings that were used longest ago, to bound the memory of them all."""
        self._until_trim = _TRIM_EVERY
        entries = sum([len(ranking) for found in self._rankings.values() for ranking, _ in found])
        while entries > _MOST_ENTRIES or len(self._rankings) > _MOST_RANKED_SHAPES:
            entries -= sum(len(ranking) for ranking, _ in self._rankings.popitem(last=False)[1])
