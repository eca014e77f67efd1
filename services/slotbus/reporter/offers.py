"""One incarnation's offers of submitted jobs, as a pure state machine.

    listed -> (its payloads have come) -> checking -> ready -> taken, by a start
                                                  '-> refused | bad_seal

A ready answer for an array also stands, for a short time, for its other tasks. The pool then starts
those with no offer, which spares each a round trip.

Nothing here is stored. A new incarnation answers anew, and may take only what it answered itself.
"""

import contextlib
from collections import OrderedDict
from dataclasses import dataclass
from typing import Literal

from slotbus.messages import Attachment, Attachments, MessageError
from slotbus.messages.attachments import Offer, Payload
from slotbus.messages.jobs import PATHS_PART, parse_attempt_id
from slotbus.messages.nodes import OfferReport, ReadyArray
from slotbus.reporter.sealed_jobs import OpenedJob, read_spec
from slotbus.reporter.slot_events import SlotKey, as_text, key_of

KEEP_PAYLOADS_S = 70.0
# A payload that was dropped early is sent again within seconds.
MOST_PAYLOAD_BYTES = 64 * 1024 * 1024
# Then the array gets an offer again, so its account and its key are checked this often.
READY_FOR_ARRAY_S = 2.0
# A start that the pool decided meanwhile may be this late, as one that follows an offer may.
_KEEP_ARRAY_S = 30.0


@dataclass(frozen=True, eq=False)
class Check:
    """Look at the account, the key and the seals, and give the verdict to `on_checked`."""

    offer: Offer
    spec: bytes
    sealed: dict[int, bytes]
    is_whole_gang: bool
    """All of the lease's slots are on this machine."""


@dataclass(frozen=True)
class Ready:
    job: OpenedJob
    address: str | None = None
    port: int | None = None


@dataclass(frozen=True)
class Declined:
    state: Literal["refused", "bad_seal"]
    detail: str


@dataclass
class _Entry:
    offer: Offer
    check: Check | None = None
    verdict: Ready | Declined | None = None


