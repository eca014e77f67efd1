"""`slot-table` as Kafka holds it, read back."""

import asyncio
from collections.abc import Callable

from slotbus.bus import Bus, OffsetGoneError, Reader, Record, persistently
from slotbus.messages import topics

_CHECK_S = 0.02


class RowMirror:
    """The last record of each key, undecoded. It follows every partition, to take over quickly."""

    def __init__(
        self, bus: Bus, on_record: Callable[[Record], None], on_reset: Callable[[], None]
    ) -> None:
        self._bus, self._on_record, self._on_reset = bus, on_record, on_reset
        self._partitions = bus.partitions(topics.SLOT_TABLE)
        self._reader: Reader | None = None
        self.rows: list[dict[bytes, bytes]] = [{} for _ in self._partitions]

    async def caught_up(self) -> None:
        ends = await persistently(lambda: self._bus.end_offsets(self._partitions))
        while not (self._reader and self._reader.has_read(ends)):  # noqa: ASYNC110
            await asyncio.sleep(_CHECK_S)

    async def run(self) -> None:
        while True:
            starts = await persistently(lambda: self._bus.start_offsets(self._partitions))
            reader = self._reader = self._bus.reader(starts)
            try:
                await self._follow(reader)
            except OffsetGoneError:
                self._reader, self.rows = None, [{} for _ in self._partitions]
                self._on_reset()
                await self._bus.discard(reader)

    async def _follow(self, reader: Reader) -> None:
        while True:
            for (_, partition), records in (await persistently(reader.poll)).items():
                rows = self.rows[partition]
                for record in records:
                    if record.value is None:
                        rows.pop(record.key or b"", None)
                    else:
                        rows[record.key or b""] = record.value
                    self._on_record(record)
