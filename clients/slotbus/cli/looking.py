"""Loads a copy of the pool for the verbs that read the ledger, and formats its values."""

import contextlib
import datetime
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from slotbus.bus import AccessDeniedError, Bus
from slotbus.cli.output import print_table
from slotbus.cli.reading import with_bus
from slotbus.core.state.pool_state import PoolState
from slotbus.ledger import Mirror
from slotbus.ledger.table_feed import TableEvent
from slotbus.ledger.views import Usage, note_problems
from slotbus.messages import DeviceUsage, NodeRow
from slotbus.resources import ResourceProfile, format_size

if TYPE_CHECKING:
    from slotbus.ledger.history import HistoryQuery


def load_mirror(
    kafka: str | None,
    prefix: str | None,
    with_table: bool = True,
    owner: str | None = None,
    job: int | None = None,
    request_id: str | None = None,
) -> tuple[Mirror, Usage]:
    """With `owner`, it has only their leases and jobs, and the nodes that those hold.

    Otherwise it may lack what has ended, unless that is this `job` or `request_id`.
    """
    usage: dict[str, Mapping[str, DeviceUsage]] = {}

    def note_usage(event: TableEvent) -> None:
        if isinstance(event, NodeRow):
            usage[event.node] = event.usage

    async def load(bus: Bus) -> Mirror:
        mirror = Mirror(bus, with_table=with_table, on_table=note_usage, needs_past=False)
        await mirror.load(owner)
        # A request's id may be a job's number too, and the request then comes first.
        if request_id and not mirror.state.find(request_id):
            is_job_known = job in mirror.state.jobs.by_number
            await mirror.add_past_of(None if is_job_known else job, request_id)
        return mirror

    return with_bus(kafka, prefix, load), usage


def load_to_explain(
    kafka: str | None,
    prefix: str | None,
    owner: str | None,
    job: int | None = None,
    *,
    of_jobs: bool = False,
) -> Mirror:
    """Why something waits depends on the whole pool. If nothing does, `owner`'s part is enough.

    With `job`, that is the one to be shown, whoever owns it. `of_jobs` adds the nodes that jobs
    hold, since a silent one or a faulty card must show.
    """

    async def load(bus: Bus) -> Mirror:
        shows_every_job = of_jobs and owner is None and job is None
        mirror = Mirror(bus, with_table=False, needs_past=shows_every_job)
        await mirror.load(owner)
        if owner and _needs_whole_pool(mirror.state, job):
            mirror = await _with_everyones_present(bus, mirror, owner)
        if job is not None and job not in mirror.state.jobs.by_number:
            await mirror.add_past_of(job)
        if _needs_whole_pool(mirror.state, job):
            await mirror.add_table()
        elif of_jobs and (attempts := mirror.state.jobs.attempts.keys() & mirror.state.leases):
            held = (mirror.state.leases[attempt].slots for attempt in attempts)
            await mirror.add_table({slot.node for slots in held for slot in slots})
        return mirror

    return with_bus(kafka, prefix, load)


async def _with_everyones_present(bus: Bus, own: Mirror, owner: str) -> Mirror:
    pool = Mirror(bus, with_table=False, needs_past=False)
    await pool.load()
    if pool.is_light:
        if not own.state.jobs.live.keys() <= pool.state.jobs.by_number.keys():
            await own.load(owner)  # one of their jobs ended between the two reads
        pool.state.jobs.add_ended_from(own.state.jobs)
    return pool


def _needs_whole_pool(state: PoolState, job: int | None) -> bool:
    jobs = state.jobs
    if job is not None:
        return job not in jobs.by_number or jobs.has_tasks_to_start(job)
    return bool(state.queue) or any(map(jobs.has_tasks_to_start, jobs.live))


def load_history(kafka: str | None, prefix: str | None, query: "HistoryQuery") -> dict[str, Any]:
    """With the problems of the leases that are still held, if we may read the slot table."""
    from slotbus.ledger.history import read_history

    async def load(bus: Bus) -> dict[str, Any]:
        found = await read_history(bus, query)
        if held := [lease for lease in found["leases"] if lease["ended_at"] is None]:
            mirror = Mirror(bus, with_table=False, needs_past=False)
            await mirror.load()
            with contextlib.suppress(AccessDeniedError):
                await mirror.add_table({slot["node"] for lease in held for slot in lease["slots"]})
                note_problems(mirror, held)
        return found

    return with_bus(kafka, prefix, load)


def print_named_table(headers: list[str], rows: list[list[Any]]) -> None:
    drop_unused_names(headers, rows)
    print_table(headers, rows)


def drop_unused_names(headers: list[str], rows: list[list[Any]]) -> None:
    """Take out the NAME column, if no row is of a submitted job."""
    column = headers.index("NAME")
    if all(row[column] == "-" for row in rows):
        for row in (headers, *rows):
            del row[column]


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes = int(seconds // 60)
    hours = int(seconds // 3600)
    days = int(seconds // 86_400)
    if days:
        return f"{days}d{hours % 24}h"
    if hours:
        return f"{hours}h{minutes % 60:02}m"
    return f"{minutes}m{int(seconds) % 60:02}s" if minutes else f"{int(seconds)}s"


def local_time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{datetime.datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


def asked_for(view: Mapping[str, Any]) -> str:
    parts = [str(ResourceProfile.from_wire(view["profile"]))] if view["profile"] else []
    if "gpu_memory" in view:
        parts.append(f"{format_size(view['gpu_memory'])} on a card")
    text = ", ".join([*parts, *view.get("constraints", ())]) or "nothing"
    return text if view["count"] == 1 else f"{view['count']} x ({text})"


def places(slots: Sequence[Mapping[str, Any]], most: int = 4) -> str:
    """Such as `n1[0,1] n2[3:0.5]`: each node, its devices' indexes, and any share."""
    shown = [
        slot["node"] + (f"[{','.join(map(_device, slot['devices']))}]" if slot["devices"] else "")
        for slot in slots[:most]
    ]
    return " ".join(shown) + (f" and {len(slots) - most} more" if len(slots) > most else "")


def _device(device: Mapping[str, Any]) -> str:
    has_own_index = device["index"] is not None and not device["id"].startswith("MIG-")
    name = str(device["index"]) if has_own_index and "resource" not in device else device["id"]
    return name if device["share"] == 1 else f"{name}:{float(device['share']):.3g}"
