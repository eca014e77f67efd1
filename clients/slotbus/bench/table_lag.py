"""How far the slot table runs behind the ledger, by the broker's append times."""

import time
from collections import deque
from collections.abc import Iterable

import msgpack

from slotbus.bench.driver import NO_ANSWER_S, Change
from slotbus.bus import Bus
from slotbus.messages import topics
from slotbus.runtime.errors import SlotbusError


class TableWatch:
    """Reads only between measurements, so it takes nothing from them."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._positions = dict.fromkeys(bus.partitions(topics.SLOT_TABLE), 0)

    async def lags(self, changes: Iterable[Change]) -> list[float]:
        """Wait until rows show them all, and give the seconds from each answer to its row."""
        unseen: dict[str, deque[Change]] = {}
        for change in changes:
            unseen.setdefault(change.node, deque()).append(change)
        lags: list[float] = []
        reader = self._bus.reader(self._positions)
        give_up_at = time.monotonic() + NO_ANSWER_S
        while unseen:
            if time.monotonic() > give_up_at:
                raise SlotbusError(f"the slot table is over {NO_ANSWER_S:.0f} s behind")
            for record in (r for records in (await reader.poll()).values() for r in records):
                node = (record.key or b"").decode(errors="replace")
                if record.value and (waiting := unseen.get(node)):
                    assigned = msgpack.unpackb(record.value)["assigned"]
                    while waiting and waiting[0].seq <= assigned:
                        lags.append(max(0, record.timestamp - waiting.popleft().time_ms) / 1000)
                    if not waiting:
                        del unseen[node]
        self._positions = reader.positions
        await self._bus.discard(reader)
        return lags
