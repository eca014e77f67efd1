"""The state folder: one JSON file, replaced whole, and a lock on the folder itself."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import socket
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from slotbus.isolation import ProcessId
from slotbus.messages.codec import describe
from slotbus.reporter.slot_events import LocalSlot
from slotbus.runtime.errors import ConfigError
from slotbus.runtime.logs import get_logger

FORMAT = 1
STATE_NAME = "state.json"
_LOCK_WAIT_S = 3.0

log = get_logger()


class JobProcess(BaseModel):
    """A process that a caller put in a slot."""

    ask: str
    uid: int
    process: ProcessId
    is_main: bool
    adopter: ProcessId | None = None
    origin: str | None = None
    """The /proc/PID/cgroup to go back to, for a caller that put itself in."""


class StoredSlot(BaseModel):
    slot: LocalSlot
    places: dict[str, str] = {}
    members: list[JobProcess] = []


class State(BaseModel):
    format: Literal[1] = 1
    reporter: str
    node: str
    prefix: str
    boot_id: str
    cluster: str | None = None
    applied: int = 0
    slots: list[StoredSlot] = []


class StateFolder:
    """Locked from construction until the process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.problem: str | None = None
        """Why the last save failed."""
        self._saved: bytes | None = None
        try:
            # Whoever can open the folder can take its lock, so others may only pass through.
            _make_public(self.path, 0o711)
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            self._lock()
        except OSError as error:
            raise ConfigError(
                f"cannot use the state folder {self.path}: {error.strerror}. "
                "Name another with --state-dir or SLOTBUS_STATE_DIR"
            ) from None

    def first_reporter_id(self) -> str:
        """Derived, not random, so that a reporter whose folder was lost still knows its jobs."""
        machine = ""
        with contextlib.suppress(OSError):
            machine = Path("/etc/machine-id").read_text()
        parts = (machine, socket.gethostname(), str(self.path.resolve()))
        return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()[:16]

    def load(self) -> State | None:
        file = self.path / STATE_NAME
        try:
            with file.open("rb") as opened:
                raw, owner = opened.read(), os.fstat(opened.fileno()).st_uid
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ConfigError(f"cannot read {file}: {error.strerror}") from None
        try:
            state = State.model_validate_json(raw)
        except ValidationError as error:
            if (found := _format_of(raw)) > FORMAT:
                raise ConfigError(
                    f"{file} has format {found}, and this Slotbus reads format {FORMAT}; "
                    "run the newer Slotbus that wrote it"
                ) from None
            log.warning("state is damaged; looking for jobs", file=str(file), cause=describe(error))
            with contextlib.suppress(OSError):
                file.replace(file.with_suffix(".damaged"))
            return None
        if state.slots and owner not in (0, os.geteuid()):
            # It names the processes and cgroups that this reporter would kill.
            raise ConfigError(
                f"{file} lists jobs and belongs to uid {owner}; run the reporter as that user "
                "until they end, or use another --state-dir"
            )
        return state

    def save(self, state: State, *, force: bool = False) -> bool:
        """Whether the state is on disk. If it is not, the last that was saved is still whole."""
        raw = state.model_dump_json().encode()
        if raw == self._saved and not force and not self.problem:
            return True
        try:
            self._write(raw)
        except OSError as error:
            problem = f"the state folder {self.path} cannot be written ({error.strerror})"
            if problem != self.problem:
                log.error("refusing new jobs", cause=problem)
            self.problem = problem
            return False
        if self.problem:
            log.info("taking new jobs again")
        self._saved, self.problem = raw, None
        return True

    def _write(self, raw: bytes) -> None:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_EXCL, 0o600, dir_fd=folder)

        folder, draft = self._descriptor, f"{STATE_NAME}.new"
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)  # what lies there may be a link, or another user's
        with open(draft, "wb", opener=opener) as file:
            file.write(raw)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, STATE_NAME, src_dir_fd=folder, dst_dir_fd=folder)
        os.fsync(folder)

    def _lock(self) -> None:
        give_up_at = time.monotonic() + _LOCK_WAIT_S
        while True:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if time.monotonic() > give_up_at:
                    raise OSError(errno.EBUSY, "another reporter is running on it") from None
                time.sleep(0.1)  # one that was just told to stop may still be saying farewell


def _make_public(folder: Path, mode: int = 0o755) -> None:
    """Whatever the umask, other users must be able to reach the socket."""
    if not folder.exists():
        _make_public(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(mode)


def _format_of(raw: bytes) -> int:
    try:
        return int(json.loads(raw)["format"])
    except (ValueError, TypeError, KeyError):
        return 0
