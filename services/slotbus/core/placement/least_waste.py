"""The default policy: the place that adds least to a node's expected waste, in GPUs."""

import bisect
from typing import NamedTuple

from slotbus.core.placement import waste_model
from slotbus.core.placement.holes import STEP, Holes
from slotbus.core.placement.policy import Lesson, Policy
from slotbus.core.placement.vacancies import Ask, Kind, Vacancy
from slotbus.core.placement.waste_model import Large, StrandedCapacity
from slotbus.resources import UNIT

_MOST_COPIES = 16


class Weights(NamedTuple):
    patience: float = 30.0  # how many requests a hole on a card waits for its best piece
    turnover: float = 0.6  # how much less it waits where leases end
    glut: float = 0.15  # and where holes outnumber the shares to come
    stranded: float = 0.6  # of free GPU that the node's CPU or memory cannot feed
    stranded_ignored: float = 0.03
    model: float = 1.2  # of free GPU of a kind that constrained requests will use up
    large: float = 0.2  # of room for multi-card requests, by their volume
    scarce: float = 0.3  # of such room where it is running out
    prior: float = 0.5  # imagined requests for the whole of the largest machine
    margin: float = 1.5  # standard errors added to the demand for such room
    nearly: float = 0.2  # of idle cards that would be such room if others left
    returning: float = 0.2  # the part of a machine that counts as supply though it is taken
    together: float = 1e-4  # breaks ties in favour of keeping idle cards on one node


class _Prices(NamedTuple):
    """What is known of one kind of machine."""

    per_unit: float
    large: list[Large]
    credits: dict[tuple[int, int, int], float]


class LeastWaste(Policy):
    """A node's waste is what is left of each card's hole, plus the GPU that its CPU or memory
    cannot feed, less the worth of its room for requests that fit in few other places."""

    most_scored = 32

    def __init__(self, weights: Weights | None = None) -> None:
        self._weights = weights or Weights()
        self.learn(Lesson({}, (), 0.0))

    def learn(self, lesson: Lesson) -> bool:
        mix, vacancies, turnover = lesson
        weights = self._weights
        demands = waste_model.demands_of(mix, vacancies)
        holes = Holes(demands, weights.patience)
        haste = weights.turnover * turnover + weights.glut * holes.glut(vacancies)
        self._holes = holes.waste(min(1.0, haste))
        cpus = [(demand.ask.cpu / demand.ask.gpu, demand.volume) for demand in demands]
        memories = [(demand.ask.memory / demand.ask.gpu, demand.volume) for demand in demands]
        self._stranded_by_cpu = StrandedCapacity(cpus, weights.stranded_ignored, weights.stranded)
        self._stranded_by_memory = StrandedCapacity(
            memories, weights.stranded_ignored, weights.stranded
        )
        self._limited = waste_model.limited_pressure(demands, vacancies, weights.returning)
        self._large = waste_model.large_requests(demands, vacancies, weights.prior, weights.margin)
        # Between these amounts a node has room for the same large requests.
        copies = range(1, _MOST_COPIES + 1)
        self._cpus = sorted({large.ask.cpu * n for large in self._large for n in copies})
        self._memories = sorted({large.ask.memory * n for large in self._large for n in copies})
        return True

    def cost(self, vacancy: Vacancy, ask: Ask) -> tuple[float, int]:
        cpu, memory, cards, share = ask
        gpu = vacancy.gpu
        idle = vacancy.idle
        kind = vacancy.kind
        cpu = vacancy.cpu - cpu
        memory = vacancy.memory - memory
        if not gpu:
            return (0.0 if kind.gpus else cpu / UNIT), 0
        if kind.memo is None:
            kind.memo = self._prices(kind)
        prices: _Prices = kind.memo
        if vacancy.memo is None:
            waste = self._waste(prices, gpu, vacancy.cpu, vacancy.memory)
            vacancy.memo = waste - self._credit(prices, idle, vacancy.cpu, vacancy.memory)
        before: float = vacancy.memo
        cost = self._waste(prices, gpu - share - cards * UNIT, cpu, memory) - before
        if not share:
            return cost - self._credit(prices, idle - cards, cpu, memory), 0
        holes = self._holes
        least = 1e9
        chosen = 0
        for room in vacancy.rooms:
            if share <= room < UNIT:
                change = holes[(room - share) // STEP] - holes[room // STEP]
                if change < least:
                    least = change
                    chosen = room
        if chosen:
            least -= self._credit(prices, idle, cpu, memory)
        if idle:
            opening = holes[(UNIT - share) // STEP] - self._credit(prices, idle - 1, cpu, memory)
            if opening < least:
                least = opening
                chosen = UNIT
        return cost + least, chosen

    def _waste(self, prices: _Prices, gpu: int, cpu: int, memory: int) -> float:
        if not gpu:
            return 0.0
        return (
            self._stranded_by_cpu.of(gpu, cpu)
            + self._stranded_by_memory.of(gpu, memory)
            - gpu * prices.per_unit
        )

    def _credit(self, prices: _Prices, idle: int, cpu: int, memory: int) -> float:
        if idle < 2:
            return 0.0
        key = (idle, bisect.bisect(self._cpus, cpu), bisect.bisect(self._memories, memory))
        if (credit := prices.credits.get(key)) is None:
            credit = prices.credits[key] = self._worth(prices.large, idle, cpu, memory)
        return credit

    def _worth(self, served: list[Large], idle: int, cpu: int, memory: int) -> float:
        common = near = 0.0
        # By number of cards, so that room for eight is worth more than room for four pairs.
        scarce: dict[int, float] = {}
        for _, ask, volume, pressure in served:
            near += volume * ask.cards * ((min(idle, ask.cards) - 1) / (ask.cards - 1)) ** 2
            if ask.cards <= idle and ask.cpu <= cpu and ask.memory <= memory:
                amounts = ((idle, ask.cards), (cpu, ask.cpu), (memory, ask.memory))
                cards = ask.cards * min(_MOST_COPIES, *[free // n for free, n in amounts if n])
                common += volume * cards
                needed = min(1.0, pressure) ** 2 * cards
                scarce[ask.cards] = max(needed, scarce.get(ask.cards, 0.0))
        weights = self._weights
        return (
            weights.nearly * near
            + weights.large * common
            + weights.scarce * sum(scarce.values())
            + weights.together * idle * (idle - 1)
        )

    def _prices(self, kind: Kind) -> _Prices:
        pressure = sum(part for shape, part in self._limited if kind.admits(shape))
        cpu = kind.machine.units.get("cpu", 0)
        large = [each for each in self._large if each.ask.gpu <= kind.gpus and each.ask.cpu <= cpu]
        large = [each for each in large if kind.admits(each.shape)]
        price = self._weights.model * min(1.0, pressure) ** 2
        return _Prices(price / UNIT, large, {})
