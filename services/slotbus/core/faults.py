"""Bugs that the core caught. Each costs only its subject: one input, request, lease or node.

Searches change nothing, so an error in one leaves the state whole. An error while a decision is
being applied does not. The state is then dropped and loaded again from the ledger, and the subject
is quarantined so that it cannot do the same to the next one.
"""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

_QUARANTINE_S = 600.0


class Fault(NamedTuple):
    activity: str
    subject: Hashable
    error: Exception


class TornStateError(Exception):
    """The state may be half changed: drop it."""


class Faults:
    """It outlives each state. Whoever drives the core empties `caught`, and reports them."""

    def __init__(self) -> None:
        self.caught: deque[Fault] = deque(maxlen=100)
        self._quarantined_until: dict[tuple[str, Hashable], float] = {}

    def note(self, activity: str, subject: Hashable, error: Exception) -> None:
        self.caught.append(Fault(activity, subject, error))

    def quarantine(self, activity: str, subject: Hashable, now: float) -> None:
        self._quarantined_until[activity, subject] = now + _QUARANTINE_S

    def is_quarantined(self, activity: str, subject: Hashable, now: float) -> bool:
        """Each time that it is counts as the fault happening again."""
        if not self._quarantined_until:
            return False
        if is_so := self._quarantined_until.get((activity, subject), now) > now:
            self.note(activity, subject, TornStateError("it is in quarantine"))
        return is_so
