"""Carries out what the slot book decides, on real processes and the state folder.

No method awaits, so a heartbeat never sees a decision that is half carried out. No error about one
job leaves a method: it is counted, the other jobs are served, and that job's slot stays booked
until its sandbox is seen to be empty.
"""

import collections
import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from slotbus.devices.monitor import MachineSnapshot
from slotbus.isolation import LABEL_VARIABLE, FoundSandbox, IsolationError, Isolator, processes
from slotbus.messages import Attachment, Attachments, local
from slotbus.messages.credentials import hash_secret
from slotbus.reporter import slot_events as ev
from slotbus.reporter.device_access import DeviceAccess
from slotbus.reporter.identity import SandboxLabel, parse_sandbox_name, sandbox_name
from slotbus.reporter.job import SupervisedJob, verified_process
from slotbus.reporter.recovery import cards_of, stand_in_attachment
from slotbus.reporter.slot_events import SlotKey, key_of
from slotbus.reporter.slots import SlotBook, SlotTimeouts
from slotbus.reporter.socket_server import Caller
from slotbus.reporter.state_folder import JobProcess, State, StateFolder, StoredSlot, to_json
from slotbus.runtime.failures import Failures
from slotbus.runtime.logs import get_logger

_SETTLING_MARGIN_S = 5.0
_TRY_FOLDER_EVERY_S = 0.25

log = get_logger()


