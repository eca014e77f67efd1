"""What the allocator tells a reporter: the slots that may have processes, and offers of jobs.

The `version` of attachments, and so a heartbeat's `applied`, is the `seq` of the newest ledger
decision that they reflect.
"""

from typing import Literal

from pydantic import Field

from slotbus.messages.codec import Message, Part
from slotbus.messages.fields import Counter, DeviceId, Name, RequestId, Text
from slotbus.messages.jobs import JobNumber, TaskIndex
from slotbus.messages.ledger import SlotRecord


class Offer(Part):
    """A slot that was granted to a job's attempt. Nothing may start until it is attached."""

    request_id: RequestId
    token: Counter
    slot: Counter
    count: Counter = 1
    held: SlotRecord
    job: JobNumber
    task: TaskIndex = Field(description="0 unless the job is an array")
    attempt: Counter


class AttemptStart(Part):
    """Leave to start an offered slot. Any other incarnation adopts it, or reports it lost."""

    incarnation: Name
    address: Name = Field(description="Where a gang's ranks meet")
    port: Counter


class Payload(Message):
    """One sealed part of a job, for a node that has an offer of it."""

    type: Literal["payload"] = "payload"
    node: Name
    job: JobNumber
    spec: bytes
    part: Counter
    sealed: bytes


class CautionNote(Part):
    """The lease will end unless its holder keeps to its booking. No signal is to be sent."""

    seq: Counter
    reason: Name
    detail: Text


class Attachment(Part):
    """One slot whose processes the ledger knows of."""

    request_id: RequestId
    token: Counter
    slot: Counter
    count: Counter = Field(1, description="Slots in the whole lease")
    reporter: Name = Field(description="Who asked. Any other reporter leaves it alone")
    held: SlotRecord
    owner: Name | None = None
    secret_hash: Name | None = Field(
        None, description="In hex, if the lease has a secret and no owner: callers must give it"
    )
    ended: Text | None = Field(None, description="Why the lease ended: stop the processes")
    notice: Text | None = Field(None, description="Why the lease is about to end")
    warned: Name | None = Field(
        None, description="If that notice has a deadline: preempted, drained or revoked"
    )
    cautions: list[CautionNote] = Field([], description="`notice` has the first, if no other")
    limits_memory: bool = Field(False, description="Report it if it outgrows its share of a card")
    limit_in_s: float | None = Field(None, description="What was left of max_runtime_s, when sent")
    gang_cards: list[DeviceId] = Field(
        [], description="The GPUs of the lease's other slots on this node, which it may open too"
    )
    start: AttemptStart | None = Field(None, description="Only for a job's attempt")


class RefusedStart(Part):
    ask: Name
    detail: Text


class Attachments(Message):
    """The node's slots that have processes. One that a newer version leaves out must not run."""

    type: Literal["attachments"] = "attachments"
    node: Name
    version: Counter
    slots: list[Attachment] = []
    refused: list[RefusedStart] = []
    offers: list[Offer] = []
    generations: dict[Name, Counter] = Field({}, description="Of accounts' keys, where not 0")
