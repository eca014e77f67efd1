"""Finds the sandboxes that have processes anywhere on this machine, with no record to go by."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slotbus.isolation import cgroups, hierarchies, processes
from slotbus.isolation.cgroups import CPU, DEVICES, MEMORY, Cgroup
from slotbus.isolation.hierarchies import UNIFIED
from slotbus.isolation.tracking import LABEL_VARIABLE, MARKER_VARIABLE


@dataclass(frozen=True)
class FoundSandbox:
    name: str
    places: dict[str, str]
    """Empty if it has no cgroup, and was found by its marker."""
    label: str | None
    """What it was labelled with, if only root or this user could have written that."""
    variables: dict[str, str]
    """The environment of one of its processes, which the job's user may have changed."""


def find_sandboxes(pattern: re.Pattern[str]) -> list[FoundSandbox]:
    """Those whose whole name matches. A cgroup that cannot be read counts as having processes."""
    marked = _marked_processes(pattern)
    found = []
    for name, places in _occupied_cgroups(pattern).items():
        variables = marked.pop(name, {})
        found.append(FoundSandbox(name, places, Cgroup(places).read_label(), variables))
    for name, variables in marked.items():
        found.append(FoundSandbox(name, {}, variables.get(LABEL_VARIABLE), variables))
    return found


def _marked_processes(pattern: re.Pattern[str]) -> dict[str, dict[str, str]]:
    """By sandbox name, the environment of the oldest process that has the marker."""
    marked: dict[str, dict[str, str]] = {}
    statuses = processes.living()
    for pid in sorted(statuses, key=lambda pid: statuses[pid].started):
        variables = _environment_of(pid)
        name = variables.get(MARKER_VARIABLE, "")
        if pattern.fullmatch(name):
            if not processes.is_trusted(processes.real_uid(pid)):
                variables.pop(LABEL_VARIABLE, None)
            marked.setdefault(name, variables)
    return marked


def _environment_of(pid: int) -> dict[str, str]:
    try:
        entries = processes.read_entry(pid, "environ").decode(errors="replace").split("\0")
    except OSError:
        return {}
    return dict(entry.partition("=")[::2] for entry in entries)


def _occupied_cgroups(pattern: re.Pattern[str]) -> dict[str, dict[str, str]]:
    places: dict[str, dict[str, str]] = {}
    for hierarchy in hierarchies.mounted():
        if hierarchy.controllers.isdisjoint((UNIFIED, DEVICES, CPU, MEMORY)):
            continue
        for folder in _occupied_below(hierarchy.mount, pattern):
            purposes = hierarchy.controllers & {DEVICES, CPU, MEMORY}
            if UNIFIED in hierarchy.controllers:
                files = {DEVICES: "cgroup.procs", CPU: "cpu.max", MEMORY: "memory.max"}
                purposes = frozenset(p for p, file in files.items() if (folder / file).exists())
            for purpose in purposes:
                places.setdefault(folder.name, {}).setdefault(purpose, str(folder))
    return {name: found for name, found in places.items() if DEVICES in found}


def _occupied_below(mount: Path, pattern: re.Pattern[str]) -> Iterator[Path]:
    for folder in cgroups.walk(mount, on_error=lambda error: None):
        if pattern.fullmatch(folder.name) and _is_occupied(folder):
            yield folder


def _is_occupied(folder: Path) -> bool:
    with contextlib.suppress(Exception):  # the reporter meets it again, and counts it then
        # A user can give any name to a cgroup in a subtree that is delegated to them.
        if not processes.is_trusted(os.lstat(folder).st_uid):
            return False
        return bool(Cgroup({DEVICES: str(folder)}).pids())
    return folder.exists()
