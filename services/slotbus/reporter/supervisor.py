"""Carries out what the slot book decides, on real processes and the state folder."""

import collections
import contextlib
import os
import time
from collections.abc import Callable

from slotbus.devices.monitor import MachineSnapshot
from slotbus.isolation import IsolationError, Isolator, Sandbox, processes, reopen
from slotbus.messages import Attachments, local
from slotbus.reporter import slot_events as ev
from slotbus.reporter.device_access import DeviceAccess
from slotbus.reporter.job import SupervisedJob, vouched_member
from slotbus.reporter.slot_events import SlotKey, key_of
from slotbus.reporter.slots import Patience, SlotBook
from slotbus.reporter.socket_server import Caller
from slotbus.reporter.state_folder import JobProcess, State, StateFolder, StoredSlot
from slotbus.runtime.errors import ConfigError
from slotbus.runtime.logs import get_logger

_SETTLING_MARGIN_S = 5.0
_TRY_FOLDER_EVERY_S = 0.25

log = get_logger()


class Supervisor:
    """No method awaits, so a heartbeat never sees a decision that is half carried out."""

    def __init__(
        self,
        node: str,
        prefix: str,
        folder: StateFolder,
        isolator: Isolator,
        patience: Patience,
        on_change: Callable[[], None],
    ) -> None:
        self._access = DeviceAccess()
        self.outcomes: collections.Counter[str] = collections.Counter()
        self._folder, self._isolator, self._on_change = folder, isolator, on_change
        self._callers: dict[str, tuple[Caller, local.Start]] = {}
        self._leaving: dict[SlotKey, Caller] = {}
        self._is_stranded = self._has_seen_devices = False
        self._cluster, self._patience = "", patience
        self._try_folder_at = 0.0
        self._stored = stored = _stored_state(folder, node, prefix)
        slots = [entry.slot for entry in stored.slots]
        self.book = SlotBook(stored.reporter, patience, stored.applied, slots)
        has_rebooted, stored.boot_id = stored.boot_id != processes.boot_id(), processes.boot_id()
        self._jobs: dict[SlotKey, SupervisedJob] = {}
        for entry in stored.slots:
            if not (has_rebooted or entry.slot.is_final or entry.slot.phase == "unclaimed"):
                key = key_of(entry.slot.attachment)
                self._jobs[key] = SupervisedJob(
                    key, reopen(self._name(key), entry.places), entry.members
                )
        self._handle(ev.Restarted(has_rebooted))

    @property
    def refusal(self) -> str | None:
        """Why no new job can start here."""
        if self._is_stranded:
            return "this machine still runs jobs of another Kafka cluster's pool"
        return self._folder.problem

    def is_leased(self, pid: int) -> bool:
        """Called from the device monitor's thread."""
        return any(job.sandbox.holds(pid) for job in list(self._jobs.values()))

    def on_cluster(self, cluster: str) -> None:
        """Another cluster has another ledger, whose versions and tokens mean other things."""
        is_other = self._stored.cluster not in (None, cluster)
        self._is_stranded = is_other and self.book.has_processes()
        if self._is_stranded:
            log.error("Kafka is another cluster now", was=self._stored.cluster, now=cluster)
        elif is_other:
            log.warning("Kafka is another cluster now; starting afresh", now=cluster)
            self.book.applied = 0
            self.book.slots.clear()
        self._cluster = cluster
        if not self._is_stranded:
            self._stored.cluster = cluster
        self._save()

    def on_attachments(self, attachments: Attachments) -> None:
        if self._is_stranded:
            return
        survivors = set()
        if attachments.version >= self.book.applied:
            for key in self.book.strangers(attachments):
                if (sandbox := self._sandbox(key)).pids():
                    log.warning("found a job that the state folder lacks", token=key.token)
                    self._jobs[key] = SupervisedJob(key, sandbox)
                    survivors.add(key)
        self._handle(ev.Listed(attachments, frozenset(survivors)))

    def on_devices(self, snapshot: MachineSnapshot) -> None:
        """A card that appears, or whose driver recovers, is denied to running jobs too."""
        is_first = not self._has_seen_devices
        appeared, self._has_seen_devices = self._access.update(snapshot), True
        if is_first or not appeared:
            return
        for key, job in self._jobs.items():
            attachment = self.book.slots[key].attachment
            try:
                if self._access.knows(attachment):
                    job.sandbox.deny(appeared & self._access.denied(attachment))
            except IsolationError as error:
                log.error("a running job can open a new device", cause=str(error))

    def on_call(self, caller: Caller, call: local.Call) -> None:
        try:
            match call:
                case local.Hello():
                    caller.send(self._welcome(caller))
                case local.Start():
                    self._on_start(caller, call)
                case local.Leave():
                    self._on_leave(caller, call)
        except IsolationError as error:
            self.outcomes["refused"] += 1
            caller.send(local.Refused(detail=str(error)))

    def on_hang_up(self, caller: Caller) -> None:
        for ask in [ask for ask, (asker, _) in self._callers.items() if asker is caller]:
            del self._callers[ask]
            if ask in self.book.asks:
                self._handle(ev.Withdrawn(ask))

    def poll(self) -> None:
        """Notice ended processes and deadlines."""
        now = time.monotonic()
        for key, job in list(self._jobs.items()):
            if event := job.observe(self.book.slots[key], now):
                self._handle(event)
        if any(slot.deadline and slot.deadline <= now for slot in self.book.slots.values()):
            self._handle(ev.TimePassed())
        if self._is_stranded and not self.book.has_processes():
            self.on_cluster(self._cluster)
            self._on_change()
        if self._folder.problem and self._save():
            self._on_change()

    def _welcome(self, caller: Caller) -> local.Welcome:
        is_confining = self._isolator.mode != "environment"
        return local.Welcome(
            node=self._stored.node,
            prefix=self._stored.prefix,
            user=caller.user,
            isolation=self._isolator.mode,
            caveat="" if is_confining else self._isolator.caveat,
            refusal=self._refusal_for(caller) or "",
        )

    def _refusal_for(self, caller: Caller) -> str | None:
        if os.geteuid() not in (0, caller.uid):
            return f"the reporter runs as uid {os.geteuid()}, and can watch only that user's jobs"
        if not caller.pid:
            return "the reporter cannot see this process; it needs the host's pid namespace"
        had_problem = self._folder.problem
        # Any user may ask, and each try syncs the disk while heartbeats wait.
        if time.monotonic() >= self._try_folder_at:
            self._save(force=True)
            self._try_folder_at = time.monotonic() + _TRY_FOLDER_EVERY_S
        if self._folder.problem != had_problem:
            self._on_change()
        return self.refusal

    def _on_start(self, caller: Caller, start: local.Start) -> None:
        if start.ask in self._callers and self._callers[start.ask][0].uid != caller.uid:
            raise IsolationError("that ask is another user's")
        if known := self._member(caller, start.ask) or self._found_again(caller, start):
            job, member = known
            if not start.resume and not job.sandbox.holds(member.process.pid):
                self._dismiss(job, member, None)
                raise IsolationError("the reporter stopped before the process was confined")
            self._callers[start.ask] = (caller, start)
            self._confirm(job, member)
        elif start.resume:
            raise IsolationError("the reporter does not know this job")
        elif refusal := self._refusal_for(caller):
            raise IsolationError(refusal)
        else:
            vouched_member(caller, start, is_main=False)
            self._callers[start.ask] = (caller, start)
            who = caller.user, caller.uid
            self._handle(ev.Asked(start.ask, start.request_id, *who, start.token, start.slot))

    def _member(self, caller: Caller, ask: str) -> tuple[SupervisedJob, JobProcess] | None:
        for job in self._jobs.values():
            if member := job.members.get(ask):
                if caller.uid not in (0, member.uid):
                    raise IsolationError("that job is another user's")
                return job, member
        return None

    def _found_again(
        self, caller: Caller, start: local.Start
    ) -> tuple[SupervisedJob, JobProcess] | None:
        """After the state folder was lost, a caller says which of a slot's processes is which."""
        if not start.resume or start.token is None or start.slot is None:
            return None
        job = self._jobs.get(SlotKey(start.token, start.slot))
        if job is None or not job.sandbox.holds(start.child or caller.pid):
            return None
        member = vouched_member(caller, start, is_main=start.resume == "main" and not job.main)
        job.enrol(member)
        self._save()
        return job, member

    def _on_leave(self, caller: Caller, leave: local.Leave) -> None:
        if leave.ask in self.book.asks and self._callers[leave.ask][0].uid == caller.uid:
            self._handle(ev.Withdrawn(leave.ask))
        wait_s = 0.0
        if known := self._member(caller, leave.ask):
            job, member = known
            self._dismiss(job, member, leave.exit_status or 0)
            if member.is_main and self.book.slots[job.key].phase == "stopping":
                self._leaving[job.key] = caller
                wait_s = self._patience.grace_s + self._patience.stuck_s + _SETTLING_MARGIN_S
        caller.send(local.Left(wait_s=wait_s))

    def _dismiss(self, job: SupervisedJob, member: JobProcess, exit_status: int | None) -> None:
        job.dismiss(member)
        if member.is_main:
            cause = job.cause_of_death(self.book.slots[job.key])
            self._handle(ev.MainEnded(job.key, exit_status, cause))
        else:
            self._save()

    def _handle(self, event: ev.Event) -> None:
        events = collections.deque([event])
        while events:
            # A slot that the ledger no longer lists leaves the book as it ends.
            slots = dict(self.book.slots)
            actions = self.book.handle(events.popleft(), time.monotonic())
            slots |= self.book.slots
            events += [outcome for action in actions if (outcome := self._perform(action, slots))]
        self._save()
        self._on_change()

    def _perform(self, action: ev.Action, slots: dict[SlotKey, ev.LocalSlot]) -> ev.Event | None:
        match action:
            case ev.Launch():
                self._jobs[action.key] = job = SupervisedJob(action.key, self._sandbox(action.key))
                if failure := self._admit(job, action.ask, is_main=True):
                    return ev.MainEnded(action.key, None, failure)
                return ev.Launched(action.key)
            case ev.Join():
                self._admit(self._jobs[action.key], action.ask, is_main=False)
            case ev.RefuseAsk():
                self._refuse(action.ask, action.detail)
            case ev.Signal():
                self._jobs[action.key].signal(action.name)
            case ev.Tell():
                for ask in self._jobs[action.key].members.keys() & self._callers.keys():
                    self._callers[ask][0].send(local.Told(text=action.text, ended=action.ended))
            case ev.Settle():
                self._settle(action.key, slots[action.key])
        return None

    def _admit(self, job: SupervisedJob, ask: str, *, is_main: bool) -> str | None:
        """Store, confine, confirm. Gives the reason if the process may not run after all."""
        caller, start = self._callers[ask]
        attachment = self.book.slots[job.key].attachment
        try:
            job.members[ask] = member = vouched_member(caller, start, is_main=is_main)
            if not self._save():
                raise IsolationError(self._folder.problem)
            job.confine(member, attachment, self._access.denied(attachment))
        except IsolationError as error:
            if ask in job.members:
                with contextlib.suppress(IsolationError):
                    job.dismiss(job.members.pop(ask))
            self._refuse(ask, str(error))
            return str(error)
        self.outcomes["started"] += 1
        log.info("started", lease=attachment.request_id, pid=member.process.pid, user=caller.user)
        self._confirm(job, member)
        return None

    def _confirm(self, job: SupervisedJob, member: JobProcess) -> None:
        caller, start = self._callers[member.ask]
        attachment = self.book.slots[job.key].attachment
        env = self._access.environment(
            attachment,
            self._name(job.key),
            is_confined=bool(job.sandbox.places),
            index_mode=start.index_mode,
        )
        token, slot = job.key
        caller.send(local.Started(token=token, slot=slot, is_main=member.is_main, env=env))
        if attachment.notice:
            caller.send(local.Told(text=attachment.notice))

    def _refuse(self, ask: str, detail: str) -> None:
        self.outcomes["refused"] += 1
        caller, _ = self._callers.pop(ask)
        caller.send(local.Refused(detail=detail))

    def _settle(self, key: SlotKey, slot: ev.LocalSlot) -> None:
        self.outcomes[slot.phase] += 1
        lease = slot.attachment.request_id
        log.info(slot.phase, lease=lease, status=slot.exit_status, detail=slot.detail)
        if slot.is_final and key in self._jobs:
            self._jobs.pop(key).sandbox.remove()
        if caller := self._leaving.pop(key, None):
            caller.send(local.Left(detail=slot.detail))

    def _name(self, key: SlotKey) -> str:
        return f"slotbus-{self._stored.reporter}-{key.token}-{key.slot}"

    def _sandbox(self, key: SlotKey) -> Sandbox:
        return self._isolator.sandbox(self._name(key))

    def _save(self, *, force: bool = False) -> bool:
        self._stored.applied = self.book.applied
        self._stored.slots = [
            StoredSlot(slot=slot, places=job.sandbox.places, members=list(job.members.values()))
            if (job := self._jobs.get(key))
            else StoredSlot(slot=slot)
            for key, slot in self.book.slots.items()
        ]
        return self._folder.save(self._stored, force=force)


def _stored_state(folder: StateFolder, node: str, prefix: str) -> State:
    stored, boot_id = folder.load(), processes.boot_id()
    if stored and (stored.node, stored.prefix) == (node, prefix):
        return stored
    if stored and stored.boot_id == boot_id and not all(e.slot.is_final for e in stored.slots):
        raise ConfigError(
            f"{folder.path} holds jobs of node {stored.node!r} in pool {stored.prefix!r}; start "
            "the reporter with those names until they end, or use another --state-dir"
        )
    return State(reporter=folder.first_reporter_id(), node=node, prefix=prefix, boot_id=boot_id)
