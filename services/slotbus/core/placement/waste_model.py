"""What the mix of requests says about free GPU: how much of it will probably never be used."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slotbus.core.placement.vacancies import Ask, Kind, Vacancy, ask_of
from slotbus.core.terms import Shape
from slotbus.resources import UNIT, ResourceProfile

STEPS = 1000
STEP = UNIT // STEPS
_MOST_SIZES = 64
_MOST_LIMITED = 24
_MOST_LARGE = 16
_MOST_SURVEYED = 2000


class Demand(NamedTuple):
    """One shape that takes GPU."""

    shape: Shape
    ask: Ask
    slots: float  # how many were asked for
    volume: float  # its part of all the GPU asked for


class Large(NamedTuple):
    """Requests for several cards on one node."""

    shape: Shape
    ask: Ask
    volume: float
    pressure: float  # the part of the room for them that they and larger ones will need


def demands_of(mix: Mapping[Shape, float], vacancies: Collection[Vacancy]) -> list[Demand]:
    memories = Counter(v.kind.card_memory for v in vacancies if v.gpu and v.kind.card_memory)
    usual_memory = memories.most_common(1)[0][0] if memories else None
    asks = [(shape, ask_of(shape, usual_memory), n * shape.count) for shape, n in mix.items()]
    total = sum(ask.gpu * slots for _, ask, slots in asks)
    return [Demand(s, ask, n, ask.gpu * n / total) for s, ask, n in asks if ask.gpu]


def hole_waste(demands: Sequence[Demand], patience: float) -> list[float]:
    """For each room on a card, in steps, the GPUs that will be left of it.

    A hole gets its best piece with chance 1 - exp(-patience x that size's frequency), failing that
    the next best, and so on.
    """
    counts: dict[int, float] = defaultdict(float)
    for demand in demands:
        counts[max(1, min(demand.ask.gpu, UNIT) // STEP)] += demand.slots
    total = sum(counts.values())
    while len(counts) > _MOST_SIZES:
        counts = _coarser(counts)
    sizes = np.array(sorted(size for size in counts if size < STEPS), dtype=int)
    frequency = np.array([counts[size] / total for size in sizes])
    left = np.arange(STEPS + 1, dtype=float)
    # A hole depends only on those smaller by at least the smallest size, so do that many at once.
    block = int(sizes[0]) if len(sizes) else STEPS
    for start in range(block, STEPS, block):
        rooms = np.arange(start, min(start + block, STEPS))
        rest = rooms[:, None] - sizes
        outcomes = np.where(rest >= 0, left[np.maximum(rest, 0)], rooms[:, None])
        order = np.argsort(outcomes, axis=1, kind="stable")
        unfilled = np.exp(-patience * frequency[order].cumsum(axis=1))
        chances = -np.diff(unfilled, axis=1, prepend=1.0)
        expected = (chances * np.take_along_axis(outcomes, order, axis=1)).sum(axis=1)
        left[rooms] = expected + unfilled[:, -1] * rooms
    left[STEPS] = 0
    return (left / STEPS).tolist()  # type: ignore[no-any-return]


def _coarser(counts: Mapping[int, float]) -> dict[int, float]:
    """Merge the rarest size into the next larger."""
    rarest = min(counts.keys() - {max(counts)}, key=lambda size: (counts[size], size))
    merged = dict(counts)
    merged[min(size for size in counts if size > rarest)] += merged.pop(rarest)
    return merged


class Hunger:
    """The GPUs that a node's free CPU, or memory, cannot feed, averaged over the demand.

    Between two requests' appetites it is linear: gpu x per_gpu[i] - amount x per_amount[i].
    """

    def __init__(
        self, appetites: Sequence[tuple[float, float]], ignored: float, weight: float
    ) -> None:
        """`appetites` are amounts per unit of GPU, with their volumes."""
        self.knots: list[float] = []
        self.per_gpu, self.per_amount = [0.0], [0.0]
        volume, slope = -ignored, 0.0
        for appetite, part in sorted(appetites, reverse=True):
            if appetite <= 0:
                break
            # A shortfall counts only beyond `ignored`, so the curve starts where it gets there.
            if volume > appetite * slope and not self.knots:
                self._bend(volume / slope, volume * weight, slope * weight)
            volume, slope = volume + part, slope + part / appetite
            if self.knots:
                self._bend(appetite, volume * weight, slope * weight)
        if volume > 0 and not self.knots:
            self._bend(volume / slope, volume * weight, slope * weight)

    def _bend(self, knot: float, per_gpu: float, per_amount: float) -> None:
        self.knots.insert(0, knot)
        self.per_gpu.insert(0, per_gpu / UNIT)
        self.per_amount.insert(0, per_amount / UNIT)

    def __call__(self, gpu: int, amount: int) -> float:
        piece = bisect.bisect(self.knots, amount / gpu)
        return gpu * self.per_gpu[piece] - amount * self.per_amount[piece]


def limited_pressure(
    demands: Sequence[Demand], vacancies: Collection[Vacancy]
) -> list[tuple[Shape, float]]:
    """For requests that only some machines admit: the part of those machines that they will need."""
    volumes: dict[Shape, float] = defaultdict(float)
    for shape, _, _, volume in demands:
        if shape.constraints or shape.gpu_memory:
            volumes[_limits_of(shape)] += volume
    free: Counter[Kind] = Counter()
    for vacancy in _survey(vacancies) if volumes else ():
        free[vacancy.kind] += vacancy.gpu * len(vacancy.places)
    pressures = []
    for shape in sorted(volumes, key=lambda shape: -volumes[shape])[:_MOST_LIMITED]:
        admitted = sum(gpu for kind, gpu in free.items() if kind.admits(shape))
        if admitted < free.total():
            pressures.append((shape, volumes[shape] * free.total() / max(admitted, STEP)))
    return pressures


def large_requests(
    demands: Sequence[Demand], vacancies: Collection[Vacancy], prior: float
) -> list[Large]:
    """The multi-card requests, with `prior` imagined ones that need all of the largest machine."""
    survey = _survey(vacancies)
    roomy = [vacancy for vacancy in survey if vacancy.idle > 1]
    if not roomy:
        return []
    volumes: dict[tuple[Shape, Ask], float] = defaultdict(float)
    for shape, ask, _, volume in demands:
        if ask.cards > 1:
            volumes[_limits_of(shape), ask] += volume
    classes = _commonest(volumes)
    largest = max(roomy, key=lambda vacancy: (vacancy.idle, vacancy.cpu, vacancy.memory))
    asked = sum(demand.ask.gpu * demand.slots for demand in demands) / UNIT
    imagined = prior * largest.idle / (asked + prior * largest.idle)
    classes.append((_ANYWHERE, Ask(largest.cpu, largest.memory, largest.idle), imagined))
    free = sum(vacancy.gpu * len(vacancy.places) for vacancy in survey) / UNIT
    found = []
    for shape, ask, volume in classes:
        room = ask.cards * sum(
            (vacancy.copies(ask) or 0) * len(vacancy.places)
            for vacancy in roomy
            if vacancy.holds(ask) and vacancy.kind.admits(shape)
        )
        rivals = sum(v for s, a, v in classes if shape in (s, _ANYWHERE) and _covers(a, ask))
        found.append(Large(shape, ask, volume, rivals * free / max(room, 1)))
    return found


def _commonest(volumes: Mapping[tuple[Shape, Ask], float]) -> list[tuple[Shape, Ask, float]]:
    """Too many are merged by their number of cards, each run into its hungriest."""
    if len(volumes) <= _MOST_LARGE:
        return [(shape, ask, volume) for (shape, ask), volume in volumes.items()]
    ranked = sorted(volumes, key=lambda key: -volumes[key])
    kept = [(shape, ask, volumes[shape, ask]) for shape, ask in ranked[:_MOST_LARGE]]
    rest: dict[int, tuple[Ask, float]] = {}
    for shape, ask in ranked[_MOST_LARGE:]:
        if ask.cards in rest or len(rest) < _MOST_LARGE // 2:
            least, volume = rest.get(ask.cards, (ask, 0.0))
            rest[ask.cards] = Ask(*map(min, least, ask)), volume + volumes[shape, ask]
    return kept + [(_ANYWHERE, ask, volume) for ask, volume in rest.values()]


def _covers(larger: Ask, ask: Ask) -> bool:
    """Roughly, since near-equal requests compete for the same machines."""
    return all(ours * 1.2 >= theirs for ours, theirs in zip(larger, ask, strict=True))


def _survey(vacancies: Collection[Vacancy]) -> list[Vacancy]:
    """Those with free GPU; of very many, the shared ones and an even sample of the rest."""
    free = [vacancy for vacancy in vacancies if vacancy.gpu]
    return free[:: 1 + len(free) // _MOST_SURVEYED]


_ANYWHERE = Shape(ResourceProfile(extended={"gpu": 1}))


def _limits_of(shape: Shape) -> Shape:
    return Shape(_ANYWHERE.profile, gpu_memory=shape.gpu_memory, constraints=shape.constraints)
