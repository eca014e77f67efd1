"""Puts snapshots of one kind into Kafka, and knows what the last one cost."""

import asyncio
import time
from collections.abc import Iterator
from typing import TypeVar

from slotbus.allocator.replica import Announcement
from slotbus.bus import Bus, BusError
from slotbus.ledger import store
from slotbus.ledger.snapshot import Snapshot, light_manifest_key
from slotbus.messages import pack, topics
from slotbus.messages.ledger import SnapshotManifest

T = TypeVar("T")


class SnapshotWriter:
    def __init__(self, bus: Bus, period_per_packing: int) -> None:
        """Packing takes at most one part in `period_per_packing` of a busy leader's time."""
        self.announced: asyncio.Queue[tuple[Snapshot, Announcement]] = asyncio.Queue()
        self._bus = bus
        self._period_per_packing = period_per_packing
        self._rests_until = 0.0

    @property
    def rest_s(self) -> float:
        return self._rests_until - time.monotonic()

    async def write_next(self) -> tuple[int, SnapshotManifest]:
        """The manifest, with its offset."""
        snapshot, announcement = await self.announced.get()
        self._rests_until = time.monotonic()
        writer = self._bus.writer()

        async def send(key: bytes | None, raw: bytes, partition: int = store.SLICES[1]) -> int:
            return (await writer.send(topics.SNAPSHOTS, raw, key=key, partition=partition)).offset

        try:
            offsets = [await send(key, raw) for key, raw in self._timed(snapshot.slices())]
            tip = announcement.tip
            manifest = snapshot.manifest(tip, announcement.ledger_bytes, offsets[0], offsets[-1])
            if snapshot.is_light:
                return await send(light_manifest_key(snapshot.id), pack(manifest)), manifest
            if await store.read_slices(self._bus, manifest, keep=False) is None:
                raise BusError("the snapshot did not read back as it was written")
            for key, raw, place in self._timed(snapshot.owner_slices()):
                place["offset"] = await send(key, raw)
                manifest.setdefault("by_owner", []).append(place)
            return await send(None, pack(manifest), store.MANIFESTS[1]), manifest
        finally:
            await self._bus.discard(writer)

    def _timed(self, packed: Iterator[T]) -> Iterator[T]:
        resumed_at = time.thread_time()
        for each in packed:
            self._rests_until += self._period_per_packing * (time.thread_time() - resumed_at)
            yield each
            resumed_at = time.thread_time()
