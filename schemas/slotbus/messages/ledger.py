"""The stored form of decisions, batches and snapshots.

These are typed maps, not models: the allocator writes thousands a second with no conversion, and
pydantic still validates each when it is read. Times are the broker's, in seconds since 1970.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal, NotRequired, TypeVar, cast, get_args

from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from slotbus.messages.cautions import CautionReason
from slotbus.messages.codec import MessageError, NewerFormatError, describe, unpack
from slotbus.messages.job_decisions import JobDecision
from slotbus.messages.typed_maps import checked

T = TypeVar("T")
Amounts = dict[str, int | str]


class RequestBody(TypedDict, total=False):
    """A request's body. Fields at their defaults are left out."""

    profile: Amounts | str
    count: int
    gpu_memory: int
    node: str
    constraints: list[str]
    pack_by: str
    spread_by: str
    role: str
    gpu_resources: bool
    ttl_s: float
    wait_s: float
    max_runtime_s: float
    priority: int
    tenant: str
    owner: str
    preemptible: bool


class TermsRecord(RequestBody, total=False):
    pool_runtime_s: float  # the time limit that the pool gave a request which named none


class DeviceRecord(TypedDict):
    id: str
    index: int | None
    share: int | str
    resource: NotRequired[str]  # gpu if left out
    memory: NotRequired[int]  # of a shared card
    api: NotRequired[str]
    selector: NotRequired[str]
    amounts: NotRequired[Amounts]  # of a device that is sold by amounts, or has unified memory


class SlotRecord(TypedDict):
    node: str
    profile: Amounts
    devices: list[DeviceRecord]
    items: NotRequired[dict[str, list[int | str]]]


class _RequestFields(TypedDict):
    seq: int
    id: str
    secret: bytes | None  # a hash
    reply: int


class Queue(_RequestFields):
    op: Literal["queue"]
    at: float
    terms: TermsRecord
    reason: str
    detail: str
    lapse_s: NotRequired[float]
    victims: NotRequired[list[str]]  # only in a snapshot: the leases preempted for it


class Grant(_RequestFields):
    """Its `seq` is the lease's fencing token."""

    op: Literal["grant"]
    at: float
    asked_at: float
    terms: TermsRecord
    slots: list[SlotRecord]


class Close(_RequestFields):
    """A request ends with no lease. In a snapshot: any ended request that is still remembered."""

    op: Literal["close"]
    digest: bytes
    answer: Literal["rejected", "ended"]
    reason: str
    detail: str
    token: int | None


class End(TypedDict):
    """A lease ends. Slots that were attached stay held until each is freed."""

    op: Literal["end"]
    seq: int
    id: str
    token: int
    at: float
    reason: str
    detail: str
    exit_status: NotRequired[int]  # of the process whose exit ended it
    for_id: NotRequired[str]  # the request that its idle cards are kept for


class Warn(TypedDict):
    """A holder is told to leave, by `end_at` if that is set."""

    op: Literal["warn"]
    seq: int
    id: str
    reason: str
    detail: str
    end_at: float | None
    for_id: str | None  # the request that a preemption makes room for


class Reprieve(TypedDict):
    """A holder that was told to leave a drained node may stay after all."""

    op: Literal["reprieve"]
    seq: int
    id: str


class Cautioned(TypedDict):
    """A holder is told that its lease ends after `grace_s`, unless it keeps to its booking."""

    op: Literal["caution"]
    seq: int
    id: str
    reason: CautionReason
    detail: str
    at: float
    grace_s: float
    idle_s: float  # what the reporters of idle cards had counted by then


class CautionLifted(TypedDict):
    op: Literal["lift"]
    seq: int
    id: str
    reason: CautionReason


class Attach(TypedDict):
    op: Literal["attach"]
    seq: int
    id: str
    slot: int
    reporter: str


class Refuse(TypedDict):
    """A reporter may not start a process. A decision, so that its attachments get a new version."""

    op: Literal["refuse"]
    seq: int
    node: str
    ask: str
    detail: str


