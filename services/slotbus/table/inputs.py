"""Checks heartbeats and assignments, and cuts them down to what a row needs.

What would not fit in a row raises MessageError here, before any state has changed.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from slotbus.messages import (
    Assignment,
    Heartbeat,
    MessageError,
    NodeRow,
    limits,
    notes,
    pack,
    unpack,
)
from slotbus.messages.fields import check_node_amounts
from slotbus.messages.table import SavedNode
from slotbus.messages.table_inputs import Usage
from slotbus.resources import GPU, UNIT, ResourceError, ResourceProfile

MAX_HEARTBEAT_BYTES = limits.MAX_RECORD_BYTES // 2

_SHOWN = {"reporter", "incarnation", "applied", "inventory", "slots", "offers", "ready_for"}
_FEW_SLOTS = 32


class RowBudget(NamedTuple):
    """Keeps within a record a row, and the changelog entry that holds it and its notes again."""

    heartbeat_bytes: int
    notes_bytes: int
    """For `cordons`, and as much for `withheld`. Each gives up half of what `shares` takes."""

    @classmethod
    def within(cls, record_bytes: int) -> Self:
        heartbeat_bytes = min(MAX_HEARTBEAT_BYTES, record_bytes * 7 // 10)
        rest = record_bytes - heartbeat_bytes - limits.RECORD_HEADROOM_BYTES
        return cls(heartbeat_bytes, rest // 4)


class RawHeartbeat(NamedTuple):
    """A heartbeat that is unpacked but not yet validated, which most never need to be."""

    body: dict[str, Any]
    seq: int
    content: bytes
    """All but `seq` and `usage`. Equal to a valid heartbeat's, it is valid."""
    usage: bytes

    @classmethod
    def read(cls, raw: bytes | None) -> Self:
        body = unpack(raw, MAX_HEARTBEAT_BYTES)
        rest = body.copy()
        seq = rest.pop("seq", None)
        usage = rest.pop("usage", None)
        if type(seq) is not int or not 0 <= seq < 2**63 or body.get("type") != "heartbeat":
            seq = Heartbeat.decode(raw).seq  # raises, and names the cause
        try:
            return cls(body, seq, pack(rest), pack(usage))
        except ValueError:  # msgpack reads deeper than it writes
            raise MessageError(
                f"the message is nested deeper than {limits.MAX_NESTING} levels"
            ) from None


@dataclass(frozen=True, slots=True)
class HeartbeatPart:
    """The part of a row that comes from one heartbeat."""

    reporter: str
    incarnation: str
    seq: int
    time_ms: int
    total: ResourceProfile
    packed: bytes
    """Its fields of the row as a msgpack map, so that an assignment need not encode them again."""
    usage: bytes
    """Likewise, and apart because it changes far more often."""

    def within(self, budget: RowBudget) -> Self:
        if (size := len(self.packed) + len(self.usage)) > budget.heartbeat_bytes:
            raise MessageError(
                f"its row would have {size:,} bytes; with the topics' max.message.bytes the limit "
                f"is {budget.heartbeat_bytes:,}"
            )
        return self

    @classmethod
    def of(cls, source: Heartbeat | NodeRow, time_ms: int) -> Self:
        total = source.inventory.total
        _check_plausible("inventory.total", total)
        if (inventory := source.inventory.with_logical_gpus()) is not source.inventory:
            source = source.model_copy(update={"inventory": inventory})
        packed = pack(source.model_dump(include=_SHOWN, exclude_defaults=True))
        usage = _packed_usage(source)
        return cls(source.reporter, source.incarnation, source.seq, time_ms, total, packed, usage)

    def with_usage(self, beat: RawHeartbeat, time_ms: int) -> "HeartbeatPart":
        """For a heartbeat that has the content of this one."""
        usage = _packed_usage(Usage.from_any_language(beat.body))
        return replace(self, seq=beat.seq, time_ms=time_ms, usage=usage)

    def is_newer_than(self, other: "HeartbeatPart") -> bool:
        if self.incarnation == other.incarnation:
            return self.seq > other.seq
        return self.time_ms > other.time_ms


class AssignmentPart(NamedTuple):
    """The part of a row that comes from an assignment."""

    version: int = 0
    allocated: ResourceProfile = ResourceProfile.ZERO
    leases: int = 0
    cordons: tuple[dict[str, Any], ...] = ()
    withheld: tuple[dict[str, Any], ...] = ()
    shares: Mapping[str, int] = {}

    @classmethod
    def of(cls, assignment: Assignment) -> Self:
        profiles = tuple([slot.profile for slot in assignment.slots])
        try:
            allocated = (_merged if len(profiles) > _FEW_SLOTS else _merged_before)(profiles)
        except ResourceError as error:
            raise MessageError(f"slots: {error}") from None
        leases = len({slot.request_id for slot in assignment.slots})
        return cls._checked(assignment.version, allocated, leases, _shares(assignment), assignment)

    @classmethod
    def recalled(cls, source: NodeRow | SavedNode) -> Self:
        return cls._checked(source.assigned, source.allocated, source.leases, source.shares, source)

    @classmethod
    def _checked(
        cls,
        version: int,
        allocated: ResourceProfile,
        leases: int,
        shares: Mapping[str, int],
        source: Assignment | NodeRow | SavedNode,
    ) -> Self:
        _check_plausible("slots", allocated)
        cordons = tuple(note.model_dump(exclude_defaults=True) for note in source.cordons)
        withheld = tuple(note.model_dump(exclude_defaults=True) for note in source.withheld)
        return cls(version, allocated, leases, cordons, withheld, shares)

    def within(self, budget: RowBudget) -> Self:
        size = len(pack(self.shares)) if self.shares else 0
        if size > budget.notes_bytes:
            return self._replace(shares={}).within(budget)
        if not (self.cordons or self.withheld):
            return self
        room = budget.notes_bytes - size // 2
        return self._replace(
            cordons=notes.fitted(self.cordons, room), withheld=notes.fitted(self.withheld, room)
        )

    @property
    def cordons_node(self) -> bool:
        return any("device" not in note for note in self.cordons)

    def to_wire(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "assigned": self.version,
            "allocated": self.allocated.to_wire(),
            "leases": self.leases,
            "cordons": self.cordons,
        }
        if self.withheld:
            fields["withheld"] = self.withheld
        if self.shares:
            fields["shares"] = self.shares
        return fields


def _shares(assignment: Assignment) -> dict[str, int]:
    """A slot with less than one GPU has that part of one card. Any other has its cards whole."""
    shares: dict[str, int] = {}
    for slot in assignment.slots:
        share = min(slot.profile.units.get(GPU, UNIT), UNIT)
        for device in slot.devices:
            shares[device] = shares.get(device, 0) + share
    return shares


def _packed_usage(source: Heartbeat | NodeRow | Usage) -> bytes:
    return pack(source.model_dump(include={"usage"}, exclude_defaults=True))


def _merged(profiles: tuple[ResourceProfile, ...]) -> ResourceProfile:
    return functools.reduce(ResourceProfile.merge, profiles, ResourceProfile.ZERO)


# A fleet repeats a few combinations of slots.
_merged_before = functools.lru_cache(maxsize=4096)(_merged)


def _check_plausible(field: str, profile: ResourceProfile) -> None:
    try:
        check_node_amounts(profile)
    except ResourceError as error:
        raise MessageError(f"{field}: {error}") from None
