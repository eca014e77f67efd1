"""The processes of one slot."""

import os
import signal
from collections.abc import Collection, Iterable

from slotbus.isolation import DeviceNumber, Enclosure, IsolationError, Limits, Process, processes
from slotbus.messages import Attachment, local
from slotbus.reporter.slot_events import Emptied, MainEnded, Slot, SlotKey
from slotbus.reporter.socket_server import Caller
from slotbus.reporter.state_folder import Member
from slotbus.resources import SIZE_FIELDS, ResourceProfile, format_size

_STATUS_WAIT_S = 2.0
_SURVEY_S = 2.0


class Job:
    def __init__(self, key: SlotKey, enclosure: Enclosure, members: Iterable[Member] = ()) -> None:
        self.key, self.enclosure = key, enclosure
        self.members: dict[str, Member] = {}
        self._main_missed_at: float | None = None
        self._surveyed_at = 0.0
        for member in members:
            self.enrol(member)

    @property
    def main(self) -> Member | None:
        return next((member for member in self.members.values() if member.is_main), None)

    def enrol(self, member: Member) -> None:
        """Take note of a process that is already inside."""
        self.members[member.ask] = member
        self.enclosure.follow(member.process, member.adopter)

    def confine(self, member: Member, held: Attachment, denied: Collection[DeviceNumber]) -> None:
        if member.is_main:
            self.enclosure.create(denied, limits_of(held))
        self.enclosure.add(member.process)
        self.enrol(member)

    def dismiss(self, member: Member) -> None:
        """Forget a member. One that put itself in goes back alive to where it came from."""
        if member.origin is not None and member.process.is_alive():
            self.enclosure.let_out(member.process, member.origin)
        self.members.pop(member.ask, None)

    def signal(self, name: str) -> None:
        strays = self._strays(self.enclosure.pids())
        self.enclosure.signal(signal.Signals[name])
        for process in strays:
            process.signal(signal.Signals[name])
        if name == "SIGTERM":
            self.enclosure.signal(signal.SIGCONT)  # a stopped process cannot handle it

    def observe(self, slot: Slot, now: float) -> MainEnded | Emptied | None:
        main = self.main
        if slot.phase == "running" and main and main.process.is_alive():
            if now - self._surveyed_at > _SURVEY_S:
                self._surveyed_at = now
                self.enclosure.pids()  # without a cgroup, this is when descendants are noted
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
        pids = self.enclosure.pids()
        return None if pids or self._strays(pids) else Emptied(self.key)

    def cause_of_death(self, slot: Slot) -> str:
        if not self.enclosure.ran_out_of_memory():
            return ""
        limit = format_size(limits_of(slot.attachment).memory)
        return f"a process was killed for lack of memory; the slot has {limit}"

    def _strays(self, inside: set[int]) -> list[Process]:
        """Commands that something, such as systemd, has moved to another cgroup."""
        started = (member.process for member in self.members.values() if member.origin is None)
        return [process for process in started if process.pid not in inside and process.is_alive()]


def limits_of(attachment: Attachment) -> Limits:
    profile = ResourceProfile.from_wire(attachment.held["profile"])
    return Limits(profile.cpu, sum(profile.units.get(name, 0) for name in SIZE_FIELDS))


def vouched_member(caller: Caller, start: local.Start, *, is_main: bool) -> Member:
    """A caller may name only itself or a child of its own that runs as the same user."""
    asker = Process.find(caller.pid)
    pid = start.child or caller.pid
    status = processes.read_status(pid)
    if asker is None or status is None:
        raise IsolationError(f"process {pid} has ended, or is not in the reporter's pid namespace")
    is_same_user = caller.uid in (0, processes.real_uid(pid)) or start.resume is not None
    if not is_same_user or (start.child and status.parent != caller.pid):
        raise IsolationError(f"process {pid} is not the caller's own child")
    return Member(
        ask=start.ask,
        uid=caller.uid,
        process=Process(pid, status.started),
        is_main=is_main,
        adopter=asker if start.child and start.adopts_orphans else None,
        origin=None if start.child else os.fsdecode(processes.read_entry(pid, "cgroup")),
    )
