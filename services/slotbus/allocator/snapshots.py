"""Writing snapshots between batches, and trimming the ledger behind them."""

import asyncio
import contextlib
from collections.abc import Iterator

from slotbus.allocator.bookkeeper import Bookkeeper
from slotbus.allocator.metrics import Metrics
from slotbus.allocator.replica import Announcement, Replica
from slotbus.allocator.settings import AllocatorSettings
from slotbus.allocator.snapshot_writer import SnapshotWriter
from slotbus.bus import Bus, BusError, BusSettings, admin, persistently
from slotbus.ledger import light, store
from slotbus.ledger.snapshot import is_due, oldest_to_keep
from slotbus.messages.ledger import SnapshotManifest
from slotbus.runtime.failures import Failures
from slotbus.runtime.logs import get_logger
from slotbus.runtime.tasks import task_group
from slotbus.runtime.vitals import Vitals

_ACTIVITY = "writing a snapshot or trimming"
_CHECK_EVERY_S = 0.5

log = get_logger()


class Snapshots:
    def __init__(
        self,
        bus_settings: BusSettings,
        replica: Replica,
        settings: AllocatorSettings,
        metrics: Metrics,
        vitals: Vitals,
    ) -> None:
        self._vitals = vitals
        # Its own, or waiting for a lost topic would hold up the leader's other looks at offsets.
        self._bus = Bus(bus_settings)
        self._replica = replica
        self._settings = settings
        self._metrics = metrics
        self._whole = SnapshotWriter(self._bus, period_per_packing=10)
        self._light = SnapshotWriter(self._bus, period_per_packing=20)
        self._bookkeeper = Bookkeeper(replica, Failures(vitals))
        self._may_trim = asyncio.Event()
        self._trimmed_before = 0
        self._newest_at: int | None = None  # the offset of the newest manifest

    def on_announced(self, announcement: Announcement) -> None:
        if (snapshot := announcement.snapshot) is not None:
            writer = self._light if snapshot.is_light else self._whole
            writer.announced.put_nowait((snapshot, announcement))

    async def run(self) -> None:
        async with self._bus, task_group() as tasks:
            tasks.create_task(self._write_when_due())
            tasks.create_task(self._write_light_ones_when_due())
            tasks.create_task(self._trim_when_due())
            tasks.create_task(self._bookkeeper.keep_sampling())

    async def _write_when_due(self) -> None:
        manifests = await persistently(self._manifests)
        self._newest_at = manifests[-1][0] if manifests else None
        if manifests and "usage" not in manifests[-1][1]:
            self._may_trim.set()
        newest = manifests[-1][1] if manifests else None
        while True:
            while not is_due(self._replica.chain, newest, self._settings.snapshot_every):
                await asyncio.sleep(_CHECK_EVERY_S)
                if await self._is_newest_lost():  # the ledger may be trimmed already
                    newest = None
            self._replica.wants_snapshot = True
            with self._surviving():
                self._newest_at, newest = await self._whole.write_next()
                self._metrics.snapshots.inc()
                log.info("snapshot written", batch=newest["number"], bytes=newest["slice_bytes"])
                self._may_trim.set()
            await asyncio.sleep(max(self._whole.rest_s, _CHECK_EVERY_S))

    async def _write_light_ones_when_due(self) -> None:
        replica = self._replica
        newest = None
        while True:
            if not light.is_mostly_past(replica.state):
                replica.light_snapshot_at = newest = None
            elif light.is_due(replica.chain, newest):
                replica.wants_light_snapshot = True
                with self._surviving():
                    replica.light_snapshot_at, newest = await self._light.write_next()
            await asyncio.sleep(max(self._light.rest_s, _CHECK_EVERY_S))

    async def _trim_when_due(self) -> None:
        while True:
            await self._may_trim.wait()
            self._may_trim.clear()
            with self._surviving():
                await self._trim()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except BusError as error:
            log.warning("snapshot or trim failed; will try again", cause=str(error))
            self._vitals.failed(_ACTIVITY)
        except Exception:
            log.exception("snapshot or trim met a bug; will try again")
            self._vitals.failed(_ACTIVITY)

    async def _is_newest_lost(self) -> bool:
        """The topic may be deleted and made anew so quickly that only its offsets show it."""
        if self._newest_at is None:
            return False
        try:
            ends = await self._bus.end_offsets([store.MANIFESTS])
        except BusError:
            return False
        return ends[store.MANIFESTS] <= self._newest_at

    async def _manifests(self) -> list[tuple[int, SnapshotManifest]]:
        return await store.read_manifests(self._bus)

    async def _trim(self) -> None:
        listed = await self._manifests()
        manifests = [manifest for _, manifest in listed]
        if not manifests:
            return
        counted = await self._bookkeeper.save(self._bus, manifests)
        if (oldest := oldest_to_keep(manifests, self._settings.history)) is None:
            return
        oldest = min(oldest, counted, key=lambda manifest: manifest["number"])
        if oldest["number"] == self._trimmed_before:
            return
        kept = [(at, manifest) for at, manifest in listed if manifest["number"] >= oldest["number"]]
        # The ledger goes first: a snapshot with no ledger after it is passed over by readers.
        await admin.delete_before(self._bus.settings, {store.LEDGER: oldest["ledger_offset"]})
        await admin.delete_before(
            self._bus.settings,
            {
                store.MANIFESTS: min(at for at, _ in kept),
                store.SLICES: min(manifest["first_offset"] for _, manifest in kept),
            },
        )
        self._trimmed_before = oldest["number"]
        log.info("ledger trimmed", before_batch=oldest["number"])
