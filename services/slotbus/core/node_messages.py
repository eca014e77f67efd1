"""What the ledger has on a node, as the table and its reporter are told."""

from collections.abc import Mapping

from slotbus.core.node import Node, SlotKey
from slotbus.core.slots import slot_record
from slotbus.core.state import PoolState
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
                "request_id": request_id,
                "token": token,
                "profile": slot.profile.to_wire(),
                "devices": [device.id for device in slot.devices],
            }
            for (token, _), (request_id, slot) in node.slots.items()
        ],
        "cordons": [{"device": device, "reason": why} for device, why in node.cordons.items()],
        "forgotten": 0 < node.forgotten_at == node.version,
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


def is_assignment_behind(node: Node) -> bool:
    if node.sighting.assigned < node.version:
        return True
    # A row counts leases, and a gang may have several slots on one node.
    leases = node.sighting.leases
    return leases != len(node.slots) and leases != len({name for name, _ in node.slots.values()})


def are_attachments_behind(node: Node) -> bool:
    # A reporter that is told starts the process, or drops the ask, or forgets the slot.
    return node.sighting.applied < node.attachments_version or any(
        report.state == "starting" or (report.token, report.slot) not in node.attached
        for report in node.sighting.reports
    )


def _attachment(state: PoolState, node: Node, key: SlotKey) -> Outgoing:
    request_id, slot = node.slots[key]
    ended = notice = None
    if (held := state.vacating.get(key)) is not None:
        terms, ended = held.terms, held.reason
    else:
        lease = state.leases[request_id]
        terms, notice = lease.terms, lease.eviction and lease.eviction.detail[:MAX_TEXT_LENGTH]
    return {
        "request_id": request_id,
        "token": key[0],
        "slot": key[1],
        "count": terms.shape.count,
        "reporter": node.attached[key],
        "held": slot_record(slot),
        "owner": terms.owner,
        "ended": ended,
        "notice": notice,
    }
