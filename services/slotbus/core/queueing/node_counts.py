"""How many nodes fail a shape for each cause, and which of them comes nearest.

The index's columns decide wherever they are exact. The matcher is asked about each other node or,
if they are many, about one of those that look alike in the columns.
"""

from typing import NamedTuple, get_args

import numpy as np

from slotbus.core.budget import Search
from slotbus.core.placement import node_index
from slotbus.core.placement.columns import Rows
from slotbus.core.placement.diagnosis import Cause, Miss, diagnose
from slotbus.core.placement.filters import ADMITTED, CONSTRAINT
from slotbus.core.placement.trials import cost_of_match
from slotbus.core.queueing.context import SchedulingContext
from slotbus.core.state.node import UNSCHEDULABLE_REASONS, Node
from slotbus.core.state.slots import Units
from slotbus.core.state.terms import Shape
from slotbus.resources import GPU, UNIT

FITS = "fits"
_VERDICTS = (FITS, *get_args(Cause), *UNSCHEDULABLE_REASONS)
_NUMBER_OF = {verdict: number for number, verdict in enumerate(_VERDICTS)}
_MOST_DIAGNOSED = 16


class NodeCounts(NamedTuple):
    counts: dict[str, int]  # by cause, the commonest first; FITS where one slot does
    nearest: tuple[Node, Miss] | None
    is_scattered: bool  # the suitable nodes have enough free between them


def count_nodes(context: SchedulingContext, shape: Shape, taken: Units) -> Search[NodeCounts]:
    nodes = context.nodes
    filters = context.filters
    exclusions = yield from filters.exclusions(shape)
    exists = nodes.flags[node_index.EXISTS]
    is_large_enough = filters.room(shape, "at best") > 0
    is_candidate = (exclusions == ADMITTED) & is_large_enough & nodes.flags[node_index.IS_OPEN]
    shortfalls = filters.shortfall(shape)
    is_short = shortfalls > 0
    # Each line overrules those before it.
    verdicts = np.where(is_short, _NUMBER_OF["busy"], _NUMBER_OF["fragmented"])
    verdicts[filters.room(shape) > 0] = _NUMBER_OF[FITS]
    is_closed = ~nodes.flags[node_index.IS_OPEN]
    verdicts[is_closed] = _NUMBER_OF["absent"] + nodes.numbers[node_index.REASON][is_closed]
    verdicts[~is_large_enough] = _NUMBER_OF["too_small"]
    verdicts[exclusions != ADMITTED] = _NUMBER_OF["filtered"]
    verdicts[exclusions == CONSTRAINT] = _NUMBER_OF["constraint"]
    if shape.gpu_memory:
        is_full = nodes.numbers[node_index.GPU_ROOM] == 0
        verdicts[is_candidate & is_full] = _NUMBER_OF["busy"]
    distances = np.where(is_candidate, shortfalls, 1 + filters.shortfall(shape, node_index.TOTAL))
    distances[exclusions != ADMITTED] = 3
    distances[~exists | (verdicts == _NUMBER_OF[FITS]) | (verdicts >= _NUMBER_OF["absent"])] = (
        np.inf
    )
    nodes.charge(35)

    is_simple = (
        shape.asked
        and not shape.gpu_memory
        and not any(c.name.endswith((".id", ".index")) for c in shape.constraints)
    )
    in_doubt = is_candidate & ~(nodes.flags[node_index.IS_PLAIN] & bool(is_simple))
    has_all_cards = nodes.numbers[node_index.USABLE_CARDS] * UNIT >= nodes.amounts(
        node_index.TOTAL, GPU
    )
    for rows in _alike(np.flatnonzero(in_doubt), 2 * verdicts + has_all_cards):
        miss = yield from _diagnose(context, rows[0], shape)
        verdicts[rows] = _NUMBER_OF[miss.cause if miss else FITS]
        distances[rows[0]] = miss.short if miss else np.inf

    tally = np.bincount(verdicts[exists], minlength=len(_VERDICTS))
    counts = {_VERDICTS[n]: int(tally[n]) for n in np.argsort(-tally, kind="stable") if tally[n]}
    # What is free on the others is unhealthy, kept for a role, or on the wrong cards.
    of_use = is_short & (verdicts == _NUMBER_OF["busy"])
    of_use |= (verdicts == _NUMBER_OF[FITS]) | (verdicts == _NUMBER_OF["fragmented"])
    is_scattered = bool(taken) and all(
        nodes.amounts(node_index.FREE, name)[of_use].sum() >= float(units)
        for name, units in taken.items()
    )
    nearest = None
    if nodes.size and distances[row := distances.argmin()] < np.inf:
        miss = yield from _diagnose(context, row, shape)
        nearest = miss and (nodes.members[row].node, miss)
    return NodeCounts(counts, nearest, is_scattered)


def _alike(rows: Rows, looks: Rows) -> list[Rows]:
    """Each row by itself or, of many, those that look the same together."""
    if len(rows) <= _MOST_DIAGNOSED:
        return list(rows[:, None])
    looks = looks[rows]
    return [rows[looks == each] for each in np.flatnonzero(np.bincount(looks))]


def _diagnose(context: SchedulingContext, row: np.intp, shape: Shape) -> Search[Miss | None]:
    node = context.nodes.members[row].node
    if context.budget.charge(4 * cost_of_match(node, shape)):
        yield
    with context.faults.contained("matching a request to a node", node.name):
        outcome = diagnose(node, shape, context.state.settings)
        return outcome if isinstance(outcome, Miss) else None
    return Miss("unhealthy", "", "could not be judged, which is a bug", 3.0)
