"""Decides whether a heartbeat under a known node name may replace the reporter that the row shows.

That reporter is the incumbent. A heartbeat that may not replace it is from a rival, and is ignored.
The rules lean towards the incumbent: a clone that got the row would report the original's jobs as
gone, and the allocator would end them.
"""

from collections.abc import Iterable

import msgpack

from slotbus.messages import Heartbeat, Inventory, SlotReport
from slotbus.messages.limits import MAX_TEXT_LENGTH
from slotbus.table.inputs import HeartbeatPart
from slotbus.table.node import NodeEntry

_LIVE = ("running", "stuck")


def conflict_with(node: NodeEntry, heartbeat: Heartbeat, *, is_heard: bool) -> str | None:
    """The row's `conflict` if the heartbeat is a rival's. `is_heard` is said of the incumbent."""
    shown = node.report
    if shown is None or not (is_heard or node.booking.leases):
        return None
    if (heartbeat.reporter, heartbeat.incarnation) == (shown.reporter, shown.incarnation):
        return None
    who = f"reporter {heartbeat.reporter} (incarnation {heartbeat.incarnation})"
    if evidence := _evidence_of_another_machine(node, shown, heartbeat):
        return (
            f"{who} also uses this name and is ignored, as it is a clone or another machine: "
            f"{evidence}. Stop it, or give it another --node. If the machine that had the name "
            "will not return as it was, use `slotbus forget`"
        )[:MAX_TEXT_LENGTH]
    if not is_heard:
        return None
    if heartbeat.reporter != shown.reporter or heartbeat.incarnation in node.superseded:
        return f"{who} also uses this name and is ignored; stop it, or give it another --node"
    # A quick reboot and a clone look alike at first. Only a clone's original goes on beating.
    if _may_be_another_machine(node, shown, heartbeat):
        return (
            f"{who} also uses this name and is ignored until the first is silent. Unless the "
            "machine has just restarted, it is a clone; stop it, or give it another --node"
        )
    return None


def _evidence_of_another_machine(
    node: NodeEntry, shown: HeartbeatPart, heartbeat: Heartbeat
) -> str | None:
    theirs = heartbeat.inventory.hardware_ids
    ours = _inventory_and_slots(shown)[0].hardware_ids
    if ours and theirs and ours.isdisjoint(theirs):
        return "it has none of this node's cards"
    if heartbeat.clone_of == shown.reporter:
        return "its state folder is a copy of this node's"
    if heartbeat.incarnation in node.clones:
        return "both have sent heartbeats at the same time"
    return None


def _may_be_another_machine(node: NodeEntry, shown: HeartbeatPart, heartbeat: Heartbeat) -> bool:
    if node.boot and heartbeat.boot:
        return node.boot != heartbeat.boot
    # An older reporter names no boot. It waits if it has lost every card, or would end a job.
    inventory, slots = _inventory_and_slots(shown)
    if inventory.hardware_ids and not heartbeat.inventory.hardware_ids:
        return True
    return not _keys(slots, _LIVE) <= _keys(heartbeat.slots, (*_LIVE, "exited"))


def _inventory_and_slots(shown: HeartbeatPart) -> tuple[Inventory, list[SlotReport]]:
    """Unpacked on demand, as it is needed only when a name changes hands."""
    fields = msgpack.unpackb(shown.packed)
    slots = [SlotReport.model_validate(slot) for slot in fields.get("slots", [])]
    return Inventory.model_validate(fields["inventory"]), slots


def _keys(
    slots: Iterable[SlotReport], states: tuple[str, ...]
) -> set[tuple[int | None, int | None]]:
    return {(slot.token, slot.slot) for slot in slots if slot.state in states}
