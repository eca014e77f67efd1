"""Reads the sealed parts of jobs that are offered to this node.

It has a reader of its own, so that a pool which lacks the topic, or credentials which lack the
right to it, hold up no attachments.
"""

import asyncio
from collections.abc import Callable

from slotbus.bus import AccessDeniedError, Bus, BusError, OffsetGoneError, admin, partition_for
from slotbus.bus.connection import RETRY_S
from slotbus.messages import MessageError, topics
from slotbus.messages.attachments import Payload
from slotbus.runtime.logs import get_logger

_POLL_S = 2.0
_TRY_AGAIN_S = 5.0

log = get_logger()


class PayloadFeed:
    def __init__(self, bus: Bus, node: str, on_change: Callable[[], None]) -> None:
        self.node = node
        self.problem: str | None = "the reporter has not begun to read jobs yet"
        self._bus = bus
        self._on_change = on_change
        self._reader = bus.reader({})
        self._is_denied = False

    async def open(self) -> None:
        """Payloads are read from their end, since the allocator repeats what an offer lacks."""
        try:
            await self._seek_end()
        except BusError as error:
            self._on_error(error)

    async def follow(self, on_payload: Callable[[Payload], None]) -> None:
        while True:
            try:
                if not self._reader.positions:
                    await self._seek_end()
                polled = await self._reader.poll(_POLL_S)
            except BusError as error:
                self._on_error(error)
                await asyncio.sleep(_TRY_AGAIN_S if self._is_denied else 4 * RETRY_S)
                continue
            self._is_denied = False
            self._set_problem(None)
            for record in (record for records in polled.values() for record in records):
                if record.key == self.node.encode() and (payload := _decoded(record.value)):
                    on_payload(payload)

    async def _seek_end(self) -> None:
        counts = await admin.find_topics(self._bus.settings, (), wait_s=0)
        if topics.PAYLOADS not in counts:
            raise AccessDeniedError  # Kafka hides a topic from those who have no right to it
        partition = (topics.PAYLOADS, partition_for(self.node.encode(), counts[topics.PAYLOADS]))
        await self._reader.seek(await self._bus.end_offsets([partition]))
        # Credentials may be able to see the topic and not to read it, which only a poll shows.
        if not self._is_denied:
            self._set_problem(None)

    def _on_error(self, error: BusError) -> None:
        """An outage is no problem of this machine's, and the uplink logs it."""
        if isinstance(error, AccessDeniedError | OffsetGoneError):
            self._reader.positions.clear()
        if isinstance(error, AccessDeniedError):
            self._is_denied = True
            self._set_problem(
                f"the topic {self._bus.settings.topic(topics.PAYLOADS)} does not exist, or this "
                "reporter may not read it; upgrade the allocator, and give the reporter's "
                "credentials their role again"
            )

    def _set_problem(self, problem: str | None) -> None:
        if problem != self.problem:
            if problem:
                log.warning("starting no submitted jobs", cause=problem)
            self.problem = problem
            self._on_change()


def _decoded(raw: bytes | None) -> Payload | None:
    try:
        return Payload.decode(raw)
    except MessageError as error:
        log.warning("skipped an unreadable payload", cause=str(error))
        return None
