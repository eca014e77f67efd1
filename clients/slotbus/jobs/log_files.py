"""A detached job's files: its log on its own machine, and a note of where that is on the user's."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_state_path

from slotbus.client.local import TakenError
from slotbus.jobs.frames import CHUNK_BYTES
from slotbus.runtime.errors import SlotbusError


class Place(NamedTuple):
    """A node, and how to reach it."""

    node: str
    address: str


def _folder(prefix: str, request_id: str) -> Path:
    is_plain = re.fullmatch(r"\w[\w.-]{0,199}", request_id, re.ASCII)
    name = request_id if is_plain else "=" + hashlib.sha256(os.fsencode(request_id)).hexdigest()
    return user_state_path("slotbus") / "logs" / prefix / name


def note_places(prefix: str, request_id: str, places: list[Place]) -> None:
    with contextlib.suppress(OSError):  # the pool knows them too, for some days
        (folder := _folder(prefix, request_id)).mkdir(0o700, parents=True, exist_ok=True)
        (folder / "places.json").write_text(json.dumps(places))


def noted_places(prefix: str, request_id: str) -> list[Place]:
    try:
        noted = json.loads((_folder(prefix, request_id) / "places.json").read_text())
        return [Place(*place) for place in noted]
    except (OSError, ValueError, TypeError):
        return []


class SlotLog:
    """The job's `exec` keeps the status file locked, so even its death shows as an end."""

    def __init__(self, prefix: str, request_id: str, slot: int) -> None:
        self._request_id = request_id
        self._path = _folder(prefix, request_id) / f"{slot}.log"
        self._status_path = self._path.with_suffix(".status")
        self._status = -1

    def create(self) -> int:
        """Gives a descriptor for the job to write to."""
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._status = os.open(self._status_path, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._status, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(self._status, 0)
            return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
        except BlockingIOError:
            raise TakenError(self._request_id) from None
        except OSError as error:
            raise SlotbusError(f"cannot write the log {self._path}: {error.strerror}") from None

    def finish(self, exit_status: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._status, b"%d\n" % exit_status)

    def read(self, *, follow: bool, pause: Callable[[], bool]) -> Iterator[bytes]:
        """`pause` waits a moment, and says whether to go on."""
        try:
            with self._path.open("rb", buffering=0) as log:
                while True:
                    is_last = not (follow and self._is_running())
                    yield from iter(lambda: log.read(CHUNK_BYTES), b"")
                    if is_last or not pause():
                        return
        except FileNotFoundError:
            raise SlotbusError(
                f"there is no log at {self._path}; only a job run with --detach has one"
            ) from None
        except OSError as error:
            raise SlotbusError(f"cannot read the log {self._path}: {error.strerror}") from None

    def outcome(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            if self._is_running():
                return "is still running"
            return f"ended with status {int(self._status_path.read_text())}"
        return "has left no exit status"

    def _is_running(self) -> bool:
        with self._status_path.open("rb") as status:
            try:
                fcntl.flock(status, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False
