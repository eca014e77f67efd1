"""A network with nothing but loopback, since Ray by default contacts outside addresses."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_LEFT = "SLOTBUS_BENCH_LEFT_NAMESPACES"


def enter_loopback_only(keep: Sequence[str] = ()) -> None:
    """Start this program again in new namespaces, with no variables but PATH and those to `keep`.

    It returns only there, and only if no other interface is up.
    """
    here = [str(Path("/proc/self/ns", kind).readlink()) for kind in ("net", "uts")]
    if _LEFT not in os.environ:
        env = {name: os.environ[name] for name in ("PATH", *keep) if name in os.environ}
        env |= {"LANG": "C.UTF-8", _LEFT: " ".join(here)}
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        command = ["unshare", *as_root, "--net", "--uts", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, env)
    if set(here) & set(os.environ.pop(_LEFT).split()):
        sys.exit("refusing to run: this is not a new namespace")
    links = json.loads(subprocess.check_output(["ip", "-json", "link"]))
    if any("UP" in link["flags"] for link in links if link["ifname"] != "lo"):
        sys.exit("refusing to run: this network namespace has more than loopback")
    subprocess.check_call(["ip", "link", "set", "lo", "up"])
    socket.sethostname("localhost")  # or Slurm and Java would ask DNS for their own name


def packets_without_route() -> int:
    """0 means that nothing in this namespace tried to reach beyond it over IPv4."""
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    names, counts = (row for row in rows if row[0] == "Ip:")
    return int(dict(zip(names, counts, strict=True))["OutNoRoutes"])
