"""What a policy is, and the three that need to learn nothing."""

import bisect
import sys
from collections.abc import Collection, Mapping
from typing import NamedTuple

from slotbus.core.placement.vacancies import Ask, Vacancy
from slotbus.core.state.terms import Shape
from slotbus.resources import UNIT

# Best fit as the FGD paper measures it weighs a GPU as much as 16 cores.
_CORES_PER_GPU = 16


class Lesson(NamedTuple):
    mix: Mapping[Shape, float]  # how often each was asked for lately
    vacancies: Collection[Vacancy]  # all or, of over 1,500, an even sample
    turnover: float  # 0 while the fleet only fills, 1 when as much leaves as comes


class Policy:
    """Ranks the places that fit. It cannot refuse one, nor make one fit."""

    most_scored = sys.maxsize
    """How many places that fit are newly scored for one request, the latest to change first."""

    work_per_score = 5
    """About how many microseconds one call of `cost` takes. Turns are cut short by it."""

    def learn(self, lesson: Lesson) -> bool:
        """Called now and then. True if costs have changed."""
        return False

    def cost(self, vacancy: Vacancy, ask: Ask) -> tuple[float, int]:
        """The cost of a place that holds `ask`, and the room of the card that a share goes on.

        It may depend only on its arguments and on what was learnt. Of equals, the first node wins.
        """
        raise NotImplementedError


def tightest_room(vacancy: Vacancy, ask: Ask) -> int:
    return vacancy.rooms[bisect.bisect_left(vacancy.rooms, ask.share)] if ask.share else 0


class FirstFit(Policy):
    def cost(self, vacancy: Vacancy, ask: Ask) -> tuple[float, int]:
        return 0.0, tightest_room(vacancy, ask)


class BestFit(Policy):
    """The node with the least GPU and CPU left."""

    def cost(self, vacancy: Vacancy, ask: Ask) -> tuple[float, int]:
        return (vacancy.gpu + vacancy.cpu / _CORES_PER_GPU) / UNIT, tightest_room(vacancy, ask)


class Spread(Policy):
    """The node with the most GPU and CPU left, and its emptiest card."""

    def cost(self, vacancy: Vacancy, ask: Ask) -> tuple[float, int]:
        left = (vacancy.gpu + vacancy.cpu / _CORES_PER_GPU) / UNIT
        return -left, vacancy.rooms[-1] if ask.share else 0
