"""The pool's state. Only decisions change it, in the same way live and in replay."""

import sys
from collections import OrderedDict

from slotbus.core.state.changes import Changes, NodeChange
from slotbus.core.state.fleet import Fleet
from slotbus.core.state.job_table import JobTable
from slotbus.core.state.leases import (
    Caution,
    Closed,
    Eviction,
    Lease,
    SlotProcesses,
    Vacating,
    Waiting,
)
from slotbus.core.state.node import Holding, Node, SlotKey
from slotbus.core.state.queue import WaitingQueue
from slotbus.core.state.run_times import RunTimes, WorkKind, kind_of
from slotbus.core.state.shares import Shares
from slotbus.core.state.slots import Slot, slot_from_record
from slotbus.core.state.tenants import Tenants
from slotbus.core.state.terms import Party, Terms, terms_from_record
from slotbus.messages import PoolSettings, job_decisions, ledger
from slotbus.messages.cautions import CAUTION_REASONS, CautionReason
from slotbus.messages.fields import read_profile
from slotbus.messages.limits import REMEMBERED_COMMANDS
from slotbus.resources import UNIT


class PoolState:
    def __init__(self) -> None:
        self.seq = 0
        self.last_ended = 0  # the seq of the newest ending of a lease
        self.settings = PoolSettings()
        self.changes = Changes()
        self.fleet = Fleet(self.changes)
        self.tenants = Tenants(self.changes)
        self.shares = Shares(self.changes, self.settings.share_half_life_s)
        self.queue = WaitingQueue(self.changes)
        self.jobs = JobTable()
        self.run_times = RunTimes()
        self.leases: dict[str, Lease] = {}
        self.cautioned: dict[CautionReason, dict[str, None]] = {why: {} for why in CAUTION_REASONS}
        self.vacating: dict[SlotKey, Vacating] = {}
        self.vacating_keys: dict[str, dict[SlotKey, None]] = {}  # by request id
        self.closed: OrderedDict[str, Closed] = OrderedDict()
        self.commands: OrderedDict[bytes, ledger.Commanded] = OrderedDict()  # by digest

    def find(self, request_id: str) -> Lease | Waiting | Closed | None:
        return (
            self.leases.get(request_id) or self.queue.get(request_id) or self.closed.get(request_id)
        )

    def leases_on(self, node: Node) -> list[Lease]:
        live = [held.request_id for key, held in node.slots.items() if key not in self.vacating]
        return [self.leases[request_id] for request_id in dict.fromkeys(live)]

    def kind_of(self, request: Lease | Waiting) -> WorkKind:
        key = self.jobs.attempts.get(request.id)
        return kind_of(request.terms, self.jobs.by_number[key.job].spec.name if key else "")

    def weight(self, party: Party) -> float:
        """The owners within a tenant weigh the same."""
        return self.tenants.weight(party[0]) if len(party) == 1 else 1.0

    def gpus_left(self, owner: str | None) -> int | None:
        """In units, under `max_gpus_per_owner`; negative where the owner is over it."""
        most = self.settings.max_gpus_per_owner
        return None if most is None else most * UNIT - self.shares.gpus.get(owner, 0)

    def is_offered(self, node: Node, key: SlotKey) -> bool:
        """Whether the slot is an attempt's that has not started, and that may start."""
        request_id = node.slots[key].request_id if key in node.slots else ""
        if (task_key := self.jobs.attempts.get(request_id)) is None or key in node.attached:
            return False
        job = self.jobs.by_number[task_key.job]
        task = self.jobs.tasks[task_key.job][task_key.task]
        is_refused = task.attempt is None or task.attempt.result is not None
        is_withdrawn = self.jobs.is_withdrawn(job.spec)
        is_stopped = job.halt or task.is_cancelled or self.leases[request_id].eviction
        return not (is_refused or is_withdrawn or is_stopped or self.jobs.is_held(job))

    def apply(self, decision: ledger.Decision) -> None:
        self.seq = max(self.seq, decision["seq"])
        op = decision["op"]
        (getattr(self, f"_apply_{op}", None) or getattr(self.jobs, f"apply_{op}"))(decision)

    def add_lease(self, lease: Lease) -> None:
        """Apply a grant that is already at hand as a Lease."""
        self.seq = max(self.seq, lease.token)
        self.queue.remove(lease.id)
        self.leases[lease.id] = lease
        self.tenants.add_lease(lease)
        self.shares.add_lease(lease)
        for place, slot in enumerate(lease.slots):
            self._hold((lease.token, place), lease.id, slot, lease.terms, lease.token)
        if lease.id in self.jobs.attempts:
            self.jobs.on_granted(lease.id)
            self._note_offers(lease, lease.token)

    def _apply_grant(self, d: ledger.Grant) -> None:
        slots = tuple([slot_from_record(slot) for slot in d["slots"]])
        terms = terms_from_record(d["terms"])
        self.add_lease(
            Lease(d["id"], terms, d["secret"], d["reply"], d["seq"], d["at"], d["asked_at"], slots)
        )

    def _apply_queue(self, d: ledger.Queue) -> None:
        terms = terms_from_record(d["terms"])
        whose = (d["id"], terms, d["secret"], d["reply"])
        why = (sys.intern(d["reason"]), sys.intern(d["detail"]))
        self.queue.add(Waiting(*whose, d["at"], d.get("lapse_s"), d["seq"], *why))
        for victim in d.get("victims", ()):
            self.queue.add_victim(d["id"], victim)
        if d["id"] in self.jobs.attempts:
            self.jobs.on_queued(d["id"])

    def _apply_close(self, d: ledger.Close) -> None:
        self.queue.remove(d["id"])
        why = (d["answer"], sys.intern(d["reason"]), sys.intern(d["detail"]))
        self._remember(
            d["id"], Closed(d["digest"], d["secret"], d["reply"], d["seq"], *why, d["token"])
        )

    def _apply_end(self, d: ledger.End) -> None:
        lease = self.leases.pop(d["id"])
        seq = d["seq"]
        reason = sys.intern(d["reason"])
        for why in lease.cautions:
            del self.cautioned[why][lease.id]
        if "for_id" in d:
            self.queue.add_victim(d["for_id"], lease.id)
        self.tenants.remove_lease(lease)
        self.shares.remove_lease(lease, d["at"], seq)
        ran_its_course = lease.processes or lease.id not in self.jobs.attempts
        if ran_its_course and not lease.eviction:
            self.run_times.add(self.kind_of(lease), d["at"] - lease.at)
        for place, slot in enumerate(lease.slots):
            key = (lease.token, place)
            if lease.dismissal and lease.is_preempted:
                self.tenants.book_leaving(lease.terms.tenant, slot, -1)
            if process := lease.processes.get(place):
                self._vacate(
                    key, Vacating(lease.id, lease.terms, slot, process.reporter, seq, reason)
                )
                self.fleet.attachments_changed(slot.node, seq)
            else:
                self._let_go(key, slot, lease.terms, seq)
        whose = (lease.terms.digest, lease.secret, lease.reply)
        self._remember(lease.id, Closed(*whose, seq, "ended", reason, d["detail"], lease.token))
        if lease.id in self.jobs.attempts:
            self._note_offers(lease, seq)

    def _apply_warn(self, d: ledger.Warn) -> None:
        lease = self.leases[d["id"]]
        told = Eviction(d["seq"], d["reason"], d["detail"], d["end_at"], d["for_id"])
        is_drain = told.reason == "drained"
        lease = lease._replace(drain=told) if is_drain else lease._replace(dismissal=told)
        self._set_notice(lease, d["seq"])
        if told.for_id is not None:
            self.queue.add_victim(told.for_id, lease.id)
        if lease.id in self.jobs.attempts:
            self.jobs.on_changed(lease.id)

    def _apply_reprieve(self, d: ledger.Reprieve) -> None:
        self._set_notice(self.leases[d["id"]]._replace(drain=None), d["seq"])

    def _apply_caution(self, d: ledger.Cautioned) -> None:
        lease = self.leases[d["id"]]
        caution = Caution(d["seq"], d["detail"], d["at"], d["grace_s"], d["idle_s"])
        self.cautioned[d["reason"]][lease.id] = None
        self._set_notice(
            lease._replace(cautions={**lease.cautions, d["reason"]: caution}), d["seq"]
        )

    def _apply_lift(self, d: ledger.CautionLifted) -> None:
        lease = self.leases[d["id"]]
        del self.cautioned[d["reason"]][lease.id]
        others = {why: caution for why, caution in lease.cautions.items() if why != d["reason"]}
        self._set_notice(lease._replace(cautions=others), d["seq"])

    def _apply_attach(self, d: ledger.Attach) -> None:
        lease = self.leases[d["id"]]
        place = d["slot"]
        self._set_process(lease, place, SlotProcesses(d["reporter"], d["seq"]))
        node = self.fleet.nodes[lease.slots[place].node]
        self.fleet.attach(node, (lease.token, place), d["reporter"], d["seq"])

    def _apply_start(self, d: job_decisions.AttemptStarted) -> None:
        lease = self.leases[d["id"]]
        processes = {
            place: SlotProcesses(who, d["seq"]) for place, who in enumerate(d["reporters"])
        }
        self.leases[lease.id] = lease._replace(processes=processes)
        for place, slot in enumerate(lease.slots):
            node = self.fleet.nodes[slot.node]
            self.fleet.attach(node, (lease.token, place), d["reporters"][place], d["seq"])
        self.jobs.apply_start(d)

    def _apply_exit(self, d: ledger.Exit) -> None:
        lease = self.leases[d["id"]]
        self._set_process(lease, d["slot"], lease.processes[d["slot"]]._replace(has_exited=True))

    def _apply_refuse(self, d: ledger.Refuse) -> None:
        self.fleet.attachments_changed(d["node"], d["seq"])

    def _apply_free(self, d: ledger.Free) -> None:
        key = (d["token"], d["slot"])
        held = self.vacating.pop(key)
        del self.vacating_keys[held.id][key]
        if not self.vacating_keys[held.id]:
            del self.vacating_keys[held.id]
        self.tenants.book_leaving(held.terms.tenant, held.slot, -1)
        self._let_go(key, held.slot, held.terms, d["seq"])
        if held.id in self.jobs.attempts:
            self.jobs.on_changed(held.id)

    def _apply_capacity(self, d: ledger.Capacity) -> None:
        self.fleet.node(d["node"]).capacity = dict(read_profile(d["total"]).units)

    def _apply_cordon(self, d: ledger.CordonSet) -> None:
        self.fleet.set_cordon(self.fleet.node(d["node"]), d["device"], d["reason"], d["seq"])

    def _apply_forget(self, d: ledger.NodeForgotten) -> None:
        self.fleet.forget(self.fleet.node(d["node"]), d["seq"])

    def _apply_rename(self, d: ledger.Renamed) -> None:
        old = self.fleet.node(d["node"])
        new = self.fleet.node(d["to"])
        seq = d["seq"]
        for lease in self.leases_on(old):
            slots = [s._replace(node=new.name) if s.node == old.name else s for s in lease.slots]
            self.leases[lease.id] = lease._replace(slots=tuple(slots))
        for key in list(old.slots):
            reporter = old.attached.get(key)
            held = self.fleet.let_go(old, key, seq)
            slot = held.slot._replace(node=new.name)
            self.fleet.hold(held._replace(slot=slot), seq)
            if reporter is not None:
                self.fleet.attach(new, key, reporter, seq)
            if key in self.vacating:
                self.vacating[key] = self.vacating[key]._replace(slot=slot)
        for device, reason in (old.cordons | new.cordons).items():
            self.fleet.set_cordon(new, device, reason, seq)
        new.capacity = new.capacity or old.capacity
        new.version = seq
        self.fleet.forget(old, seq)

    def _apply_quota(self, d: ledger.QuotaSet) -> None:
        self.tenants.set_quota(d["tenant"], d["quota"])

    def _apply_configure(self, d: ledger.Configured) -> None:
        # Reporters learn of this one from their attachments.
        for node in self.fleet.nodes.values() if "limit_gpu_memory" in d["settings"] else ():
            if node.attached:
                self.fleet.attachments_changed(node.name, d["seq"])
        self.settings = PoolSettings(**self.settings.model_dump(exclude_unset=True) | d["settings"])
        self.shares.set_half_life(self.settings.share_half_life_s)
        for record in d.get("run_times", ()):
            self.run_times.restore(record)
        if "recent_use" in d:
            self.shares.restore(d["recent_use"])
        self._forget_oldest()

    def _apply_held(self, d: ledger.Held) -> None:
        key = (d["token"], d["slot"])
        slot = slot_from_record(d["held"])
        terms = terms_from_record(d["terms"])
        node = self._hold(key, d["id"], slot, terms, d["seq"])
        self._vacate(key, Vacating(d["id"], terms, slot, d["reporter"], d["seq"], d["reason"]))
        self.fleet.attach(node, key, d["reporter"], d["seq"])

    def _apply_versions(self, d: ledger.NodeVersions) -> None:
        node = self.fleet.node(d["node"])
        node.version = d["seq"]
        node.attachments_version = d["attachments"]

    def _apply_skip(self, _: ledger.Skip) -> None:
        """Only `seq` moves."""

    def _apply_command(self, d: ledger.Commanded) -> None:
        if "digest" in d:
            self.commands[d["digest"]] = d
            if len(self.commands) > REMEMBERED_COMMANDS:
                self.commands.popitem(last=False)

    def _hold(self, key: SlotKey, request_id: str, slot: Slot, terms: Terms, seq: int) -> Node:
        self.tenants.book(terms.tenant, slot, 1)
        return self.fleet.hold(Holding(key, request_id, slot, terms.shape.role), seq)

    def _let_go(self, key: SlotKey, slot: Slot, terms: Terms, seq: int) -> None:
        self.tenants.book(terms.tenant, slot, -1)
        self.fleet.let_go(self.fleet.nodes[slot.node], key, seq)

    def _vacate(self, key: SlotKey, held: Vacating) -> None:
        self.vacating[key] = held
        self.vacating_keys.setdefault(held.id, {})[key] = None
        self.tenants.book_leaving(held.terms.tenant, held.slot, 1)
        self.changes.note_node(self.fleet.nodes[held.slot.node], NodeChange.TAKEN)

    def _note_offers(self, lease: Lease, seq: int) -> None:
        for slot in lease.slots:
            self.fleet.attachments_changed(slot.node, seq)

    def _set_process(self, lease: Lease, place: int, process: SlotProcesses) -> None:
        self.leases[lease.id] = lease._replace(processes={**lease.processes, place: process})

    def _set_notice(self, lease: Lease, seq: int) -> None:
        sign = lease.is_preempted - self.leases[lease.id].is_preempted
        self.leases[lease.id] = lease
        for slot in lease.slots:
            self.changes.note_node(self.fleet.nodes[slot.node], NodeChange.TAKEN)
            if sign:
                self.tenants.book_leaving(lease.terms.tenant, slot, sign)
        for place in lease.processes:
            self.fleet.attachments_changed(lease.slots[place].node, seq)

    def _remember(self, request_id: str, closed: Closed) -> None:
        self.closed[request_id] = closed
        if closed.token is not None:
            self.last_ended = closed.seq
        if request_id in self.jobs.attempts:
            self.jobs.on_ended(request_id, closed.reason, closed.detail)
        self._forget_oldest()

    def _forget_oldest(self) -> None:
        while len(self.closed) > self.settings.remembered_ids:
            self.closed.popitem(last=False)
