"""Turns a job's command into one that runs it in a container, and finds that container again.

The engine runs as the job's user, inside the job's sandbox, so it can do nothing that the user
could not. Podman's container stays in that sandbox. Docker's daemon starts it elsewhere, so it is
given the slot's limits, and the reporter stops it through `Container.processes`.

No variable's value from the user goes on a command line, and nothing that a user chose can be read
as an option.
"""

import contextlib
import csv
import fnmatch
import io
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from slotbus.isolation import processes
from slotbus.isolation.base import IsolationError
from slotbus.isolation.device_locks import is_locked
from slotbus.isolation.device_paths import device_paths
from slotbus.isolation.processes import ProcessId
from slotbus.messages.local import SlotBounds
from slotbus.messages.memory_hints import without_hints
from slotbus.messages.sealed_parts import check_image

ENGINE_VARIABLE = "SLOTBUS_CONTAINER_ENGINE"
SCRIPT_AT = 4
"""The word of a wrapped command that must become a path to the script's text, if it has one."""

_ENGINES: tuple[Literal["podman", "docker"], ...] = ("podman", "docker")
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
_INIT_PATH = f"/usr/libexec/podman:/usr/lib/podman:{_SYSTEM_PATH}"
_INIT_NAMES = (b"podman-init", b"docker-init", b"catatonit")
_DOCKER_SOCKET = Path("/var/run/docker.sock")
_CDI_FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))
# By how a card's file begins: the files that its runtime needs too, which are no card's own.
_CONTROL_FILES = {
    "/dev/nvidia": ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"),
    "/dev/dri/": ("/dev/kfd",),
}
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# These describe the host's files or the login, are the engine's own, or are credentials.
_STAY_OUTSIDE = (
    *("PATH", "LD_*", "HOME", "SHELL", "TMPDIR", "OLDPWD", "SHLVL", "_", "MAIL", "MANPATH"),
    *("PYTHONHOME", "VIRTUAL_ENV*", "CONDA_*", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "JAVA_HOME"),
    *("XDG_*", "DBUS_*", "SSH_*", "DOCKER_*", "CONTAINER*", "REGISTRY_AUTH_FILE"),
    *("SLOTBUS_SASL_*", "SLOTBUS_TLS*", "SLOTBUS_*_KEY", "SLOTBUS_SECRET", "SLOTBUS_STATE_DIR"),
)
_LABEL = "slotbus.job"
_LEAST_DOCKER_MEMORY = 6 * 1024 * 1024
_LEAST_DOCKER_CPUS = 0.01

# `sh -c THIS slotbus INPUT ENGINE...`, where INPUT is a file for standard input, or is empty.
_START = 'input=$1; shift; [ -z "$input" ] || exec <"$input"; exec "$@"'
# Podman cannot remove a container if it is killed with it, so each job clears up after earlier
# ones. The age spares a container that another job has made and is about to start.
_CLEAR_UP = (
    '"$2" --cgroup-manager=cgroupfs container prune --force '
    f"--filter=label={_LABEL} --filter=until=10m >/dev/null 2>&1 </dev/null; "
)
# Inside: `sh -c THIS FILE COMMAND...`. No engine can mount a file that is only in memory.
_TAKE_SCRIPT = 'cat >"$0" && exec "$@" </dev/null'


class Engine(NamedTuple):
    kind: Literal["podman", "docker"]
    path: str


@dataclass(frozen=True)
class Container:
    """A job's container, known by a folder that is mounted in it and nowhere else."""

    sandbox_name: str
    uid: int

    @property
    def folder(self) -> str:
        return f"/.{self.sandbox_name}"

    def processes(self) -> list[ProcessId]:
        """The user's, in any cgroup. Those of the engine are not among them."""
        living = (ProcessId(pid, status.started) for pid, status in processes.living().items())
        return [process for process in living if self.holds(process.pid)]

    def commands(self) -> list[ProcessId]:
        """Less the engine's pid 1, which would pass a signal on to one that has had it."""
        names = ((one, processes.read_entry(one.pid, "comm").strip()) for one in self.processes())
        return [process for process, name in names if name not in _INIT_NAMES]

    def holds(self, pid: int) -> bool:
        if processes.real_uid(pid) != self.uid:
            return False
        try:
            mounts = processes.read_entry(pid, "mountinfo").split(b"\n")
        except OSError:  # as it is for a process that is exiting
            return False
        return any(line.split(b" ")[4:5] == [self.folder.encode()] for line in mounts)


