"""Chooses where a shape goes."""

from collections.abc import Collection

from slotbus.core.node import Node
from slotbus.core.placement.gangs import fit_gang
from slotbus.core.slots import Slot
from slotbus.core.state import PoolState
from slotbus.core.terms import Shape
from slotbus.resources import GPU


class Placer:
    def __init__(self, state: PoolState) -> None:
        self._state = state

    def observe(self, shape: Shape) -> None:
        """Learn from a request that has arrived."""

    def place(
        self, shape: Shape, *, avoid: Collection[Node] = (), among: Collection[Node] | None = None
    ) -> tuple[Slot, ...] | None:
        """All the slots of `shape` on open nodes, or None. Changes nothing."""
        nodes = self._state.fleet.nodes.values() if among is None else among
        usable = [node for node in nodes if node.closure is None and node not in avoid]
        return fit_gang(sorted(usable, key=_fullest_first), shape, self._state.settings)


def _fullest_first(node: Node) -> tuple[bool, int, str]:
    gpus = node.machine.total.units.get(GPU, 0) if node.machine else 0
    return gpus > 0, gpus - node.used.get(GPU, 0), node.name
