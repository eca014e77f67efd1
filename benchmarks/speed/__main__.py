"""Every figure of docs/performance.md in one run, inside a loopback-only network namespace.

python -m benchmarks.speed --peers FOLDER --openb FOLDER --wheel FILE --out FOLDER

Each run adds its figures to the folder, and the table has the medians of all that are there.
"""

import argparse
import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Collection, Iterator
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.speed import jobs, pools, report, verbs
from benchmarks.speed.namespace import enter_loopback_only, packets_without_route
from slotbus.bench.run import BenchPlan, Brokers, local_brokers, run_until_signalled
from slotbus.bench.session import Figures
from slotbus.local_kafka.jars import fetch_jars, pinned_jars

# With the size of each one's burst. They slow as it grows, so a small one favours them.
PEERS = {"kube_scheduler": 1500, "ray_groups": 1000, "slurm_controller": 400}
POOLS = ("small", "mixed", "floor", "standard", "floor_again")
POOLS += ("compiled", "large", "busy", "verbs")
_KEPT_VARIABLES = ("HOME", "XDG_CACHE_HOME", "JAVA_HOME", "TMPDIR")


async def measure_pools(
    brokers: Brokers, arguments: argparse.Namespace, keep: pools.Keep, failed: list[str]
) -> None:
    nodes, seconds = arguments.nodes, arguments.seconds
    usual = BenchPlan(seconds, warm_up_s=seconds / 2, rounds=5, rate=nodes)
    brief = usual._replace(seconds=seconds / 2, rounds=3)
    queues = [nodes // 10, nodes, nodes * 10, nodes * 100]
    # The first two also warm up the broker for those that are compared most closely.
    parts = {
        "small": lambda: pools.small(brokers, brief._replace(warm_up_s=3 * seconds), nodes // 10),
        "mixed": lambda: pools.mixed(brokers, brief, arguments.openb),
        "floor": lambda: pools.floor(brokers, usual, nodes * 8),
        "standard": lambda: pools.standard(brokers, usual, nodes, queues, keep),
        "floor_again": lambda: pools.floor(brokers, usual._replace(warm_up_s=0), nodes * 8),
        "compiled": lambda: pools.compiled(brokers, usual, nodes, arguments.openb, arguments.wheel),
        "large": lambda: pools.large(brokers, usual._replace(rounds=1), nodes * 10, keep),
        "busy": lambda: pools.busy(brokers, usual._replace(seconds=2 * seconds), nodes * 10),
        "verbs": lambda: verbs.measure(brokers, nodes * 100),
    }
    for name in (name for name in POOLS if name in arguments.only):
        with going_on_after_failure(name, failed):
            keep(name, await parts[name]())


@contextlib.contextmanager
def going_on_after_failure(name: str, failed: list[str]) -> Iterator[None]:
    pools.say(f"== {name}")
    try:
        yield
    except Exception:
        traceback.print_exc()
        failed.append(name)


def measure_peer(name: str, arguments: argparse.Namespace) -> Figures:
    """Each driver makes a namespace of its own as well."""
    python = arguments.peers / "ray/bin/python" if name == "ray_groups" else sys.executable
    sizes = {"nodes": arguments.nodes, "burst": PEERS[name] * arguments.nodes // 1000}
    flags = [f"--{flag}={value}" for flag, value in sizes.items()]
    command = [python, "-m", f"{__package__}.peers.{name}", arguments.peers, *flags]
    said = subprocess.check_output([*command, f"--seconds={arguments.seconds * 0.7}"], text=True)
    return json.loads(said.splitlines()[-1])


def machine() -> Figures:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.split(": ", 1)[1] for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.machine()),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "python": platform.python_version(),
        "slotbus": version("slotbus"),
        "kafka": next(jar.version for jar in pinned_jars() if jar.artifact == "kafka-clients"),
        "load_before": round(os.getloadavg()[0], 2),
    }


def read_arguments(parts: Collection[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--peers", type=Path, help="the folder that install-peers.sh filled")
    parser.add_argument("--openb", type=Path, help="the folder of openb's node and pod lists")
    parser.add_argument("--wheel", type=Path, help="the one that `make compiled` made")
    parser.add_argument("--out", type=Path, required=True, help="for the figures, table and plot")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="these parts")
    parser.add_argument("--nodes", type=int, default=1000, help="every size scales with it")
    parser.add_argument("--seconds", type=float, default=6, help="of one measurement")
    arguments = parser.parse_args()
    if arguments.peers is None and {*PEERS, "jobs"}.intersection(arguments.only):
        parser.error("--peers is needed")
    if arguments.openb is None and {"mixed", "compiled"}.intersection(arguments.only):
        parser.error("--openb is needed")
    if arguments.wheel is None and "compiled" in arguments.only:
        parser.error("--wheel is needed")
    return arguments


def main() -> None:
    arguments = read_arguments([*PEERS, *POOLS, "jobs"])
    fetch_jars()  # while there is still a network
    enter_loopback_only(keep=_KEPT_VARIABLES)
    arguments.out.mkdir(parents=True, exist_ok=True)
    results, failed = {"machine": machine()}, []
    run_file = arguments.out / f"run-{len(report.run_files(arguments.out)) + 1}.json"

    def keep(name: str, figures: Figures) -> None:
        results[name] = figures
        run_file.write_text(json.dumps(results, indent=1) + "\n")

    for name in (name for name in PEERS if name in arguments.only):
        with going_on_after_failure(name, failed):
            keep(name, measure_peer(name, arguments))
    if set(POOLS) & set(arguments.only):
        with tempfile.TemporaryDirectory() as folder, local_brokers(Path(folder)) as brokers:
            run_until_signalled(measure_pools(brokers, arguments, keep, failed))
    if "jobs" in arguments.only:
        with going_on_after_failure("jobs", failed):
            keep("jobs", jobs.measure(arguments.peers, 2 * arguments.nodes))
    keep("network", {"packets_without_route": packets_without_route()})
    report.write(arguments.out)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
