"""Reads `slot-table` back from its start, so that a worker sees what Kafka really holds."""

from collections.abc import Callable

from slotbus.bus import Bus, Record
from slotbus.bus.slot_table import SlotTableReader
from slotbus.messages import topics


class RowMirror(SlotTableReader):
    def __init__(
        self, bus: Bus, on_record: Callable[[Record], None], on_reset: Callable[[], None]
    ) -> None:
        super().__init__(bus, self._keep, self._forget)
        self._on_kept = on_record
        self._on_reset = on_reset
        self.rows: list[dict[bytes, bytes]] = [{} for _ in bus.partitions(topics.SLOT_TABLE)]

    def _keep(self, record: Record) -> None:
        rows = self.rows[record.partition]
        if record.value is None:
            rows.pop(record.key or b"", None)
        else:
            rows[record.key or b""] = record.value
        self._on_kept(record)

    def _forget(self) -> None:
        self.rows = [{} for _ in self.rows]
        self._on_reset()
