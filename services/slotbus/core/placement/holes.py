"""How much of the room left on a shared card will probably never be used."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Final

import numpy as np
from numpy.typing import NDArray

from slotbus.core.placement.vacancies import Vacancy
from slotbus.core.placement.waste_model import Demand
from slotbus.resources import UNIT

STEPS: Final = 1000
STEP: Final = UNIT // STEPS
_MOST_SIZES = 64
_MOST_BLOCKS = 100


class Holes:
    """Two estimates of the waste, in GPUs, for each room from 0 to STEPS."""

    def __init__(self, demands: Sequence[Demand], patience: float) -> None:
        counts: dict[int, float] = defaultdict(float)
        for demand in demands:
            counts[max(1, min(demand.ask.gpu, UNIT) // STEP)] += demand.slots
        total = sum(counts.values())
        counts = _commonest(counts)
        sizes = np.array(sorted(size for size in counts if size < STEPS), dtype=int)
        frequency = np.array([counts[size] / total for size in sizes])
        self._in_time = _left_in_time(sizes, frequency * patience) / STEPS
        too_large = 1 - np.bincount(sizes, frequency, STEPS + 1).cumsum()
        self._at_once = np.arange(STEPS + 1) * too_large / STEPS
        self._share_volume = sum(demand.volume for demand in demands if demand.ask.share)

    def waste(self, haste: float) -> list[float]:
        """From what is left when a hole can wait (0) to what the next request cannot use (1)."""
        waste: list[float] = (self._in_time + haste * (self._at_once - self._in_time)).tolist()
        waste[STEPS] = 0.0
        return waste

    def glut(self, vacancies: Collection[Vacancy]) -> float:
        """The shares that today's holes wait for, over those to come before the fleet is full."""
        waste = self.waste(0)
        awaited = 0.0
        free = 0.0
        for vacancy in vacancies:
            for room in vacancy.rooms:
                usable = (room / UNIT - waste[room // STEP]) * len(vacancy.places)
                free += usable
                awaited += usable if room < UNIT else 0
        return min(1.0, awaited / max(free * self._share_volume, 1e-9))


def _left_in_time(sizes: NDArray[np.int_], expected: NDArray[np.float64]) -> NDArray[np.float64]:
    """A hole gets its best piece if one comes, else the next best; `expected` is how many come."""
    left = np.arange(STEPS + 1, dtype=float)
    # A hole depends only on those smaller by at least the smallest size, so do that many at once.
    smallest = int(sizes[0]) if len(sizes) else STEPS
    block = max(smallest, STEPS // _MOST_BLOCKS)
    for start in range(smallest, STEPS, block):
        rooms = np.arange(start, min(start + block, STEPS))
        rest = rooms[:, None] - sizes
        outcomes = np.where(rest >= 0, left[np.maximum(rest, 0)], rooms[:, None])
        order = np.argsort(outcomes, axis=1, kind="stable")
        unfilled = np.exp(-expected[order].cumsum(axis=1))
        chances = -np.diff(unfilled, axis=1, prepend=1.0)
        if_filled = (chances * np.take_along_axis(outcomes, order, axis=1)).sum(axis=1)
        left[rooms] = if_filled + unfilled[:, -1] * rooms
    return left


def _commonest(counts: Mapping[int, float]) -> dict[int, float]:
    """Each rare size is counted as the next larger common one."""
    kept = {*sorted(counts, key=lambda size: -counts[size])[:_MOST_SIZES], max(counts, default=0)}
    merged: dict[int, float] = {}
    for size in sorted(counts, reverse=True):
        if size in kept:
            into = size
        merged[into] = merged.get(into, 0) + counts[size]
    return merged
