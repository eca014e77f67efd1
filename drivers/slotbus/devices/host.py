"""The CPU and memory that this process may use: the machine's, or its container's."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from slotbus.resources import UNIT


def host_amounts() -> dict[str, int]:
    """In a profile's units. The tightest limit on the way up the cgroup tree wins."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpu = [(cores or 1) * UNIT]
    memory = [psutil.virtual_memory().total]
    for folder in _cgroups("cpu"):
        quota = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            cpu.append(quota[0] * 1000 // quota[1] * (UNIT // 1000))
    for folder in _cgroups("memory"):
        memory += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return {"cpu": min(cpu), "memory": min(memory)}


def text_or_empty(path: Path) -> str:
    """A file of /proc or /sys, which may be absent or refuse to be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _numbers(folder: Path, *names: str) -> list[int]:
    """No limit is spelt `max` or `-1`, and so is left out."""
    words = [word for name in names for word in text_or_empty(folder / name).split()]
    return [int(word) for word in words if word.isdecimal()]


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its visible ancestors, in either version."""
    own: dict[str, str] = {}
    for line in text_or_empty(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = path
    for line in text_or_empty(Path("/proc/self/mountinfo")).splitlines():
        fields = line.split(" ")
        kind = fields[-3]
        options = fields[-1].split(",")
        if kind not in own or (kind == "cgroup" and controller not in options):
            continue
        root = _unescaped(fields[3])
        mount = _unescaped(fields[4])
        cgroup = Path(own[kind])
        below = cgroup.relative_to(root) if cgroup.is_relative_to(root) else Path()
        yield from (mount / step for step in (below, *below.parents))


def _unescaped(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))
