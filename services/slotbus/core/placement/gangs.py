"""All the slots of a shape on a list of nodes, or none."""

import dataclasses
from collections.abc import Iterable

from slotbus.core.budget import Search
from slotbus.core.placement.attributes import NODE, node_values
from slotbus.core.placement.trials import Trials, cost_of_match, most_slots
from slotbus.core.state.node import Node
from slotbus.core.state.slots import Slot, Slots
from slotbus.core.state.terms import Shape
from slotbus.messages.constraints import Constraint

# An augmenting path is followed by recursion. Longer ones need as many values on shared nodes.
_LONGEST_PATH = 200


def fit_gang(trials: Trials, nodes: Iterable[Node], shape: Shape) -> Search[Slots | None]:
    """Uses earlier nodes first, as they are booked now, whether or not they take grants."""
    if shape.pack_by is None:
        return (yield from _GangTrial(trials, shape).fit(nodes))
    groups: dict[str, list[Node]] = {}
    room: dict[str, int] = {}
    for node in nodes:
        for value in _values(node, shape.pack_by):
            groups.setdefault(value, []).append(node)
            room[value] = room.get(value, 0) + most_slots(node, shape)
        if trials.budget.charge(cost_of_match(node, shape)):
            yield
    for value in (value for value in groups if room[value] >= shape.count):
        trial = _GangTrial(trials, _with_value(shape, shape.pack_by, value))
        if slots := (yield from trial.fit(groups[value])):
            return slots
    return None


def _values(node: Node, name: str) -> list[str]:
    return node_values(node.name, node.machine, name) if node.machine else []


def _with_value(shape: Shape, name: str, value: str) -> Shape:
    if name == NODE:
        return shape
    constraints = (*shape.constraints, Constraint(name, "=", (value,)))
    return dataclasses.replace(shape, constraints=constraints)


class _GangTrial:
    """Slots that are booked on copies of their nodes."""

    def __init__(self, trials: Trials, shape: Shape) -> None:
        self._trials = trials
        self._shape = shape
        self._copies: dict[Node, Node] = {}
        self._held: dict[Node, dict[str | int, Slot]] = {}  # by spread value, or by number
        self._missing = shape.count
        self._offers: dict[str, list[Node]] = {}  # the nodes that have each value to spread by

    def fit(self, nodes: Iterable[Node]) -> Search[Slots | None]:
        name = self._shape.spread_by
        yield from self._fill(nodes) if name is None else self._spread(nodes, name)
        slots = (slot for held in self._held.values() for slot in held.values())
        return None if self._missing else tuple(slots)

    def _fill(self, nodes: Iterable[Node]) -> Search[None]:
        """The slots are alike, so taking all that each node holds loses nothing."""
        for node in nodes:
            while (yield from self._take(node, self._missing, self._shape)):
                if not self._missing:
                    return

    def _spread(self, nodes: Iterable[Node], name: str) -> Search[None]:
        seated: set[str] = set()
        for node in nodes:
            if self._trials.budget.charge(cost_of_match(node, self._shape)):
                yield
            for value in _values(node, name):
                self._offers.setdefault(value, []).append(node)
                if value in seated:
                    continue
                if (yield from self._take(node, value, _with_value(self._shape, name, value))):
                    seated.add(value)
                    if not self._missing:
                        return
        for value in self._offers if len(self._offers) >= self._shape.count else ():
            if self._missing and value not in seated:
                yield from self._seat(value, name, set())

    def _seat(self, value: str, name: str, seen: set[str]) -> Search[bool]:
        """A node with several values, such as two models, may have to hand one to another node."""
        seen.add(value)
        shape = _with_value(self._shape, name, value)
        for node in self._offers[value]:
            if (yield from self._take(node, value, shape)):
                return True
        for node in self._offers[value] if len(seen) < _LONGEST_PATH else ():
            for other in map(str, list(self._held.get(node, ()))):
                if other in seen or len(self._offers[other]) == 1:
                    continue
                displaced = self._drop(node, other)
                if (yield from self._take(node, value, shape)):
                    if (yield from self._seat(other, name, seen)):
                        return True
                    self._drop(node, value)
                self._hold(node, other, displaced)
        return False

    def _take(self, node: Node, key: str | int, shape: Shape) -> Search[bool]:
        slot = yield from self._trials.match(self._copies.get(node, node), shape)
        if slot is not None:
            self._hold(node, key, slot)
        return slot is not None

    def _hold(self, node: Node, key: str | int, slot: Slot) -> None:
        if node not in self._copies:
            self._copies[node] = self._trials.without(node)
        self._copies[node].book(slot, self._shape.role, 1)
        self._held.setdefault(node, {})[key] = slot
        self._missing -= 1

    def _drop(self, node: Node, key: str | int) -> Slot:
        slot = self._held[node].pop(key)
        self._copies[node].book(slot, self._shape.role, -1)
        self._missing += 1
        return slot
