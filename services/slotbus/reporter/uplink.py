"""A reporter's side of Kafka: heartbeats out, attachments in.

Both are retried through any outage. A record that cannot be read is logged and skipped.
"""

import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping

from slotbus.bus import (
    Bus,
    BusError,
    OffsetGoneError,
    admin,
    once_reachable,
    partition_for,
    persistently,
)
from slotbus.messages import Attachments, MessageError, topics
from slotbus.runtime.logs import get_logger
from slotbus.runtime.vitals import Vitals

FAREWELL_DEADLINE_S = 2.0
_POLL_S = 2.0

log = get_logger()


class Uplink:
    """Serves one node or a whole simulated fleet.

    `on_cluster` gets Kafka's cluster id at the start and after every outage, before anything more
    is sent: an `applied` from another cluster's ledger would stop this one's allocator.
    """

    def __init__(
        self, bus: Bus, nodes: Collection[str], vitals: Vitals, on_cluster: Callable[[str], None]
    ) -> None:
        self._bus = bus
        self._vitals = vitals
        self._on_cluster = on_cluster
        self._keys = {node.encode() for node in nodes}
        self._writer = bus.prompt_writer()
        self._reader = bus.reader({})
        self._is_joined = False

    async def open(self) -> None:
        """Attachments are read from their end, since the allocator repeats what a node lacks."""
        await once_reachable(self._join)
        count = self._bus.partition_counts[topics.ATTACHMENTS]
        partitions = {(topics.ATTACHMENTS, partition_for(key, count)) for key in self._keys}
        # Kafka has answered, but a busy broker may take long to serve a topic that is new.
        await self._reader.seek(await persistently(lambda: self._bus.end_offsets(partitions)))

    async def send(self, heartbeats: Callable[[], Mapping[str, bytes]]) -> None:
        """Rides out an outage. Each attempt asks for the heartbeats anew, so none is stale."""

        async def attempt() -> None:
            if not self._is_joined:
                await self._join()
            self._is_joined = False
            await self._write(heartbeats())
            self._is_joined = True

        await persistently(attempt)
        self._vitals.progress("sending heartbeats")

    async def say_farewell(self, heartbeats: Mapping[str, bytes]) -> None:
        with contextlib.suppress(BusError):
            await self._write(heartbeats, deadline_s=FAREWELL_DEADLINE_S)

    async def attachments(self) -> AsyncIterator[Attachments]:
        while True:
            try:
                polled = await persistently(lambda: self._reader.poll(_POLL_S))
            except OffsetGoneError:
                await persistently(self._rewind)
                continue
            self._vitals.progress("reading attachments")
            for record in (record for records in polled.values() for record in records):
                if record.key not in self._keys:
                    continue
                try:
                    attachments = Attachments.decode(record.value)
                except MessageError as error:
                    log.warning("skipped unreadable attachments", cause=str(error))
                    continue
                if attachments.node.encode() == record.key:
                    yield attachments

    async def _join(self) -> None:
        await self._bus.ensure_topics(topics.HEARTBEATS, topics.ATTACHMENTS)
        self._on_cluster(await admin.cluster_id(self._bus.settings))
        self._is_joined = True

    async def _rewind(self) -> None:
        await self._join()
        await self._reader.seek(await self._bus.start_offsets(list(self._reader.positions)))

    async def _write(self, heartbeats: Mapping[str, bytes], **deadline: float) -> None:
        count = self._bus.partition_counts[topics.HEARTBEATS]
        keyed = ((node.encode(), value) for node, value in heartbeats.items())
        await self._writer.send_many(
            [(topics.HEARTBEATS, partition_for(key, count), key, value) for key, value in keyed],
            **deadline,
        )
