"""Where the machine's cgroup hierarchies are mounted, and where a process is in them."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from slotbus.isolation.processes import PROC

UNIFIED = ""
"""cgroup v2, which /proc/PID/cgroup lists with no controller."""


class Hierarchy(NamedTuple):
    controllers: frozenset[str]
    mount: Path
    root: str

    def folder_of(self, membership: str) -> Path | None:
        """The cgroup that the text of a /proc/PID/cgroup names, if this mount shows it."""
        # Not splitlines, which also splits at characters that a cgroup's name may hold.
        for line in filter(None, membership.split("\n")):
            _, controllers, name = line.split(":", 2)
            path = PurePosixPath(name)
            if self.controllers.isdisjoint(controllers.split(",")):
                continue
            if path.is_relative_to(self.root) and ".." not in path.relative_to(self.root).parts:
                return self.mount / path.relative_to(self.root)
        return None


def mounted() -> list[Hierarchy]:
    """The newest mount first, since it may hide older ones."""
    found = []
    for line in os.fsdecode((PROC / "self/mountinfo").read_bytes()).split("\n")[:-1]:
        place, _, source = line.partition(" - ")
        kind, *_, options = source.split()
        if kind in ("cgroup", "cgroup2"):
            root, mount = map(_unescape, place.split()[3:5])
            controllers = options.split(",") if kind == "cgroup" else [UNIFIED]
            found.append(Hierarchy(frozenset(controllers), Path(mount), root))
    return [h for h in reversed(found) if os.access(h.mount / "cgroup.procs", os.F_OK)]


def containing(folder: Path) -> Hierarchy | None:
    return next((h for h in mounted() if folder.is_relative_to(h.mount)), None)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
