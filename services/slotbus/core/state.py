"""The pool's state. Only decisions change it, in the same way live and in replay."""

import sys
from collections import OrderedDict

from slotbus.core.fleet import Fleet
from slotbus.core.leases import Closed, Eviction, Lease, Process, Vacating, Waiting
from slotbus.core.node import Node, SlotKey
from slotbus.core.queueing.line import WaitingLine
from slotbus.core.slots import Slot, slot_from_record
from slotbus.core.tenants import Tenants
from slotbus.core.terms import Terms, terms_from_record
from slotbus.messages import PoolSettings, ledger
from slotbus.messages.fields import read_profile
from slotbus.messages.limits import REMEMBERED_COMMANDS


class PoolState:
    def __init__(self) -> None:
        self.seq = 0
        self.last_ended = 0  # the seq of the newest ending of a lease
        self.settings = PoolSettings()
        self.fleet = Fleet()
        self.tenants = Tenants()
        self.line = WaitingLine()
        self.leases: dict[str, Lease] = {}
        self.vacating: dict[SlotKey, Vacating] = {}
        self.closed: OrderedDict[str, Closed] = OrderedDict()
        self.commands: OrderedDict[bytes, ledger.Commanded] = OrderedDict()  # by digest

    def find(self, request_id: str) -> Lease | Waiting | Closed | None:
        return (
            self.leases.get(request_id) or self.line.get(request_id) or self.closed.get(request_id)
        )

    def leases_on(self, node: Node) -> list[Lease]:
        live = (
            request_id for key, (request_id, _) in node.slots.items() if key not in self.vacating
        )
        return [self.leases[request_id] for request_id in dict.fromkeys(live)]

    def apply(self, decision: ledger.Decision) -> None:
        self.seq = max(self.seq, decision["seq"])
        getattr(self, f"_apply_{decision['op']}")(decision)

    def add_lease(self, lease: Lease) -> None:
        """Apply a grant that is already at hand as a Lease."""
        self.seq = max(self.seq, lease.token)
        self.line.remove(lease.id)
        self.leases[lease.id] = lease
        self.tenants.add_lease(lease)
        for place, slot in enumerate(lease.slots):
            self._hold((lease.token, place), lease.id, slot, lease.terms, lease.token)

    def _apply_grant(self, d: ledger.Grant) -> None:
        slots = tuple([slot_from_record(slot) for slot in d["slots"]])
        terms = terms_from_record(d["terms"])
        self.add_lease(
            Lease(d["id"], terms, d["secret"], d["reply"], d["seq"], d["at"], d["asked_at"], slots)
        )

    def _apply_queue(self, d: ledger.Queue) -> None:
        terms = terms_from_record(d["terms"])
        why = sys.intern(d["reason"]), sys.intern(d["detail"])
        self.line.add(Waiting(d["id"], terms, d["secret"], d["reply"], d["at"], d["seq"], *why))
        for victim in d.get("victims", ()):
            self.line.promise(d["id"], victim)

    def _apply_close(self, d: ledger.Close) -> None:
        self.line.remove(d["id"])
        why = (d["answer"], sys.intern(d["reason"]), sys.intern(d["detail"]))
        self._remember(
            d["id"], Closed(d["digest"], d["secret"], d["reply"], d["seq"], *why, d["token"])
        )

    def _apply_end(self, d: ledger.End) -> None:
        lease, seq, reason = self.leases.pop(d["id"]), d["seq"], sys.intern(d["reason"])
        self.tenants.remove_lease(lease)
        for place, slot in enumerate(lease.slots):
            key = (lease.token, place)
            if lease.processes and (process := lease.process(place)):
                held = Vacating(lease.id, lease.terms, slot, process.reporter, seq, reason)
                self.vacating[key] = held
                self.fleet.attachments_changed(slot.node, seq)
            else:
                self._let_go(key, slot, lease.terms, seq)
        whose = (lease.terms.digest, lease.secret, lease.reply)
        self._remember(lease.id, Closed(*whose, seq, "ended", reason, d["detail"], lease.token))

    def _apply_warn(self, d: ledger.Warn) -> None:
        eviction = Eviction(d["seq"], d["reason"], d["detail"], d["end_at"], d["for_id"])
        lease = self.leases[d["id"]] = self.leases[d["id"]]._replace(eviction=eviction)
        self.tenants.warned[lease.id] = None
        if eviction.for_id is not None:
            self.line.promise(eviction.for_id, lease.id)
        for process in lease.processes:
            self.fleet.attachments_changed(lease.slots[process.slot].node, d["seq"])

    def _apply_attach(self, d: ledger.Attach) -> None:
        lease, process = self.leases[d["id"]], Process(d["slot"], d["reporter"], d["seq"])
        self.leases[lease.id] = lease._replace(processes=(*lease.processes, process))
        node = self.fleet.nodes[lease.slots[process.slot].node]
        self._attach(node, (lease.token, process.slot), process.reporter, process.seq)

    def _apply_exit(self, d: ledger.Exit) -> None:
        lease = self.leases[d["id"]]
        processes = (
            p._replace(has_exited=True) if p.slot == d["slot"] else p for p in lease.processes
        )
        self.leases[lease.id] = lease._replace(processes=tuple(processes))

    def _apply_refuse(self, d: ledger.Refuse) -> None:
        self.fleet.attachments_changed(d["node"], d["seq"])

    def _apply_free(self, d: ledger.Free) -> None:
        key = (d["token"], d["slot"])
        held = self.vacating.pop(key)
        node = self._let_go(key, held.slot, held.terms, d["seq"])
        del node.attached[key]
        self.fleet.attachments_changed(node.name, d["seq"])
        self.fleet.review(node)

    def _apply_capacity(self, d: ledger.Capacity) -> None:
        self.fleet.node(d["node"]).capacity = read_profile(d["total"])

    def _apply_cordon(self, d: ledger.CordonSet) -> None:
        node = self.fleet.node(d["node"])
        if d["reason"] is None:
            node.cordons.pop(d["device"], None)
        else:
            node.cordons[d["device"]] = d["reason"]
        node.version = d["seq"]
        self.fleet.reshaped(node)
        self.fleet.review(node)

    def _apply_forget(self, d: ledger.NodeForgotten) -> None:
        node = self.fleet.node(d["node"])
        node.cordons.clear()
        node.capacity = None
        node.version = node.forgotten_at = d["seq"]
        self.fleet.reshaped(node)
        self.fleet.review(node)
        self.fleet.drop_if_unused(node)

    def _apply_quota(self, d: ledger.QuotaSet) -> None:
        self.tenants.set_quota(d["tenant"], d["quota"])

    def _apply_configure(self, d: ledger.Configured) -> None:
        self.settings = PoolSettings(**self.settings.model_dump(exclude_unset=True) | d["settings"])
        self._forget_oldest()

    def _apply_held(self, d: ledger.Held) -> None:
        key, slot = (d["token"], d["slot"]), slot_from_record(d["held"])
        terms = terms_from_record(d["terms"])
        self.vacating[key] = Vacating(d["id"], terms, slot, d["reporter"], d["seq"], d["reason"])
        self._attach(self._hold(key, d["id"], slot, terms, d["seq"]), key, d["reporter"], d["seq"])

    def _apply_versions(self, d: ledger.NodeVersions) -> None:
        node = self.fleet.node(d["node"])
        node.version, node.attachments_version = d["seq"], d["attachments"]

    def _apply_skip(self, _: ledger.Skip) -> None:
        """Only `seq` moves."""

    def _apply_command(self, d: ledger.Commanded) -> None:
        if "digest" in d:
            self.commands[d["digest"]] = d
            if len(self.commands) > REMEMBERED_COMMANDS:
                self.commands.popitem(last=False)

    def _hold(self, key: SlotKey, request_id: str, slot: Slot, terms: Terms, seq: int) -> Node:
        node = self.fleet.node(slot.node)
        node.slots[key] = (request_id, slot)
        node.book(slot, terms.shape.role, 1)
        node.version = seq
        self.tenants.book(terms.tenant, slot, 1)
        self.fleet.taken(node)
        return node

    def _let_go(self, key: SlotKey, slot: Slot, terms: Terms, seq: int) -> Node:
        node = self.fleet.nodes[slot.node]
        del node.slots[key]
        node.book(slot, terms.shape.role, -1)
        node.version = seq
        self.tenants.book(terms.tenant, slot, -1)
        self.fleet.freed(node)
        return node

    def _attach(self, node: Node, key: SlotKey, reporter: str, seq: int) -> None:
        node.attached[key] = reporter
        self.fleet.attachments_changed(node.name, seq)
        self.fleet.review(node)

    def _remember(self, request_id: str, closed: Closed) -> None:
        self.closed[request_id] = closed
        if closed.token is not None:
            self.last_ended = closed.seq
        self._forget_oldest()

    def _forget_oldest(self) -> None:
        while len(self.closed) > self.settings.remembered_ids:
            self.closed.popitem(last=False)
