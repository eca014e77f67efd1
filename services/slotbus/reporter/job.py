"""The processes of one slot."""

import os
import signal
from collections.abc import Collection, Iterable

from slotbus.isolation import DeviceNumber, IsolationError, Limits, ProcessId, Sandbox, processes
from slotbus.messages import Attachment, local
from slotbus.reporter.slot_events import Emptied, LocalSlot, MainEnded, SlotKey
from slotbus.reporter.socket_server import Caller
from slotbus.reporter.state_folder import JobProcess
from slotbus.resources import SIZE_FIELDS, ResourceProfile, format_size

_STATUS_WAIT_S = 2.0
_SURVEY_S = 2.0


class SupervisedJob:
    def __init__(self, key: SlotKey, sandbox: Sandbox, members: Iterable[JobProcess] = ()) -> None:
        self.key, self.sandbox = key, sandbox
        self.members: dict[str, JobProcess] = {}
        self._main_missed_at: float | None = None
        self._surveyed_at = 0.0
        for member in members:
            self.enrol(member)

    @property
    def main(self) -> JobProcess | None:
        return next((member for member in self.members.values() if member.is_main), None)

    def enrol(self, member: JobProcess) -> None:
        """Take note of a process that is already inside."""
        self.members[member.ask] = member
        self.sandbox.follow(member.process, member.adopter)

    def confine(
        self, member: JobProcess, held: Attachment, denied: Collection[DeviceNumber]
    ) -> None:
        if member.is_main:
            self.sandbox.create(denied, limits_of(held))
        self.sandbox.add(member.process)
        self.enrol(member)

    def dismiss(self, member: JobProcess) -> None:
        """Forget a member. One that put itself in goes back alive to where it came from."""
        if member.origin is not None and member.process.is_alive():
            self.sandbox.let_out(member.process, member.origin)
        self.members.pop(member.ask, None)

    def signal(self, name: str) -> None:
        strays = self._strays(self.sandbox.pids())
        self.sandbox.signal(signal.Signals[name])
        for process in strays:
            process.signal(signal.Signals[name])
        if name == "SIGTERM":
            self.sandbox.signal(signal.SIGCONT)  # a stopped process cannot handle it

    def observe(self, slot: LocalSlot, now: float) -> MainEnded | Emptied | None:
        main = self.main
        if slot.phase == "running" and main and main.process.is_alive():
            if now - self._surveyed_at > _SURVEY_S:
                self._surveyed_at = now
                self.sandbox.pids()  # without a cgroup, this is when descendants are noted
                self.members = {
                    ask: member
                    for ask, member in self.members.items()
                    if member.is_main or member.process.is_alive()
                }
            return None
        if main and not main.process.is_alive():
            # Only its parent knows its status, and is about to say.
            self._main_missed_at = self._main_missed_at or now
            is_awaited = main.adopter is not None and main.adopter.is_alive()
            if is_awaited and now - self._main_missed_at < _STATUS_WAIT_S:
                return None
            del self.members[main.ask]
            return MainEnded(self.key, None, self.cause_of_death(slot))
        pids = self.sandbox.pids()
        return None if pids or self._strays(pids) else Emptied(self.key)

    def cause_of_death(self, slot: LocalSlot) -> str:
        if not self.sandbox.ran_out_of_memory():
            return ""
        limit = format_size(limits_of(slot.attachment).memory)
        return f"a process was killed for lack of memory; the slot has {limit}"

    def _strays(self, inside: set[int]) -> list[ProcessId]:
        """Commands that something, such as systemd, has moved to another cgroup."""
        started = (member.process for member in self.members.values() if member.origin is None)
        return [process for process in started if process.pid not in inside and process.is_alive()]


def limits_of(attachment: Attachment) -> Limits:
    profile = ResourceProfile.from_wire(attachment.held["profile"])
    return Limits(profile.cpu, sum(profile.units.get(name, 0) for name in SIZE_FIELDS))


def vouched_member(caller: Caller, start: local.Start, *, is_main: bool) -> JobProcess:
    """A caller may name only itself or a child of its own that runs as the same user."""
    asker = ProcessId.find(caller.pid)
    pid = start.child or caller.pid
    status = processes.read_status(pid)
    if asker is None or status is None:
        raise IsolationError(f"process {pid} has ended, or is not in the reporter's pid namespace")
    is_same_user = caller.uid in (0, processes.real_uid(pid)) or start.resume is not None
    if not is_same_user or (start.child and status.parent != caller.pid):
        raise IsolationError(f"process {pid} is not the caller's own child")
    return JobProcess(
        ask=start.ask,
        uid=caller.uid,
        process=ProcessId(pid, status.started),
        is_main=is_main,
        adopter=asker if start.child and start.adopts_orphans else None,
        origin=None if start.child else os.fsdecode(processes.read_entry(pid, "cgroup")),
    )
