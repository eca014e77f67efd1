"""What the mix of requests says about free GPU: how much of it will probably never be used."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slotbus.core.placement.vacancies import Ask, Kind, Vacancy, ask_of
from slotbus.core.state.terms import Shape
from slotbus.resources import UNIT, ResourceProfile

_MOST_LIMITED = 24
_MOST_KINDS = 64
_MOST_LARGE = 16
_ANYWHERE = Shape(ResourceProfile(extended={"gpu": 1}))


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
    memories = Counter([v.kind.card_memory for v in vacancies if v.gpu and v.kind.card_memory])
    usual_memory = memories.most_common(1)[0][0] if memories else None
    asks = [(shape, ask_of(shape, usual_memory), n * shape.count) for shape, n in mix.items()]
    total = sum(ask.gpu * slots for _, ask, slots in asks)
    return [Demand(s, ask, n, ask.gpu * n / total) for s, ask, n in asks if ask.gpu]


class StrandedCapacity:
    """The GPUs that a node's free CPU, or memory, cannot feed, averaged over the demand.

    Between two requests' appetites it is linear: gpu x per_gpu[i] - amount x per_amount[i].
    """

    def __init__(
        self, appetites: Sequence[tuple[float, float]], ignored: float, weight: float
    ) -> None:
        """`appetites` are amounts per unit of GPU, with their volumes."""
        self.knots: list[float] = []
        self.per_gpu = [0.0]
        self.per_amount = [0.0]
        volume = -ignored
        slope = 0.0
        for appetite, part in sorted(appetites, reverse=True):
            if appetite <= 0:
                break
            # A shortfall counts only beyond `ignored`, so the curve starts where it gets there.
            if volume > appetite * slope and not self.knots:
                self._bend(volume / slope, volume * weight, slope * weight)
            volume = volume + part
            slope = slope + part / appetite
            if self.knots:
                self._bend(appetite, volume * weight, slope * weight)
        if volume > 0 and not self.knots:
            self._bend(volume / slope, volume * weight, slope * weight)

    def _bend(self, knot: float, per_gpu: float, per_amount: float) -> None:
        self.knots.insert(0, knot)
        self.per_gpu.insert(0, per_gpu / UNIT)
        self.per_amount.insert(0, per_amount / UNIT)

    def of(self, gpu: int, amount: int) -> float:
        piece = bisect.bisect(self.knots, amount / gpu)
        return gpu * self.per_gpu[piece] - amount * self.per_amount[piece]


def limited_pressure(
    demands: Sequence[Demand], vacancies: Collection[Vacancy], returning: float
) -> list[tuple[Shape, float]]:
    """For requests that only some machines admit: the part of those that they will need.

    Supply is the GPU that is free, and the part `returning` of all GPU, which may come free.
    """
    volumes: dict[Shape, float] = defaultdict(float)
    for shape, _, _, volume in demands:
        if shape.constraints or shape.gpu_memory:
            volumes[_limits_of(shape)] += volume
    free: Counter[Kind] = Counter()
    for vacancy in vacancies if volumes else ():
        free[vacancy.kind] += int(vacancy.gpu + returning * vacancy.kind.gpus) * len(vacancy.places)
    pressures = []
    kinds = free.most_common(_MOST_KINDS)
    supply = sum(gpu for _, gpu in kinds)
    for shape in sorted(volumes, key=lambda shape: -volumes[shape])[:_MOST_LIMITED]:
        admitted = sum(gpu for kind, gpu in kinds if kind.admits(shape))
        if admitted < supply:
            pressures.append((shape, volumes[shape] * supply / max(admitted, 1)))
    return pressures


def large_requests(
    demands: Sequence[Demand], vacancies: Collection[Vacancy], prior: float, margin: float
) -> list[Large]:
    """The multi-card requests, with `prior` imagined ones that need all of the largest machine.

    A rare request's part of the demand is known only roughly, and a machine that was broken up
    stays so. Its pressure therefore counts `margin` standard errors more than were seen.
    """
    roomy = [vacancy for vacancy in vacancies if vacancy.idle > 1]
    if not roomy:
        return []
    volumes: dict[tuple[Shape, Ask], float] = defaultdict(float)
    for shape, ask, _, volume in demands:
        if ask.cards > 1:
            volumes[_limits_of(shape), ask] += volume
    classes = _commonest(volumes)
    largest = max(roomy, key=lambda vacancy: (vacancy.idle, vacancy.cpu, vacancy.memory))
    asked = sum(demand.ask.gpu * demand.slots for demand in demands) / UNIT
    asked += prior * largest.idle
    imagined = prior * largest.idle / asked
    classes.append((_ANYWHERE, Ask(largest.cpu, largest.memory, largest.idle), imagined))
    free = sum(vacancy.gpu * len(vacancy.places) for vacancy in vacancies) / UNIT
    amounts = np.array([(v.cpu, v.memory, v.idle) for v in roomy], np.int64)
    kinds = dict(Counter([vacancy.kind for vacancy in roomy]).most_common(_MOST_KINDS))
    found = []
    for shape, ask, volume in classes:
        admitting = {kind for kind in kinds if kind.admits(shape)}
        nodes = np.array([len(v.places) if v.kind in admitting else 0 for v in roomy])
        copies = np.min(
            [amounts[:, n] // units for n, units in enumerate(ask[:3]) if units], axis=0
        )
        room = ask.cards * int(copies @ nodes)
        rivals = sum(v for s, a, v in classes if shape in (s, _ANYWHERE) and _covers(a, ask))
        standard_error = math.sqrt(rivals * ask.cards / asked)
        pressure = (rivals + margin * standard_error) * free / max(room, 1)
        found.append(Large(shape, ask, volume, pressure))
    return found


def _commonest(volumes: Mapping[tuple[Shape, Ask], float]) -> list[tuple[Shape, Ask, float]]:
    """The rare ones are merged by their number of cards, into the least that any of them asks."""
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


def _limits_of(shape: Shape) -> Shape:
    return Shape(_ANYWHERE.profile, gpu_memory=shape.gpu_memory, constraints=shape.constraints)