@dataclass(frozen=True)
class ContainerJob:
    """A command as it would run with no container, and the slot that it has."""

    image: str
    argv: Sequence[str]
    env: Mapping[str, str]
    folder: str
    container: Container
    gid: int
    groups: Sequence[int]
    bounds: SlotBounds
    umask: int
    script_at: int | None = None
    """The word of `argv` that stands for a script's file."""
    has_input: bool = False
    has_terminal: bool = False


def find_engine(env: Mapping[str, str], uid: int, groups: Collection[int]) -> Engine:
    """`env` is the job's. It is not where the program is looked for, since root may be looking."""
    wanted = env.get(ENGINE_VARIABLE)
    if wanted and wanted not in _ENGINES:
        raise IsolationError(f"{ENGINE_VARIABLE} must be podman or docker")
    search = f"{_SYSTEM_PATH}:{os.environ.get('PATH') or _SYSTEM_PATH}"
    for kind in _ENGINES:
        if (not wanted or wanted == kind) and (path := shutil.which(kind, path=search)):
            if kind == "docker" and not env.get("DOCKER_HOST"):
                _check_docker_socket(uid, groups)
            return Engine(kind, path)
    raise IsolationError(f"an image needs {wanted or 'Podman or Docker'}, which this machine lacks")


def wrap(job: ContainerJob) -> tuple[list[str], dict[str, str]]:
    """The words and variables to run in the command's place."""
    try:
        check_image(job.image)
    except ValueError as error:
        raise IsolationError(str(error)) from None
    if not job.folder.strip("/"):
        raise IsolationError("a container cannot have / as its folder; start the job in another")
    engine = find_engine(job.env, job.container.uid, [job.gid, *job.groups])
    env = {**job.env, **job.bounds.masks}
    command = list(job.argv)
    if job.script_at is not None:
        command[job.script_at] = script = f"{job.container.folder}/script"
        command = ["/bin/sh", "-c", _TAKE_SCRIPT, script, *command]
    if engine.kind == "podman":
        # If it can reach the user's systemd, it has itself moved out of the job's cgroup.
        env["DBUS_SESSION_BUS_ADDRESS"] = "unix:path=/dev/null"
        words = ["/bin/sh", "-c", _CLEAR_UP + _START, "slotbus", "", engine.path]
        words += _podman_run(job)
    else:
        words = ["/bin/sh", "-c", _START, "slotbus", "", engine.path, *_docker_run(job)]
    words += [*_shared_options(job), *_card_options(job, engine), "--", job.image, *command]
    return words, env


def _podman_run(job: ContainerJob) -> Iterator[str]:
    yield from ("--cgroup-manager=cgroupfs", "--log-level=error", "run", "--cgroups=disabled")
    yield from (
        f"--umask={job.umask:04o}",
        "--detach-keys=",
        f"--user={job.container.uid}:{job.gid}",
    )
    # As pid 1, a command would ignore every signal for which it has no handler.
    if init := shutil.which("catatonit", path=_INIT_PATH):
        yield from ("--init", f"--init-path={init}")
    if job.container.uid != 0:
        yield from ("--userns=keep-id", "--group-add=keep-groups")


def _docker_run(job: ContainerJob) -> Iterator[str]:
    yield from ("run", "--init", f"--user={job.container.uid}:{job.gid}")
    yield from (f"--group-add={group}" for group in job.groups)
    if job.bounds.cpu:
        # Docker refuses more than the machine has, which a reporter may well offer.
        cpus = min(max(job.bounds.cpu, _LEAST_DOCKER_CPUS), os.cpu_count() or 1)
        yield f"--cpus={cpus:.3f}"
    if job.bounds.memory:
        yield f"--memory={max(job.bounds.memory, _LEAST_DOCKER_MEMORY)}"


