"""Reading the slot table, which says what the ledger's nodes have and whether they live."""

import asyncio
import itertools
from collections.abc import Callable, Iterable

from slotbus.bus import Bus, OffsetGoneError, Reader, Record, persistently
from slotbus.ledger.rows import Backlog
from slotbus.messages import MessageError, NodeRow, Progress, RowUpdate, decode_table_record, topics

ROWS = (NodeRow, RowUpdate)
TableEvent = NodeRow | RowUpdate | Progress | str
"""A row, a partition's progress, or the name of a node whose row is gone."""

_RECORDS_PER_TURN = 100


class TableFeed:
    def __init__(
        self,
        bus: Bus,
        on_event: Callable[[TableEvent], None],
        on_unreadable: Callable[[Record, MessageError], None] | None = None,
        decode: Callable[[bytes], TableEvent] = decode_table_record,
    ) -> None:
        self._bus = bus
        self._on_event = on_event
        self._on_unreadable = on_unreadable
        self._decode = decode
        self._reader: Reader | None = None
        self._backlog = Backlog()

    async def catch_up(self) -> None:
        reader = await self._opened()
        async for polled in reader.until():
            await self._deliver(self._backlog.sift(itertools.chain(*polled.values())))
        await self._deliver(self._backlog.take())

    async def follow(self, on_poll: Callable[[], None] | None = None) -> None:
        while True:
            await persistently(self._poll)
            if on_poll:
                on_poll()

    async def close(self) -> None:
        reader = self._reader
        self._reader = None
        if reader is not None:
            await self._bus.discard(reader)

    async def _poll(self) -> None:
        try:
            polled = await (await self._opened()).poll(1.0)
            await self._deliver(itertools.chain(*polled.values()))
        except OffsetGoneError:
            # Rows carry versions, so reading them all again does no harm.
            await self.close()

    async def _opened(self) -> Reader:
        if self._reader is None:
            partitions = self._bus.partitions(topics.SLOT_TABLE)
            self._reader = self._bus.reader(await self._bus.start_offsets(partitions))
        return self._reader

    async def _deliver(self, records: Iterable[Record]) -> None:
        for count, record in enumerate(records, start=1):
            try:
                event = table_event(record.key, record.value, self._decode)
            except MessageError as error:
                if self._on_unreadable:
                    self._on_unreadable(record, error)
            else:
                self._on_event(event)
            if count % _RECORDS_PER_TURN == 0:
                await asyncio.sleep(0)


def table_event(
    key: bytes | None,
    value: bytes | None,
    decode: Callable[[bytes], TableEvent] = decode_table_record,
) -> TableEvent:
    return (key or b"").decode(errors="replace") if value is None else decode(value)
