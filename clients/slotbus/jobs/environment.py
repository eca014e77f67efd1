"""The variables that go with a job to another machine, and those that tell ranks of each other."""

import fnmatch
import os
from collections.abc import Mapping

# These describe the machine or the login, or are Slotbus's own settings and credentials.
_STAY_BEHIND = (
    *("HOME", "USER", "LOGNAME", "SHELL", "MAIL", "HOST", "HOSTNAME", "TMPDIR", "PWD", "OLDPWD"),
    *("DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "KRB5CCNAME", "STY", "TMUX*"),
    *("SSH_*", "XDG_*", "DBUS_*", "SLOTBUS_*"),
)


def travelling(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name and not any(fnmatch.fnmatchcase(name, pattern) for pattern in _STAY_BEHIND)
    }


def adopt(environment: Mapping[str, str], folder: str) -> None:
    """The caller's PATH comes first, so that `python` is the one of the active environment."""
    paths = (each.get("PATH", "").split(os.pathsep) for each in (environment, os.environ))
    path = dict.fromkeys(entry for entries in paths for entry in entries if entry)
    os.environ.update(environment, PATH=os.pathsep.join(path), PWD=folder)


def rank_variables(rank: int, count: int, cards: int, address: str, port: int) -> dict[str, str]:
    """For a script that reads them itself, and as PET_ for torchrun's options."""
    shared = {"NODE_RANK": rank, "MASTER_ADDR": address, "MASTER_PORT": port}
    for_torchrun = shared | {"NNODES": count, "NPROC_PER_NODE": max(cards, 1)}
    variables = {
        **shared,
        **{f"PET_{name}": value for name, value in for_torchrun.items()},
        "RANK": rank,
        "GROUP_RANK": rank,
        "WORLD_SIZE": count,
        # A slot sees only its own cards, even beside another slot, so each counts as a node.
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": 1,
    }
    return {name: str(value) for name, value in variables.items()}
