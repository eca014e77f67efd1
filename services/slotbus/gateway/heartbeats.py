"""When each node was last heard. A row cannot say, since it is written only when it changes."""

import contextlib

from slotbus.bus import AccessDeniedError, Bus, OffsetGoneError, persistently
from slotbus.gateway.live_pool import LivePool
from slotbus.messages import NodeRow, topics
from slotbus.runtime.logs import get_logger

log = get_logger()


class HeartbeatTimes:
    """Reads only the keys and append times of `heartbeats`."""

    def __init__(self, bus: Bus, pool: LivePool) -> None:
        self._bus = bus
        self._pool = pool
        self._heard_ms: dict[str, int] = {}

    def last_heard(self, row: NodeRow) -> float:
        if (heard_ms := self._heard_ms.get(row.node)) is not None:
            return max(heard_ms, row.reported_ms) / 1000
        # All that is known of a live node is that the table still took it for one.
        if row.is_heard:
            return self._pool.table.true_until_s(row)
        return (row.reported_ms or row.since_ms) / 1000

    async def follow(self) -> None:
        while True:
            with contextlib.suppress(OffsetGoneError):
                await persistently(self._read)
                log.warning("may not read heartbeats, so their ages are estimates")
                return

    async def _read(self) -> None:
        """Returns if Kafka denies it."""
        bus = self._bus
        if topics.HEARTBEATS not in bus.partition_counts:
            return
        with contextlib.suppress(AccessDeniedError):
            reader = bus.reader(await bus.end_offsets(bus.partitions(topics.HEARTBEATS)))
            try:
                while True:
                    for records in (await reader.poll()).values():
                        for record in records:
                            name = (record.key or b"").decode(errors="replace")
                            if name in self._pool.rows:
                                self._heard_ms[name] = record.timestamp
            finally:
                self._heard_ms.clear()
                await bus.discard(reader)
