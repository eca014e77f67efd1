"""Processes as /proc shows them."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")


class Status(NamedTuple):
    parent: int
    started: int
    is_dead: bool


class ProcessId(NamedTuple):
    """A pid is used again; a pid with its start time, in clock ticks since boot, is not."""

    pid: int
    started: int

    @classmethod
    def find(cls, pid: int) -> "ProcessId | None":
        status = read_status(pid)
        return cls(pid, status.started) if status and not status.is_dead else None

    def is_alive(self) -> bool:
        return ProcessId.find(self.pid) == self

    def signal(self, number: int) -> None:
        if self.is_alive():
            send_signal(self.pid, number)


def read_status(pid: int) -> Status | None:
    # The command's name comes before these fields and may hold spaces and brackets.
    fields = read_entry(pid, "stat").rpartition(b")")[2].split()
    if not fields:
        return None
    # A process whose first thread has left shows as a zombie while the others run.
    is_dead = fields[0] in b"ZX" and int(fields[17]) <= 1
    return Status(parent=int(fields[1]), started=int(fields[19]), is_dead=is_dead)


def read_entry(pid: int, name: str) -> bytes:
    """Empty if the process is gone or hidden. No other failure may pass for its death."""
    try:
        return (PROC / str(pid) / name).read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def real_uid(pid: int) -> int | None:
    fields = read_entry(pid, "status").partition(b"\nUid:")[2].split()
    return int(fields[0]) if fields else None


def living() -> dict[int, Status]:
    pids = (int(entry.name) for entry in PROC.iterdir() if entry.name.isdigit())
    return {pid: status for pid in pids if (status := read_status(pid)) and not status.is_dead}


def send_signal(pid: int, number: int) -> None:
    # One that cannot be signalled stays a member, and so shows as stuck.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def boot_id() -> str:
    return (PROC / "sys/kernel/random/boot_id").read_text().strip()