class OfferBook:
    def __init__(self) -> None:
        self._entries: dict[SlotKey, _Entry] = {}
        self._payloads = _Payloads()
        self._arrays: dict[tuple[int, int], tuple[OpenedJob, float]] = {}  # by job and last part
        self._listed_version = 0

    def on_payload(self, payload: Payload, now: float) -> list[Check]:
        self._payloads.add(payload, now)
        return self._begin_checks(now)

    def take_started(self, attachments: Attachments) -> dict[SlotKey, OpenedJob]:
        """The jobs that were ready and that a current listing starts. Each is given once."""
        taken = {}
        for attachment in attachments.slots:
            job = self._take(attachment) if attachment.start else None
            # The account's key may have been withdrawn since the answer.
            if job and job.spec.generation >= attachments.generations.get(job.spec.account, 0):
                taken[key_of(attachment)] = job
        self._listed_version = attachments.version
        return taken

    def on_listed(self, attachments: Attachments, now: float) -> list[Check]:
        """For a current listing, after `take_started`."""
        earlier = self._entries
        self._entries = {}
        for offer in attachments.offers:
            entry = earlier.get(key := SlotKey(offer.token, offer.slot))
            self._entries[key] = entry if entry and entry.offer == offer else _Entry(offer)
        return self._begin_checks(now)

    def on_checked(self, check: Check, verdict: Ready | Declined, now: float) -> None:
        entry = self._entries.get(SlotKey(check.offer.token, check.offer.slot))
        if entry and entry.check is check:
            entry.verdict = verdict
        array = (check.offer.job, max(check.sealed))
        if isinstance(verdict, Declined):
            self._arrays.pop(array, None)
        elif verdict.job.spec.is_array and check.offer.count == 1:
            self._arrays[array] = (verdict.job, now)

    def on_time_passed(self, now: float) -> None:
        self._payloads.drop_old(now)
        self._arrays = {
            k: kept for k, kept in self._arrays.items() if now - kept[1] < _KEEP_ARRAY_S
        }

    def reports(self) -> list[OfferReport]:
        entries = self._entries.values()
        return [_report(entry.offer, entry.verdict) for entry in entries if entry.verdict]

    def ready_for(self, now: float) -> list[ReadyArray]:
        fresh = (key for key, (_, at) in self._arrays.items() if now - at < READY_FOR_ARRAY_S)
        return [ReadyArray(job=job, part=part) for job, part in fresh]

    def _take(self, attachment: Attachment) -> OpenedJob | None:
        entry = self._entries.pop(key_of(attachment), None)
        if entry and entry.verdict:
            is_as_offered = _offer_behind(attachment) == entry.offer
            return entry.verdict.job if isinstance(entry.verdict, Ready) and is_as_offered else None
        # A token is the number of its grant, so no listing older than that can have given it.
        is_new = entry is not None or attachment.token > self._listed_version
        if is_new and (offer := _offer_behind(attachment)):
            for (number, _), (checked, _) in self._arrays.items():
                if number == offer.job and (job := checked.for_task(offer)):
                    return job
        return None

    def _begin_checks(self, now: float) -> list[Check]:
        checks = []
        for entry in self._entries.values():
            if entry.check is None and (check := self._check_of(entry.offer, now)):
                entry.check = check
                checks.append(check)
        return checks

    def _check_of(self, offer: Offer, now: float) -> Check | None:
        if (first := self._payloads.use(offer.job, PATHS_PART, now)) is None:
            return None
        parts = [PATHS_PART]
        with contextlib.suppress(MessageError):  # the check will say so
            parts = read_spec(first.spec).parts_for(offer.task)
        sealed = {}
        for part in parts:
            payload = self._payloads.use(offer.job, part, now)
            if payload is None or payload.spec != first.spec:
                return None
            sealed[part] = payload.sealed
        slots = (SlotKey(offer.token, slot) for slot in range(offer.count))
        return Check(offer, first.spec, sealed, all(key in self._entries for key in slots))


class _Payloads:
    """By job and part, the least recently used first."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[int, int], tuple[Payload, float]] = OrderedDict()
        self._bytes = 0

    def add(self, payload: Payload, now: float) -> None:
        key = (payload.job, payload.part)
        if replaced := self._kept.pop(key, None):
            self._bytes -= _size(replaced[0])
        self._kept[key] = (payload, now)
        self._bytes += _size(payload)
        self.drop_old(now)

    def use(self, job: int, part: int, now: float) -> Payload | None:
        if (kept := self._kept.pop((job, part), None)) is None:
            return None
        self._kept[job, part] = (kept[0], now)
        return kept[0]

    def drop_old(self, now: float) -> None:
        while self._kept:
            payload, used_at = next(iter(self._kept.values()))
            if now - used_at < KEEP_PAYLOADS_S and self._bytes <= MOST_PAYLOAD_BYTES:
                return
            self._kept.popitem(last=False)
            self._bytes -= _size(payload)


def _size(payload: Payload) -> int:
    return len(payload.spec) + len(payload.sealed)


def _offer_behind(attachment: Attachment) -> Offer | None:
    """It is an offer that is checked against the job's terms."""
    if (parsed := parse_attempt_id(attachment.request_id)) is None:
        return None
    job, index, attempt = parsed
    return Offer.model_construct(
        request_id=attachment.request_id,
        token=attachment.token,
        slot=attachment.slot,
        count=attachment.count,
        held=attachment.held,
        job=job,
        task=index or 0,
        attempt=attempt,
    )


def _report(offer: Offer, verdict: Ready | Declined) -> OfferReport:
    if isinstance(verdict, Declined):
        detail = as_text(verdict.detail)
        return OfferReport(token=offer.token, slot=offer.slot, state=verdict.state, detail=detail)
    return OfferReport(
        token=offer.token,
        slot=offer.slot,
        state="ready",
        address=verdict.address,
        port=verdict.port,
    )
