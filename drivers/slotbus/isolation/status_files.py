"""The file in which a shepherd says what became of its command.

The reporter makes and locks it, and hands it on. So the lock is held for exactly as long as a
shepherd watches the command or may yet start it. Lines are only added, over zeros that keep room
on a full disk:

    boot ID                 the reporter's
    of NAME                 the reporter's: the file's own name, less its suffix
    sweep                   the reporter's: the command is a line of a sweep
    shepherd PID STARTED    from here on the command may have run
    command PID STARTED
    failed HEX              why the command could not be started
    alone                   it left no process behind
    terminated              the shepherd had just got SIGTERM, as all processes do at a shutdown
    exit CODE TIME          negative for a signal; by the monotonic clock
"""

import contextlib
import errno
import fcntl
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from slotbus.isolation import processes
from slotbus.isolation.processes import ProcessId

SUFFIX = ".status"
_SIZE_BYTES = 4096

_boot_id = functools.cache(processes.boot_id)


@dataclass(frozen=True)
class CommandStatus:
    is_watched: bool = False
    """A shepherd watches over it, or is about to."""
    is_of_this_boot: bool = False
    is_of_sweep: bool = False
    shepherd: ProcessId | None = None
    command: ProcessId | None = None
    exit_code: int | None = None
    ended_at: float | None = None
    failure: str = ""
    is_alone: bool = False
    was_terminated: bool = False

    @property
    def reaper(self) -> ProcessId | None:
        """The shepherd, while its children are this command's. Later it may run another's."""
        return self.shepherd if self.is_of_this_boot and not self.is_alone else None


def create(path: Path, *, is_of_sweep: bool = False, spare: Path | None = None) -> int:
    """A locked descriptor, for the shepherd. `spare` is a file that `create` made, and is used up.

    Some file systems take far longer over a new file than over a new name, if many were removed.
    """
    head = f"boot {_boot_id()}\nof {path.stem}\n".encode() + (b"sweep\n" if is_of_sweep else b"")
    if spare is not None:
        with contextlib.suppress(OSError):  # as when its last shepherd still has it
            return _begin(os.open(spare, os.O_WRONLY | os.O_NOFOLLOW), head, (spare, path))
        spare.unlink(missing_ok=True)
    path.unlink(missing_ok=True)
    return _begin(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), head)


def _begin(descriptor: int, head: bytes, renaming: tuple[Path, Path] | None = None) -> int:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(head.ljust(_SIZE_BYTES, b"\0"))
        os.lseek(descriptor, len(head), os.SEEK_SET)
        if renaming:
            Path.replace(*renaming)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def read(path: Path) -> CommandStatus | None:
    """None if there is no such file, or it is not root's or this user's own."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise
    try:
        if not processes.is_trusted(os.fstat(descriptor).st_uid):
            return None
        # The lock comes first: once it is free, the lines are all there.
        is_watched = True
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_watched = False
        return _parse(os.read(descriptor, _SIZE_BYTES), path.stem, is_watched)
    finally:
        os.close(descriptor)


def _parse(raw: bytes, file_name: str, is_watched: bool) -> CommandStatus:
    whole_lines = raw.partition(b"\0")[0].decode(errors="replace").split("\n")[:-1]
    facts = {name: words for name, *words in (line.split(" ") for line in whole_lines)}
    if facts.get("of", [file_name]) != [file_name]:
        return CommandStatus(is_watched)  # a power cut kept a spare's new name and its old lines

    def process(name: str) -> ProcessId | None:
        return ProcessId(*map(int, facts[name])) if name in facts else None

    try:
        return CommandStatus(
            is_watched=is_watched,
            is_of_this_boot=facts.get("boot") == [_boot_id()],
            is_of_sweep="sweep" in facts,
            shepherd=process("shepherd"),
            command=process("command"),
            exit_code=int(facts["exit"][0]) if "exit" in facts else None,
            ended_at=float(facts["exit"][1]) if "exit" in facts else None,
            failure=os.fsdecode(bytes.fromhex("".join(facts.get("failed", ())))),
            is_alone="alone" in facts,
            was_terminated="terminated" in facts,
        )
    except (ValueError, TypeError, IndexError):
        return CommandStatus(is_watched)  # damaged, so it proves nothing
