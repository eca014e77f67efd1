"""Guarantees 1, 5 and 6: the ledger against what reporters said and were told."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping

from slotbus.audit.books import Books
from slotbus.audit.capacity import in_units, units
from slotbus.audit.evidence import Scan
from slotbus.audit.lives import Departure
from slotbus.audit.report import Report
from slotbus.messages import Attachments, Heartbeat, MessageError, pack
from slotbus.messages.nodes import NODE_TIMEOUT_S, STALE_PARTITION_S
from slotbus.resources import units_to_wire

# A row that takes grants shows a heartbeat that was repeated at most this long ago.
_ROW_AGE_S = STALE_PARTITION_S + 4 * NODE_TIMEOUT_S
_AGED_OUT = "the heartbeats behind them may have aged out"


class Heartbeats:
    def __init__(self, books: Books, report: Report) -> None:
        self._books, self._report = books, report
        self._totals: set[tuple[str, frozenset[tuple[str, int]]]] = set()
        self._parts: dict[tuple[str, str, str], int] = {}
        self._proven: set[int] = set()
        self._reported: set[tuple[int, int]] = set()
        # By node and reporter, the claims still unproven; those whose `applied` is lowest last.
        self._claims: defaultdict[tuple[str, str], list[tuple[int, tuple[int, int], int]]]
        self._claims = defaultdict(list)
        for number, departure in enumerate(books.departures):
            for key, applied in departure.slots:
                attached = books.attached[key]
                self._claims[attached.node, attached.reporter].append((applied, key, number))
        for claims in self._claims.values():
            claims.sort(reverse=True)

    def read(self, scan: Scan) -> None:
        for heartbeat in self._changed(scan):
            self._note_inventory(heartbeat)
            states = {(r.token, r.slot): r.state for r in heartbeat.slots if r.state != "starting"}
            self._prove(heartbeat, states)
            for (token, slot), state in states.items():
                if state in ("running", "stuck") and token is not None and slot is not None:
                    self._check_running(heartbeat, (token, slot))
        whole_since = max(scan.whole_since)
        self._check_departures(whole_since)
        self._check_capacities(whole_since + _ROW_AGE_S)

    def _changed(self, scan: Scan) -> Iterator[Heartbeat]:
        """Most heartbeats say what the last one did, and need not be validated."""
        last: dict[str, int] = {}
        for _, body in scan.maps():
            if body.get("type") != "heartbeat" or type(node := body.get("node")) is not str:
                continue
            self._report.checked["heartbeats"] += 1
            body |= {"seq": 0, "usage": {}}
            try:
                if last.get(node) != (content := hash(pack(body))):
                    last[node] = content
                    yield Heartbeat.from_wire(body)
            except ValueError:
                continue

    def _note_inventory(self, heartbeat: Heartbeat) -> None:
        node, total = heartbeat.node, heartbeat.inventory.total.to_wire()
        if isinstance(total, dict):
            self._totals.add((node, in_units(total)))
        for device in heartbeat.inventory.devices:
            capacity = device.capacity.to_wire() if device.capacity else {}
            parts = capacity if isinstance(capacity, dict) else {}
            for name, amount in (parts | {"card memory": device.memory or 0}).items():
                key = (node, device.id, name)
                self._parts[key] = max(self._parts.get(key, 0), units(amount))

    def _prove(
        self, heartbeat: Heartbeat, states: Mapping[tuple[int | None, int | None], str]
    ) -> None:
        claims, unproven = self._claims.get((heartbeat.node, heartbeat.reporter), []), []
        while claims and claims[-1][0] <= heartbeat.applied:
            _, key, number = claim = claims.pop()
            if heartbeat.applied >= self._books.attached[key].freed_seq:
                continue  # by then it leaves the slot out because it was told to
            if states.get(key) in self._books.departures[number].states:
                self._proven.add(number)
            elif number not in self._proven:
                unproven.append(claim)
        claims += reversed(unproven)

    def _check_running(self, heartbeat: Heartbeat, key: tuple[int, int]) -> None:
        attached, applied = self._books.attached.get(key), heartbeat.applied
        if key in self._reported or applied > self._books.seq:
            return  # the ledger has gone on since its end was fetched
        what = f"{heartbeat.node} runs slot {key[1]} of token {key[0]}"
        if attached is None and key[0] <= self._books.first_seq:
            return
        if attached is None or applied < attached.seq:
            self._report.violate(5, "unattached_process", f"{what}, which it had not seen attached")
        elif applied >= attached.freed_seq and not attached.is_forgotten:
            self._report.violate(5, "early_free", f"{what}, which the ledger has freed")
        else:
            return
        self._reported.add(key)

    def _check_departures(self, whole_since: float) -> None:
        for number, departure in enumerate(self._books.departures):
            if number in self._proven:
                self._report.checked["exits_and_frees"] += 1
            elif departure.slots and not self._would_be_kept(departure, whole_since):
                self._report.skip("exits and frees", _AGED_OUT)
            else:
                rule = "early_free" if departure.guarantee == 5 else "no_cause"
                detail = f"batch {departure.moment.batch}: {departure.what}; no heartbeat shows it"
                self._report.violate(departure.guarantee, rule, detail)

    def _would_be_kept(self, departure: Departure, whole_since: float) -> bool:
        """After an outage the allocator acts on old rows, but none is older than the grant."""
        (token, _), _ = departure.slots[0]
        lives = self._books.lives.get(self._books.attached[departure.slots[0][0]].request_id, ())
        granted_at = next((life.granted_at for life in lives if life.token == token), 0.0)
        return granted_at >= whole_since

    def _check_capacities(self, whole_since: float) -> None:
        for node, total, moment in self._books.totals:
            if (node, total) in self._totals:
                self._report.checked["capacities"] += 1
            elif moment.at < whole_since:
                self._report.skip("capacities", _AGED_OUT)
            else:
                detail = f"batch {moment.batch}: {node} never reported the total that it is given"
                self._report.violate(1, "false_capacity", detail)
        for key, (held, at) in self._books.holdings.peaks.items():
            if at < whole_since:
                self._report.skip("capacities", _AGED_OUT)
            elif 0 < (most := self._parts.get(key, 0)) < held:
                node, device, name = key
                amounts = f"{units_to_wire(held)} of {units_to_wire(most)}"
                detail = f"{name} of {device} on {node} was held at {amounts}"
                self._report.violate(1, "over_capacity", detail)


def check_attachments(scan: Scan, books: Books, report: Report) -> None:
    """A reporter runs what it is sent and stops the rest, so each list must be the ledger's."""
    attaches: defaultdict[str, list[float]] = defaultdict(list)
    frees: defaultdict[str, list[float]] = defaultdict(list)
    for attached in books.attached.values():
        bisect.insort(attaches[attached.node], attached.seq)
        bisect.insort(frees[attached.node], attached.freed_seq)
    for entry in scan.entries():
        try:
            sent = Attachments.decode(entry.value)
        except MessageError:
            continue
        node, version = sent.node, sent.version
        if version < books.first_seq:
            continue
        report.checked["attachments"] += 1
        where = f"version {version} of {node}'s attachments"
        if version > books.seq:
            report.violate(2, "lost_decision", f"{where} is beyond the ledger's end, {books.seq}")
            continue
        for listed in sent.slots:
            known = books.attached.get((listed.token, listed.slot))
            if known is None or not known.seq <= version < known.freed_seq:
                detail = f"{where} lists {listed.request_id}, which was not attached then"
                report.violate(5, "unattached_process", detail)
            elif (listed.ended is not None) != (known.ended_seq <= version):
                detail = f"{where} is wrong on whether {listed.request_id} has ended"
                report.violate(6 if listed.ended else 5, "wrong_attachments", detail)
        due = bisect.bisect(attaches[node], version) - bisect.bisect(frees[node], version)
        if len(sent.slots) < due:
            report.violate(6, "wrong_attachments", f"{where} leaves out an attached slot")