class Commanded(TypedDict):
    """An operator's command and its answer, which the next leader could not work out again."""

    op: Literal["command"]
    seq: int
    at: float
    command: str
    reply: int
    answer: dict[str, Any]
    digest: NotRequired[bytes]  # of a command with a nonce, to know a resent copy by


class Exit(TypedDict):
    """One slot of a gang has finished, while the lease goes on."""

    op: Literal["exit"]
    seq: int
    id: str
    slot: int


class Free(TypedDict):
    """A held slot is empty, says a heartbeat with this `applied`; None if it was forgotten."""

    op: Literal["free"]
    seq: int
    node: str
    token: int
    slot: int
    applied: int | None
    exit_status: NotRequired[int]  # of its first process


class Capacity(TypedDict):
    """A node's total, noted before the first grant against it so that an audit can check."""

    op: Literal["capacity"]
    seq: int
    node: str
    total: Amounts


class CordonSet(TypedDict):
    op: Literal["cordon"]
    seq: int
    node: str
    device: str | None
    reason: str | None  # None lifts it


class NodeForgotten(TypedDict):
    op: Literal["forget"]
    seq: int
    node: str


class Renamed(TypedDict):
    """A machine has a new name. Its slots and cordons move there, and `node` is forgotten."""

    op: Literal["rename"]
    seq: int
    node: str
    to: str


class TenantRecord(TypedDict):
    limit: Amounts | None
    weight: float
    borrow: bool
    max_priority: int | None
    key_hash: str | None


class QuotaSet(TypedDict):
    op: Literal["quota"]
    seq: int
    tenant: str
    quota: TenantRecord | None  # None removes the tenant


class RunTimesRecord(TypedDict):
    """How long the latest leases of one owner, job name and size lasted."""

    owner: str
    name: str
    gpus: str  # in units, which can outgrow an integer of msgpack
    seconds: bytes  # little-endian floats of 32 bits, oldest first


class RecentUseRecord(TypedDict):
    party: list[str | None]  # a tenant, or a tenant and an owner
    at: float
    averages: dict[str, float]  # in units
    last_asked_at: float  # of its lease that ended last
    last_ended: int  # the seq of that ending


class RecentUses(TypedDict):
    now: float
    parties: list[RecentUseRecord]


class Configured(TypedDict):
    op: Literal["configure"]
    seq: int
    settings: dict[str, Any]
    run_times: NotRequired[list[RunTimesRecord]]  # only in a snapshot
    # Only in a snapshot. An older reader passes over a field, and would stop at another `op`.
    recent_use: NotRequired[RecentUses]


class Skip(TypedDict):
    """An operator accepted that decisions were lost; `seq` jumps past them."""

    op: Literal["skip"]
    seq: int


class Held(TypedDict):
    """Only in snapshots: a slot of an ended lease that may still have processes."""

    op: Literal["held"]
    seq: int
    id: str
    token: int
    slot: int
    reporter: str
    reason: str
    terms: TermsRecord
    held: SlotRecord


class NodeVersions(TypedDict):
    """Only in snapshots: the last decisions to change a node's assignment and attachments."""

    op: Literal["versions"]
    seq: int
    node: str
    attachments: int


Decision = (
    Queue
    | Grant
    | Close
    | End
    | Warn
    | Reprieve
    | Cautioned
    | CautionLifted
    | Attach
    | Refuse
    | Commanded
    | Exit
    | Free
    | Capacity
    | CordonSet
    | NodeForgotten
    | Renamed
    | QuotaSet
    | Configured
    | Skip
    | Held
    | NodeVersions
    | JobDecision
)
Decisions = list[Annotated[Decision, Field(discriminator="op")]]
DECISION_TYPES: dict[str, Any] = {
    get_args(kind.__annotations__["op"])[0]: kind for kind in get_args(Decision)
}
Offsets = dict[str, int]
"""The next offset to read of `requests` and of `commands`."""


NodeModels = str | dict[str, str]
"""The model of all a node's GPUs or, where they differ, of each by its id."""

LoadRow = list[Any]
"""An hour's start, an owner, a tenant, a model, and GPU-seconds measured and used."""


