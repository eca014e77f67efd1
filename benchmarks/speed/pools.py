"""The floor and Slotbus's own rows, each on a new pool of one broker."""

import asyncio
import contextlib
import itertools
import os
import random
import sys
import time
import zipfile
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from unittest import mock

from slotbus.bench import phases
from slotbus.bench.costs import Meter
from slotbus.bench.driver import Driver
from slotbus.bench.pool import BenchPool, bench_pool
from slotbus.bench.run import BenchPlan, Brokers, measure
from slotbus.bench.session import Figures, Session
from slotbus.bench.workload import ONE_GPU, Workload, read_workload, write_uniform_nodes
from slotbus.messages.limits import REMEMBERED_IDS
from slotbus.runtime.tether import TetheredProcess

Keep = Callable[[str, Figures], None]

_HALF_A_GPU = {"profile": ONE_GPU["profile"] | {"gpu": "0.5"}}
_LEASES_PER_NODE = 10
_TENANTS = 20
_WAIT_S = 86_400


def say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def uniform(brokers: Brokers, nodes: int) -> Workload:
    return read_workload(write_uniform_nodes(brokers.folder / f"nodes-{nodes}.csv", nodes))


async def floor(brokers: Brokers, plan: BenchPlan, count: int) -> Figures:
    """The same client, topics and measurements as for Slotbus."""
    async with bench_pool(*brokers) as pool:
        with _helper("floor", pool, pool.bus.settings.kafka, pool.bus.settings.prefix):
            driver, bodies = Driver(pool.bus, pool.check), itertools.repeat(ONE_GPU)
            await driver.hold(bodies, count // 2)
            await phases.idle(driver, bodies, plan.warm_up_s)
            figures = {
                "idle": phases.latency_of(await phases.idle(driver, bodies, plan.seconds)),
                "paced": phases.latency_of(
                    await phases.paced(driver, bodies, plan.rate, plan.seconds)
                ),
                "steady": await phases.steady(driver, bodies, plan.seconds / 2),
            }
            bursts = [await phases.burst(driver, bodies, count) for _ in range(plan.rounds)]
            return figures | {"burst": sorted(bursts, key=lambda b: b["per_s"])[len(bursts) // 2]}


async def mixed(brokers: Brokers, plan: BenchPlan, openb: Path) -> Figures:
    async with _session(brokers, _mix(openb)) as session:
        return await measure(session, plan, say)


async def compiled(
    brokers: Brokers, plan: BenchPlan, nodes: int, openb: Path, wheel: Path
) -> Figures:
    """Both bursts again, with the services of `make compiled`."""
    zipfile.ZipFile(wheel).extractall(unpacked := brokers.folder / "compiled")
    if not any(unpacked.rglob("*.so")):
        raise RuntimeError(f"{wheel} is not a compiled wheel")
    figures = {}
    with mock.patch.dict(os.environ, PYTHONPATH=str(unpacked)):
        for name, workload in (("standard", uniform(brokers, nodes)), ("mixed", _mix(openb))):
            async with _session(brokers, workload) as session:
                await session.warm_up(plan.warm_up_s, plan.rate)
                figures[name] = await session.burst(plan.rounds)
    return figures


def _mix(openb: Path) -> Workload:
    lists = openb / "openb_node_list_gpu_node.csv", openb / "openb_pod_list_default.csv"
    return read_workload(*lists)


async def small(brokers: Brokers, plan: BenchPlan, nodes: int) -> Figures:
    """Also an idle reporter of 8 logical GPUs, whose CPU time does not depend on the load."""
    async with _session(brokers, uniform(brokers, nodes)) as session:
        state = ["--state-dir", str(brokers.folder / "reporter"), "--isolation", "environment"]
        has = ["--node", "idle", "--driver", "logical", "--resources", "cpus:1;mem:1024;gpus:8"]
        await session.pool.start({"reporter": [*state, *has]})
        meter = Meter({"reporter": session.pool.pids["reporter"]})
        return await measure(session, plan, say) | meter.read()


async def standard(
    brokers: Brokers, plan: BenchPlan, nodes: int, queues: list[int], keep: Keep
) -> Figures:
    async with _session(brokers, uniform(brokers, nodes)) as session:
        figures, driver = await measure(session, plan, say), session.driver
        keep("standard", figures)
        bodies = _waiting_bodies()
        figures["handover"] = []
        for before, waiting in itertools.pairwise([0, *queues]):
            say(f"Measuring release to next grant with {waiting:,} waiting")
            await driver.exchange(driver.requests(bodies, waiting - before, _WAIT_S))
            waits = await phases.handover(driver, bodies, plan.seconds / 2, _WAIT_S)
            figures["handover"].append({"waiting": waiting} | phases.latency_of(waits))
        return figures


async def large(brokers: Brokers, plan: BenchPlan, nodes: int, keep: Keep) -> Figures:
    async with _session(brokers, uniform(brokers, nodes)) as session:
        figures, driver = await measure(session, plan, say), session.driver
        keep("large", figures)
        leases, halves = _LEASES_PER_NODE * nodes, itertools.repeat(_HALF_A_GPU)
        say(f"Holding {leases:,} leases")
        await driver.hold(session.bodies, 2 * session.workload.gpus - leases)
        await driver.hold(halves, leases)
        while (missing := min(REMEMBERED_IDS, leases) - driver.ended - driver.rejected) > 0:
            await driver.exchange(driver.requests(halves, missing))  # rejected: the pool is full
        await driver.hold(halves, leases - 1)
        figures["full"] = {"leases": leases, "peak_mib": _peak_mib(session.pool.pids["allocator"])}
        say("Killing the allocator and starting it again")
        return figures | {"cold_start": await _cold_start(session, halves)}


async def busy(brokers: Brokers, plan: BenchPlan, nodes: int) -> Figures:
    """The table's hardest steady load: every heartbeat differs, and leases come and go."""
    workload = uniform(brokers, nodes)
    async with bench_pool(*brokers) as pool:
        await pool.start({"table": (), "allocator": ()})
        with _helper("busy_fleet", pool, str(workload.node_list)):
            session = await Session.join(pool, workload)
            return await session.paced(plan.rate, plan.seconds)


async def _cold_start(session: Session, bodies: phases.Bodies) -> Figures:
    """From starting the process to the first grant, with no standby."""
    pool, driver = session.pool, session.driver
    await asyncio.to_thread(pool.kill, "allocator")
    began = time.perf_counter()
    pool.launch({"allocator": ()})
    granted = driver.granted
    await driver.send(driver.requests(bodies, 1, _WAIT_S))
    while driver.granted == granted:
        await driver.read()
    seconds = round(time.perf_counter() - began, 2)
    return {"seconds": seconds, "peak_mib": _peak_mib(pool.pids["allocator"])}


def _peak_mib(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def _waiting_bodies() -> phases.Bodies:
    """96 shapes from each tenant. Any of them fits wherever a GPU comes free."""
    bodies = [
        {"profile": {"gpu": 1, "cpu": cpu, "memory": f"{gib}g"}, "tenant": f"team-{tenant}"}
        for cpu, gib, tenant in itertools.product(range(1, 9), range(2, 26, 2), range(_TENANTS))
    ]
    random.Random(0).shuffle(bodies)
    return itertools.cycle(bodies)


@contextlib.asynccontextmanager
async def _session(brokers: Brokers, workload: Workload) -> AsyncIterator[Session]:
    say(f"Starting a pool of {len(workload.nodes):,} nodes")
    async with bench_pool(*brokers) as pool:
        yield await Session.start(pool, workload)


@contextlib.contextmanager
def _helper(module: str, pool: BenchPool, *arguments: str) -> Iterator[None]:
    settings = pool.bus.settings
    env = os.environ | {"SLOTBUS_KAFKA": settings.kafka, "SLOTBUS_PREFIX": settings.prefix}
    command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
    process = TetheredProcess(command, env=env)
    try:
        yield
    finally:
        process.kill()
