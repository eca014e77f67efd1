"""Empty jobs on one machine of eight cards: Slotbus beside its peers and Kafka's floor.

Each job has its cgroups and its device filter, and the ledger is synced to disk.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.speed import pools
from benchmarks.speed.peers.empty_job import EmptyJob
from slotbus.bench.costs import Meter
from slotbus.bench.pool import BenchPool, bench_pool
from slotbus.bench.run import BenchPlan, Brokers, local_brokers, run_until_signalled
from slotbus.bench.session import Figures
from slotbus.client import Client, Job
from slotbus.runtime.job_key_file import JobKeyFile

_REPORTER = {"reporter": ["--resources", "cpus:64", "--driver", f"gpu={__package__}.cards.Factory"]}
_MIB = 2**20
# A new broker's JIT compiler takes a third of a core for about this long.
_ARRAYS_TO_WARM = 2


def measure(peers: Path, count: int) -> Figures:
    """An array of `count` tasks is timed after one of a quarter of that.

    The peers go first, while no broker runs.
    """
    figures = _measure_peers(peers, count)
    with tempfile.TemporaryDirectory() as folder, local_brokers(Path(folder)) as brokers:
        figures |= run_until_signalled(_measure_beside_floor(brokers, count))
    return figures


def _measure_peers(peers: Path, count: int) -> Figures:
    python = peers / "hyperqueue/bin/python"
    command = [python, "-m", f"{__package__}.peers.job_runners", peers, f"--burst={count}"]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


async def _measure_beside_floor(brokers: Brokers, count: int) -> Figures:
    """The floor comes last, when the broker is warmest."""
    slotbus = await measure_slotbus(brokers, count)
    floor = await pools.floor(brokers, BenchPlan(2, warm_up_s=8, rounds=1), 1000)
    return {"floor_ms": floor["idle"]["p50_ms"], "slotbus": slotbus}


async def measure_slotbus(brokers: Brokers, count: int) -> Figures:
    (folder := brokers.folder / "jobs").mkdir()
    async with bench_pool(*brokers) as pool:
        settings = pool.bus.settings
        key_file = JobKeyFile(folder / "keys" / "job.key", settings.prefix)
        key_file.make()
        variables = {
            "SLOTBUS_KAFKA": settings.kafka,
            "SLOTBUS_PREFIX": settings.prefix,
            "SLOTBUS_JOB_KEY_FILE": str(key_file.path),
            "SLOTBUS_STATE_DIR": str(folder / "state"),
            "SLOTBUS_ALLOW_SYSTEM_ACCOUNTS": "true",
        }
        with mock.patch.dict(os.environ, variables):
            with _finding_the_driver():
                await pool.start({"table": [], "allocator": [], **_REPORTER})
            return await asyncio.to_thread(_run_jobs, pool, folder, count)


def _finding_the_driver() -> AbstractContextManager[object]:
    return mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[2]))


def _run_jobs(pool: BenchPool, folder: Path, count: int) -> Figures:
    job = EmptyJob(folder)

    def type_in(verb: str) -> "subprocess.Popen[bytes]":
        command = [Path(sys.executable).with_name("slotbus"), verb, "--gpu", "1", "--", job.script]
        return subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )

    with Client(settings=pool.bus.settings) as client:

        def submit(count: int | None = None) -> Job:
            array = range(count) if count else None
            return client.submit([job.script], gpu=1, array=array, chdir=folder)

        def submit_apart(count: int) -> Job:
            return [submit() for _ in range(count)][-1]

        job.per_s(submit, count // 4)
        if (isolation := client.nodes()[0].row.inventory.isolation) == "environment":
            raise RuntimeError("jobs cannot be confined here; run this as root")
        meter, began_s = Meter(pool.pids), _busy_s()
        per_s = job.per_s(submit, count)
        cpu_s = {name: cost["cpu_s"] for name, cost in meter.read().items()}
        cpu_s["shepherds, jobs and the rest"] = _busy_s() - began_s - sum(cpu_s.values())
        return {
            "isolation": isolation,
            "per_s": per_s,
            "cpu_ms": {name: round(1000 * used_s / count, 2) for name, used_s in cpu_s.items()},
            "apart_per_s": job.per_s(submit_apart, count // 16),
            "call_ms": job.start_ms(submit, 15),
            "run_ms": job.start_ms(lambda: type_in("run"), 7),
            "submit_ms": job.start_ms(lambda: type_in("submit"), 7),
            "warm_per_s": [job.per_s(submit, count) for _ in range(_ARRAYS_TO_WARM + 1)][-1],
            **_shepherds_memory(client, pool),
        }


def _busy_s() -> float:
    """The CPU time of the whole machine."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system + times.irq + times.softirq)


def _descendants_named(name: str, parent: psutil.Process) -> list[psutil.Process]:
    found = []
    for process in parent.children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # idle shepherds end
            if process.name() == name:
                found.append(process)
    return found


def _shepherds_memory(client: Client, pool: BenchPool) -> Figures:
    """A shepherd shares pages with its launcher, so more are its own once that is gone."""
    job = client.submit(["sleep", "60"], gpu=1, output=os.devnull)
    reporter = psutil.Process(pool.pids["reporter"])
    while not (found := _descendants_named("sleep", reporter)):
        pool.check()
        time.sleep(0.1)
    shepherd = found[0].parent()
    launcher = shepherd.parent()
    waiting = shepherd.memory_full_info().uss
    pool.kill("reporter")
    psutil.wait_procs([launcher], timeout=5)
    alone = shepherd.memory_full_info().uss
    with _finding_the_driver():
        pool.launch(_REPORTER)  # to clear away the job and its cgroup
    job.cancel()
    job.wait(60)
    return {"shepherd_mib": round(waiting / _MIB, 2), "lone_shepherd_mib": round(alone / _MIB, 2)}
