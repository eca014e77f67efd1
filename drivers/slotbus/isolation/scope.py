"""Has systemd delegate a scope for this machine's jobs, and keeps that scope alive.

systemd owns the cgroup tree, and leaves alone only what lies below a unit with `Delegate=`. That
cannot be the reporter's own unit: a restart would end the jobs, or else find no place for the new
reporter in a v2 cgroup that hands controllers down.

A scope ends with its last process. So an idle child of this process stays in it, and once that
has gone the jobs themselves keep it alive, for the next reporter to join.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from slotbus.isolation import cgroups, hierarchies
from slotbus.isolation.base import IsolationError
from slotbus.isolation.cgroups import TRACKING

SCOPE = "slotbus-jobs.scope"

_HOLDERS_CGROUP = "slotbus-holders"
# It ends when its input closes, as at the death of this process.
_HOLDER = ("/bin/sh", "-c", "echo ready; read -r _", "slotbus-scope-holder")
_PROPERTIES = (
    "Description=Slotbus jobs",
    "Delegate=yes",
    "TasksMax=infinity",
    # `systemctl restart 'slotbus*'` is meant for the services.
    "RefuseManualStop=yes",
    # At a shutdown, jobs can still save to a network folder.
    "After=network.target remote-fs.target",
)
# Or one job that exceeds its memory has systemd stop them all. `Delegate=` should imply this, but
# does not if a unit's `After=` has named the scope before it began.
_OUTLIVES_OOM = "OOMPolicy=continue"
_ANSWER_WAIT_S = 30
_holders: list[subprocess.Popen[bytes]] = []


def is_systemd_running() -> bool:
    return os.access("/run/systemd/system", os.F_OK)


def hold() -> Path:
    """The scope's path from each hierarchy's root. It lasts at least as long as this process."""
    try:
        path = _path()
        if path and _holders and _holders[-1].poll() is None:
            return path
        _holders.append(_start(*_HOLDER) if path else _start_in_new_scope())
        if (path := _path()) is None:
            raise IsolationError("it has ended")
        _move_aside(_holders[-1].pid, path)
    except (IsolationError, OSError, subprocess.SubprocessError) as error:
        raise IsolationError(f"systemd did not delegate {SCOPE}: {error}") from None
    return path


def _path() -> Path | None:
    command = ["systemctl", "show", "--property=ControlGroup", "--value", SCOPE]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_WAIT_S)
    if shown.returncode:
        raise IsolationError(shown.stderr.strip())
    return Path(shown.stdout.strip()) if shown.stdout.strip() else None


def _start_in_new_scope() -> subprocess.Popen[bytes]:
    try:
        return _start_scope()
    except IsolationError:
        if _path() is None:
            raise
        return _start(*_HOLDER)  # another reporter was quicker


def _start_scope() -> subprocess.Popen[bytes]:
    command = ["systemd-run", "--scope", "--quiet", "--collect", f"--unit={SCOPE}"]
    command += [f"--property={one}" for one in _PROPERTIES]
    try:
        return _start(*command, f"--property={_OUTLIVES_OOM}", "--", *_HOLDER)
    except IsolationError as error:
        if "OOMPolicy" not in str(error):
            raise
        return _start(*command, "--", *_HOLDER)  # an older systemd has no such policy for scopes


def _start(*command: str) -> subprocess.Popen[bytes]:
    holder = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
        start_new_session=True,
    )
    said = b""
    for line in holder.stdout or ():
        if line == b"ready\n":
            return holder
        said += line
    with holder:
        raise IsolationError(said.decode(errors="replace").strip())


def _move_aside(pid: int, scope: Path) -> None:
    """Into a leaf, since a v2 cgroup with processes of its own cannot hand controllers down."""
    for hierarchy in hierarchies.mounted():
        folder = hierarchy.mount / scope.relative_to("/")
        if folder.is_dir() and not hierarchy.controllers.isdisjoint(TRACKING.values()):
            with contextlib.suppress(FileExistsError):
                (folder / _HOLDERS_CGROUP).mkdir()
            cgroups.write(folder / _HOLDERS_CGROUP / "cgroup.procs", pid)