class Supervisor:
    def __init__(
        self,
        state: State,
        folder: StateFolder,
        isolator: Isolator,
        timeouts: SlotTimeouts,
        failures: Failures,
        on_change: Callable[[], None],
    ) -> None:
        self.state = state
        slots = [entry.slot for entry in state.slots]
        contained = functools.partial(self._contained, "updating a slot")
        self.book = SlotBook(state.reporter, timeouts, state.applied, slots, contained)
        self.outcomes: collections.Counter[str] = collections.Counter()
        self._folder = folder
        self._isolator = isolator
        self._timeouts = timeouts
        self._failures = failures
        self._on_change = on_change
        self._access = DeviceAccess()
        self._jobs: dict[SlotKey, SupervisedJob] = {}
        self._callers: dict[str, tuple[Caller, local.Start]] = {}
        self._leaving: dict[SlotKey, Caller] = {}
        self._cluster = ""
        self._is_stranded = False
        self._is_denial_due = False
        self._try_folder_at = 0.0

    def start(self, snapshot: MachineSnapshot, found: Iterable[FoundSandbox]) -> None:
        """Take back the stored jobs, and those of the live sandboxes `found` that were not."""
        has_rebooted = self.state.boot_id != processes.boot_id()
        self.state.boot_id = processes.boot_id()
        for entry in self.state.slots:
            if not (has_rebooted or entry.slot.is_final or entry.slot.phase == "unclaimed"):
                self._add_job(key_of(entry.slot.attachment), entry.places).restore(entry)
        # A job that is found is running now, whatever an older state says of its slot.
        recovered = [self._recovered(sandbox, snapshot) for sandbox in found]
        self._handle(ev.Restarted(has_rebooted, tuple(filter(None, recovered))))
        for job in self._jobs.values():
            with self._contained("restoring a job", job.key):
                job.sandbox.write_label(self._label(job))
        self._folder.forward_from(self.state.former_folders if self._jobs else ())
        self.on_devices(snapshot)

    @property
    def refusal(self) -> str | None:
        """Why no new job can start here."""
        if self._is_stranded:
            return "this machine still runs jobs of another Kafka cluster's pool"
        return self._folder.problem or self._isolator.problem()

    def is_leased(self, pid: int) -> bool:
        """Called from the device monitor's thread. `poll` counts a sandbox that cannot be read."""
        for job in list(self._jobs.values()):
            with contextlib.suppress(Exception):
                if job.sandbox.holds(pid):
                    return True
        return False

    def on_cluster(self, cluster: str) -> None:
        """Another cluster has another ledger, whose versions and tokens mean other things."""
        is_other = self.state.cluster not in (None, cluster)
        self._is_stranded = is_other and self.book.has_processes()
        if self._is_stranded:
            log.error("Kafka is another cluster now", was=self.state.cluster, now=cluster)
        elif is_other:
            log.warning("Kafka is another cluster now; starting afresh", now=cluster)
            self.book.applied = 0
            self.book.slots.clear()
        self._cluster = cluster
        if not self._is_stranded:
            self.state.cluster = cluster
        self._save()

    def on_attachments(self, attachments: Attachments) -> None:
        if self._is_stranded:
            return
        with self._failures.contained("applying attachments"):
            is_current = attachments.version >= self.book.applied
            strangers = self.book.strangers(attachments) if is_current else []
            self._handle(ev.Listed(attachments, frozenset(filter(self._has_survived, strangers))))
        self._deny_other_devices()

    def on_devices(self, snapshot: MachineSnapshot) -> None:
        self._access.update(snapshot)
        self.state.site.cards = cards_of(snapshot.inventory) or self.state.site.cards
        self._deny_other_devices()

    def on_call(self, caller: Caller, call: local.Call) -> None:
        try:
            match call:
                case local.Hello():
                    caller.send(self._welcome(caller))
                case local.Start():
                    self._on_start(caller, call)
                case local.Leave():
                    self._on_leave(caller, call)
        except Exception as error:
            self.outcomes["refused"] += 1
            caller.refuse(self._explain("answering a call", error))

    def on_hang_up(self, caller: Caller) -> None:
        for ask in [ask for ask, (asker, _) in self._callers.items() if asker is caller]:
            del self._callers[ask]
            if ask in self.book.asks:
                self._handle(ev.Withdrawn(ask))

    def poll(self) -> None:
        """Notice ended processes and deadlines, and retry what has failed."""
        now = time.monotonic()
        for key, slot in list(self.book.slots.items()):
            if slot.is_final or slot.phase == "unclaimed":
                continue
            with self._contained("watching a job", key):
                job = self._job(key)
                event = job.observe(slot, now)
                if isinstance(event, ev.MainEnded):
                    self._end_main(job, None)
                elif event:
                    self._handle(event)
        if any(slot.deadline and slot.deadline <= now for slot in self.book.slots.values()):
            self._handle(ev.TimePassed())
        if self._is_stranded and not self.book.has_processes():
            self.on_cluster(self._cluster)
            self._on_change()
        if self.state.former_folders and not self._jobs:
            self._folder.stop_forwarding(self.state.former_folders)
            self.state.former_folders = []
            self._save()
        if self._is_denial_due:
            self._deny_other_devices()
        if self._folder.problem and self._save():
            self._on_change()

    def _recovered(self, sandbox: FoundSandbox, snapshot: MachineSnapshot) -> Attachment | None:
        """Watch a sandbox that the state lacks, and give a stand-in for its attachment."""
        _, key = parse_sandbox_name(sandbox.name)
        if key in self._jobs:
            return None
        log.warning("found a job that the state folder lacks", token=key.token)
        self._add_job(key, sandbox.places)
        return stand_in_attachment(sandbox, self.state.node, snapshot.inventory)

    def _has_survived(self, key: SlotKey) -> bool:
        """Whether a slot that is new to the book has processes. If that is not known, it has."""
        with self._contained("restoring a job", key):
            if not self._job(key).sandbox.pids():
                del self._jobs[key]
                return False
        log.warning("found a job that the state folder lacks", token=key.token)
        return True

    def _deny_other_devices(self) -> None:
        """Deny each running job the devices that have been seen since its start."""
        self._is_denial_due = False
        for key, job in list(self._jobs.items()):
            slot = self.book.slots.get(key)
            if slot is None or slot.is_recovered:
                continue
            # A MIG slice shares a file with its siblings, so the job's own files must be known.
            if self._access.knows(slot.attachment):
                job.allowed = self._access.allowed(slot.attachment) | (job.allowed or set())
            if job.allowed is not None:
                try:
                    job.deny(self._access.denied(slot.attachment))
                except Exception as error:
                    self._is_denial_due = True
                    self._failures.note("denying a device to a job", error, token=key.token)
        self._save()

    def _welcome(self, caller: Caller) -> local.Welcome:
        is_confining = self._isolator.mode != "environment"
        return local.Welcome(
            node=self.state.node,
            prefix=self.state.prefix,
            user=caller.user,
            isolation=self._isolator.mode,
            caveat="" if is_confining else ev.as_text(self._isolator.caveat),
            refusal=ev.as_text(self._refusal_for(caller) or ""),
            former_names=self.state.former_names,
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
            return
        if start.resume:
            # With no cgroup, a process that attached itself leaves nothing to be found by. If the
            # state was lost, its slot is unclaimed, and it may claim that as a new caller would.
            slot = self.book.slots.get(SlotKey(start.token or 0, start.slot or 0))
            if slot is None or slot.phase != "unclaimed" or start.resume != "main":
                raise IsolationError("the reporter does not know this job")
            start = start.model_copy(update={"resume": None})
        if refusal := self._refusal_for(caller):
            raise IsolationError(refusal)
        verified_process(caller, start, is_main=False)
        self._callers[start.ask] = (caller, start)
        asked = ev.Asked(
            ask=start.ask,
            request_id=start.request_id,
            user=caller.user,
            uid=caller.uid,
            token=start.token,
            slot=start.slot,
            secret_hash=hash_secret(start.request_id, start.secret).hex() if start.secret else None,
        )
        self._handle(asked)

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
        """After the state was lost, a caller says which of a slot's processes is which."""
        if not start.resume or start.token is None or start.slot is None:
            return None
        job = self._jobs.get(SlotKey(start.token, start.slot))
        if job is None or not job.sandbox.holds(start.child or caller.pid):
            return None
        member = verified_process(caller, start, is_main=start.resume == "main" and not job.main)
        job.enrol(member)
        self._save()
        return job, member

    def _on_leave(self, caller: Caller, leave: local.Leave) -> None:
        if leave.ask in self.book.asks and self._callers[leave.ask][0].uid == caller.uid:
            self._handle(ev.Withdrawn(leave.ask))
        wait_s = 0.0
        if known := self._member(caller, leave.ask):
            job, member = known
            slot = self.book.slots[job.key]
            # Outside the sandbox it would escape SIGKILL with its devices still open.
            if slot.phase in ("stopping", "stuck") and member.origin and member.process.is_alive():
                raise IsolationError("the slot is being stopped, so this process must exit")
            self._dismiss(job, member, leave.exit_status or 0)
            if member.is_main and slot.phase == "stopping":
                self._leaving[job.key] = caller
                wait_s = self._timeouts.grace_s + self._timeouts.stuck_s + _SETTLING_MARGIN_S
        caller.send(local.Left(wait_s=wait_s))

    def _dismiss(self, job: SupervisedJob, member: JobProcess, exit_status: int | None) -> None:
        job.dismiss(member)
        if member.is_main:
            self._end_main(job, exit_status)
        else:
            self._save()

    def _end_main(self, job: SupervisedJob, exit_status: int | None) -> None:
        cause = ""
        with self._contained("watching a job", job.key):
            cause = job.cause_of_death(self.book.slots[job.key])
        self._handle(ev.MainEnded(job.key, exit_status, cause))

    def _handle(self, event: ev.Event) -> None:
        events = collections.deque([event])
        while events:
            # A slot that the ledger no longer lists leaves the book as it ends.
            slots = dict(self.book.slots)
            actions = self.book.handle(events.popleft(), time.monotonic())
            slots |= self.book.slots
            for action in actions:
                subject = action.ask if isinstance(action, ev.RefuseAsk) else action.key.token
                with self._failures.contained("acting on a job", job=subject):
                    if outcome := self._perform(action, slots):
                        events.append(outcome)
        self._save()
        self._on_change()

    def _perform(self, action: ev.Action, slots: dict[SlotKey, ev.LocalSlot]) -> ev.Event | None:
        match action:
            case ev.Launch():
                if failure := self._admit(action.key, action.ask, is_main=True):
                    return ev.MainEnded(action.key, None, failure)
                return ev.Launched(action.key)
            case ev.Join():
                self._admit(action.key, action.ask, is_main=False)
            case ev.RefuseAsk():
                self._refuse(action.ask, action.detail)
            case ev.Signal():
                self._job(action.key).signal(action.name)
            case ev.Tell():
                told = local.Told(text=action.text, ended=action.ended, withdraws=action.withdraws)
                for ask in self._job(action.key).members.keys() & self._callers.keys():
                    self._callers[ask][0].send(told)
            case ev.Settle():
                self._settle(action.key, slots[action.key])
        return None

    def _admit(self, key: SlotKey, ask: str, *, is_main: bool) -> str | None:
        """Store, confine, confirm. Gives the reason if the process may not run after all."""
        caller, start = self._callers[ask]
        attachment = self.book.slots[key].attachment
        try:
            job = self._job(key)
            member = verified_process(caller, start, is_main=is_main)
            job.members[ask] = member
            if not self._save():
                raise IsolationError(self._folder.problem or "the reporter cannot save its state")
            if is_main:
                job.allowed = self._access.allowed(attachment)
                job.create_sandbox(attachment, self._access.denied(attachment))
                job.sandbox.write_label(self._label(job))
            job.confine(member)
            self._confirm(job, member)
        except Exception as error:
            cause = self._explain("starting a job", error)
            if key in self._jobs and (refused := self._jobs[key].members.pop(ask, None)):
                with contextlib.suppress(Exception):  # it may never have been inside
                    self._jobs[key].dismiss(refused)
            self._refuse(ask, cause)
            return cause
        self.outcomes["started"] += 1
        log.info("started", lease=attachment.request_id, pid=member.process.pid, user=caller.user)
        return None

    def _confirm(self, job: SupervisedJob, member: JobProcess) -> None:
        caller, start = self._callers[member.ask]
        attachment = self.book.slots[job.key].attachment
        env = self._access.environment(
            attachment, job.name, is_confined=bool(job.places), index_mode=start.index_mode
        )
        if not job.places:
            env[LABEL_VARIABLE] = self._label(job)
        token, slot = job.key
        caller.send(local.Started(token=token, slot=slot, is_main=member.is_main, env=env))
        if attachment.notice:
            caller.send(local.Told(text=attachment.notice))

    def _refuse(self, ask: str, detail: str) -> None:
        self.outcomes["refused"] += 1
        caller, _ = self._callers.pop(ask)
        caller.refuse(detail)

    def _settle(self, key: SlotKey, slot: ev.LocalSlot) -> None:
        self.outcomes[slot.phase] += 1
        lease = slot.attachment.request_id
        log.info(slot.phase, lease=lease, status=slot.exit_status, detail=slot.detail)
        if slot.is_final and (job := self._jobs.pop(key, None)):
            with self._contained("acting on a job", key):
                job.sandbox.remove()
        if caller := self._leaving.pop(key, None):
            caller.send(local.Left(detail=slot.detail))

    def _job(self, key: SlotKey) -> SupervisedJob:
        """A slot with no job yet gets one in the place where this reporter makes sandboxes."""
        if key in self._jobs:
            return self._jobs[key]
        return self._add_job(key, self._isolator.places(sandbox_name(self.state.reporter, key)))

    def _add_job(self, key: SlotKey, places: dict[str, str]) -> SupervisedJob:
        self._jobs[key] = SupervisedJob(key, sandbox_name(self.state.reporter, key), places)
        return self._jobs[key]

    def _label(self, job: SupervisedJob) -> str:
        request_id = self.book.slots[job.key].attachment.request_id
        return to_json(SandboxLabel.of(self.state, request_id))

    def _contained(self, activity: str, key: SlotKey) -> AbstractContextManager[None]:
        return self._failures.contained(activity, token=key.token)

    def _explain(self, activity: str, error: Exception) -> str:
        """What to tell a caller. An error that is not a plain refusal is counted as a failure."""
        if isinstance(error, IsolationError):
            return ev.as_text(str(error))
        self._failures.note(activity, error)
        return f"the reporter failed ({type(error).__name__}); its log has the details"

    def _save(self, *, force: bool = False) -> bool:
        with self._failures.contained("saving the state"):
            self.state.applied = self.book.applied
            self.state.slots = [
                self._jobs[key].stored(slot) if key in self._jobs else StoredSlot(slot=slot)
                for key, slot in self.book.slots.items()
            ]
            return self._folder.save(self.state, force=force)
        return False
