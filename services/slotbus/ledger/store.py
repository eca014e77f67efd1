"""Reading snapshots and the ledger from Kafka."""

import asyncio
import contextlib
import math
import zlib
from collections.abc import AsyncIterator, Callable

from slotbus.bus import Bus, OffsetGoneError, Partition, Record
from slotbus.core.state.pool_state import PoolState
from slotbus.ledger.chain import RESTORE, LedgerError, newer_format
from slotbus.ledger.follower import Follower
from slotbus.ledger.snapshot import SliceCheck, apply_slice, chain_at, light_manifest_key, slices_of
from slotbus.messages import MessageError, NewerFormatError, topics, unpack
from slotbus.messages.ledger import SnapshotManifest, decode_manifest

LEDGER: Partition = (topics.LEDGER, 0)
SLICES: Partition = (topics.SNAPSHOTS, topics.SLICES_PARTITION)
MANIFESTS: Partition = (topics.SNAPSHOTS, topics.MANIFESTS_PARTITION)
# A broker that wakes from a pause gives its old offsets until it hears that it leads no more.
SECOND_LOOK_S = 3.0
# A pool keeps thousands of manifests, and a reader nearly always needs only the newest.
_NEWEST_MANIFESTS = 8


async def end_of(bus: Bus, partition: Partition, known: int) -> int:
    """The end offset. One below `known` is asked for again before it counts as a loss."""
    if (end := (await bus.end_offsets([partition]))[partition]) < known:
        await asyncio.sleep(SECOND_LOOK_S)
        end = (await bus.end_offsets([partition]))[partition]
    return end


async def read_range(bus: Bus, partition: Partition, start: int, end: int) -> AsyncIterator[Record]:
    if start >= end:
        return
    reader = bus.reader({partition: start})
    try:
        async for polled in reader.until({partition: end}):
            for record in polled[partition]:
                if record.offset < end:
                    yield record
    finally:
        await bus.discard(reader)


async def read_manifests(bus: Bus, most: int | None = None) -> list[tuple[int, SnapshotManifest]]:
    """All, or the last `most` written. With their offsets, from the oldest batch to the newest."""
    start = (await bus.start_offsets([MANIFESTS]))[MANIFESTS]
    end = (await bus.end_offsets([MANIFESTS]))[MANIFESTS]
    found = {}
    async for record in read_range(bus, MANIFESTS, max(start, end - (most or end)), end):
        try:
            manifest = decode_manifest(record.value)
        except NewerFormatError as error:
            raise newer_format("a snapshot", error) from None
        except MessageError:
            continue
        found[manifest["number"]] = (record.offset, manifest)
    return [found[number] for number in sorted(found)]


async def read_slices(bus: Bus, manifest: SnapshotManifest, *, keep: bool) -> list[bytes] | None:
    """None if the snapshot is not whole. Without `keep` it is only checked."""
    check = SliceCheck(manifest)
    slices = []
    with contextlib.suppress(OffsetGoneError):
        span = (manifest["first_offset"], manifest["last_offset"] + 1)
        async for record in read_range(bus, SLICES, *span):
            if record.value and check.is_next(record.key, record.value) and keep:
                slices.append(record.value)
    return slices if check.is_whole() else None


async def read_owner_slices(bus: Bus, manifest: SnapshotManifest, owner: str) -> list[bytes] | None:
    """The few that hold this owner's part. None if the snapshot has none, or has lost one."""
    slices = []
    places = slices_of(owner, manifest.get("by_owner", ()))
    with contextlib.suppress(OffsetGoneError):
        for place in places:
            record = await _record_at(bus, SLICES, place["offset"])
            if record and record.value and zlib.crc32(record.value) == place["crc32"]:
                slices.append(record.value)
    return slices if len(slices) == len(places) > 0 else None


