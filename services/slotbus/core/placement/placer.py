"""Chooses where a shape goes: the policy ranks vacancies, and the matcher has the last word."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator

from slotbus.core.placement.attributes import NODE
from slotbus.core.placement.census import Census, Member
from slotbus.core.placement.gangs import fit_gang
from slotbus.core.placement.matcher import match, profile_on, shortage
from slotbus.core.placement.mix import Mix
from slotbus.core.placement.policies import make_policy
from slotbus.core.placement.policy import Lesson
from slotbus.core.placement.ranking import Entry, Ranking, ask_on, score
from slotbus.core.placement.vacancies import Vacancy, ask_of
from slotbus.core.state.node import Node
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slot
from slotbus.core.state.terms import Shape

_MOST_RANKED_SHAPES = 1024
_MOST_ENTRIES = 250_000
_TRIM_EVERY = 64
_MOST_REFUSED = 50_000

Slots = tuple[Slot, ...]


class Placer:
    """Do not ask it while a node has a trial booking: it would remember what it saw."""

    def __init__(self, state: PoolState) -> None:
        self._state, self._settings = state, state.settings
        self._census = Census(state.fleet)
        self._generation = self._census.generation
        self._mix = Mix()
        self._policy = make_policy(state.settings.policy)
        self._is_lesson_due = False
        self._rankings: OrderedDict[Shape, list[Ranking]] = OrderedDict()  # the latest used last
        self._refused: set[Shape] = set()  # since a node last gained
        self._until_trim = _TRIM_EVERY

    def observe(self, shape: Shape) -> None:
        """Learn from a request that has arrived."""
        if self._mix.add(shape):
            self._is_lesson_due = True

    def place(
        self, shape: Shape, *, avoid: Collection[Node] = (), among: Collection[Node] | None = None
    ) -> Slots | None:
        """All the slots of `shape` on open nodes, or None. Changes nothing."""
        changes = self._census.changes
        if self._state.settings is not self._settings:
            self._follow_settings()
        if changes.gained:
            self._refused.clear()
        elif shape in self._refused:
            return None
        if changes.touched:
            self._census.update()
        if self._is_lesson_due:
            self._learn()
        if among is not None:
            return self._place_among(shape, among, avoid)
        if (shape.node or shape.constraints) and (named := self._named_nodes(shape)) is not None:
            slots = self._place_among(shape, named, avoid)
        elif shape.count == 1 and shape.pack_by is None and shape.spread_by is None:
            slots = self._place_one(shape, avoid)
        elif shape.pack_by is None:
            slots = self._place_gang(shape, avoid)
        else:
            slots = self._place_packed(shape, shape.pack_by, avoid)
        if slots is None and not avoid:
            if len(self._refused) >= _MOST_REFUSED:
                self._refused.clear()
            self._refused.add(shape)
        return slots

    def _follow_settings(self) -> None:
        settings = self._state.settings
        if settings.policy != self._settings.policy:
            self._policy = make_policy(settings.policy)
            self._census.clear_memos()
            self._is_lesson_due = True
        self._settings = settings
        self._rankings.clear()
        self._refused.clear()

    def _learn(self) -> None:
        self._is_lesson_due = False
        lesson = Lesson(self._mix.weights, self._census.vacancies(), self._census.turnover())
        if self._policy.learn(lesson):
            self._census.clear_memos()
            self._rankings.clear()

    def _named_nodes(self, shape: Shape) -> list[Node] | None:
        lists = (c.values for c in shape.constraints if (c.name, c.relation) == (NODE, "="))
        names = (shape.node,) if shape.node else next(lists, None)
        nodes = self._state.fleet.nodes
        return None if names is None else [nodes[name] for name in names if name in nodes]

    def _place_one(self, shape: Shape, avoid: Collection[Node]) -> Slots | None:
        for ranking in self._rankings_of(shape):
            slot, passed = None, []
            while slot is None and (entry := ranking.best(self._census)):
                slot, was_avoided = self._fit_in(entry[4], entry[3], shape, avoid)
                if slot is None:
                    ranking.drop()
                    passed += [entry] * was_avoided
            if passed:
                ranking.restore(passed)
            if slot is not None:
                return (slot,)
        return None

    def _fit_in(
        self, vacancy: Vacancy, room: int, shape: Shape, avoid: Collection[Node]
    ) -> tuple[Slot | None, bool]:
        """A slot on the first of its nodes that takes one, and whether any had to be avoided."""
        was_avoided = False
        for place in reversed(vacancy.places):
            member = self._census.by_place[-place]
            if member.node in avoid:
                was_avoided = True
            elif isinstance(slot := match(member.node, shape, self._settings, room), Slot):
                return slot, was_avoided
            elif _is_short(member, shape):
                return None, False
        return None, was_avoided

    def _place_gang(self, shape: Shape, avoid: Collection[Node]) -> Slots | None:
        rankings = self._rankings_of(shape)
        if not self._may_hold_gang(shape):
            return None
        passed: list[list[Entry]] = [[] for _ in rankings]

        def best_first() -> Iterator[Node]:
            for ranking, entries in zip(rankings, passed, strict=True):
                for vacancy in ranking.in_order(self._census, entries):
                    members = (self._census.by_place[-p] for p in reversed(vacancy.places))
                    yield from (member.node for member in members if member.node not in avoid)

        try:
            return fit_gang(best_first(), shape, self._settings)
        finally:
            for ranking, entries in zip(rankings, passed, strict=True):
                ranking.restore(entries)

    def _may_hold_gang(self, shape: Shape) -> bool:
        """Counting is far cheaper than booking all but the last slot for a trial."""
        least, missing = ask_of(shape), shape.count
        for vacancy in self._census.with_free_gpu if least.gpu else self._census.vacancies():
            if vacancy.holds(least) and vacancy.kind.admits(shape, self._settings):
                missing -= (vacancy.copies(least) or missing) * len(vacancy.places)
                if missing <= 0:
                    return True
        return False

    def _place_packed(self, shape: Shape, name: str, avoid: Collection[Node]) -> Slots | None:
        """Try the groups that may hold the gang, the one with the least room to spare first."""
        self._tell_apart(shape)
        least = ask_of(shape)
        room: dict[str, int] = {}
        groups: dict[str, list[Member]] = {}
        for vacancy in self._census.vacancies():
            if vacancy.holds(least) and vacancy.kind.admits(shape, self._settings):
                copies = vacancy.copies(least) or shape.count
                for place in vacancy.places if name != NODE or copies >= shape.count else ():
                    member = self._census.by_place[-place]
                    for value in member.values(name) if member.node not in avoid else ():
                        room[value] = room.get(value, 0) + copies
                        groups.setdefault(value, []).append(member)

        def fitness(value: str) -> tuple[bool, int, int]:
            first = min(groups[value], key=lambda member: (member.kind.gpus, member.place))
            return first.kind.gpus > 0, room[value], first.place

        for value in sorted((value for value in room if room[value] >= shape.count), key=fitness):
            nodes = [node for node, _ in self._ranked(shape, groups[value])]
            if slots := fit_gang(nodes, shape, self._settings):
                return slots
        return None

    def _place_among(
        self, shape: Shape, among: Collection[Node], avoid: Collection[Node]
    ) -> Slots | None:
        members = self._census.members
        ranked = self._ranked(shape, [members[n] for n in among if n in members and n not in avoid])
        if shape.count > 1 or shape.pack_by or shape.spread_by:
            return fit_gang([node for node, _ in ranked], shape, self._settings)
        for node, room in ranked:
            if isinstance(slot := match(node, shape, self._settings, room), Slot):
                return (slot,)
        return None

    def _ranked(self, shape: Shape, members: Iterable[Member]) -> list[tuple[Node, int]]:
        """Those that may hold a slot, best first, each with the room that a share goes on."""
        self._tell_apart(shape)
        least, scored = ask_of(shape), []
        for member in members:
            vacancy, kind = member.vacancy, member.kind
            if vacancy and vacancy.holds(least):
                ask = ask_on(kind, shape, least, self._settings)
                if ask is not None and vacancy.holds(ask):
                    cost, room = score(self._policy, vacancy, ask, shape.role)
                    scored.append((kind.gpus > 0, cost, member.place, room, member.node))
        scored.sort(key=lambda entry: entry[:3])
        return [(node, room) for *_, room, node in scored]

    def _rankings_of(self, shape: Shape) -> list[Ranking]:
        """In order of preference: work without GPUs tries the machines without them first."""
        census, rankings = self._census, self._rankings
        self._until_trim -= 1
        if not self._until_trim:
            self._trim()
        if self._generation == census.generation and (found := rankings.get(shape)):
            rankings.move_to_end(shape)
            return found
        self._tell_apart(shape)
        shelves = [census.without_gpus, census.with_gpus]
        if ask_of(shape).gpu:
            shelves = [census.with_free_gpu]
        found = rankings[shape] = [Ranking(shape, s, self._policy, self._settings) for s in shelves]
        return found

    def _tell_apart(self, shape: Shape) -> None:
        for constraint in shape.constraints:
            self._census.tell_apart(constraint.name)
        if self._generation != self._census.generation:
            self._generation = self._census.generation
            self._rankings.clear()

    def _trim(self) -> None:
        """Forget the rankings that were used longest ago, to bound the memory of them all."""
        self._until_trim = _TRIM_EVERY
        entries = sum([len(ranking) for found in self._rankings.values() for ranking in found])
        while entries > _MOST_ENTRIES or len(self._rankings) > _MOST_RANKED_SHAPES:
            entries -= sum(map(len, self._rankings.popitem(last=False)[1]))


def _is_short(member: Member, shape: Shape) -> bool:
    """Whether it lacks an amount, as all the nodes of its vacancy then do."""
    units = profile_on(member.machine, shape).units
    return shortage(member.node, member.machine, units, shape.role) is not None
