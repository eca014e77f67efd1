"""A sandbox made of cgroups, of either version, with all that a job has made below them."""

import contextlib
import errno
import os
import signal
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from slotbus.isolation import hierarchies
from slotbus.isolation.base import DeviceNumber, IsolationError, Limits
from slotbus.isolation.device_filter import deny_devices
from slotbus.isolation.processes import ProcessId

DEVICES = "devices"
CPU = "cpu"
MEMORY = "memory"
# Only root can read or write a trusted attribute.
_LABEL_ATTRIBUTE = "trusted.slotbus.label"
_PERIOD_US = 100_000
_LEAST_QUOTA_US = 1000


class Cgroup:
    """The `devices` folder says who is in it. In v2 the other two are the same folder."""

    def __init__(self, places: Mapping[str, str]) -> None:
        self._folders = {purpose: Path(place) for purpose, place in places.items()}
        self._main = self._folders[DEVICES]

    def create(self, denied: Collection[DeviceNumber], limits: Limits) -> None:
        self.remove()
        with _explained(f"cannot set up the cgroup {self._main}"):
            for folder in self._folders.values():
                folder.mkdir(exist_ok=True)
            if limits.cpu and CPU in self._folders:
                _limit_cpu(self._folders[CPU], max(int(limits.cpu * _PERIOD_US), _LEAST_QUOTA_US))
            if limits.memory and (memory := self._folders.get(MEMORY)):
                name = "memory.max" if is_unified(memory) else "memory.limit_in_bytes"
                write(memory / name, limits.memory)
        self.deny(denied)

    def write_label(self, label: str) -> None:
        with contextlib.suppress(OSError):  # without one, the cgroup is still found by its name
            os.setxattr(self._main, _LABEL_ATTRIBUTE, label.encode())

    def read_label(self) -> str | None:
        with contextlib.suppress(OSError):
            return os.getxattr(self._main, _LABEL_ATTRIBUTE).decode(errors="replace")
        return None

    def deny(self, denied: Collection[DeviceNumber]) -> None:
        with _explained(f"cannot deny devices in {self._main}"):
            if not is_unified(self._main):
                for major, minor in denied:
                    write(self._main / "devices.deny", f"c {major}:{minor} rwm")
            elif denied:
                deny_devices(self._main, denied)

    def add(self, process: ProcessId) -> None:
        with _explained(f"cannot move process {process.pid} into {self._main}"):
            # The main one last, so that a process found there is in all of them.
            for folder in (*set(self._folders.values()) - {self._main}, self._main):
                _move(process, folder)

    def follow(self, process: ProcessId, adopter: ProcessId | None) -> None:
        """The kernel keeps track."""

    def let_out(self, process: ProcessId, origin: str) -> None:
        with _explained(f"cannot move process {process.pid} out of {self._main}"):
            for folder in set(self._folders.values()):
                hierarchy = hierarchies.containing(folder)
                home = hierarchy.folder_of(origin) if hierarchy else None
                _move(process, home if home and home.is_dir() else folder.parent)

    def pids(self) -> set[int]:
        """A 0 stands for processes that this pid namespace cannot see."""
        return self._pids(on_error=_raise)

    def holds(self, pid: int) -> bool:
        return pid in self.pids()

    def signal(self, number: int) -> set[int]:
        """A part that cannot be read shields no other part. `pids` raises its error."""
        if number == signal.SIGKILL:
            # Since Linux 5.14, and the only way that no fork can outrun.
            with contextlib.suppress(OSError):
                write(self._main / "cgroup.kill", 1)
        listed = [ProcessId.find(pid) for pid in self._pids(on_error=_ignore)]
        # A pid may have been reused by an outsider before it was looked up, so it is listed again.
        inside = self._pids(on_error=_ignore)
        for process in listed:
            if process and process.pid in inside:
                process.signal(number)
        return inside

    def ran_out_of_memory(self) -> bool:
        if (folder := self._folders.get(MEMORY)) is None:
            return False
        counts = read(folder / "memory.events") or read(folder / "memory.oom_control")
        return any(
            line.startswith("oom_kill ") and line != "oom_kill 0" for line in counts.splitlines()
        )

    def remove(self) -> None:
        for top in self._folders.values():
            for folder in reversed(list(walk(top, on_error=_ignore))):
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def _pids(self, on_error: Callable[[OSError], None]) -> set[int]:
        pids: set[int] = set()
        for folder in walk(self._main, on_error):
            try:
                pids.update(map(int, read(folder / "cgroup.procs").split()))
            except OSError as error:
                # A threaded cgroup lists no processes. The one above it lists them.
                if error.errno != errno.EOPNOTSUPP:
                    on_error(error)
        return pids


@dataclass(frozen=True)
class CgroupIsolator:
    mode: str
    parents: Mapping[str, Path]
    caveat: str = ""

    def problem(self) -> str | None:
        for parent in self.parents.values():
            if not os.access(parent, os.W_OK):
                return f"the cgroup {parent} is gone or read-only; restart the reporter"
        return None

    def places(self, name: str) -> dict[str, str]:
        return {purpose: str(parent / name) for purpose, parent in self.parents.items()}


def is_unified(folder: Path) -> bool:
    return (folder / "cgroup.controllers").exists()


def walk(top: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """A cgroup and all below it, parents first. Not os.walk, which deep nesting overflows."""
    unvisited = [top]
    while unvisited:
        folder = unvisited.pop()
        yield folder
        try:
            with os.scandir(folder) as entries:
                unvisited += [Path(e.path) for e in entries if e.is_dir(follow_symlinks=False)]
        except FileNotFoundError:
            continue
        except OSError as error:
            on_error(error)


def read(path: Path) -> str:
    """Empty if there is no such file. Any other failure must not pass for an empty cgroup."""
    try:
        return path.read_text()
    except OSError:
        if path.exists():
            raise
        return ""


def write(path: Path, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def _limit_cpu(folder: Path, quota_us: int) -> None:
    if is_unified(folder):
        write(folder / "cpu.max", f"{quota_us} {_PERIOD_US}")
        return
    # v1 refuses a quota above an ancestor's, which then is the limit anyway.
    with contextlib.suppress(OSError):
        write(folder / "cpu.cfs_period_us", _PERIOD_US)
        write(folder / "cpu.cfs_quota_us", quota_us)


def _move(process: ProcessId, folder: Path) -> None:
    if not process.is_alive():
        raise IsolationError(f"process {process.pid} has ended")
    write(folder / "cgroup.procs", process.pid)


def _raise(error: OSError) -> None:
    raise error


def _ignore(error: OSError) -> None:
    """For work that goes on past a cgroup that cannot be read."""


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IsolationError(f"{what}: {error.strerror}") from None