async def restore(
    bus: Bus,
    state: PoolState,
    *,
    before: float = math.inf,
    owner: str | None = None,
    sift: Callable[[bytes], bytes] | None = None,
) -> Follower:
    """A follower at the newest snapshot from `before` that time, or as near as the ledger reaches.

    With `owner`, only the slices that have theirs need be read. Each slice goes through `sift`.
    OffsetGoneError, here or later, means that the leader trimmed meanwhile: begin again.
    """
    for most in (_NEWEST_MANIFESTS, None) if before == math.inf else (None,):
        manifests = [manifest for _, manifest in await read_manifests(bus, most)]
        start = (await bus.start_offsets([LEDGER]))[LEDGER]
        await _check_end(bus, manifests)
        usable = [manifest for manifest in manifests if manifest["ledger_offset"] >= start]
        earlier = [manifest for manifest in reversed(usable) if manifest["at"] <= before]
        later = [manifest for manifest in usable if start and manifest["at"] > before]
        for manifest in earlier + later:
            own = owner and await read_owner_slices(bus, manifest, owner)
            if (slices := own or await read_slices(bus, manifest, keep=True)) is not None:
                await check_anchor(bus, manifest)
                await _apply(state, slices, sift)
                return Follower(state, chain_at(manifest))
        if not start:
            return Follower(state)
    if (await bus.start_offsets([LEDGER]))[LEDGER] != start:
        raise OffsetGoneError(*LEDGER, start)
    raise LedgerError(
        f"the ledger has a gap: it begins at offset {start}, and no whole snapshot covers what "
        f"came before. {RESTORE}"
    )


async def restore_light(bus: Bus, state: PoolState) -> Follower | None:
    """A follower at the light snapshot that the ledger's last record names, if that is whole."""
    with contextlib.suppress(OffsetGoneError, MessageError):
        manifest = await _newest_light_manifest(bus)
        if manifest and (slices := await read_slices(bus, manifest, keep=True)) is not None:
            await _check_end(bus, [whole for _, whole in await read_manifests(bus, 1)])
            await check_anchor(bus, manifest)
            await _apply(state, slices, None)
            state.last_ended = manifest.get("last_ended", 0)
            return Follower(state, chain_at(manifest))
    return None


async def _newest_light_manifest(bus: Bus) -> SnapshotManifest | None:
    """That record may be void. But a light snapshot is only ever of a committed batch."""
    ends = await bus.end_offsets([LEDGER, SLICES])
    last = await _record_at(bus, LEDGER, ends[LEDGER] - 1) if ends[LEDGER] else None
    offset = unpack(last.value).get("light_snapshot") if last else None
    if type(offset) is not int or not 0 <= offset < ends[SLICES]:
        return None
    if (record := await _record_at(bus, SLICES, offset)) is None:
        return None
    manifest = decode_manifest(record.value)
    return manifest if record.key == light_manifest_key(manifest["snapshot"]) else None


async def _record_at(bus: Bus, partition: Partition, offset: int) -> Record | None:
    found = [record async for record in read_range(bus, partition, offset, offset + 1)]
    return found[0] if found else None


async def records_to_end(bus: Bus, offset: int) -> AsyncIterator[Record]:
    end = await end_of(bus, LEDGER, offset)
    if end < offset:
        raise lost_ledger(f"it ends at offset {end}, and had reached {offset}")
    async for record in read_range(bus, LEDGER, offset, end):
        yield record


def lost_ledger(evidence: str) -> LedgerError:
    return LedgerError(f"the ledger has lost data or was recreated: {evidence}. {RESTORE}")


async def _check_end(bus: Bus, manifests: list[SnapshotManifest]) -> None:
    if manifests:
        known = manifests[-1]["ledger_offset"] + 1
        if (end := await end_of(bus, LEDGER, known)) < known:
            raise lost_ledger(f"it ends at offset {end}, before its newest snapshot")


async def check_anchor(bus: Bus, manifest: SnapshotManifest) -> None:
    offset = manifest["ledger_offset"]
    batch_id = None
    if record := await _record_at(bus, LEDGER, offset):
        with contextlib.suppress(MessageError):
            batch_id = unpack(record.value).get("id")
    if batch_id != manifest["snapshot"]:
        raise lost_ledger(f"offset {offset} is not the batch that a snapshot names")


async def _apply(
    state: PoolState, slices: list[bytes], sift: Callable[[bytes], bytes] | None
) -> None:
    slices.reverse()
    while slices:
        raw = slices.pop()
        try:
            apply_slice(state, sift(raw) if sift else raw)
        except NewerFormatError as error:
            raise newer_format("a snapshot", error) from None
        await asyncio.sleep(0)
