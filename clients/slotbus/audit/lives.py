"""What the audit remembers of the ledger, to hold the other topics against it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slotbus.audit.capacity import units
from slotbus.messages.ledger import Offsets, SlotRecord, TermsRecord


class Moment(NamedTuple):
    """Where in the ledger a decision lies."""

    batch: int
    at: float  # when the broker appended the batch
    read: Offsets  # the inputs that were decided before this batch


class Ending(NamedTuple):
    seq: int
    answer: str
    reason: str
    moment: Moment | None  # None: it was in the snapshot


@dataclass(slots=True)
class Attached:
    """One slot that had processes."""

    request_id: str
    node: str
    reporter: str
    seq: int
    ended_seq: float = math.inf
    freed_seq: float = math.inf
    has_exited: bool = False
    is_forgotten: bool = False


@dataclass(slots=True)
class Life:
    """One request, from its first decision to its last."""

    id: str
    secret: bytes | None
    reply: int
    begun: Moment | None  # None: it was in the snapshot
    queued_seq: int | None = None
    token: int | None = None
    granted: Moment | None = None
    granted_at: float = 0.0
    places: int | None = None  # a hash of its nodes and devices
    nodes: tuple[str, ...] = ()
    ending: Ending | None = None


@dataclass(slots=True)
class Holding:
    """The rest of a lease, kept only while it lasts."""

    life: Life
    terms: TermsRecord
    slots: list[SlotRecord]
    attached: dict[int, Attached] = field(default_factory=dict)
    warnings: dict[str, float] = field(default_factory=dict)  # the earliest end, by reason


class Expiry(NamedTuple):
    life: Life
    ttl_s: float
    not_before: float  # going by the ledger alone
    moment: Moment


class Departure(NamedTuple):
    """A claim that a heartbeat showed the processes of one of these slots in one of `states`."""

    guarantee: int
    what: str
    slots: tuple[tuple[tuple[int, int], int], ...]  # with the least `applied` that counts
    states: tuple[str | None, ...]  # None: not listed at all
    moment: Moment


def places_of(slots: Iterable[Mapping[str, Any]]) -> int:
    """Equal for a grant's slots in the ledger and in an answer."""
    return hash(
        tuple(
            (slot["node"], *((device["id"], units(device["share"])) for device in slot["devices"]))
            for slot in slots
        )
    )
