"""The policies by name: those built in, and those that other packages add."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from slotbus.core.placement.fgd import Fgd
from slotbus.core.placement.least_waste import LeastWaste
from slotbus.core.placement.policy import BestFit, FirstFit, Lesson, Policy, Spread
from slotbus.core.placement.vacancies import Ask, Vacancy

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "slotbus.policies"

_BUILT_IN: dict[str, Callable[[], Policy]] = {
    "least-waste": LeastWaste,
    "first-fit": FirstFit,
    "best-fit": BestFit,
    "spread": Spread,
    "fgd": Fgd,
}
_registered: dict[str, Callable[[], Policy]] = {}


def register_policy(name: str, factory: Callable[[], Policy]) -> None:
    """For this process. A package does it for all by an entry point in `slotbus.policies`."""
    if name in policy_names():
        raise ValueError(f"there is already a policy {name!r}")
    _registered[name] = factory


def policy_names() -> list[str]:
    return list(_BUILT_IN | _installed() | _registered)


def make_policy(name: str) -> Policy:
    return _BUILT_IN[name]() if name in _BUILT_IN else _Plugin(name)


@functools.cache
def _installed() -> dict[str, Callable[[], Policy]]:
    from importlib import metadata  # slow to load, and a built-in policy needs none of it

    points = sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name)
    return {point.name: functools.partial(_load, point) for point in points}


def _load(point: "EntryPoint") -> Policy:
    policy: Policy = point.load()()
    return policy


def _as_count(number: float) -> int:
    return int(min(max(1, number), sys.maxsize))


class _Plugin(Policy):
    """Another package's policy. If it is missing or fails, best fit takes over.

    Its name is in the ledger, so raising would stop every allocator that could change the name.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        try:
            self._policy = (_installed() | _registered)[name]()
            self.most_scored = _as_count(self._policy.most_scored)
            self.work_per_score = _as_count(self._policy.work_per_score)
        except Exception as error:
            self._give_up(error)

    def learn(self, lesson: Lesson) -> bool:
        try:
            return bool(self._policy.learn(lesson))
        except Exception as error:
            self._give_up(error)
            return True

    def cost(self, vacancy: Vacancy, ask: Ask) -> tuple[float, int]:
        try:
            cost, room = self._policy.cost(vacancy, ask)
            return float(cost), int(room)
        except Exception as error:
            self._give_up(error)
            return self._policy.cost(vacancy, ask)

    def _give_up(self, error: Exception) -> None:
        self._policy = BestFit()
        problem = f"policy {self._name!r} is not installed or failed ({error!r}); using best-fit"
        warnings.warn(problem, RuntimeWarning, stacklevel=1)
