"""What the drivers share: isolation, a deadline, clean-up, and the form of their figures."""

import argparse
import contextlib
import json
import math
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.speed.namespace import enter_loopback_only, packets_without_route

GPUS_PER_NODE = 8
_DEADLINE_S = 600

Figures = dict[str, Any]


def run_driver(measure: Callable[[argparse.Namespace, Path], Figures]) -> None:
    """Prints the figures as one line of JSON."""
    parser = argparse.ArgumentParser()
    parser.add_argument("peers", type=Path, help="the folder that install-peers.sh filled")
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--burst", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=4)
    arguments = parser.parse_args()
    arguments.peers = arguments.peers.resolve()
    enter_loopback_only()
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(signal.strsignal(number)))
    signal.alarm(_DEADLINE_S)
    with tempfile.TemporaryDirectory(prefix="peer", ignore_cleanup_errors=True) as folder:
        try:
            figures = measure(arguments, Path(folder))
        except BaseException:
            for log in Path(folder).glob("*.log"):
                print(log.name, log.read_text(errors="replace")[-1000:], sep="\n", file=sys.stderr)
            raise
        finally:
            kill(children())
    print(json.dumps(figures | {"packets_without_route": packets_without_route()}), flush=True)


def children() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)


def memory_mib() -> int:
    """Of the peer's processes, with shared pages counted once."""
    total = 0
    for process in children():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total >> 20


def rate(grants: int, seconds: float) -> Figures:
    return {"grants": grants, "seconds": round(seconds, 3), "per_s": round(grants / seconds, 1)}


def fastest(*rates: Figures) -> Figures:
    return max(rates, key=lambda found: found["per_s"])


def latency(waits: Sequence[float]) -> Figures:
    ranked = sorted(waits)
    p50, p99 = (round(1000 * ranked[math.ceil(q * len(ranked)) - 1], 2) for q in (0.5, 0.99))
    return {"count": len(ranked), "p50_ms": p50, "p99_ms": p99}
