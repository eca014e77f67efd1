"""Chooses the strongest isolation that works on this machine, by trying each on a probe cgroup."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from slotbus.isolation import cgroups, hierarchies, processes
from slotbus.isolation.base import IsolationError, Isolator, Limits, Sandbox
from slotbus.isolation.cgroups import CPU, DEVICES, MEMORY, Cgroup, CgroupIsolator
from slotbus.isolation.hierarchies import UNIFIED
from slotbus.isolation.tracking import EnvironmentIsolator, TrackedProcesses
from slotbus.runtime.errors import ConfigError

Mode = Literal["auto", "cgroup2", "cgroup1", "environment"]

_CONTROLLERS = {"cgroup2": UNIFIED, "cgroup1": DEVICES}
_ANY_DEVICE = (195, 0)


def choose_isolator(mode: Mode = "auto", parent: Path | None = None) -> Isolator:
    """`parent` is a cgroup's folder, its path from the root, or a path below this process's own.

    Only `auto` falls back to variables: a mode that was asked for and does not work is an error.
    """
    if parent and ".." in parent.parts:
        raise ConfigError(f"the cgroup parent {parent} may not contain '..'")
    if mode == "environment":
        return EnvironmentIsolator("the reporter's isolation is set to environment")
    failures = []
    for candidate in _CONTROLLERS if mode == "auto" else [mode]:
        try:
            return _cgroup_isolator(candidate, parent)
        except IsolationError as error:
            failures.append(f"{candidate}: {error}")
    if mode != "auto":
        raise ConfigError(f"cannot isolate with {failures[0]}")
    if os.geteuid():
        return EnvironmentIsolator("the reporter does not run as root")
    return EnvironmentIsolator("; ".join(failures))


def open_sandbox(name: str, places: Mapping[str, str]) -> Sandbox:
    """The sandbox at those places, whatever the reporter's mode and parent are by now."""
    return Cgroup(places) if places else TrackedProcesses(name)


def _cgroup_isolator(mode: str, parent: Path | None) -> CgroupIsolator:
    main = _parent_folder(_CONTROLLERS[mode], parent)
    _probe({DEVICES: main})
    parents = {DEVICES: main}
    for controller in (CPU, MEMORY):
        with contextlib.suppress(IsolationError):
            folder = main if _delegates(main, controller) else _parent_folder(controller, parent)
            _probe({DEVICES: main, controller: folder})
            parents[controller] = folder
    if missing := " and ".join(name for name in (CPU, MEMORY) if name not in parents):
        return CgroupIsolator(mode, parents, f"no limits on {missing}: not delegated to {main}")
    return CgroupIsolator(mode, parents)


def _parent_folder(controller: str, parent: Path | None) -> Path:
    hierarchy = next((h for h in hierarchies.mounted() if controller in h.controllers), None)
    if hierarchy is None:
        raise IsolationError("it is not mounted")
    if parent and (named := hierarchies.containing(parent)):
        if controller in named.controllers:
            return _made(parent)
        if controller in _CONTROLLERS.values():
            raise IsolationError(f"{parent} is in another hierarchy")
        parent = None
    if parent and parent.is_absolute():
        return _made(hierarchy.mount / parent.relative_to("/"))
    own = hierarchy.folder_of(os.fsdecode(processes.read_entry(os.getpid(), "cgroup")))
    if own is None:
        raise IsolationError("the reporter's own cgroup is not visible; set --cgroup-parent")
    return _made(own / parent) if parent else own


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise IsolationError(f"cannot create {folder}: {error.strerror}") from None
    return folder


def _delegates(parent: Path, controller: str) -> bool:
    """v2 lets only a cgroup with no processes of its own hand a controller down."""
    if not cgroups.is_unified(parent):
        return False
    control = parent / "cgroup.subtree_control"
    if not cgroups.read(parent / "cgroup.procs"):
        with contextlib.suppress(OSError):
            cgroups.write(control, f"+{controller}")
    return controller in cgroups.read(control).split()


def _probe(parents: Mapping[str, Path]) -> None:
    probe = Cgroup(CgroupIsolator("", parents).places(f"slotbus-probe-{secrets.token_hex(4)}"))
    try:
        probe.create([_ANY_DEVICE], Limits())
    finally:
        probe.remove()
