"""The stages of a request. All are immutable, so a snapshot needs only a list of them."""

from typing import Literal, NamedTuple

from slotbus.core.slots import Slot
from slotbus.core.terms import Terms


class Waiting(NamedTuple):
    id: str
    terms: Terms
    secret: bytes | None
    reply: int
    at: float
    seq: int = 0
    reason: str = ""  # as it was when the request arrived
    detail: str = ""
    victims: tuple[str, ...] = ()  # the leases that were preempted for it


class Process(NamedTuple):
    """The processes of one attached slot."""

    slot: int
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
    processes: tuple[Process, ...] = ()
    eviction: Eviction | None = None

    @property
    def is_attached(self) -> bool:
        return any(not process.has_exited for process in self.processes)

    @property
    def runs_until(self) -> float | None:
        limit = self.terms.max_runtime_s
        return None if limit is None else self.at + limit

    @property
    def ends_by(self) -> float | None:
        """The time by which it is certain to end, if there is one."""
        times = (self.runs_until, self.eviction.end_at if self.eviction else None)
        return min((time for time in times if time is not None), default=None)

    def process(self, slot: int) -> Process | None:
        return next((process for process in self.processes if process.slot == slot), None)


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
