"""What the ledger has on a node, as the table and the node's reporter are told."""

from collections.abc import Mapping

from slotbus.core.state.fleet import Fleet
from slotbus.core.state.node import Node, SlotKey
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import slot_record
from slotbus.messages import Outgoing
from slotbus.messages.limits import MAX_TEXT_LENGTH


def assignment(state: PoolState, node: Node) -> Outgoing:
    return {
        "v": 1,
        "type": "assignment",
        "node": node.name,
        "version": state.seq,
        "slots": [
            {
                "request_id": held.request_id,
                "token": token,
                "profile": held.slot.profile.to_wire(),
                "devices": [device.id for device in held.slot.devices],
            }
            for (token, _), held in node.slots.items()
        ],
        "cordons": _notes(node.cordons),
        "withheld": _notes(withheld(state.fleet, node)),
        "forgotten": node.is_forgotten,
    }


def attachments(state: PoolState, node: Node, refusals: Mapping[str, str]) -> Outgoing:
    return {
        "v": 1,
        "type": "attachments",
        "node": node.name,
        "version": state.seq,
        "slots": [_attachment(state, node, key) for key in node.attached],
        "refused": [{"ask": ask, "detail": detail} for ask, detail in refusals.items()],
    }


def withheld(fleet: Fleet, node: Node) -> dict[str | None, str]:
    """Why the node (None) or a device gets no grants, where its row would not show that."""
    reasons: dict[str | None, str] = {}
    if node.is_faulty:
        reasons[None] = "the allocator failed on its report, which is a bug; its log has the cause"
    elif node.unschedulable == "reconciling":
        reasons[None] = _why_reconciling(fleet, node)
    for device, other in node.withheld.items():
        if device in fleet.nodes[other].device_use:
            remedy = f"if that machine is gone for good, `slotbus forget {other}` frees it"
            reasons[device] = f"it is booked on node {other}; {remedy}"
        else:
            reasons[device] = f"node {other} reports the same device, and offers it"
    return reasons


def is_assignment_behind(fleet: Fleet, node: Node) -> bool:
    status = node.status
    if status.assigned < node.version:
        return True
    if {note.device: note.reason for note in status.withheld} != withheld(fleet, node):
        return True
    # A row counts leases, and a gang may have several slots on one node.
    return status.leases not in (len(node.slots), len({token for token, _ in node.slots}))


def are_attachments_behind(node: Node) -> bool:
    # A reporter that is told starts the process, or drops the ask, or forgets the slot.
    status = node.status
    is_behind = status.applied < node.attachments_version or bool(status.starting)
    return is_behind or not status.started.keys() <= node.attached.keys()


def may_get_attachments(state: PoolState, node: Node) -> bool:
    """False while it has jobs that are booked under another name.

    Its reporter stops whatever its attachments leave out, and these would leave those jobs out.
    """
    if state.fleet.predecessors(node):
        return False
    for key, report in node.status.started.items() if node.strays else ():
        lease = state.leases.get(report.request_id)
        is_live = lease is not None and lease.token == report.token and key[1] in lease.processes
        if key in node.strays and is_live:
            return False
    return True


def _why_reconciling(fleet: Fleet, node: Node) -> str:
    if earlier := fleet.predecessors(node):
        if both := node.device_use.keys() & earlier[0].device_use:
            return (
                f"it was node {earlier[0].name}, and {min(both)} is booked under both names. "
                f"The rename waits until the lease that holds it on {node.name} has ended"
            )
        return (
            f"it says that it was node {earlier[0].name}, which is still heard. If it is a copy "
            "of that machine, stop its reporter and remove its state folder"
        )
    if node.attached_by_others:
        return (
            "another machine started jobs under this name, and they may still run. If that machine "
            f"is gone for good, `slotbus forget {node.name}` ends them"
        )
    return "it runs processes that have no lease on this node"


def _notes(reasons: Mapping[str | None, str]) -> list[Outgoing]:
    return [{"device": device, "reason": reason} for device, reason in reasons.items()]


def _attachment(state: PoolState, node: Node, key: SlotKey) -> Outgoing:
    held = node.slots[key]
    message: Outgoing = {
        "request_id": held.request_id,
        "token": key[0],
        "slot": key[1],
        "reporter": node.attached[key],
        "held": slot_record(held.slot),
    }
    if vacating := state.vacating.get(key):
        terms = vacating.terms
        message["ended"] = vacating.reason
    else:
        lease = state.leases[held.request_id]
        terms = lease.terms
        if lease.eviction:
            message["notice"] = lease.eviction.detail[:MAX_TEXT_LENGTH]
        if lease.secret is not None and terms.owner is None:
            message["secret_hash"] = lease.secret.hex()
    return message | {"count": terms.shape.count, "owner": terms.owner}
