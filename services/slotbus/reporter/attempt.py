"""One slot of a submitted job: its shepherd's command, known only through the status file.

The file lies in the state folder and is kept until the saved state no longer has the slot. So what
it says need not be saved again, and a restart at any moment reads the same from it.
"""

import contextlib
import dataclasses
import os
import signal
from collections.abc import Mapping
from pathlib import Path

from slotbus.isolation import IsolationError, ProcessId, leftovers, processes, status_files
from slotbus.isolation.launcher import Launcher, Order
from slotbus.isolation.log_notes import append_note
from slotbus.isolation.status_files import CommandStatus
from slotbus.reporter.job import SupervisedJob
from slotbus.reporter.slot_events import Emptied, Launched, LocalSlot, MainEnded, SlotKey
from slotbus.reporter.state_folder import JobProcess, State

_SHUTDOWN_STATUSES = (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGKILL, 128 + signal.SIGTERM)


class StatusFiles:
    """The state folder's status files by sandbox name, with those left in its former places."""

    def __init__(self, folder: Path, state: State) -> None:
        self._folder = folder
        self._paths: dict[str, Path] = {}
        self._made: set[str] = set()  # by this process, so they say whose they are
        self._spares: list[Path] = []
        self._is_starting_jobs = False
        own = f"slotbus-{state.reporter}-*{status_files.SUFFIX}"
        for place in (*map(Path, state.former_folders), folder):
            with contextlib.suppress(OSError):
                self._paths |= {file.stem: file for file in place.glob(own)}

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def create(self, name: str, *, is_of_sweep: bool) -> int:
        self._paths[name] = self._folder / f"{name}{status_files.SUFFIX}"
        self._made.add(name)
        self._is_starting_jobs = True
        self._spares = [path for path in self._spares if path != self._paths[name]]
        spare = self._spares.pop() if self._spares else None
        return status_files.create(self._paths[name], is_of_sweep=is_of_sweep, spare=spare)

    def read(self, name: str) -> CommandStatus | None:
        return status_files.read(self._paths[name]) if name in self._paths else None

    def keep_only(self, names: set[str]) -> None:
        """While jobs keep starting, the others' files wait until the next call to be used again."""
        gone = {name: self._paths.pop(name) for name in self._paths.keys() - names}
        fit = gone.keys() & self._made if self._is_starting_jobs else set()
        self._made -= gone.keys()
        unused, self._spares = self._spares, [gone.pop(name) for name in fit]
        self._is_starting_jobs = False
        for path in (*unused, *gone.values()):
            with contextlib.suppress(OSError):
                path.unlink()