class MeterNote(TypedDict):
    """For `slotbus usage`. No state depends on it, and older readers ignore it."""

    models: dict[str, NodeModels]
    loads: list[LoadRow]


class SavedUsage(TypedDict):
    """Where in partition 0 of `snapshots` the usage up to a snapshot's batch is stored."""

    first_offset: int
    last_offset: int
    sha256: str


class _BatchHead(TypedDict):
    v: Literal[1]
    type: Literal["batch"]
    number: int
    id: str
    parent: str | None
    leader: str
    offsets: Offsets  # the inputs that are decided
    announced: int  # the last batch whose decisions' answers Kafka has all acknowledged
    announced_offsets: Offsets  # the inputs whose answers it has acknowledged
    resigns: NotRequired[bool]
    meter: NotRequired[MeterNote]
    light_snapshot: NotRequired[int]  # where in partition 0 of `snapshots` its manifest is


class Batch(_BatchHead):
    """One record of `ledger`. It is committed if its parent is the last committed batch."""

    decisions: Decisions


class _SliceHead(TypedDict):
    v: Literal[1]
    type: Literal["slice"]
    snapshot: str
    index: int


class SnapshotSlice(_SliceHead):
    """A record of partition 0 of `snapshots`: decisions that, applied in order, rebuild a state."""

    decisions: Decisions


class OwnerSlice(TypedDict):
    """Where a copy of the decisions about some owners lies. It comes after the last slice."""

    first: str  # of its owners, in the order of their names
    last: str
    offset: int
    crc32: int


class SnapshotManifest(TypedDict):
    """A record of partition 1 of `snapshots`, written once every slice is stored."""

    v: Literal[1]
    type: Literal["manifest"]
    snapshot: str  # the id of the batch whose state it holds
    number: int
    ledger_offset: int  # of that batch
    seq: int
    offsets: Offsets
    at: float
    first_offset: int
    last_offset: int
    slices: int
    sha256: str  # of the slices' records, in order
    ledger_bytes: int  # written to the ledger since it began
    usage: NotRequired[SavedUsage]  # the manifest is written again once it has this
    slice_bytes: NotRequired[int]
    by_owner: NotRequired[list[OwnerSlice]]  # only of a large snapshot
    last_ended: NotRequired[int]  # only of a light one: the seq of the newest ending of a lease


def decode_batch(raw: bytes | None) -> Batch:
    return _decode_with_decisions(raw, Batch, _BatchHead)


def decode_slice(raw: bytes | None) -> SnapshotSlice:
    return _decode_with_decisions(raw, SnapshotSlice, _SliceHead)


def decode_manifest(raw: bytes | None) -> SnapshotManifest:
    with contextlib.suppress(ValidationError):
        return checked(unpack(raw), SnapshotManifest)
    return _decode_or_explain(raw, SnapshotManifest)


_adapter: Callable[[Any], "TypeAdapter[Any]"] = functools.cache(TypeAdapter)


def _decode_with_decisions(raw: bytes | None, kind: type[T], head: type) -> T:
    """Builds validators only for the decisions that it meets."""
    body = unpack(raw)
    decisions = body.get("decisions")
    if type(decisions) is list:
        with contextlib.suppress(ValidationError, KeyError, TypeError):
            record: dict[str, Any] = checked(body, head)
            record["decisions"] = [checked(each, DECISION_TYPES[each["op"]]) for each in decisions]
            return cast("T", record)
    return _decode_or_explain(raw, kind)


def _decode_or_explain(raw: bytes | None, kind: type[T]) -> T:
    """Slow to begin, but it says what is wrong, and where."""
    try:
        record: T = _adapter(kind).validate_python(unpack(raw), strict=True)
    except ValidationError as error:
        # Skipping a decision would corrupt the state, so an unknown one is a newer format.
        if any(problem["type"] == "union_tag_invalid" for problem in error.errors()):
            raise NewerFormatError("it holds a kind of decision that is not known here") from None
        raise MessageError(describe(error)) from None
    return record
