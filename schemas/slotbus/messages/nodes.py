"""A node's row in the slot table, and what it shows of the node's reports."""

from typing import Any, Literal

from pydantic import Field

from slotbus.messages.codec import Message, Part, decode_one_of
from slotbus.messages.fields import Counter, DeviceId, Name, Profile, RequestId, Text
from slotbus.messages.inventory import DeviceUsage, Inventory
from slotbus.messages.jobs import JobNumber
from slotbus.resources import ResourceProfile

HEARTBEAT_INTERVAL_S = 2.5
NODE_TIMEOUT_S = 8.0
STALE_PARTITION_S = 30.0

WITHHELD = "What the allocator itself keeps from new grants, and why; no device means the node"
_SHARES = "How much of each device is booked, where 10^8 is all of it; empty if that is not known"


class Overuse(Part):
    """A slot's processes hold more of a shared card's memory than the slot has booked."""

    device: DeviceId
    memory: Counter
    caution: Counter | None = Field(None, description="The `seq` of the one that was passed on")
    cautioned_s: float = Field(0, ge=0, description="How long it has gone on since then")


class SlotReport(Part):
    """One slot that has, had or wants processes.

    `starting` asks the allocator to attach it. `stuck` has outlived SIGKILL. `exited` and
    `rebooted` are final, and are repeated until the attachments no longer list the slot.
    """

    request_id: RequestId
    state: Literal["starting", "running", "stuck", "exited", "rebooted"]
    token: Counter | None = Field(None, description="Always known once it is attached")
    slot: Counter | None = Field(None, description="None asks for the lease's first on this node")
    ask: Name | None = Field(None, description="Names one attempt to start")
    user: Name | None = None
    uid: Counter | None = None
    secret_hash: Name | None = Field(None, description="In hex, of the secret that the caller gave")
    exit_status: int | None = None
    detail: Text = ""
    signal: Counter | None = Field(None, description="Of an attempt: what ended its command")
    cause: Name | None = Field(
        None, description="Of an attempt, if not a plain exit: out_of_memory, could_not_start, lost"
    )
    stopped_for: Name | None = Field(
        None,
        description="Why an attempt was first signalled: its `warned` or `ended`, or max_runtime",
    )
    overuse: Overuse | None = Field(None, description="Only if its attachment has `limits_memory`")


class OfferReport(Part):
    """A reporter's answer to an offer, repeated for as long as its attachments have the offer."""

    token: Counter
    slot: Counter
    state: Literal["ready", "refused", "bad_seal"]
    detail: Text = ""
    address: Name | None = Field(None, description="From a gang's first slot: where ranks meet")
    port: int | None = Field(None, ge=1, le=65535)


class ReadyArray(Part):
    """The reporter has just checked a task of this array, so others of one slot need no offer."""

    job: JobNumber
    part: Counter = Field(description="Only the tasks for which this is the last sealed part")


class CordonNote(Part):
    device: DeviceId | None = None
    reason: Text = ""


class _RowHead(Message):
    type: Literal["node"] = "node"
    node: Name
    version: Counter
    partition: Counter = Field(description="Of heartbeats; its Progress says how fresh this is")
    state: Literal["alive", "cordoned", "silent", "stopped"]
    since_ms: Counter = Field(description="When the state began, by the broker's clock")
    total: Profile
    allocated: Profile
    free: Profile = Field(description="Never negative, though a machine may shrink")
    assigned: Counter = Field(0, description="The version of the assignment that was joined")
    leases: Counter = 0
    cordons: list[CordonNote] = []
    withheld: list[CordonNote] = Field([], description=WITHHELD)
    conflict: Text | None = Field(None, description="Set while a second reporter uses the name")
    reporter: Name
    incarnation: Name
    seq: Counter = Field(0, description="Of the heartbeat that is shown, not of the latest")
    reported_ms: Counter = Field(0, description="When the broker appended that heartbeat")
    applied: Counter = 0

    @property
    def is_heard(self) -> bool:
        return self.state in ("alive", "cordoned")


class NodeRow(_RowHead):
    """A node's row in the slot table. Readers keep the highest version."""

    inventory: Inventory
    slots: list[SlotReport] = []
    offers: list[OfferReport] = []
    ready_for: list[ReadyArray] = []
    usage: dict[DeviceId, DeviceUsage] = {}
    shares: dict[DeviceId, Counter] = Field(default_factory=dict, description=_SHARES)


class RowUpdate(_RowHead):
    """A row as one reads it who has its inventory already, and seldom has a use for its usage."""

    # pydantic makes a deep copy of any other default, which takes longer than a whole field.
    withheld: list[CordonNote] = Field(default_factory=list)
    slots: list[SlotReport] = Field(default_factory=list)
    offers: list[OfferReport] = Field(default_factory=list)
    ready_for: list[ReadyArray] = Field(default_factory=list)
    usage: Any = None


class Progress(Message):
    """How far the table has read one partition, and the totals of its live nodes."""

    type: Literal["progress"] = "progress"
    partition: Counter
    read_to_ms: Counter = Field(description="Broker append time. Rows are current up to it")
    nodes: Counter = 0
    total: Profile = ResourceProfile.ZERO
    allocated: Profile = ResourceProfile.ZERO
    free: Profile = ResourceProfile.ZERO


def is_fresh(read_to_s: float, now_s: float) -> bool:
    """Whether a partition that the table has read up to `read_to_s` can be trusted at `now_s`.

    Both are the broker's time. The nodes of any other partition are stale, and get no grants.
    """
    return now_s - read_to_s < STALE_PARTITION_S


def progress_key(partition: int) -> bytes:
    """Not UTF-8, so no node can have this name."""
    return b"\xffprogress-%d" % partition


_TABLE_RECORDS: dict[str, type[NodeRow | Progress]] = {"node": NodeRow, "progress": Progress}


def decode_table_record(raw: bytes | None) -> NodeRow | Progress:
    """A record of `slot-table`. A null value, which removes the node in its key, is not one."""
    return decode_one_of(raw, _TABLE_RECORDS)