class SupervisedAttempt(SupervisedJob):
    """Its members are only the guests that `exec` has added."""

    def __init__(
        self, key: SlotKey, name: str, places: Mapping[str, str], files: StatusFiles
    ) -> None:
        super().__init__(key, name, places)
        self._files = files
        self._status = CommandStatus()
        self._status_file: int | None = None
        self._missed_signal: str | None = None
        self._has_had_guests = True  # unless this reporter has seen its whole life

    def enrol(self, member: JobProcess) -> None:
        self._has_had_guests = True
        super().enrol(member)

    def prepare(self, *, is_of_sweep: bool) -> None:
        """Before the state is saved, so that a saved attempt always has its file."""
        try:
            self._status_file = self._files.create(self.name, is_of_sweep=is_of_sweep)
        except OSError as error:
            raise IsolationError(f"the state folder cannot be written ({error.strerror})") from None
        self._has_had_guests = False

    def launch(self, launcher: Launcher, order: Order) -> bool:
        file = self._status_file
        return file is not None and launcher.launch(self.name, order, file)

    def release_shepherd(self, launcher: Launcher) -> None:
        status = self._status
        is_fit = status.is_alone and not (status.failure or status.was_terminated)
        launcher.release(self.name, is_fit=is_fit)

    def close(self) -> None:
        """After the launch, or in its place. Then only a shepherd can hold the file's lock."""
        descriptor, self._status_file = self._status_file, None
        if descriptor is not None:
            os.close(descriptor)

    def signal(self, name: str) -> None:
        # SIGKILL comes only if something is still there, such as a process that was moved in.
        if name == "SIGKILL" or not self._has_left_nothing():
            status = self._read_status()
            self._missed_signal = name if status.is_watched and not status.command else None
            super().signal(name)

    def warn(self, name: str) -> None:
        self._read_status()
        super().warn(name)

    def add_to_log(self, line: str, uid: int | None) -> None:
        if (status := self._read_status()).command and status.is_of_this_boot:
            append_note(status.command, uid, line)

    def reapers(self) -> list[ProcessId]:
        return [self._status.reaper] if self._status.reaper else []

    def is_entering(self) -> bool:
        # The command is on record before it has put itself in the sandbox. Until after that, it
        # has its shepherd's name and user.
        status = self._status
        if status.command and status.shepherd and status.command.is_alive():
            return _appearance(status.command) == _appearance(status.shepherd)
        return status.is_watched and not status.command

    def observe(self, slot: LocalSlot, now: float) -> Launched | MainEnded | Emptied | None:
        if slot.has_main_ended:
            # With no cgroup, looking means reading all of /proc, which a short job cannot afford.
            is_empty = self._has_left_nothing() and not self.places
            return Emptied(self.key) if is_empty else self._if_emptied()
        status = self._read_status()
        if status.exit_code is not None:
            return self._ending(status, slot, now)
        if status.is_watched or (status.command and status.command.is_alive()):
            if self._missed_signal:  # it came before there was a process to get it
                self.signal(self._missed_signal)
            if self.members or not status.is_watched:
                self._scan(now)
            return Launched(self.key) if status.command and slot.phase == "launching" else None
        if status.is_of_this_boot and status.shepherd is None:
            return MainEnded(self.key, None, "its shepherd never started", cause="not_started")
        # With its record gone, nothing tells the command from the rest, so all may run on.
        if status.command is None and not self._if_emptied():
            return Launched(self.key) if slot.phase == "launching" else None
        detail = "its exit status is lost, with its shepherd or with the state folder"
        return MainEnded(self.key, None, detail, cause="lost")

    def _ending(self, status: CommandStatus, slot: LocalSlot, now: float) -> MainEnded | None:
        if not status.is_of_this_boot:
            lost = MainEnded(self.key, None, "the machine restarted", cause="lost")
            return ending_before_reboot(self.key, status) or lost
        if status.was_terminated:
            detail = "it got SIGTERM together with its shepherd, as at a shutdown"
            return _ended(self.key, status, detail, "lost")
        if status.exit_code and (detail := self.cause_of_death(slot)):
            return _ended(self.key, status, detail, "out_of_memory")
        if not slot.stopped_for and (left := self._left_in_background(status)):
            if now < (status.ended_at or 0) + leftovers.LINGER_S:
                return None
            # A script may leave a monitor behind. A sweep must tell which lines to run again.
            code = -signal.SIGTERM if status.is_of_sweep else 0
            detail = f"its command exited 0 and {left}, which was stopped"
            return _ended(self.key, dataclasses.replace(status, exit_code=code), detail)
        return _ended(self.key, status)

    def _left_in_background(self, status: CommandStatus) -> str | None:
        is_doubtful = status.exit_code == 0 and status.is_watched and not status.is_alone
        if is_doubtful and status.shepherd and status.command and not self.container:
            return leftovers.describe(status.shepherd.pid, since=status.command.started)
        return None

    def _read_status(self) -> CommandStatus:
        status = self._files.read(self.name) or CommandStatus()
        if status.command and status.is_of_this_boot:
            self.sandbox.follow(status.command, status.reaper)
        self._status = status
        return status

    def _has_left_nothing(self) -> bool:
        """A shepherd knows nothing of guests, nor of what Docker's daemon has started."""
        return self._status.is_alone and not (self._has_had_guests or self.container)

    def _started(self) -> list[ProcessId]:
        command = self._status.command if self._status.is_of_this_boot else None
        return [*super()._started(), *filter(None, [command])]


def _appearance(process: ProcessId) -> tuple[bytes, int | None]:
    return processes.read_entry(process.pid, "comm"), processes.real_uid(process.pid)


def ending_before_reboot(key: SlotKey, status: CommandStatus | None) -> MainEnded | None:
    """How the command ended, if it did so by itself and not because the machine went down."""
    if status is None or status.exit_code is None:
        return None
    if status.was_terminated or status.exit_code in _SHUTDOWN_STATUSES:
        return None
    return _ended(key, status)


def _ended(
    key: SlotKey, status: CommandStatus, detail: str = "", cause: str | None = None
) -> MainEnded:
    code = status.exit_code or 0
    return MainEnded(
        key,
        exit_status=128 - code if code < 0 else code,
        detail=status.failure or detail,
        signal=-code if code < 0 else None,
        cause="could_not_start" if status.failure else cause,
        at=status.ended_at,
    )
