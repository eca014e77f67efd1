"""A state as slices and a manifest, and back."""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import msgpack

from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.records import capture, without_the_past
from slotbus.ledger.chain import Chain, Tip
from slotbus.ledger.encoding import with_decisions
from slotbus.ledger.selection import EVERYONE, owner_in_snapshot
from slotbus.messages import pack
from slotbus.messages.ledger import Decision, OwnerSlice, SnapshotManifest, decode_slice

T = TypeVar("T")

# Small enough that packing one does not hold up the batch behind it.
SLICE_BYTES = 128 * 1024
# A smaller snapshot is read whole about as quickly as a part of it.
LEAST_BYTES_BY_OWNER = 2 * SLICE_BYTES
# Every verb replays the ledger after the newest snapshot, and a small pool takes long to write
# megabytes. This much is a few hundred short jobs, or five minutes of an idle leader's batches.
WORTH_SPARING_BYTES = 192 * 1024
_LEAST_PERIOD_S = 15.0


class Snapshot:
    """The state at this moment, which must be the end of the batch `batch_id`."""

    def __init__(self, state: PoolState, batch_id: str, *, is_light: bool = False) -> None:
        self.id = batch_id
        self.is_light = is_light
        self.seq = state.seq
        self.size = 0
        self._last_ended = state.last_ended
        self._decisions = capture(without_the_past(state) if is_light else state)
        self._digest = hashlib.sha256()
        self._count = 0
        self._by_owner: defaultdict[str, list[bytes]] = defaultdict(list)

    def slices(self) -> Iterator[tuple[bytes, bytes]]:
        """Keys and values, each packed only when it is asked for."""
        for decisions in _in_groups(self._packed(), len):
            header = {"v": 1, "type": "slice", "snapshot": self.id, "index": self._count}
            raw = with_decisions(header, decisions)
            self._digest.update(raw)
            self._count = self._count + 1
            self.size = self.size + len(raw)
            yield slice_key(self.id, self._count - 1), raw

    def owner_slices(self) -> Iterator[tuple[bytes, bytes, OwnerSlice]]:
        """After `slices`: their decisions again, by owner. The writer fills in each offset."""
        if self.size < LEAST_BYTES_BY_OWNER:
            return
        owners = sorted(self._by_owner)
        owned = ((owner, packed) for owner in owners for packed in self._by_owner.pop(owner))
        for index, group in enumerate(_in_groups(owned, lambda pair: len(pair[1])), self._count):
            header = {"v": 1, "type": "slice", "snapshot": self.id, "index": index}
            raw = with_decisions(header, [packed for _, packed in group])
            place = OwnerSlice(
                first=group[0][0], last=group[-1][0], offset=0, crc32=zlib.crc32(raw)
            )
            yield slice_key(self.id, index), raw, place

    def _packed(self) -> Iterator[bytes]:
        packer = msgpack.Packer()
        owner = None
        for decision in self._decisions:
            packed = packer.pack(decision)
            if not self.is_light and (owner := owner_in_snapshot(decision, owner)) is not None:
                self._by_owner[owner].append(_unsealed(decision) or packed)
            yield packed

    def manifest(self, tip: Tip, ledger_bytes: int, first: int, last: int) -> SnapshotManifest:
        manifest: SnapshotManifest = {
            "v": 1,
            "type": "manifest",
            "snapshot": self.id,
            "number": tip.number,
            "ledger_offset": tip.offset,
            "seq": self.seq,
            "offsets": tip.offsets,
            "at": tip.at,
            "first_offset": first,
            "last_offset": last,
            "slices": self._count,
            "sha256": self._digest.hexdigest(),
            "ledger_bytes": ledger_bytes,
            "slice_bytes": self.size,
        }
        if self.is_light:
            manifest["last_ended"] = self._last_ended
        return manifest


class SliceCheck:
    """Picks one snapshot's slices out of the partition, where retries and rivals lie between."""

    def __init__(self, manifest: SnapshotManifest) -> None:
        self._manifest = manifest
        self._digest = hashlib.sha256()
        self._count = 0

    def is_next(self, key: bytes | None, raw: bytes) -> bool:
        if key != slice_key(self._manifest["snapshot"], self._count):
            return False
        self._digest.update(raw)
        self._count += 1
        return True

    def is_whole(self) -> bool:
        return self._digest.hexdigest() == self._manifest["sha256"]


def slice_key(snapshot: str, index: int) -> bytes:
    return f"{snapshot}/{index}".encode()


def light_manifest_key(snapshot: str) -> bytes:
    """It lies among the slices, where no reader can take it for a whole snapshot's."""
    return f"{snapshot}/light".encode()


def slices_of(owner: str, places: Iterable[OwnerSlice]) -> list[OwnerSlice]:
    return [p for p in places if p["first"] == EVERYONE or p["first"] <= owner <= p["last"]]


def apply_slice(state: PoolState, raw: bytes) -> None:
    for decision in decode_slice(raw)["decisions"]:
        state.apply(decision)


def chain_at(manifest: SnapshotManifest) -> Chain:
    """A manifest is written only after its batch was announced."""
    number = manifest["number"]
    offsets = manifest["offsets"]
    tip = Tip(number, manifest["snapshot"], manifest["ledger_offset"], manifest["at"])
    tip = tip._replace(offsets=offsets, announced=number, announced_offsets=offsets)
    return Chain(tip, manifest["ledger_bytes"])


def is_due(chain: Chain, newest: SnapshotManifest | None, least_bytes: int) -> bool:
    """So that replaying the ledger after a snapshot takes at most half as long as loading it."""
    if newest is None:
        return chain.size >= min(least_bytes, WORTH_SPARING_BYTES)
    since = chain.size - newest["ledger_bytes"]
    if chain.tip.at - newest["at"] >= _LEAST_PERIOD_S:
        least_bytes = min(least_bytes, WORTH_SPARING_BYTES)
    return since >= max(least_bytes, newest.get("slice_bytes", 0) // 2)


def oldest_to_keep(
    manifests: Sequence[SnapshotManifest], history_bytes: int
) -> SnapshotManifest | None:
    """The newest snapshot that has `history_bytes` of ledger, and another snapshot, after it."""
    newest = manifests[-1]["ledger_bytes"]
    old_enough = [m for m in manifests[:-1] if newest - m["ledger_bytes"] >= history_bytes]
    return old_enough[-1] if old_enough else None


def _unsealed(decision: Decision) -> bytes | None:
    """A job's sealed part without its bytes, which are large and which no view shows."""
    return pack(decision | {"sealed": b""}) if decision["op"] == "part" else None


def _in_groups(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    group: list[T] = []
    size = 0
    for item in items:
        # A large grant goes alone, so a record that could hold it in the ledger holds it here.
        if group and size + size_of(item) > SLICE_BYTES:
            yield group
            group = []
            size = 0
        group.append(item)
        size += size_of(item)
    if group:
        yield group
