"""The audit's own reading of which batches stand, and of the snapshots."""

import hashlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from slotbus.audit.books import Books
from slotbus.audit.evidence import Evidence, Span, UnreadableError
from slotbus.audit.lives import Moment
from slotbus.audit.report import Report
from slotbus.messages import MessageError, NewerFormatError, ledger, topics
from slotbus.runtime.errors import SlotbusError

# The leader restarts TTLs after 3 s between acknowledgements, and those trail the appends by up
# to as long again. So only a gap this long proves a restart, at most this long before its end.
_PROVEN_GAP_S, _RESTART_LEAD_S = 7.0, 4.0


class Announced(NamedTuple):
    """The batches, and the inputs, whose answers the ledger says that Kafka has."""

    batch: int
    offsets: ledger.Offsets


class _Tip(NamedTuple):
    id: str | None
    leader: str | None
    moment: Moment


def read_ledger(evidence: Evidence, books: Books, report: Report) -> Announced | None:
    """Replay it into the books. None if there is no point to start from."""
    (span,) = evidence.scan(topics.LEDGER).spans
    manifests = _manifests(evidence, span, report)
    tip, first, announced = _Tip(None, None, Moment(0, math.inf, {})), 0, Announced(0, {})
    if span.start:
        if (base := _restore_oldest(evidence, manifests, books)) is None:
            detail = f"it begins at offset {span.start}, and no whole snapshot covers the rest"
            report.violate(2, "ledger_gap", detail)
            return None
        report.skip(f"decisions up to batch {base['number']}", "the ledger was trimmed", 0)
        tip = _Tip(base["snapshot"], None, Moment(base["number"], base["at"], base["offsets"]))
        first, announced = base["ledger_offset"] + 1, Announced(base["number"], base["offsets"])
    newest = manifests[-1] if manifests else None
    for offset, at, batch in _batches(span, first, report):
        if batch["parent"] != tip.id:
            report.checked["void_batches"] += 1
            if batch["number"] > tip.moment.batch + 1:
                detail = f"batch {batch['number']} at offset {offset} has no parent that stands"
                report.violate(2, "ledger_gap", detail)
            continue
        report.checked["batches"] += 1
        if tip.leader not in (None, batch["leader"]):
            report.checked["takeovers"] += 1
            books.restarts.append((-math.inf, at))
        elif at - tip.moment.at > _PROVEN_GAP_S:
            books.restarts.append((at, at - _RESTART_LEAD_S))
        books.replay(batch["decisions"], Moment(batch["number"], at, tip.moment.read))
        tip = _Tip(batch["id"], batch["leader"], Moment(batch["number"], at, batch["offsets"]))
        if offset < evidence.settled and batch["announced"] >= announced.batch:
            announced = Announced(batch["announced"], batch["announced_offsets"])
        if newest and newest["snapshot"] == batch["id"]:
            _compare_snapshot(evidence, newest, books, report)
    if newest and newest["number"] > tip.moment.batch:
        detail = f"a snapshot is of batch {newest['number']}, and it ends at {tip.moment.batch}"
        report.violate(2, "ledger_gap", detail)
    return announced


def _batches(span: Span, first: int, report: Report) -> Iterator[tuple[int, float, ledger.Batch]]:
    for entry in span.read(first, span.end):
        try:
            yield entry.offset, entry.timestamp / 1000, ledger.decode_batch(entry.value)
        except NewerFormatError as error:
            raise SlotbusError(
                f"the ledger's record {entry.offset} was written by a newer Slotbus ({error}). "
                "Audit with that version"
            ) from None
        except MessageError:
            report.checked["void_batches"] += 1


def _manifests(evidence: Evidence, log: Span, report: Report) -> list[ledger.SnapshotManifest]:
    found = []
    try:
        span = evidence.scan(topics.SNAPSHOTS).spans[topics.MANIFESTS_PARTITION]
        for entry in span.read(span.start, span.end):
            try:
                found.append(ledger.decode_manifest(entry.value))
            except MessageError:
                continue
    except UnreadableError as error:
        if log.start:
            raise
        report.skip("snapshots", str(error), 0)
    usable = (manifest for manifest in found if manifest["ledger_offset"] >= log.start)
    return sorted(usable, key=lambda manifest: manifest["number"])


def _decisions(
    evidence: Evidence, manifest: ledger.SnapshotManifest
) -> list[ledger.Decision] | None:
    """None unless the snapshot is whole."""
    span = evidence.topics[topics.SNAPSHOTS][topics.SLICES_PARTITION]
    decisions: list[ledger.Decision] = []
    digest, index = hashlib.sha256(), 0
    first, end = max(manifest["first_offset"], span.start), manifest["last_offset"] + 1
    for entry in span.read(first, min(end, span.end)):
        try:
            piece = ledger.decode_slice(entry.value)
        except MessageError:
            continue
        if (piece["snapshot"], piece["index"]) == (manifest["snapshot"], index):
            digest.update(entry.value or b"")
            decisions += piece["decisions"]
            index += 1
    return decisions if digest.hexdigest() == manifest["sha256"] else None


def _restore_oldest(
    evidence: Evidence, manifests: list[ledger.SnapshotManifest], books: Books
) -> ledger.SnapshotManifest | None:
    for manifest in manifests:
        if (decisions := _decisions(evidence, manifest)) is not None:
            books.restore(manifest["seq"], decisions)
            return manifest
    return None


def _compare_snapshot(
    evidence: Evidence, manifest: ledger.SnapshotManifest, books: Books, report: Report
) -> None:
    """The next allocator to start will believe the newest snapshot, so it must agree."""
    name = f"the snapshot of batch {manifest['number']}"
    if (decisions := _decisions(evidence, manifest)) is None:
        report.skip(name, "it is not whole, so allocators pass over it", 0)
        return
    stored = Books(Report(), evidence.slack)
    stored.restore(manifest["seq"], decisions)
    report.checked["snapshots"] += 1
    if differing := sorted(_contents(stored) ^ _contents(books)):
        report.violate(2, "bad_snapshot", f"{name} and the ledger disagree on {differing[0]}")


def _contents(books: Books) -> set[str]:
    leases = (
        f"lease {name} with token {lease.life.token} and attached slots {sorted(lease.attached)}"
        for name, lease in books.leases.items()
    )
    held = (f"held slot {slot} of token {token}" for token, slot in books.vacating)
    return {f"the counter at {books.seq}", *leases, *held}
