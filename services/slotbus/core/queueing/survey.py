"""The fleet as arrays, so that the matcher is asked only about nodes whose answer is in doubt."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from slotbus.core.placement.attributes import NODE
from slotbus.core.queueing.amounts import Amounts, free_on
from slotbus.core.queueing.lanes import Mask, Numbers
from slotbus.core.state.machine import Machine
from slotbus.core.state.node import Node
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.terms import Shape

Rows = NDArray[np.intp]


class Survey:
    """Call `refresh` before reading. A node keeps its row, also after it has left."""

    def __init__(self, state: PoolState) -> None:
        self.nodes: list[Node] = []
        self.rows: dict[str, int] = {}
        self.version = 0  # rises when anything changed on a node
        self.layout = 0  # rises when a machine, a cordon or a closure changed, or a setting
        self.totals: dict[str, int] = {}  # over all machines
        self.largest: dict[str, int] = {}  # no machine has more
        self.changed_at: NDArray[np.int64] = np.zeros(0, np.int64)  # the version, by row
        self.is_open: Mask = np.zeros(0, np.bool_)
        self.is_plain: Mask = np.zeros(0, np.bool_)  # healthy, and nothing is kept for a role
        self._state, self._settings, self._changes = state, state.settings, state.fleet.watch()
        self._machines: list[Machine | None] = []
        self._builds: list[Hashable] = []
        self._known_builds: dict[Hashable, int] = {}
        self._free: dict[str, Numbers] = {}
        self._groups: dict[tuple[str, ...], list[Rows]] = {}

    def refresh(self) -> None:
        changes, fleet = self._changes, self._state.fleet
        if not changes.touched and self._settings is self._state.settings:
            return
        self.version += 1
        if changes.reshaped or self._settings is not self._state.settings:
            self._settings = self._state.settings
            self.layout += 1
            self._groups.clear()
        self._add_rows([node for node in changes.touched if node.name not in self.rows])
        for node in changes.reshaped:
            self._take_layout(fleet.nodes.get(node.name, node))
        for node in changes.touched:
            row = self.rows[node.name]
            self.changed_at[row] = self.version
            for name, units in free_on(self.nodes[row]).items():
                self._free[name][row] = float(units)
        for seen in (changes.touched, changes.gained, changes.reshaped):
            seen.clear()

    def free(self, resource: str) -> Numbers:
        found = self._free.get(resource)
        return np.zeros(len(self.nodes)) if found is None else found

    def most_free(self) -> Amounts:
        """The most of each resource that is free on one node."""
        self.refresh()
        return {name: int(free.max()) for name, free in self._free.items()}

    def shortfall(self, wanted: Amounts) -> Numbers:
        """For each node, the largest part of any wanted amount that is not free."""
        least: Numbers = np.ones(len(self.nodes))
        for name, units in wanted.items():
            np.minimum(least, self.free(name) / float(units), out=least)
        return 1 - least

    def groups(self, shape: Shape) -> list[Rows]:
        """The rows with a machine, split so that one node, when empty, answers for its group."""
        if shape.node is not None:
            row = self.rows.get(shape.node)
            return [] if row is None or self._machines[row] is None else [np.array([row])]
        names = tuple(constraint.name for constraint in shape.constraints)
        if names not in self._groups:
            if len(self._groups) > 64:
                self._groups.clear()
            self._groups[names] = self._group_by(names)
        return self._groups[names]

    def machine_count(self) -> int:
        return len(self._machines) - self._machines.count(None)

    def _group_by(self, names: tuple[str, ...]) -> list[Rows]:
        is_each_alone = any(name == NODE or name.endswith(".id") for name in names)
        groups: dict[Hashable, list[int]] = {}
        for row, machine in enumerate(self._machines):
            if machine is not None:
                key = (self._builds[row], *map(machine.attributes.get, names))
                groups.setdefault(row if is_each_alone else key, []).append(row)
        return [np.array(rows) for rows in groups.values()]

    def _add_rows(self, nodes: list[Node]) -> None:
        for node in nodes:
            if self.rows.setdefault(node.name, len(self.nodes)) == len(self.nodes):
                self.nodes.append(node)
                self._machines.append(None)
                self._builds.append(None)
        if added := len(self.nodes) - len(self.is_open):
            self.changed_at = np.pad(self.changed_at, (0, added))
            self.is_open = np.pad(self.is_open, (0, added))
            self.is_plain = np.pad(self.is_plain, (0, added))
            self._free = {name: np.pad(free, (0, added)) for name, free in self._free.items()}

    def _take_layout(self, node: Node) -> None:
        row, machine = self.rows[node.name], node.machine
        if (earlier := self._machines[row]) is not None:
            for name, units in earlier.total.units.items():
                self.totals[name] -= units
                self._free[name][row] = 0
        for name, units in machine.total.units.items() if machine else ():
            if name not in self._free:
                self._free[name] = np.zeros(len(self.nodes))
            self.totals[name] = self.totals.get(name, 0) + units
            self.largest[name] = max(units, self.largest.get(name, 0))
        build = _build_of(machine) if machine and not node.excluded else None
        self.nodes[row], self._machines[row] = node, machine
        self.is_open[row], self.is_plain[row] = node.unschedulable is None, build is not None
        known = self._known_builds
        self._builds[row] = node.name if build is None else known.setdefault(build, len(known))


def _build_of(machine: Machine) -> Hashable:
    """All that decides what fits on a plain machine, but for its attributes. None if not plain."""
    cards = machine.by_id.values()
    if machine.reserved or any(pool.role for pool in machine.pools):
        return None
    if any(card.state != "ok" or card.has_outsiders for card in cards):
        return None
    specs = [
        (c.resource, c.index, c.model, c.memory, c.kind, c.capacity, c.draws, *c.attributes.items())
        for c in cards
    ]
    return machine.total, machine.default_slot, repr(machine.pools), *specs
