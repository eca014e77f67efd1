"""What the fleet offers one shape: at best, and now."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import NamedTuple, get_args

import numpy as np

from slotbus.core.placement.fit import Cause, Miss, at_its_best, fit
from slotbus.core.placement.gangs import fit_gang
from slotbus.core.queueing.amounts import asked_per_slot
from slotbus.core.queueing.lanes import Mask
from slotbus.core.queueing.survey import Survey
from slotbus.core.queueing.trials import emptied
from slotbus.core.state.node import Node
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slot
from slotbus.core.state.terms import Shape
from slotbus.messages import PoolSettings

FITS = "fits"
_VERDICTS: tuple[str, ...] = (FITS, *get_args(Cause))
_HAVE_PIECES = [_VERDICTS.index(FITS), _VERDICTS.index("fragmented")]
_FOR_GOOD = ("constraint", "filtered", "too_small")
_MOST_CACHED_ROWS = 1_000_000


class Census(NamedTuple):
    counts: dict[str, int]  # of nodes, by cause; FITS where one slot does
    nearest: tuple[Node, Miss] | None
    is_scattered: bool  # the suitable nodes have enough free between them


class Outlook:
    """Valid until the survey's layout changes."""

    def __init__(self, shape: Shape, survey: Survey, settings: PoolSettings) -> None:
        self._shape, self._survey, self._settings = shape, survey, settings
        size = len(survey.nodes)
        self.suitable: Mask = np.zeros(size, np.bool_)  # were it empty, open, healthy, unreserved
        self.usable: Mask = np.zeros(size, np.bool_)  # were it empty
        self.obstacles: Counter[str] = Counter()  # what else than leases keeps it off open nodes
        self._ruled_out: Counter[str] = Counter()
        self._nearest_ruled_out: tuple[Node, Miss] | None = None
        least = self._sort_nodes()
        self.least_taken = {name: units * shape.count for name, units in least.items()}
        self.usable &= survey.is_open
        self.can_start = self._fits(self.usable, is_at_best=False)  # once enough leases end
        self.is_possible = self.can_start or self._fits(self.suitable, is_at_best=True)
        self._judged_at = np.zeros(size, np.int64)
        self._verdicts = np.zeros(size, np.int8)
        self._shortfalls = np.zeros(size, np.float32)

    def nodes(self, mask: Mask) -> Iterator[Node]:
        return map(self._survey.nodes.__getitem__, mask.nonzero()[0].tolist())

    def is_usable(self, name: str) -> bool:
        return name in self._survey.rows and bool(self.usable[self._survey.rows[name]])

    def roomy_nodes(self) -> Iterator[Node]:
        """The usable nodes on which the amounts of one slot are free."""
        return self.nodes(self.usable & (self._survey.shortfall(asked_per_slot(self._shape)) <= 0))

    def census(self) -> Census:
        survey, asked = self._survey, asked_per_slot(self._shape)
        counts = self._ruled_out.copy()
        counts.update(
            str(node.unschedulable) for node in self.nodes(self.suitable & ~survey.is_open)
        )
        candidates = self.suitable & survey.is_open
        shortfalls = survey.shortfall(asked)
        # A plain node that suits the shape and lacks an amount is busy; the matcher agrees.
        is_busy = candidates & survey.is_plain & (shortfalls > 0)
        in_doubt, of_use = candidates & ~is_busy, is_busy
        counts["busy"] += int(np.count_nonzero(is_busy))
        if in_doubt.any():
            self._judge(in_doubt & (self._judged_at != survey.changed_at))
            tally = np.bincount(self._verdicts[in_doubt]).tolist()
            counts.update(dict(zip(_VERDICTS, tally, strict=False)))
            # What is free on the others is unhealthy, kept for a role, or on the wrong cards.
            is_short = (self._verdicts == _VERDICTS.index("busy")) & (shortfalls > 0)
            of_use = is_busy | in_doubt & (is_short | np.isin(self._verdicts, _HAVE_PIECES))
            shortfalls[in_doubt] = self._shortfalls[in_doubt]
        shortfalls[~candidates] = np.inf
        is_scattered = bool(self.least_taken) and all(
            survey.free(name) @ of_use >= float(units) for name, units in self.least_taken.items()
        )
        found = {cause: count for cause, count in counts.most_common() if count}
        nearest = self._nearest_ruled_out
        if len(shortfalls) and shortfalls[row := int(shortfalls.argmin())] < np.inf:
            miss = fit(survey.nodes[row], self._shape, self._settings)
            nearest = (survey.nodes[row], miss) if isinstance(miss, Miss) else nearest
        return Census(found, nearest, is_scattered)

    def _judge(self, mask: Mask) -> None:
        for row in mask.nonzero()[0].tolist():
            outcome = fit(self._survey.nodes[row], self._shape, self._settings)
            cause, short = (FITS, np.inf) if isinstance(outcome, Slot) else outcome[::3]
            self._verdicts[row], self._shortfalls[row] = _VERDICTS.index(str(cause)), short
        self._judged_at[mask] = self._survey.changed_at[mask]

    def _sort_nodes(self) -> dict[str, int]:
        """Returns the least that one slot takes on any node."""
        survey, least = self._survey, None
        for rows in survey.groups(self._shape):
            node = survey.nodes[rows[0]]
            outcome = fit(emptied(node), self._shape, self._settings)
            if isinstance(outcome, Slot):
                self.suitable[rows] = self.usable[rows] = True
                taken = outcome.profile.units
                least = {n: min(u, taken.get(n, 0)) for n, u in (least or taken).items()}
            elif outcome.cause not in _FOR_GOOD:
                self.suitable[rows] = True
                self.obstacles[outcome.cause] += int(np.count_nonzero(survey.is_open[rows]))
            else:
                self._ruled_out[outcome.cause] += len(rows)
                if not self._nearest_ruled_out or outcome.short < self._nearest_ruled_out[1].short:
                    self._nearest_ruled_out = node, outcome
        if self._shape.node is not None:
            self._ruled_out["constraint"] += survey.machine_count() - len(
                survey.groups(self._shape)
            )
        return dict(asked_per_slot(self._shape)) if least is None else least

    def _fits(self, mask: Mask, *, is_at_best: bool) -> bool:
        shape = self._shape
        if shape.count == 1 and not shape.pack_by and not shape.spread_by:
            return bool(mask.any())
        nodes = map(at_its_best if is_at_best else emptied, self.nodes(mask))
        return fit_gang(nodes, shape, self._settings) is not None


class Outlooks:
    """The outlooks of the shapes that were last asked about."""

    def __init__(self, state: PoolState) -> None:
        self.survey = Survey(state)
        self._state, self._layout = state, 0
        self._by_shape: OrderedDict[Shape, Outlook] = OrderedDict()

    def of(self, shape: Shape) -> Outlook:
        survey, cached = self.survey, self._by_shape
        survey.refresh()
        if self._layout != survey.layout:
            self._layout = survey.layout
            cached.clear()
        if (outlook := cached.get(shape)) is None:
            outlook = cached[shape] = Outlook(shape, survey, self._state.settings)
            if len(cached) * (len(survey.nodes) + 200) > _MOST_CACHED_ROWS:
                cached.popitem(last=False)
        else:
            cached.move_to_end(shape)
        return outlook
