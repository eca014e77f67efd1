"""Who held what and when, from the ledger."""

import contextlib
import math
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from slotbus.bus import Bus, OffsetGoneError
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.records import grant_record
from slotbus.ledger import store
from slotbus.messages import topics
from slotbus.messages.ledger import Decision, End, Grant
from slotbus.resources import GPU


@dataclass(frozen=True)
class HistoryQuery:
    since: float = -math.inf  # the broker's time, in seconds since 1970
    until: float = math.inf
    tenant: str | None = None
    owner: str | None = None
    node: str | None = None
    limit: int | None = 1000  # leases listed, the newest; GPU-hours count them all


class History:
    """Takes decisions in order. A lease counts from its grant to its end, within the window."""

    def __init__(self, query: HistoryQuery) -> None:
        self._query = query
        self._open: dict[str, Grant] = {}
        self._leases: deque[tuple[Grant, End | None]] = deque(maxlen=query.limit)
        self._gpu_seconds: dict[str | None, float] = {}
        self._counts: Counter[str | None] = Counter()

    def add(self, decision: Decision) -> None:
        if decision["op"] == "grant":
            if self._is_wanted(decision):
                self._open[decision["id"]] = decision
        elif decision["op"] == "end" and (grant := self._open.pop(decision["id"], None)):
            self._count(grant, decision, decision["at"])

    def finish(self, complete_from: float | None, now: float) -> dict[str, Any]:
        """`complete_from` is where a trimmed ledger begins, if that is inside the window."""
        for grant in self._open.values():
            self._count(grant, None, now)
        by_use = sorted(self._gpu_seconds.items(), key=lambda pair: -pair[1])
        return {
            "complete_from": complete_from,
            "until": min(now, self._query.until),
            "count": self._counts.total(),
            "leases": [_view(*pair) for pair in sorted(self._leases, key=lambda p: p[0]["seq"])],
            "tenants": [
                {"tenant": name, "leases": self._counts[name], "gpu_hours": round(used / 3600, 6)}
                for name, used in by_use
            ],
        }

    def _is_wanted(self, grant: Grant) -> bool:
        query = self._query
        terms = grant["terms"]
        return (
            query.tenant in (None, terms.get("tenant"))
            and query.owner in (None, terms.get("owner"))
            and any(query.node in (None, slot["node"]) for slot in grant["slots"])
        )

    def _count(self, grant: Grant, end: End | None, ended_at: float) -> None:
        query = self._query
        tenant = grant["terms"].get("tenant")
        if ended_at < query.since or grant["at"] > query.until:
            return
        seconds = max(0.0, min(ended_at, query.until) - max(grant["at"], query.since))
        slots = [slot for slot in grant["slots"] if query.node in (None, slot["node"])]
        gpus = sum(float(slot["profile"].get(GPU, 0)) for slot in slots)
        self._gpu_seconds[tenant] = self._gpu_seconds.get(tenant, 0.0) + gpus * seconds
        self._counts[tenant] += 1
        self._leases.append((grant, end))


async def read_history(bus: Bus, query: HistoryQuery) -> dict[str, Any]:
    await bus.find_topics(topics.LEDGER, topics.SNAPSHOTS)
    while True:
        with contextlib.suppress(OffsetGoneError):
            return await _read(bus, query)


async def _read(bus: Bus, query: HistoryQuery) -> dict[str, Any]:
    history = History(query)
    follower = await store.restore(bus, PoolState(), before=query.since)
    for lease in follower.state.leases.values():
        history.add(grant_record(lease))
    chain = follower.chain
    complete_from = chain.tip.at if chain.tip.number and chain.tip.at > query.since else None
    async for record in store.records_to_end(bus, chain.next_offset):
        if batch := chain.judge(record.offset, record.value):
            chain.extend(batch, record.offset, record.timestamp, 0)
            for decision in batch["decisions"]:
                history.add(decision)
    return history.finish(complete_from, chain.tip.at)


def _view(grant: Grant, end: End | None) -> dict[str, Any]:
    return {
        "request_id": grant["id"],
        "token": grant["seq"],
        "tenant": grant["terms"].get("tenant"),
        "owner": grant["terms"].get("owner"),
        "slots": grant["slots"],
        "granted_at": round(grant["at"], 3),
        "ended_at": end and round(end["at"], 3),
        "reason": end and end["reason"],
    }
