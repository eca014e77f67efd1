"""State as decisions: what the ledger stores of a grant, and a snapshot of everything."""

import copy
import functools
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator

from slotbus.core.state.job_records import capture_jobs
from slotbus.core.state.leases import Closed, Lease, Vacating, Waiting
from slotbus.core.state.node import Node, SlotKey
from slotbus.core.state.ordered import keys_of, values_of
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import amounts_of, slot_record
from slotbus.messages import ledger
from slotbus.resources import ResourceProfile


def grant_record(lease: Lease) -> ledger.Grant:
    return {
        "op": "grant",
        "seq": lease.token,
        "id": lease.id,
        "secret": lease.secret,
        "reply": lease.reply,
        "at": lease.at,
        "asked_at": lease.asked_at,
        "terms": lease.terms.record,
        "slots": list(map(slot_record, lease.slots)),
    }


def end_record(lease: Lease, seq: int, at: float, reason: str, detail: str) -> ledger.End:
    return {
        "op": "end",
        "seq": seq,
        "id": lease.id,
        "token": lease.token,
        "at": at,
        "reason": reason,
        "detail": detail,
    }


def queue_record(waiting: Waiting, victims: Iterable[str] = ()) -> ledger.Queue:
    record: ledger.Queue = {
        "op": "queue",
        "seq": waiting.seq,
        "id": waiting.id,
        "secret": waiting.secret,
        "reply": waiting.reply,
        "at": waiting.at,
        "terms": waiting.terms.record,
        "reason": waiting.reason,
        "detail": waiting.detail,
    }
    if waiting.lapse_s is not None:
        record["lapse_s"] = waiting.lapse_s
    if victims:
        record["victims"] = list(victims)
    return record


def close_record(request_id: str, closed: Closed) -> ledger.Close:
    return {
        "op": "close",
        "seq": closed.seq,
        "id": request_id,
        "secret": closed.secret,
        "reply": closed.reply,
        "digest": closed.digest,
        "answer": closed.answer,
        "reason": closed.reason,
        "detail": closed.detail,
        "token": closed.token,
    }


def capture(state: PoolState) -> Iterator[ledger.Decision]:
    """Decisions that rebuild the state as it is at this call, however late they are read."""
    settings = state.settings.model_dump(exclude_unset=True)
    configured: ledger.Configured = {"op": "configure", "seq": state.seq, "settings": settings}
    if run_times := state.run_times.records():
        configured["run_times"] = run_times
    first: list[ledger.Decision] = [configured]
    for tenant, quota in state.tenants.quotas.items():
        first.append({"op": "quota", "seq": state.seq, "tenant": tenant, "quota": quota})
    last = [record for node in state.fleet.nodes.values() for record in _node_records(node)]
    victims = {request_id: list(ids) for request_id, ids in state.queue.victims.items()}
    return itertools.chain(
        first,
        values_of(state.commands),
        capture_jobs(state.jobs, state.seq),
        map(close_record, keys_of(state.closed), values_of(state.closed)),
        _queue_records(list(state.queue), victims),
        itertools.chain.from_iterable(map(_lease_records, list(state.leases.values()))),
        itertools.starmap(_held_record, list(state.vacating.items())),
        map(functools.partial(_recent_use_record, state.seq), state.shares.records()),
        last,
    )


def without_the_past(state: PoolState) -> PoolState:
    """It shares the rest with `state`. What has ended can be most of a pool, and starts nothing."""
    lean = copy.copy(state)
    lean.closed = OrderedDict()
    lean.commands = OrderedDict()
    lean.jobs = copy.copy(state.jobs)
    lean.jobs.ended = OrderedDict()
    lean.jobs.submissions = OrderedDict()
    return lean


def _queue_records(queue: list[Waiting], victims: dict[str, list[str]]) -> Iterator[ledger.Queue]:
    for waiting in queue:
        yield queue_record(waiting, victims.get(waiting.id, ()))


def _lease_records(lease: Lease) -> Iterator[ledger.Decision]:
    yield grant_record(lease)
    for slot, (reporter, seq, has_exited) in lease.processes.items():
        yield {"op": "attach", "seq": seq, "id": lease.id, "slot": slot, "reporter": reporter}
        if has_exited:
            yield {"op": "exit", "seq": seq, "id": lease.id, "slot": slot}
    for eviction in sorted(filter(None, (lease.drain, lease.dismissal))):
        yield {
            "op": "warn",
            "seq": eviction.seq,
            "id": lease.id,
            "reason": eviction.reason,
            "detail": eviction.detail,
            "end_at": eviction.end_at,
            "for_id": eviction.for_id,
        }
    for reason, caution in lease.cautions.items():
        yield {
            "op": "caution",
            "seq": caution.seq,
            "id": lease.id,
            "reason": reason,
            "detail": caution.detail,
            "at": caution.at,
            "grace_s": caution.grace_s,
            "idle_s": caution.idle_s,
        }


def _recent_use_record(seq: int, uses: ledger.RecentUses) -> ledger.Configured:
    return {"op": "configure", "seq": seq, "settings": {}, "recent_use": uses}


def _held_record(key: SlotKey, held: Vacating) -> ledger.Held:
    return {
        "op": "held",
        "seq": held.seq,
        "id": held.id,
        "token": key[0],
        "slot": key[1],
        "reporter": held.reporter,
        "reason": held.reason,
        "terms": held.terms.record,
        "held": slot_record(held.slot),
    }


def _node_records(node: Node) -> Iterator[ledger.Decision]:
    name = node.name
    seq = node.version
    if node.capacity is not None:
        total = amounts_of(ResourceProfile.from_units(node.capacity))
        yield {"op": "capacity", "seq": seq, "node": name, "total": total}
    for device, reason in node.cordons.items():
        yield {"op": "cordon", "seq": seq, "node": name, "device": device, "reason": reason}
    if seq != node.forgotten_at or node.attachments_version > seq:
        yield {"op": "versions", "seq": seq, "node": name, "attachments": node.attachments_version}
