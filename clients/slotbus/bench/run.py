"""Runs every workload of `slotbus bench`, and leaves no service or topic behind."""

import asyncio
import contextlib
import gc
import os
import signal
import tempfile
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import uvloop

from slotbus.bench.pool import bench_pool
from slotbus.bench.session import Figures, Session
from slotbus.bench.workload import Workload, read_workload, write_uniform_nodes
from slotbus.bus import BusSettings
from slotbus.launch.demo import shut_out_own_settings
from slotbus.local_kafka import LocalKafka, single_broker
from slotbus.runtime.logs import configure_logging
from slotbus.runtime.service import first_cause

T = TypeVar("T")


class BenchPlan(NamedTuple):
    seconds: float = 5
    warm_up_s: float = 20
    rounds: int = 3
    rate: float = 1000


class Brokers(NamedTuple):
    settings: BusSettings
    folder: Path  # temporary, for logs and node lists
    pid: int | None = None  # of a broker that is ours


def run_bench(
    plan: BenchPlan,
    kafka: BusSettings | None,
    nodes: Path | int,
    requests: Path | None,
    say: Callable[[str], None],
) -> Figures:
    with tempfile.TemporaryDirectory(prefix="slotbus-bench-") as name:
        folder = Path(name)
        if isinstance(nodes, int):
            nodes = write_uniform_nodes(folder / "nodes.csv", nodes)
        workload = read_workload(nodes, requests)
        say(f"Starting {'' if kafka else 'Kafka, '}the services and {len(workload.nodes):,} nodes")
        given = contextlib.nullcontext(Brokers(kafka, folder)) if kafka else None
        with given or local_brokers(folder) as brokers:
            return run_until_signalled(_on_new_pool(plan, brokers, workload, say))


@contextlib.contextmanager
def local_brokers(folder: Path, properties: dict[str, object] | None = None) -> Iterator[Brokers]:
    shut_out_own_settings(folder)
    with LocalKafka(single_broker(folder / "kafka", properties=properties or {})) as broker:
        yield Brokers(
            BusSettings(kafka=broker.address),
            folder,
            broker.process.pid if broker.process else None,
        )


def run_until_signalled(main: Coroutine[Any, Any, T]) -> T:
    """A signal cancels it once, so that it stops its services and deletes its topics."""

    async def guarded() -> T:
        task = asyncio.ensure_future(main)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(
                    number, lambda: task.cancelling() or task.cancel()
                )
        return await task

    configure_logging("bench", libraries=False, default_level="warning")
    # A pause of the client's would be booked as the pool's latency.
    gc.set_threshold(100_000, 50, 1000)
    try:
        return uvloop.run(guarded())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except ExceptionGroup as group:
        raise first_cause(group) from None


async def measure(session: Session, plan: BenchPlan, say: Callable[[str], None]) -> Figures:
    workload = session.workload
    figures: Figures = {
        "nodes": len(workload.nodes),
        "gpus": workload.gpus,
        "cores": os.cpu_count(),
    }
    say("Warming up")
    await session.warm_up(plan.warm_up_s, plan.rate)
    say("Measuring idle latency")
    figures["idle"] = await session.idle(plan.seconds)
    say(f"Measuring latency at {plan.rate:,g} requests a second")
    figures["paced"] = await session.paced(plan.rate, plan.seconds)
    say("Measuring steady grant and release")
    figures["steady"] = await session.steady(plan.seconds)
    say(f"Measuring bursts of {workload.fill:,} requests")
    figures["burst"] = await session.burst(plan.rounds)
    return figures


async def _on_new_pool(
    plan: BenchPlan, brokers: Brokers, workload: Workload, say: Callable[[str], None]
) -> Figures:
    async with bench_pool(*brokers) as pool:
        return await measure(await Session.start(pool, workload), plan, say)
