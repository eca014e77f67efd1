"""Asking the matcher what would fit if some slots were gone. It is done on copies of nodes."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

from slotbus.core.placement.attributes import NODE
from slotbus.core.placement.gangs import fit_gang, most_slots
from slotbus.core.placement.matcher import match
from slotbus.core.queueing.amounts import asked_per_slot, covers, free_on
from slotbus.core.state.node import Holding as Holding
from slotbus.core.state.node import Node, SlotKey
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slot, add_units
from slotbus.core.state.terms import Shape
from slotbus.messages import PoolSettings


def holding(state: PoolState, node: Node, key: SlotKey) -> Holding:
    return node.slots[key]


def emptied(node: Node) -> Node:
    return node.emptied()


def without(node: Node, gone: Iterable[Holding] = ()) -> Node:
    """A copy of the node, good only for the matcher, on which these slots are not booked."""
    twin = emptied(node)
    twin.slot_count, twin.used = node.slot_count, node.used.copy()
    twin.device_use = node.device_use.copy()
    twin.used_by_role = {role: used.copy() for role, used in node.used_by_role.items()}
    twin.used_items = {name: items.copy() for name, items in node.used_items.items()}
    for held in gone:
        twin.book(held.slot, held.role, -1)
    return twin


def book_slots(twin: Node, shape: Shape, most: int, settings: PoolSettings) -> int:
    """Book as many slots of `shape` as fit, up to `most`, and say how many that was."""
    for count in range(most):
        slot = match(twin, shape, settings)
        if not isinstance(slot, Slot):
            return count
        twin.book(slot, shape.role, 1)
    return most


def count_slots(node: Node, shape: Shape, settings: PoolSettings) -> int:
    """How many of the shape's slots the node holds, whatever groups they must lie in."""
    if not isinstance(slot := match(node, shape, settings), Slot):
        return 0
    if shape.count == 1 or shape.spread_by == NODE:
        return 1
    most = min(shape.count, most_slots(node, shape))
    if most == 1 or not (slot.devices or slot.items):
        return most
    return book_slots(without(node), shape, most, settings)


class Sparing:
    """Gives slots back to cleared nodes for as long as a shape fits on them."""

    def __init__(self, twins: Mapping[str, Node], shape: Shape, settings: PoolSettings) -> None:
        self._twins, self._shape, self._settings = twins, shape, settings
        self._counts = {name: count_slots(twin, shape, settings) for name, twin in twins.items()}
        self._total = sum(self._counts.values())

    def spare(self, holdings: Iterable[Holding]) -> bool:
        """Book all of these again, unless the shape would then not fit."""
        twins, shape, settings = self._twins, self._shape, self._settings
        here = [held for held in holdings if held.slot.node in twins]
        for held in here:
            twins[held.slot.node].book(held.slot, held.role, 1)
        names = {held.slot.node for held in here}
        counts = {name: count_slots(twins[name], shape, settings) for name in names}
        total = self._total + sum(counts[name] - self._counts[name] for name in names)
        is_grouped = shape.pack_by or shape.spread_by not in (None, NODE)
        if total >= shape.count and (not is_grouped or fit_gang(twins.values(), shape, settings)):
            self._counts.update(counts)
            self._total = total
            return True
        for held in here:
            twins[held.slot.node].book(held.slot, held.role, -1)
        return False


def on_one_node(shape: Shape, count: int) -> Shape:
    """The part of a gang that lies on one node."""
    if shape.count == count and not shape.pack_by and not shape.spread_by:
        return shape
    return dataclasses.replace(shape, count=count, pack_by=None, spread_by=None)


def needed_only(
    node: Node, gone: Sequence[Holding], shape: Shape, settings: PoolSettings
) -> list[Holding]:
    """Those of `gone` that `shape` cannot do without. The last are the first to be spared."""
    sparing = Sparing({node.name: without(node, gone)}, shape, settings)
    return [held for held in reversed(gone) if not sparing.spare([held])]


class Clearing:
    """Takes slots away one by one until a shape fits."""

    def __init__(self, shape: Shape, settings: PoolSettings, start: Callable[[str], Node]) -> None:
        """`start` gives a node, by name, as it is before anything is taken away."""
        self.gone: dict[str, list[Holding]] = {}
        self._shape, self._settings, self._start = shape, settings, start
        self._asked = dict(asked_per_slot(shape))
        self._free: dict[str, dict[str, int]] = {}
        self._roomy: dict[str, Node] = {}
        self._counts: dict[str, int] = {}
        self._total, self._try_at = 0, shape.count

    def consider(self, name: str) -> None:
        """Count the slots that fit on a node."""
        twin = self._roomy.get(name) or without(self._start(name), self.gone.get(name, ()))
        if count := count_slots(twin, self._shape, self._settings):
            self._total += count - self._counts.get(name, 0)
            self._roomy[name], self._counts[name] = twin, count

    def remove(self, held: Holding) -> tuple[Slot, ...] | None:
        """Take one more slot away, and give the shape's slots if it is seen to fit."""
        name = held.slot.node
        if (free := self._free.get(name)) is None:
            free = self._free[name] = free_on(self._start(name))
        add_units(free, held.slot.profile, 1)
        self.gone.setdefault(name, []).append(held)
        if name in self._roomy:
            self._roomy[name].book(held.slot, held.role, -1)
        if not covers(free, self._asked):
            return None
        self.consider(name)
        if self._total < self._try_at:
            return None
        # Enough slots may still lie in the wrong racks. Trying ever more rarely bounds the work.
        self._try_at = self._total + 1 + self._total // 16
        return self.slots()

    def slots(self) -> tuple[Slot, ...] | None:
        return fit_gang(self._roomy.values(), self._shape, self._settings)


def counts_by_node(slots: Iterable[Slot]) -> Mapping[str, int]:
    counts: dict[str, int] = {}
    for slot in slots:
        counts[slot.node] = counts.get(slot.node, 0) + 1
    return counts
