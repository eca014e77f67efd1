"""Memory and disk while leases come and go without end. Prints a line for each stretch.

python -m benchmarks.speed.churn --leases 2000000
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.speed.pools import uniform
from slotbus.bench import phases
from slotbus.bench.costs import Meter
from slotbus.bench.pool import bench_pool
from slotbus.bench.run import Brokers, local_brokers, run_until_signalled
from slotbus.bench.session import Session
from slotbus.messages import topics

_STRETCHES = 10
_SERVICES = ("allocator", "table")
_KEPT_BY = {
    "ledger and snapshots": (topics.LEDGER, topics.SNAPSHOTS),
    "compacted": (topics.SLOT_TABLE, topics.ASSIGNMENTS, topics.TABLE_CHANGELOG),
    "kept for a time": (topics.REQUESTS, topics.MATCHES, topics.HEARTBEATS),
}
# Kafka looks for trimmed segments to delete only every five minutes by default.
_PROMPT = {"log.retention.check.interval.ms": 5000, "log.initial.task.delay.ms": 5000}


def disk_mib(folder: Path, names: tuple[str, ...]) -> int:
    total = 0
    for segment in (path for name in names for path in folder.glob(f"**/*.{name}-*/*.log")):
        try:
            total += segment.stat().st_size
        except FileNotFoundError:
            continue
    return total >> 20


async def churn(brokers: Brokers, nodes: int, leases: int, history: str) -> None:
    async with bench_pool(*brokers) as pool:
        session = await Session.start(pool, uniform(brokers, nodes), ["--history", history])
        driver = session.driver
        await driver.hold(session.bodies, session.workload.fill // 2)
        print("leases ended", *(f"{name}, MiB" for name in (*_SERVICES, *_KEPT_BY)), sep=" | ")
        for stretch in range(1, _STRETCHES + 1):
            while driver.ended < leases * stretch // _STRETCHES:
                await phases.steady(driver, session.bodies, seconds=2)
                driver.changes.clear()
            costs = Meter(pool.pids).read()
            memory = (costs[name]["memory_mib"] for name in _SERVICES)
            disk = (disk_mib(brokers.folder, names) for names in _KEPT_BY.values())
            print(f"{driver.ended:,}", *memory, *disk, sep=" | ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--leases", type=int, default=2_000_000)
    parser.add_argument(
        "--history", default="32m", help="of the ledger; the default is slow to fill"
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, local_brokers(Path(name), _PROMPT) as local:
        run_until_signalled(churn(local, given.nodes, given.leases, given.history))
