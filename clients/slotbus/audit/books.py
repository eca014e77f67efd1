"""The audit's own replay of decisions, and all that can be checked with the ledger alone."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable

from slotbus.audit.capacity import Holdings, in_units
from slotbus.audit.evidence import Slack
from slotbus.audit.lives import (
    Attached,
    Departure,
    Ending,
    Expiry,
    Holding,
    Life,
    Moment,
    places_of,
)
from slotbus.audit.report import Report
from slotbus.messages import ledger
from slotbus.messages.limits import REMEMBERED_IDS
from slotbus.messages.requests import DEFAULT_TTL_S

_GONE = (None, "exited", "rebooted")
_AFTER_NOTICE = ("preempted", "drained")
# Later checks look for the message, command or heartbeat behind each of these.
_ON_EVIDENCE = ("released", "revoked", "forgotten")


class Books:
    def __init__(self, report: Report, slack: Slack) -> None:
        self.seq = self.first_seq = 0
        """Decisions up to `first_seq` are known only as the snapshot shows them."""
        self.lives: defaultdict[str, list[Life]] = defaultdict(list)
        self.leases: dict[str, Holding] = {}
        self.vacating: dict[tuple[int, int], ledger.SlotRecord] = {}
        self.attached: dict[tuple[int, int], Attached] = {}
        self.holdings = Holdings()
        self.totals: list[tuple[str, frozenset[tuple[str, int]], Moment]] = []
        self.expiries: list[Expiry] = []
        self.departures: list[Departure] = []
        self.forgettings: list[tuple[str, str, Moment | None]] = []  # node, what, when
        self.restarts: list[tuple[float, float]] = []
        """Decisions made after the first time find every TTL begun no earlier than the second."""
        self._report, self._slack = report, slack
        self._remembered: OrderedDict[str, None] = OrderedDict()
        self._most_remembered = REMEMBERED_IDS
        self._moment: Moment | None = None

    def restore(self, seq: int, decisions: Iterable[ledger.Decision]) -> None:
        """A machine may have shrunk under a snapshot's leases, so those are taken on trust."""
        for decision in decisions:
            self._apply(decision)
        self.seq = self.first_seq = seq

    def replay(self, decisions: Iterable[ledger.Decision], moment: Moment) -> None:
        self._moment = moment
        for decision in decisions:
            if decision["seq"] <= self.seq:
                what = "token" if decision["op"] == "grant" else f"{decision['op']} with seq"
                self._violate(4, "falling_token", f"{what} {decision['seq']} follows {self.seq}")
            self.seq = max(self.seq, decision["seq"])
            self._report.checked["decisions"] += 1
            self._apply(decision)

    def _apply(self, decision: ledger.Decision) -> None:
        if handle := getattr(self, f"_on_{decision['op']}", None):
            handle(decision)

    def _violate(self, guarantee: int, rule: str, detail: str) -> None:
        if self._moment is not None:
            self._report.violate(guarantee, rule, f"batch {self._moment.batch}: {detail}")

    def _life(self, d: ledger.Queue | ledger.Grant | ledger.Close) -> Life:
        """The queued request that this decision goes on with, or else a new one."""
        lives = self.lives[d["id"]]
        if lives and lives[-1].token is None and not lives[-1].ending and d["op"] != "queue":
            return lives[-1]
        if lives and (lives[-1].ending is None or d["id"] in self._remembered):
            was = "has ended and is remembered" if lives[-1].ending else "is live"
            self._violate(2, "id_reused", f"{d['op']} for {d['id']}, which {was}")
        lives.append(Life(d["id"], d["secret"], d["reply"], self._moment))
        return lives[-1]

    def _lease(self, d: ledger.End | ledger.Warn | ledger.Attach | ledger.Exit) -> Holding | None:
        if d["id"] not in self.leases:
            self._violate(2, "lost_grant", f"{d['op']} for {d['id']}, which holds no lease")
        return self.leases.get(d["id"])

    def _remember(self, request_id: str) -> None:
        self._remembered[request_id] = None
        self._forget_oldest()

    def _forget_oldest(self) -> None:
        while len(self._remembered) > self._most_remembered:
            self._remembered.popitem(last=False)

    def _on_configure(self, d: ledger.Configured) -> None:
        self._most_remembered = d["settings"].get("remembered_ids", self._most_remembered)
        self._forget_oldest()

    def _on_capacity(self, d: ledger.Capacity) -> None:
        self.holdings.set_total(d["node"], d["total"])
        if self._moment:
            self.totals.append((d["node"], in_units(d["total"]), self._moment))

    def _on_queue(self, d: ledger.Queue) -> None:
        self._life(d).queued_seq = d["seq"]

    def _on_close(self, d: ledger.Close) -> None:
        life = self._life(d)
        life.token, life.ending = (
            d["token"],
            Ending(d["seq"], d["answer"], d["reason"], self._moment),
        )
        self._remember(d["id"])

    def _on_grant(self, d: ledger.Grant) -> None:
        life, slots = self._life(d), d["slots"]
        life.token, life.granted_at, life.places = d["seq"], d["at"], places_of(slots)
        life.granted, life.nodes = self._moment, tuple({slot["node"]: None for slot in slots})
        self.leases[life.id] = Holding(life, d["terms"], slots)
        self._report.checked["grants"] += self._moment is not None
        for slot in slots:
            for excess in self.holdings.take(slot, d["at"]):
                self._violate(1, "over_capacity", f"with the grant to {life.id}, {excess}")

    def _on_warn(self, d: ledger.Warn) -> None:
        if (lease := self._lease(d)) and d["end_at"] is not None:
            lease.warnings[d["reason"]] = min(
                d["end_at"], lease.warnings.get(d["reason"], math.inf)
            )

    def _on_attach(self, d: ledger.Attach) -> None:
        if (lease := self._lease(d)) is None:
            return
        if d["slot"] in lease.attached or not 0 <= d["slot"] < len(lease.slots):
            self._violate(5, "bad_attach", f"slot {d['slot']} of {d['id']} is taken or not there")
            return
        attached = Attached(d["id"], lease.slots[d["slot"]]["node"], d["reporter"], d["seq"])
        lease.attached[d["slot"]] = self.attached[lease.life.token or 0, d["slot"]] = attached

    def _on_exit(self, d: ledger.Exit) -> None:
        if (lease := self._lease(d)) and (attached := lease.attached.get(d["slot"])):
            attached.has_exited = True
            slot = ((lease.life.token or 0, d["slot"]), attached.seq)
            self._claim(6, f"slot {d['slot']} of {d['id']} exited", [slot], ("exited",))

    def _on_held(self, d: ledger.Held) -> None:
        key, slot = (d["token"], d["slot"]), d["held"]
        self.vacating[key] = slot
        self.attached[key] = Attached(d["id"], slot["node"], d["reporter"], 0, ended_seq=d["seq"])
        self.holdings.take(slot, -math.inf)

    def _on_end(self, d: ledger.End) -> None:
        if (lease := self._lease(d)) is None:
            return
        life = self.leases.pop(d["id"]).life
        if d["token"] != life.token:
            self._violate(4, "stale_token", f"{life.id} has token {life.token}, not {d['token']}")
        life.ending = Ending(d["seq"], "ended", d["reason"], self._moment)
        self._remember(life.id)
        for place, slot in enumerate(lease.slots):
            if place in lease.attached:
                lease.attached[place].ended_seq = d["seq"]
                self.vacating[life.token or 0, place] = slot
            else:
                self.holdings.give_back(slot)
        if self._moment:
            self._report.checked["endings"] += 1
            self._check_cause(lease, d, self._moment)

    def _check_cause(self, lease: Holding, d: ledger.End, moment: Moment) -> None:
        life, reason, now = lease.life, d["reason"], moment.at + self._slack.clocks_s
        what = f"{life.id} ended as {reason}"
        if reason == "expired":
            if any(not attached.has_exited for attached in lease.attached.values()):
                self._violate(6, "attached_expired", f"{what} while it had processes")
            restart = next((at for after, at in reversed(self.restarts) if after < d["at"]), 0.0)
            ttl_s = lease.terms.get("ttl_s", DEFAULT_TTL_S)
            self.expiries.append(Expiry(life, ttl_s, max(life.granted_at, restart) + ttl_s, moment))
        elif reason in ("exited", "rebooted"):
            slots = [((d["token"], place), a.seq) for place, a in lease.attached.items()]
            self._claim(6, what, slots, (*_GONE, "stuck") if reason == "exited" else (reason,))
        elif reason == "max_runtime":
            if now < life.granted_at + lease.terms.get("max_runtime_s", math.inf):
                self._violate(6, "early_end", f"{what} before its time")
        elif reason in _AFTER_NOTICE:
            if now < lease.warnings.get(reason, math.inf):
                self._violate(6, "early_end", f"{what} before a notice's grace had passed")
            if reason == "preempted" and not lease.terms.get("preemptible"):
                self._violate(6, "no_cause", f"{what}, and is not preemptible")
        elif reason not in _ON_EVIDENCE:
            self._violate(6, "no_cause", f"{what}, which is not a permitted cause")

    def _on_free(self, d: ledger.Free) -> None:
        key = (d["token"], d["slot"])
        what = f"slot {d['slot']} of token {d['token']} on {d['node']} was freed"
        if key not in self.vacating:
            self._violate(5, "early_free", f"{what}, but no ended lease holds it")
            return
        self.holdings.give_back(self.vacating.pop(key))
        attached = self.attached[key]
        attached.freed_seq, attached.is_forgotten = d["seq"], d["applied"] is None
        self._report.checked["frees"] += 1
        if d["applied"] is None:
            self.forgettings.append((attached.node, what, self._moment))
        elif d["applied"] < attached.ended_seq:
            seen = f"a heartbeat that had seen decision {d['applied']}"
            self._violate(5, "early_free", f"{what} on {seen}; it ended at {attached.ended_seq}")
        else:
            self._claim(5, what, [(key, int(attached.ended_seq))], _GONE)

    def _claim(
        self,
        guarantee: int,
        what: str,
        slots: list[tuple[tuple[int, int], int]],
        states: tuple[str | None, ...],
    ) -> None:
        if self._moment:
            self.departures.append(Departure(guarantee, what, tuple(slots), states, self._moment))
