"""Which slots have to go so that a shape fits. It is all tried on copies of nodes."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from slotbus.core.budget import Search
from slotbus.core.placement.attributes import NODE
from slotbus.core.placement.gangs import fit_gang
from slotbus.core.placement.trials import Trials
from slotbus.core.state.node import Holding, Node
from slotbus.core.state.slots import Slots, covers
from slotbus.core.state.terms import Shape


def on_one_node(shape: Shape, count: int) -> Shape:
    """The part of a gang that lies on one node."""
    if shape.count == count and not shape.pack_by and not shape.spread_by:
        return shape
    return dataclasses.replace(shape, count=count, pack_by=None, spread_by=None)


class Clearing:
    """Takes slots away one by one until a shape fits."""

    def __init__(self, trials: Trials, shape: Shape, start: Callable[[str], Node]) -> None:
        """`start` gives a node, by name, as it is before anything is taken away."""
        self.gone: dict[str, list[Holding]] = {}
        self._trials = trials
        self._shape = shape
        self._start = start
        self._free: dict[str, dict[str, int]] = {}
        self._roomy: dict[str, Node] = {}
        self._counts: dict[str, int] = {}
        self._total = 0
        self._try_at = shape.count

    def consider(self, name: str) -> Search[Slots | None]:
        """Count the slots that fit on a node, and give the shape's slots if it is seen to fit."""
        if name not in self._free:
            self._free[name] = self._start(name).free()
        if self._trials.budget.charge(5):
            yield
        if not covers(self._free[name], self._shape.asked):
            return None
        gone = self.gone.get(name, ())
        copy = self._roomy.get(name) or self._trials.without(self._start(name), gone)
        if count := (yield from self._trials.count_slots(copy, self._shape)):
            self._total += count - self._counts.get(name, 0)
            self._roomy[name] = copy
            self._counts[name] = count
        if self._total < self._try_at:
            return None
        # Enough slots may still lie in the wrong racks. Trying ever more rarely bounds the work.
        self._try_at = self._total + 1 + self._total // 16
        return (yield from self.slots())

    def remove(self, held: Holding) -> Search[Slots | None]:
        """Take one more slot away from a node that was considered, and consider it again."""
        name = held.slot.node
        held.slot.profile.add_to(self._free[name])
        self.gone.setdefault(name, []).append(held)
        if name in self._roomy:
            self._trials.book(self._roomy[name], held, -1)
        return self.consider(name)

    def slots(self) -> Search[Slots | None]:
        return fit_gang(self._trials, self._roomy.values(), self._shape)


class Sparing:
    """Gives slots back to cleared nodes for as long as a shape fits on them."""

    def __init__(self, trials: Trials, copies: Mapping[str, Node], shape: Shape) -> None:
        self._trials = trials
        self._copies = copies
        self._shape = shape
        self._counts: dict[str, int] = {}
        self._total = 0

    def spare(self, holdings: Iterable[Holding]) -> Search[bool]:
        """Book all of these again, unless the shape would then not fit."""
        trials = self._trials
        shape = self._shape
        for name in self._copies if not self._counts else ():
            self._counts[name] = yield from trials.count_slots(self._copies[name], shape)
            self._total += self._counts[name]
        here = [held for held in holdings if held.slot.node in self._copies]
        for held in here:
            trials.book(self._copies[held.slot.node], held, 1)
        counts = dict.fromkeys((held.slot.node for held in here), 0)
        for name in counts:
            counts[name] = yield from trials.count_slots(self._copies[name], shape)
        total = self._total + sum(counts[name] - self._counts[name] for name in counts)
        is_grouped = shape.pack_by or shape.spread_by not in (None, NODE)
        if total >= shape.count and (
            not is_grouped or (yield from fit_gang(trials, self._copies.values(), shape))
        ):
            self._counts.update(counts)
            self._total = total
            return True
        for held in here:
            trials.book(self._copies[held.slot.node], held, -1)
        return False
