"""Work, counted so that a turn ends on time and a simulation repeats exactly.

A unit is about a microsecond of CPU. Code charges for what it does, and never reads a clock.

Whatever may be long is a `Search`: a generator that yields when the budget is spent, and returns
its result. The state may change while it is suspended, so across a yield it keeps only copies and
lists of its own, and what it returns is a proposal that has yet to be verified.
"""

import math
from collections import deque
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

T = TypeVar("T")
Search = Generator[None, None, T]

TURN = 15_000.0
"""A turn ends with the first step that takes it past this much work."""


class SearchError(Exception):
    """A search met a bug. The argument is the request that it was for, or None."""


class Budget:
    """It has no limit until a turn begins."""

    __slots__ = ("limit", "spent")

    def __init__(self) -> None:
        self.spent = 0
        self.limit = math.inf

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.limit

    def begin_turn(self) -> None:
        self.limit = self.spent + TURN

    def charge(self, work: int) -> bool:
        """True if the budget is now spent."""
        self.spent += work
        return self.spent >= self.limit


class SearchTask(Generic[T]):
    """A search that goes on from one turn to the next. Dropping it needs no clean-up."""

    __slots__ = ("_search", "request_id", "result", "spent")
    result: T

    def __init__(self, search: Search[T], request_id: str | None = None) -> None:
        self.request_id = request_id
        self.spent = 0
        self._search = search

    def advance(self, budget: Budget, limit: float | None = None) -> bool:
        """Search until `limit` is spent, by default to the turn's end. True if it has a result."""
        began = budget.spent
        outer_limit = budget.limit
        budget.limit = outer_limit if limit is None else limit
        try:
            next(self._search)
        except StopIteration as finished:
            self.result = finished.value
            return True
        except SearchError:
            raise  # from a task within this one, which is the one to blame
        except Exception as error:
            raise SearchError(self.request_id) from error
        finally:
            budget.limit = outer_limit
            self.spent += budget.spent - began
        return False


def on_behalf_of(request_id: str, search: Search[T]) -> Search[T]:
    """A bug in this part of a search is that request's, whoever the whole search is for."""
    try:
        return (yield from search)
    except SearchError:
        raise
    except Exception as error:
        raise SearchError(request_id) from error


class RoundRobin:
    """Shares turns between activities. Each is called for as long as it says that it did work."""

    def __init__(self, budget: Budget, *activities: Callable[[], bool]) -> None:
        self._budget = budget
        self._activities = activities
        self._order = deque(activities)

    def run(self) -> bool:
        """True if none has work left. Else the next run begins after the one that ran out."""
        idle = 0
        while idle < len(self._order):
            if self._budget.is_spent:
                return False
            activity = self._order[0]
            self._order.rotate(-1)
            idle += 1
            while activity():
                idle = 1
                if self._budget.spent >= self._budget.limit:
                    return False
        self._order = deque(self._activities)
        return True
