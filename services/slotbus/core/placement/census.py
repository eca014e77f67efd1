"""The open nodes, grouped by what is free on them and kept up to date from the fleet's changes."""

import bisect
from collections.abc import Collection, Hashable

from slotbus.core.placement.attributes import node_values
from slotbus.core.placement.cards import room_on
from slotbus.core.placement.vacancies import Kind, Vacancy, VacancyKey, is_identity
from slotbus.core.state.fleet import Fleet
from slotbus.core.state.machine import Card, Machine
from slotbus.core.state.node import Node
from slotbus.messages.limits import MAX_DEVICES_PER_NODE
from slotbus.resources import GPU, UNIT

Shelf = dict[Vacancy, None]
"""Vacancies in the order in which a node last joined them."""

_RANKED = ("cpu", "memory", GPU)
_MOST_VALUES = 8


class Member:
    """One open node, with all that changes only when its machine or cordons do."""

    __slots__ = (
        "_cards",
        "_cpu",
        "_default_slot",
        "_memory",
        "_others",
        "_values",
        "kind",
        "machine",
        "node",
        "place",
        "vacancy",
    )

    def __init__(self, node: Node, machine: Machine, place: int, kind: Kind) -> None:
        self.node, self.machine, self.place = node, machine, place
        self.kind = kind
        self.vacancy: Vacancy | None = None
        total = machine.total.units
        self._cpu, self._memory = total.get("cpu", 0), total.get("memory", 0)
        self._others = tuple([(n, units) for n, units in total.items() if n not in _RANKED])
        self._default_slot = frozenset(machine.default_slot.units.items())
        self._values: dict[str, list[str]] | None = None
        self._cards: dict[str, int] | None = None  # what each offers when no lease is on it
        if (cards := machine.cards.get(GPU)) and not any(card.capacity for card in cards):
            idle = Node(node.name)
            idle.excluded = node.excluded
            self._cards = {card.id: room_on(idle, card)[0] for card in cards}

    def key(self) -> VacancyKey:
        """Nodes with one key are short of the same amounts, though their cards may differ."""
        node = self.node
        used = node.used
        gpu = self.kind.gpus - used.get(GPU, 0)
        if self._cards is None:
            whole, part = divmod(max(0, gpu), UNIT)
            rooms = [part, *[UNIT] * min(whole, MAX_DEVICES_PER_NODE)]
        else:
            use = node.device_use
            rooms = [r - use[i][0] if i in use else r for i, r in self._cards.items()]
            rooms.sort()
        rest: tuple[Hashable, ...] = (gpu, self._default_slot)
        if self._others or self.machine.reserved:
            rest += tuple(self._rest())
        # A machine may shrink below what it has granted.
        cpu, memory = self._cpu - used.get("cpu", 0), self._memory - used.get("memory", 0)
        free = tuple(rooms[bisect.bisect(rooms, 0) :])
        return self.kind, cpu if cpu > 0 else 0, memory if memory > 0 else 0, free, rest

    def values(self, name: str) -> list[str]:
        if self._values is None or len(self._values) >= _MOST_VALUES:
            self._values = {}
        if name not in self._values:
            self._values[name] = node_values(self.node.name, self.machine, name)
        return self._values[name]

    def _rest(self) -> list[int]:
        node = self.node
        rest = [total - node.used.get(name, 0) for name, total in self._others]
        for role, kept in self.machine.reserved.items():
            used = node.used_by_role.get(role, {})
            rest += [max(0, units - used.get(name, 0)) for name, units in kept.units.items()]
        return rest


