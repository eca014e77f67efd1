"""All the slots of a shape on a list of nodes, or none."""

import dataclasses
from collections.abc import Iterable, Sequence

from slotbus.core.placement.attributes import NODE, node_values
from slotbus.core.placement.cards import room_on
from slotbus.core.placement.matcher import available, match, profile_on
from slotbus.core.state.node import Node
from slotbus.core.state.slots import Slot
from slotbus.core.state.terms import Shape
from slotbus.messages import PoolSettings
from slotbus.messages.constraints import Constraint
from slotbus.messages.limits import MAX_SLOTS_PER_NODE
from slotbus.resources import GPU

# An augmenting path is followed by recursion. Longer ones need as many values on shared nodes.
_LONGEST_PATH = 200


def fit_gang(
    nodes: Iterable[Node], shape: Shape, settings: PoolSettings
) -> tuple[Slot, ...] | None:
    """Uses earlier nodes first, as they are booked now, open or not. Leaves them unchanged."""
    if shape.pack_by is None:
        return _fit_group(nodes, shape, settings)
    for value, group in _by_value(nodes, shape.pack_by).items():
        if sum(most_slots(node, shape) for node in group) < shape.count:
            continue
        if slots := _fit_group(group, _with_value(shape, shape.pack_by, value), settings):
            return slots
    return None


def most_slots(node: Node, shape: Shape) -> int:
    """By amounts alone. It is exact if one slot fits, and takes no device and no item."""
    if (machine := node.machine) is None:
        return 0
    units = profile_on(machine, shape).units
    limits = [available(node, machine, name, shape.role) // units[name] for name in units]
    if shape.gpu_memory:
        rooms = (room_on(node, card)[1] for card in machine.cards.get(GPU, ()))
        limits.append(sum(room // shape.gpu_memory for room in rooms))
    return max(0, min([MAX_SLOTS_PER_NODE - node.slot_count, *limits]))


def _fit_group(
    nodes: Iterable[Node], shape: Shape, settings: PoolSettings
) -> tuple[Slot, ...] | None:
    trial = _Trial(shape, settings)
    try:
        if shape.spread_by is None:
            trial.fill(nodes)
        else:
            trial.spread(nodes, shape.spread_by)
        return trial.slots() if trial.is_complete() else None
    finally:
        trial.undo()


def _by_value(nodes: Iterable[Node], name: str) -> dict[str, list[Node]]:
    groups: dict[str, list[Node]] = {}
    for node in nodes:
        for value in _values(node, name):
            groups.setdefault(value, []).append(node)
    return groups


def _values(node: Node, name: str) -> list[str]:
    return node_values(node.name, node.machine, name) if node.machine else []


def _with_value(shape: Shape, name: str, value: str) -> Shape:
    if name == NODE:
        return shape
    constraints = (*shape.constraints, Constraint(name, "=", (value,)))
    return dataclasses.replace(shape, constraints=constraints)


class _Trial:
    """Slots that are booked on their nodes only until `undo`."""

    def __init__(self, shape: Shape, settings: PoolSettings) -> None:
        self._shape, self._settings = shape, settings
        self._held: dict[Node, dict[str | int, Slot]] = {}  # by spread value, or by number
        self._count = 0

    def is_complete(self) -> bool:
        return self._count == self._shape.count

    def slots(self) -> tuple[Slot, ...]:
        return tuple([slot for held in self._held.values() for slot in held.values()])

    def undo(self) -> None:
        for node, held in self._held.items():
            for key in list(held):
                self._drop(node, key)

    def fill(self, nodes: Iterable[Node]) -> None:
        """The slots are alike, so taking all that each node holds loses nothing."""
        for node in nodes:
            while self._take(node, self._count, self._shape):
                if self.is_complete():
                    return

    def spread(self, nodes: Iterable[Node], name: str) -> None:
        offers: dict[str, list[Node]] = {}
        seated: set[str] = set()
        for node in nodes:
            for value in _values(node, name):
                offers.setdefault(value, []).append(node)
                if value in seated:
                    continue
                if self._take(node, value, _with_value(self._shape, name, value)):
                    seated.add(value)
                    if self.is_complete():
                        return
        for value in offers if len(offers) >= self._shape.count else ():
            if (
                value not in seated
                and self._seat(value, name, offers, set())
                and self.is_complete()
            ):
                return

    def _seat(self, value: str, name: str, offers: dict[str, list[Node]], seen: set[str]) -> bool:
        """A node with several values, such as two models, may have to hand one to another node."""
        seen.add(value)
        shape = _with_value(self._shape, name, value)
        nodes: Sequence[Node] = offers[value]
        if any(self._take(node, value, shape) for node in nodes):
            return True
        for node in nodes if len(seen) < _LONGEST_PATH else ():
            for other in map(str, list(self._held.get(node, ()))):
                if other in seen or len(offers[other]) == 1:
                    continue
                displaced = self._drop(node, other)
                if self._take(node, value, shape):
                    if self._seat(other, name, offers, seen):
                        return True
                    self._drop(node, value)
                self._hold(node, other, displaced)
        return False

    def _take(self, node: Node, key: str | int, shape: Shape) -> bool:
        slot = match(node, shape, self._settings)
        if isinstance(slot, Slot):
            self._hold(node, key, slot)
        return isinstance(slot, Slot)

    def _hold(self, node: Node, key: str | int, slot: Slot) -> None:
        node.book(slot, self._shape.role, 1)
        self._held.setdefault(node, {})[key] = slot
        self._count += 1

    def _drop(self, node: Node, key: str | int) -> Slot:
        slot = self._held[node].pop(key)
        node.book(slot, self._shape.role, -1)
        self._count -= 1
        return slot
