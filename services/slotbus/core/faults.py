"""Bugs that the core caught. Each costs only its subject: one input, request, lease or node.

Searches change nothing, so an error in one leaves the state whole. An error while a decision is
being applied does not. The state is then dropped and loaded again from the ledger, and the subject
is quarantined so that it cannot do the same to the next one.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

_QUARANTINE_S = 600.0


class CaughtBug(NamedTuple):
    activity: str
    subject: str
    error: Exception


class TornStateError(Exception):
    """The state may be half changed: drop it."""


class Faults:
    """It outlives each state. Whoever drives the core empties `caught`, and reports them."""

    def __init__(self) -> None:
        self.caught: deque[CaughtBug] = deque(maxlen=100)
        self.nodes: dict[str, bool] = {}  # to look at again, with whether to close each until then
        self.has_quarantined = False
        self._quarantined_until: dict[tuple[str, str], float] = {}

    def note(self, activity: str, subject: str, error: Exception) -> None:
        self.caught.append(CaughtBug(activity, subject, error))

    def note_node(
        self, activity: str, name: str, error: Exception, *, closes: bool = False
    ) -> None:
        self.note(activity, name, error)
        self.nodes[name] = closes or self.nodes.get(name, False)

    @contextlib.contextmanager
    def contained(self, activity: str, name: str) -> Iterator[None]:
        """For the part of a search that reads one node, so that the search goes on without it."""
        try:
            yield
        except Exception as error:
            self.note_node(activity, name, error)

    def quarantine(self, activity: str, subject: str, now: float) -> None:
        self.has_quarantined = True
        self._quarantined_until[activity, subject] = now + _QUARANTINE_S

    def is_quarantined(self, activity: str, subject: str, now: float) -> bool:
        """Each time that it is counts as the fault happening again."""
        if is_so := self._quarantined_until.get((activity, subject), now) > now:
            self.note(activity, subject, TornStateError("it is in quarantine"))
        return is_so
