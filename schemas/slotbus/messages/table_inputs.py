"""What the table joins into a node's row: its heartbeats and its assignment.

An assignment's `version` is the `seq` of the newest ledger decision that it reflects.
"""

from typing import Literal

from pydantic import Field

from slotbus.messages.codec import Message, Part
from slotbus.messages.fields import Counter, DeviceId, Name, Profile, RequestId
from slotbus.messages.inventory import DeviceUsage, Inventory
from slotbus.messages.nodes import WITHHELD, CordonNote, OfferReport, ReadyArray, SlotReport


class Heartbeat(Message):
    """A whole snapshot of one machine."""

    type: Literal["heartbeat"] = "heartbeat"
    node: Name
    reporter: Name = Field(description="The same for one machine and state folder, over reboots")
    incarnation: Name = Field(description="New at each start")
    boot: Name | None = Field(None, description="New at each boot of the machine")
    clone_of: Name | None = Field(None, description="The reporter whose state it found a copy of")
    seq: Counter
    applied: Counter = 0
    leaving: bool = Field(False, description="The last one before a clean stop")
    inventory: Inventory
    slots: list[SlotReport] = []
    offers: list[OfferReport] = []
    ready_for: list[ReadyArray] = []
    usage: dict[DeviceId, DeviceUsage] = {}


class Usage(Message):
    """A heartbeat as one reads it who has checked one that differed only in usage."""

    type: Literal["heartbeat"] = "heartbeat"
    usage: dict[DeviceId, DeviceUsage] = {}


class AssignedSlot(Part):
    request_id: RequestId
    token: Counter
    profile: Profile
    devices: list[DeviceId] = []


class Assignment(Message):
    """Every slot that the ledger has on one node, those still being vacated included."""

    type: Literal["assignment"] = "assignment"
    node: Name
    version: Counter
    slots: list[AssignedSlot] = []
    cordons: list[CordonNote] = []
    withheld: list[CordonNote] = Field([], description=WITHHELD)
    forgotten: bool = Field(False, description="Drop the row, unless the node is alive")
