"""Answers as they go on the wire. `slotbus.messages.answers` has their models."""

import functools
from collections.abc import Iterable

from slotbus.core.state.leases import Closed, Lease, Waiting
from slotbus.core.state.slots import DeviceShare, Slot, Slots, slot_record
from slotbus.messages import Explanation, Outgoing
from slotbus.messages.cautions import CautionReason
from slotbus.messages.environment import docker_gpus, slot_environment
from slotbus.messages.ledger import SlotRecord
from slotbus.resources import ResourceProfile

_MOST_DEVICES_CACHED = 8

SEARCHING = "searching"
TOO_LARGE = "too_large"
STILL_SEARCHING = "the allocator is still looking for a place for it"
FAULTY = "the allocator failed on this message, which is a bug; its log has the cause"
_UNFINISHED = Explanation(
    reason="unfinished",
    detail="the search was too large to finish in a dry run, so it is not known whether it fits",
    advice=["send it with wait_s=0, which is searched to its end", "ask again in a moment"],
)


class RefusedError(Exception):
    """The reason and detail of an `error` answer. It is raised before anything has changed."""


def present_state(request_id: str, found: Lease | Waiting | Closed) -> Outgoing:
    if isinstance(found, Lease):
        return granted(found, map(slot_record, found.slots))
    return queued(found) if isinstance(found, Waiting) else closed(request_id, found)


def granted(lease: Lease, records: Iterable[SlotRecord]) -> Outgoing:
    return {
        "v": 1,
        "type": "granted",
        "request_id": lease.id,
        "seq": lease.token,
        "token": lease.token,
        "slots": list(map(_granted_slot, lease.slots, records)),
        "ttl_s": lease.terms.ttl_s,
    }


def queued(waiting: Waiting) -> Outgoing:
    return _with_reason("queued", waiting.id, waiting.reason, waiting.detail) | {"seq": waiting.seq}


def closed(request_id: str, found: Closed) -> Outgoing:
    answer = _with_reason(found.answer, request_id, found.reason, found.detail)
    answer["seq"] = found.seq
    if found.token is not None:
        answer["token"] = found.token
    return answer


def renewed(lease: Lease) -> Outgoing:
    return {
        "v": 1,
        "type": "renewed",
        "request_id": lease.id,
        "seq": lease.token,
        "token": lease.token,
        "ttl_s": lease.terms.ttl_s,
    }


def notice(lease: Lease, reason: str, detail: str) -> Outgoing:
    """It carries the grant's seq, since the grant is still the truth."""
    fields = {"seq": lease.token, "token": lease.token}
    return _with_reason("notice", lease.id, reason, detail) | fields


def eviction_notice(lease: Lease, wall: float) -> Outgoing | None:
    if (eviction := lease.eviction) is None:
        return None
    answer = notice(lease, NOTICE_OF[eviction.reason], eviction.detail)
    if eviction.end_at is not None:
        answer["grace_s"] = round(max(0.0, eviction.end_at - wall), 3)
    return answer


def caution_notice(lease: Lease, reason: CautionReason, wall: float) -> Outgoing:
    """Every released client takes `revoking` for a warning, and `reprieved` for its withdrawal."""
    caution = lease.cautions[reason]
    grace_s = round(max(0.0, caution.due_at - wall), 3)
    return notice(lease, "revoking", caution.detail) | {"grace_s": grace_s, "cause": reason}


def error(request_id: str, reason: str, detail: str) -> Outgoing:
    return _with_reason("error", request_id, reason, detail)


def why_too_large(what: str, size: int, most_bytes: int) -> str:
    return (
        f"{what} would have {size:,} bytes, and the pool's topics leave room for {most_bytes:,}. "
        "Ask for fewer slots at once, or raise their max.message.bytes and restart the allocators"
    )


def explained(request_id: str, outcome: Slots | Explanation | None) -> Outgoing:
    """None is the outcome of a search that was cut short."""
    outcome = outcome or _UNFINISHED
    head = {"v": 1, "type": "explained", "request_id": request_id}
    if isinstance(outcome, Explanation):
        return head | {"fits": False} | outcome.model_dump()
    nodes = ", ".join(dict.fromkeys([slot.node for slot in outcome]))
    slots = [_granted_slot(slot, slot_record(slot)) for slot in outcome]
    detail = f"would start now on {nodes}"
    return head | {"fits": True, "reason": "fits", "detail": detail, "slots": slots}


NOTICE_OF = {"preempted": "preempting", "drained": "draining", "revoked": "revoking"}


def _with_reason(kind: str, request_id: str, reason: str, detail: str) -> Outgoing:
    return {"v": 1, "type": kind, "request_id": request_id, "reason": reason, "detail": detail}


def _granted_slot(slot: Slot, record: SlotRecord) -> Outgoing:
    if slot.items or len(slot.devices) > _MOST_DEVICES_CACHED:
        return {**record, **_variables(record)}
    return {**record, **_variables_of(slot.devices)}


@functools.lru_cache(maxsize=16_384)
def _variables_of(devices: tuple[DeviceShare, ...]) -> Outgoing:
    """The same cards are granted again and again."""
    return _variables(slot_record(Slot("", ResourceProfile.ZERO, devices)))


def _variables(record: SlotRecord) -> Outgoing:
    env = slot_environment(record)
    return {"env": env, "docker_gpus": docker_gpus(env)}
