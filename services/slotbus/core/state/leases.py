"""The stages of a request. All are immutable, so a snapshot needs only a list of them."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from slotbus.core.state.slots import Slot
from slotbus.core.state.terms import Terms


class Waiting(NamedTuple):
    id: str
    terms: Terms
    secret: bytes | None
    reply: int
    at: float
    lapse_s: float | None = None
    seq: int = 0
    reason: str = ""  # as it was when the request arrived
    detail: str = ""
    victims: tuple[str, ...] = ()  # the leases that were preempted for it


class AttachedSlot(NamedTuple):
    """The processes of one attached slot."""

    reporter: str
    seq: int
    has_exited: bool = False


class Eviction(NamedTuple):
    """The holder was told to leave."""

    seq: int
    reason: str
    detail: str
    end_at: float | None
    for_id: str | None


class Lease(NamedTuple):
    id: str
    terms: Terms
    secret: bytes | None
    reply: int
    token: int
    at: float
    asked_at: float
    slots: tuple[Slot, ...]
    processes: Mapping[int, AttachedSlot] = {}  # by the slot's place
    # These are kept apart because `uncordon` takes back the one and not the other.
    drain: Eviction | None = None
    dismissal: Eviction | None = None  # a preemption or a revocation

    @property
    def is_attached(self) -> bool:
        return any(not process.has_exited for process in self.processes.values())

    @property
    def eviction(self) -> Eviction | None:
        """The notice that ends it first."""
        if self.drain and self.dismissal:
            return min(self.dismissal, self.drain, key=lambda told: told.end_at or math.inf)
        return self.drain or self.dismissal

    @property
    def ends_by(self) -> float | None:
        """The time by which it is certain to end, if there is one."""
        limit_s = self.terms.max_runtime_s
        runs_until = None if limit_s is None else self.at + limit_s
        if (eviction := self.eviction) is None or eviction.end_at is None:
            return runs_until
        return min(eviction.end_at, runs_until or math.inf)


class Vacating(NamedTuple):
    """A slot of an ended lease, held until its node reports the processes gone."""

    id: str
    terms: Terms
    slot: Slot
    reporter: str
    seq: int  # of the ending
    reason: str


class Closed(NamedTuple):
    digest: bytes
    secret: bytes | None
    reply: int
    seq: int
    answer: Literal["rejected", "ended"]
    reason: str
    detail: str
    token: int | None
