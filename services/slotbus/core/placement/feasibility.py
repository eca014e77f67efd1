"""Whether a shape could start once enough leases have ended, or could ever."""

from typing import NamedTuple

import numpy as np

from slotbus.core.budget import Search
from slotbus.core.placement import node_index as columns
from slotbus.core.placement.columns import Mask, Numbers
from slotbus.core.placement.diagnosis import Miss, at_its_best, diagnose
from slotbus.core.placement.filters import ADMITTED, Filters, When
from slotbus.core.placement.node_index import NodeIndex
from slotbus.core.placement.trials import Trials
from slotbus.core.placement.vacancies import ask_of
from slotbus.core.state.slots import Slot, Units, taken_by
from slotbus.core.state.terms import Shape
from slotbus.resources import GPU

_MOST_CACHED = 20_000


class Feasibility(NamedTuple):
    can_start: bool  # on the open nodes, were they empty
    is_possible: bool  # on any nodes, were they also healthy and kept for no role
    obstacle: str | None  # what else than leases keeps it off an open node
    taken: Units  # by all its slots: at least or, for the UNKNOWN profile, on some node
    witnesses: list[str]  # nodes that are enough for it to start, if those are known


class FeasibilityCheck:
    """The matcher is asked about one empty node of each kind, which answers for the others."""

    def __init__(self, index: NodeIndex, filters: Filters, trials: Trials) -> None:
        self._index = index
        self._filters = filters
        self._trials = trials
        self._cached: dict[Shape, Feasibility] = {}
        self._basis: object = None

    def of(self, shape: Shape) -> Search[Feasibility]:
        basis = (self._index.reshaped_at, self._trials.state.settings)
        if basis != self._basis or len(self._cached) > _MOST_CACHED:
            self._basis = basis
            self._cached = {}
        cached = self._cached  # which is dropped, with this result, if a node changes meanwhile
        if shape not in cached:
            cached[shape] = yield from self._work_out(shape)
        return cached[shape]

    def _work_out(self, shape: Shape) -> Search[Feasibility]:
        index = self._index
        admitted = (yield from self._filters.exclusions(shape)) == ADMITTED
        admitted &= index.flags[columns.EXISTS]
        is_open = admitted & index.flags[columns.IS_OPEN]
        proven = np.zeros(index.size)
        slot = yield from self._witness(shape, is_open, "empty", proven)
        can_start = slot is not None
        is_grouped = shape.pack_by or shape.spread_by
        enough = np.flatnonzero(proven)[: shape.count] if slot and not is_grouped else ()
        witnesses = [index.members[row].node.name for row in enough]
        obstacle = None
        if slot is None and (
            slot := (yield from self._witness(shape, admitted, "at best", np.zeros(index.size)))
        ):
            flawed = is_open & ~index.flags[columns.IS_PLAIN]
            for node in index.nodes(flawed & (self._filters.room(shape, "at best") > 0)):
                with self._trials.faults.contained("matching a request to a node", node.name):
                    miss = diagnose(node.emptied(), shape, self._trials.state.settings)
                    obstacle = miss.cause if isinstance(miss, Miss) else None
                break
        taken = {name: units * shape.count for name, units in shape.asked.items()}
        if shape.gpu_memory:
            largest = int(np.max(index.numbers[columns.CARD_MEMORY], where=admitted, initial=0))
            taken[GPU] = ask_of(shape, largest).gpu * shape.count
        if slot is not None and not taken:
            taken = taken_by([slot] * shape.count)
        return Feasibility(can_start, slot is not None, obstacle, taken, witnesses)

    def _witness(
        self, shape: Shape, mask: Mask, when: When, proven: Numbers
    ) -> Search[Slot | None]:
        """One of its slots, if all of them fit on these nodes. `proven` gets each node's count."""
        index = self._index
        room = self._filters.room(shape, when) * mask
        while (yield from self._filters.most_slots(shape, room)) >= shape.count:
            if (room == proven).all():
                break
            row = int((room - proven).argmax())
            node = index.members[row].node
            empty = node.emptied() if when == "empty" else at_its_best(node)
            slot = yield from self._trials.match(empty, shape)
            count = (yield from self._trials.count_slots(empty, shape)) if shape.is_gang else 1
            alike = index.numbers[columns.KIND] == index.numbers[columns.KIND][row]
            proven[alike] = room[alike] = np.minimum(room[alike], count if slot else 0)
            index.charge(12)
            if slot and (yield from self._filters.most_slots(shape, proven)) >= shape.count:
                return slot
        return None
