"""Reading the slot table as it is now."""

import contextlib
import functools
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from slotbus.bus import AccessDeniedError, Bus, Reader, Record
from slotbus.messages import Device, MessageError, NodeRow, Progress, topics, unpack
from slotbus.messages.nodes import STALE_PARTITION_S
from slotbus.resources import GPU, ResourceProfile

NodeState = Literal["alive", "cordoned", "silent", "stopped", "stale"]

# A running table writes every second.
_QUIET_S = 3.0


@dataclass(frozen=True, slots=True)
class Node:
    """`state` is `alive` only if the node takes grants. `row` has all else that is known."""

    node: str
    state: NodeState
    total: ResourceProfile
    allocated: ResourceProfile
    free: ResourceProfile
    row: NodeRow


@dataclass(frozen=True, slots=True)
class Totals:
    """Over the nodes that are alive or cordoned."""

    nodes: int
    total: ResourceProfile
    allocated: ResourceProfile
    free: ResourceProfile


def totals_of(nodes: Iterable[Node]) -> Totals:
    heard = [node for node in nodes if node.state in ("alive", "cordoned")]

    def merged(profiles: Iterable[ResourceProfile]) -> ResourceProfile:
        return functools.reduce(ResourceProfile.merge, profiles, ResourceProfile.ZERO)

    return Totals(
        len(heard),
        merged(node.total for node in heard),
        merged(node.allocated for node in heard),
        merged(node.free for node in heard),
    )


def with_zeros(profile: ResourceProfile) -> dict[str, int | str]:
    """As on the wire, but a script can count on cpu, memory and gpu being there."""
    wire = profile.to_wire()
    return {"cpu": 0, "memory": 0, GPU: 0} | (wire if isinstance(wire, dict) else {})


def node_json(node: Node) -> dict[str, Any]:
    row = node.row
    inventory = node.row.inventory
    return {
        "node": node.node,
        "state": node.state,
        "total": with_zeros(node.total),
        "allocated": with_zeros(node.allocated),
        "free": with_zeros(node.free),
        "leases": row.leases,
        "since_ms": row.since_ms,
        "devices": [d.model_dump() | {"cordon": cordon_of(row, d)} for d in inventory.devices],
        "conflict": row.conflict,
        **inventory.model_dump(exclude={"total", "devices"}),
        **row.model_dump(include={"cordons", "usage", "slots"}),
    }


def cordon_of(row: NodeRow, device: Device) -> str | None:
    names = (device.id, str(device.index))
    return next((cordon.reason for cordon in row.cordons if cordon.device in names), None)


class _Rows:
    """Only the winning version of each row is validated."""

    def __init__(self) -> None:
        self.newest_ms = 0
        self._bodies: dict[bytes | None, dict[str, Any]] = {}
        self._read_to_ms: dict[int, int] = {}

    def add(self, record: Record) -> None:
        self.newest_ms = max(self.newest_ms, record.timestamp)
        if record.value is None:
            self._bodies.pop(record.key, None)
            return
        with contextlib.suppress(MessageError):
            body = unpack(record.value)
            if body.get("type") == "progress":
                progress = Progress.from_wire(body)
                known_ms = self._read_to_ms.get(progress.partition, 0)
                self._read_to_ms[progress.partition] = max(known_ms, progress.read_to_ms)
            elif body.get("type") == "node" and type(version := body.get("version")) is int:
                known = self._bodies.get(record.key, body)
                self._bodies[record.key] = body if version >= known["version"] else known

    def nodes(self, now_ms: int) -> list[Node]:
        nodes = []
        for body in self._bodies.values():
            with contextlib.suppress(MessageError):
                row = NodeRow.from_wire(body)
                # A first row can come a moment before its partition's first Progress.
                age_ms = now_ms - self._read_to_ms.get(row.partition, row.since_ms)
                is_stale = row.is_heard and age_ms >= STALE_PARTITION_S * 1000
                state: NodeState = "stale" if is_stale else row.state
                nodes.append(Node(row.node, state, row.total, row.allocated, row.free, row))
        return sorted(nodes, key=lambda node: node.node)


async def read_nodes(bus: Bus, broker_time_ms: Callable[[], Awaitable[int]]) -> list[Node]:
    if topics.SLOT_TABLE not in bus.partition_counts:
        await bus.find_topics(topics.SLOT_TABLE)
    partitions = bus.partitions(topics.SLOT_TABLE)
    rows = _Rows()
    reader = bus.reader(await bus.start_offsets(partitions))
    try:
        async for polled in reader.until():
            for record in itertools.chain.from_iterable(polled.values()):
                rows.add(record)
        now_ms = rows.newest_ms
        # Either the table has stopped or our clock is off, and only the broker can tell which.
        if now_ms and abs(time.time() - now_ms / 1000) > _QUIET_S:
            try:
                now_ms = await broker_time_ms()
            except AccessDeniedError:
                now_ms = await _time_by_watching(reader, rows)
        return rows.nodes(now_ms)
    finally:
        await bus.discard(reader)


async def _time_by_watching(reader: Reader, rows: _Rows) -> int:
    """With no right to write, our own clock is used only once the table is seen to be silent."""
    if polled := await reader.poll(_QUIET_S):
        for record in itertools.chain.from_iterable(polled.values()):
            rows.add(record)
        return rows.newest_ms
    return max(rows.newest_ms, int(time.time() * 1000))
