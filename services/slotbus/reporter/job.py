"""The processes of one slot, and the sandbox that holds them.

Any method that looks at the sandbox may raise. The caller then keeps the slot booked, and tries
again at its next poll.
"""

import functools
import os
import signal
from collections.abc import Collection, Mapping

from slotbus.isolation import (
    DeviceNumber,
    IsolationError,
    Limits,
    ProcessId,
    Sandbox,
    open_sandbox,
    processes,
)
from slotbus.messages import Attachment, local
from slotbus.reporter.slot_events import Emptied, LocalSlot, MainEnded, SlotKey
from slotbus.reporter.socket_server import Caller
from slotbus.reporter.state_folder import JobProcess, StoredSlot
from slotbus.resources import SIZE_FIELDS, ResourceProfile, format_size

_STATUS_WAIT_S = 2.0
_SCAN_INTERVAL_S = 2.0


class SupervisedJob:
    def __init__(self, key: SlotKey, name: str, places: Mapping[str, str]) -> None:
        self.key = key
        self.name = name
        self.places = dict(places)
        self.members: dict[str, JobProcess] = {}
        self.allowed: set[DeviceNumber] | None = None
        self.denied: set[DeviceNumber] = set()
        self._main_missed_at: float | None = None
        self._scanned_at = 0.0

    def restore(self, stored: StoredSlot) -> None:
        self.members = {member.ask: member for member in stored.members}
        self.allowed = stored.allowed
        self.denied = set(stored.denied)

    def stored(self, slot: LocalSlot) -> StoredSlot:
        return StoredSlot(
            slot=slot,
            places=self.places,
            members=list(self.members.values()),
            allowed=self.allowed,
            denied=self.denied,
        )

    @functools.cached_property
    def sandbox(self) -> Sandbox:
        """Opened on first use, so that a failure to open it is retried like any other."""
        sandbox = open_sandbox(self.name, self.places)
        for member in list(self.members.values()):
            sandbox.follow(member.process, member.adopter)
        return sandbox

    @property
    def main(self) -> JobProcess | None:
        return next((member for member in self.members.values() if member.is_main), None)

    def enrol(self, member: JobProcess) -> None:
        """Take note of a process that is already inside."""
        self.members[member.ask] = member
        self.sandbox.follow(member.process, member.adopter)

    def create_sandbox(self, attachment: Attachment, denied: Collection[DeviceNumber]) -> None:
        self.sandbox.create(denied, limits_of(attachment))
        self.denied = set(denied)

    def confine(self, member: JobProcess) -> None:
        self.sandbox.add(member.process)
        self.enrol(member)

    def deny(self, files: set[DeviceNumber]) -> None:
        """Only what is new reaches the kernel, which allows a cgroup 64 device filters."""
        if new := files - self.denied - (self.allowed or set()):
            self.sandbox.deny(new)
            self.denied |= new

    def dismiss(self, member: JobProcess) -> None:
        """Forget a member. One that put itself in goes back alive to where it came from."""
        if member.origin is not None and member.process.is_alive():
            self.sandbox.let_out(member.process, member.origin)
        self.members.pop(member.ask, None)

    def signal(self, name: str) -> None:
        number = signal.Signals[name]
        inside: set[int] = set()
        try:
            inside = self.sandbox.signal(number)
            if number == signal.SIGTERM:
                self.sandbox.signal(signal.SIGCONT)  # a stopped process cannot handle SIGTERM
        finally:
            for process in self._strays(inside):
                process.signal(number)

    def observe(self, slot: LocalSlot, now: float) -> MainEnded | Emptied | None:
        main = self.main
        if slot.phase == "running" and main and main.process.is_alive():
            if now - self._scanned_at > _SCAN_INTERVAL_S:
                self._scanned_at = now
                self.sandbox.pids()  # without a cgroup, this is when descendants are noted
                self.members = {
                    ask: member
                    for ask, member in self.members.items()
                    if member.is_main or member.process.is_alive()
                }
            return None
        if main and not main.process.is_alive():
            # Only its parent knows its exit status, and is about to send it.
            self._main_missed_at = self._main_missed_at or now
            is_awaited = main.adopter is not None and main.adopter.is_alive()
            if is_awaited and now - self._main_missed_at < _STATUS_WAIT_S:
                return None
            del self.members[main.ask]
            return MainEnded(self.key)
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


def verified_process(caller: Caller, start: local.Start, *, is_main: bool) -> JobProcess:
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