class Census:
    def __init__(self, fleet: Fleet) -> None:
        self.changes = fleet.watch()
        self.members: dict[Node, Member] = {}
        self.by_place: dict[int, Member] = {}
        self.without_gpus: Shelf = {}
        self.with_gpus: Shelf = {}
        self.with_free_gpu: Shelf = {}
        self.stamp = 0
        self.generation = 0  # rises when what was worked out for a kind may no longer hold
        self._places: dict[Node, int] = {}  # kept while a node is closed, so that order is stable
        self._next_place = 0
        self._freed = self._taken = 0
        self._vacancies: dict[VacancyKey, Vacancy] = {}
        self._kinds: dict[Hashable, Kind] = {}
        self._asked: dict[str, None] = {}  # the attributes that tell kinds apart
        self._defined: set[str] = set()  # every attribute that a machine has had

    def vacancies(self) -> Collection[Vacancy]:
        return self._vacancies.values()

    def turnover(self) -> float:
        """GPU given back over GPU taken, at most 1. Each call halves the weight of the past."""
        ratio = min(1.0, self._freed / max(1, self._taken))
        self._freed, self._taken = self._freed // 2, self._taken // 2
        return ratio

    def clear_memos(self) -> None:
        for vacancy in self._vacancies.values():
            vacancy.memo = vacancy.kind.memo = None

    def update(self) -> None:
        changes = self.changes
        if changes.reshaped:
            for node in changes.reshaped:
                self._enrol(node)
            changes.reshaped.clear()
        for node in changes.touched:
            if member := self.members.get(node):
                before = member.vacancy
                self._leave(member)
                after = self._join(member)
                if before is not None and after.gpu > before.gpu:
                    self._freed += after.gpu - before.gpu
                elif before is not None:
                    self._taken += before.gpu - after.gpu
        changes.touched.clear()
        changes.gained.clear()

    def tell_apart(self, name: str) -> None:
        """Put machines that differ in this attribute into different kinds from now on."""
        if name not in self._defined or name in self._asked or is_identity(name):
            return
        self._asked[name] = None
        self._kinds.clear()
        self.generation += 1
        for member in self.members.values():
            self._leave(member)
            member.kind = self._kind_of(member.machine)
            self._join(member)

    def _enrol(self, node: Node) -> None:
        if member := self.members.pop(node, None):
            self._leave(member)
            del self.by_place[member.place]
            member.kind.members -= 1
            if not member.kind.members:
                del self._kinds[member.kind.key]
        if (machine := node.machine) is None:
            self._places.pop(node, None)
            return
        if (place := self._places.get(node)) is None:
            place = self._places[node] = self._next_place = self._next_place + 1
        if node.unschedulable is None:
            if not self._defined.issuperset(names := _names_defined(machine)):
                self._defined |= names
                self.generation += 1
            member = Member(node, machine, place, self._kind_of(machine))
            self.members[node] = self.by_place[place] = member

    def _kind_of(self, machine: Machine) -> Kind:
        total = machine.total.units
        key = (
            total.get(GPU, 0),
            total.get("cpu", 0),
            tuple([name for name in total if name not in _RANKED]),
            tuple([(role, tuple(kept.units)) for role, kept in machine.reserved.items()]),
            tuple(map(machine.attributes.get, self._asked)),
            frozenset([self._card_key(card) for card in machine.by_id.values()]),
        )
        if (kind := self._kinds.get(key)) is None:
            kind = self._kinds[key] = Kind(key, machine)
        kind.members += 1
        return kind

    def _card_key(self, card: Card) -> Hashable:
        key = (card.resource, card.model, card.memory, card.capacity)
        if not self._asked:
            return key
        index = card.index if f"{card.resource}.index" in self._asked else None
        return key, index, *map(card.attributes.get, self._asked)

    def _join(self, member: Member) -> Vacancy:
        key = member.key()
        if (vacancy := self._vacancies.get(key)) is None:
            vacancy = self._vacancies[key] = Vacancy(key)
        member.vacancy = vacancy
        bisect.insort(vacancy.places, -member.place)
        vacancy.stamp = self.stamp = self.stamp + 1
        for shelf in self._shelves(vacancy):
            shelf.pop(vacancy, None)
            shelf[vacancy] = None
        return vacancy

    def _leave(self, member: Member) -> None:
        if (vacancy := member.vacancy) is None:
            return
        member.vacancy = None
        del vacancy.places[bisect.bisect_left(vacancy.places, -member.place)]
        if not vacancy.places:
            vacancy.stamp = 0
            del self._vacancies[vacancy.key]
            for shelf in self._shelves(vacancy):
                del shelf[vacancy]

    def _shelves(self, vacancy: Vacancy) -> tuple[Shelf, ...]:
        if not vacancy.kind.gpus:
            return (self.without_gpus,)
        return (self.with_gpus, self.with_free_gpu) if vacancy.gpu else (self.with_gpus,)


def _names_defined(machine: Machine) -> set[str]:
    """Without the models and memory of cards, which always tell kinds apart."""
    names = set(machine.attributes)
    for resource, cards in machine.cards.items():
        names.add(f"{resource}.index")
        for card in cards:
            names.update(card.attributes)
    return names