def _shared_options(job: ContainerJob) -> Iterator[str]:
    yield from ("--rm", "--log-driver=none", "--no-healthcheck", "--entrypoint=")
    yield f"--label={_LABEL}={job.container.sandbox_name}"
    yield from ("--network=host", "--uts=host", _bind("/dev/shm"))  # so that ranks find each other
    yield from ("--cap-drop=ALL", "--security-opt=no-new-privileges")
    yield "--security-opt=label=disable"  # or SELinux would need the folder relabelled
    yield f"--tmpfs={job.container.folder}:mode=1777"
    yield from (_bind(job.folder), f"--workdir={job.folder}", f"--env=HOME={job.folder}")
    if job.has_input or job.script_at is not None:
        yield "--interactive"
    if job.has_terminal:
        yield "--tty"
    # Given only a name, the engine takes the value from its own environment.
    # A hint of ours would replace a value that the image's author chose.
    yield from (f"--env={name}" for name in sorted(without_hints(job.env)) if _goes_inside(name))


def _goes_inside(name: str) -> bool:
    is_plain = _VARIABLE_NAME.fullmatch(name) is not None
    return is_plain and not any(fnmatch.fnmatchcase(name, each) for each in _STAY_OUTSIDE)


def _bind(folder: str) -> str:
    """Both engines read the value as CSV."""
    row = io.StringIO()
    csv.writer(row).writerow(["type=bind", f"source={folder}", f"target={folder}"])
    return "--mount=" + row.getvalue().removesuffix("\r\n")


def _card_options(job: ContainerJob, engine: Engine) -> Iterator[str]:
    """NVIDIA's toolkit also brings the driver's libraries, which bare files do not."""
    files = _device_files(job.bounds)
    if engine.kind == "docker":
        # Its copy of a file has the mode and the group, and not the list that lets the user in.
        locked = {Path(file).stat().st_gid for file in files if is_locked(Path(file))}
        yield from (f"--group-add={group}" for group in sorted(locked))
    cards = {**job.env, **job.bounds.masks}.get("NVIDIA_VISIBLE_DEVICES", "none")
    if any(file.startswith("/dev/nvidia") for file in files) and cards != "none":
        if engine.kind == "docker" and shutil.which("nvidia-container-runtime-hook"):
            toolkit = [f'--gpus="device={cards}"']
        else:
            toolkit = [f"--device=nvidia.com/gpu={card}" for card in _with_cdi_names(cards)]
        if toolkit:
            yield from toolkit
            files = [file for file in files if not file.startswith("/dev/nvidia")]
    for start, controls in _CONTROL_FILES.items():
        if any(file.startswith(start) for file in files):
            files += [control for control in controls if Path(control).exists()]
    yield from (f"--device={file}" for file in files)


def _with_cdi_names(cards: str) -> list[str]:
    """All of them or none. Only by UUID, since a spec's indexes may be out of date."""
    specs = ""
    for spec in (spec for folder in _CDI_FOLDERS for spec in folder.glob("*")):
        with contextlib.suppress(OSError):
            specs += spec.read_text(errors="replace")
    names = cards.split(",")
    return names if all(not name.isdecimal() and name in specs for name in names) else []


def _device_files(bounds: SlotBounds) -> list[str]:
    wanted = [(major, minor) for major, minor in bounds.devices]
    found = device_paths() if wanted else {}
    if bounds.device_folder and not found.keys() >= set(wanted):
        found = device_paths(Path(bounds.device_folder)) | found
    if missing := sorted(set(wanted) - found.keys()):
        major, minor = missing[0]
        raise IsolationError(f"/dev has no file of device {major}:{minor} to give the container")
    return [found[number] for number in sorted(wanted)]


def _check_docker_socket(uid: int, groups: Collection[int]) -> None:
    try:
        status = _DOCKER_SOCKET.stat()
    except OSError:
        raise IsolationError(
            f"Docker's daemon is not running: there is no {_DOCKER_SOCKET}"
        ) from None
    is_open = status.st_mode & stat.S_IWOTH
    if not (is_open or uid in (0, status.st_uid) or status.st_gid in groups):
        raise IsolationError(f"uid {uid} may not use Docker on this machine")
