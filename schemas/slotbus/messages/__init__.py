"""Everything that crosses Kafka: pydantic models over msgpack, with no I/O."""

from typing import TYPE_CHECKING

from slotbus.lazy_exports import lazy_exports

if TYPE_CHECKING:
    from slotbus.messages.answers import (
        Answer,
        Done,
        Ended,
        Error,
        Explained,
        Explanation,
        Granted,
        GrantedDevice,
        GrantedSlot,
        JobStatus,
        Notice,
        Queued,
        Rejected,
        Renewed,
        decode_answer,
    )
    from slotbus.messages.attachments import Attachment, Attachments
    from slotbus.messages.codec import MessageError, NewerFormatError, Outgoing, pack, unpack
    from slotbus.messages.commands import (
        CancelJob,
        Command,
        Configure,
        Cordon,
        Drain,
        Forget,
        Revoke,
        SetQuota,
        Uncordon,
        WithdrawKey,
        decode_command,
    )
    from slotbus.messages.dead_letters import DeadLetter, dead_letter
    from slotbus.messages.inventory import Device, DeviceUsage, Inventory, ItemPool, OutsideProcess
    from slotbus.messages.nodes import NodeRow, Progress, RowUpdate, SlotReport, decode_table_record
    from slotbus.messages.pool_settings import PoolSettings
    from slotbus.messages.requests import (
        Cancel,
        ClientMessage,
        Inspect,
        Release,
        Renew,
        Request,
        Submit,
        decode_request,
    )
    from slotbus.messages.table_inputs import Assignment, Heartbeat
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "Answer",
    "Assignment",
    "Attachment",
    "Attachments",
    "Cancel",
    "CancelJob",
    "ClientMessage",
    "Command",
    "Configure",
    "Cordon",
    "DeadLetter",
    "Device",
    "DeviceUsage",
    "Done",
    "Drain",
    "Ended",
    "Error",
    "Explained",
    "Explanation",
    "Forget",
    "Granted",
    "GrantedDevice",
    "GrantedSlot",
    "Heartbeat",
    "Inspect",
    "Inventory",
    "ItemPool",
    "JobStatus",
    "MessageError",
    "NewerFormatError",
    "NodeRow",
    "Notice",
    "Outgoing",
    "OutsideProcess",
    "PoolSettings",
    "Progress",
    "Queued",
    "Rejected",
    "Release",
    "Renew",
    "Renewed",
    "Request",
    "Revoke",
    "RowUpdate",
    "SetQuota",
    "SlotReport",
    "Submit",
    "Uncordon",
    "WithdrawKey",
    "dead_letter",
    "decode_answer",
    "decode_command",
    "decode_request",
    "decode_table_record",
    "pack",
    "unpack",
]
