"""The core's CPU time for a release and the grant that follows it, by length of the queue.

python benchmarks/queueing.py [NODES]
"""

import gc
import statistics
import sys
import time
from collections import deque

from slotbus.core.applier import Clock
from slotbus.core.pool import Core
from slotbus.messages import Device, Inventory, PoolSettings, Release, Request, limits
from slotbus.resources import ResourceProfile
from slotbus.simulation.virtual_pool import virtual_pool

QUEUES = ((100, 1), (100_000, 1), (100, 100), (100_000, 100), (100_000, 5000))  # requests, shapes
RELEASES = 1000


class Trial:
    """A full pool of 8-GPU nodes. Each release lets one request start, and another joins."""

    def __init__(self, nodes: int, shapes: int) -> None:
        total = ResourceProfile.from_wire({"cpu": 96, "memory": "768g", "gpu": 8})
        cards = [Device(id=f"gpu{index}", index=index) for index in range(8)]
        fleet = {f"node-{n}": Inventory(total=total, devices=cards) for n in range(nodes)}
        self.core: Core = virtual_pool(fleet, PoolSettings())
        self._requests = [_request(1024 + shape) for shape in range(shapes)]
        self._asked = 0
        self._ids: deque[str] = deque()
        for _ in range(8 * nodes):
            self.ask(shape=0)

    def ask(self, shape: int | None = None) -> float:
        self._asked += 1
        self._ids.append(str(self._asked))
        like = self._requests[self._asked % len(self._requests) if shape is None else shape]
        return self._timed(like.model_copy(update={"request_id": self._ids[-1]}))

    def release_oldest(self) -> float:
        lease = self.core.state.leases[self._ids.popleft()]
        return self._timed(Release(request_id=lease.id, token=lease.token))

    def _timed(self, message: Request | Release) -> float:
        began = time.thread_time()
        self.core.on_message(message)
        self.core.settle()
        spent = time.thread_time() - began
        self.core.applier.decisions.clear()
        self.core.applier.answers.clear()
        return spent


def _request(memory_mib: int) -> Request:
    profile = ResourceProfile.from_wire({"cpu": 4, "memory": memory_mib << 20, "gpu": 1})
    return Request(request_id="like", profile=profile, wait_s=limits.MAX_SECONDS)


def main() -> None:
    nodes = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print("waiting  shapes  to queue one (mean us)  release to grant (p50, p99 us)")
    for waiting, shapes in QUEUES:
        trial = Trial(nodes, shapes)
        queued = statistics.fmean([trial.ask() for _ in range(waiting)])
        trial.core.on_time(Clock(30.0, 30.0))  # old enough for a reservation
        gc.collect()
        spent = []
        for _ in range(RELEASES):
            spent.append(trial.release_oldest())
            if len(trial.core.state.queue) != waiting - 1:
                raise SystemExit("a release did not start exactly one request")
            trial.ask()
        p50, p99 = (statistics.quantiles(spent, n=100)[n] * 1e6 for n in (49, 98))
        print(f"{waiting:7}  {shapes:6}  {queued * 1e6:22.0f}  {p50:22.0f} {p99:7.0f}", flush=True)


if __name__ == "__main__":
    main()
