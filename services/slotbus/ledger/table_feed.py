"""The slot table as events for the pool's state: what nodes have, and whether they are heard.

An unreadable record is reported and passed over. Rows may come twice or out of order, so whoever
takes the events keeps the highest version.
"""

from collections.abc import Callable

from slotbus.bus import Bus, Record
from slotbus.bus.slot_table import SlotTableReader
from slotbus.messages import MessageError, NodeRow, Progress, RowUpdate, decode_table_record

ROWS = (NodeRow, RowUpdate)
TableEvent = NodeRow | RowUpdate | Progress | str
"""A row, a partition's progress, or the name of a node whose row is gone."""


class TableFeed(SlotTableReader):
    def __init__(
        self,
        bus: Bus,
        on_event: Callable[[TableEvent], None],
        on_unreadable: Callable[[Record, MessageError], None] | None = None,
        decode: Callable[[bytes], TableEvent] = decode_table_record,
    ) -> None:
        super().__init__(bus, self._take)
        self._on_event = on_event
        self._on_unreadable = on_unreadable
        self._decode = decode

    def _take(self, record: Record) -> None:
        try:
            event = table_event(record.key, record.value, self._decode)
        except MessageError as error:
            if self._on_unreadable:
                self._on_unreadable(record, error)
        else:
            self._on_event(event)


def table_event(
    key: bytes | None,
    value: bytes | None,
    decode: Callable[[bytes], TableEvent] = decode_table_record,
) -> TableEvent:
    return (key or b"").decode(errors="replace") if value is None else decode(value)
