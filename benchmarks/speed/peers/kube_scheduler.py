"""kube-scheduler with its API server and etcd, on nodes that have no kubelet.

GPUs are a counted resource, which is faster than named devices. The burst is a backlog of pods
that are already stored, timed from the first binding, so creating them costs it nothing.
"""

import argparse
import itertools
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.speed.peers import harness
from benchmarks.speed.peers.kube_api import PODS, ControlPlane

_CLIENTS = 16
_RATE_LIMIT = 10_000  # the default is 50 requests a second
_PERCENT_SCORED = 1  # so it stops at its least, 100 nodes; the default would score 420
_ALIVE_AT_ONCE = 100
_WAIT_S = 120
_GPU = "nvidia.com/gpu"


class Cluster:
    def __init__(self, plane: ControlPlane, threads: ThreadPoolExecutor) -> None:
        self._plane, self._threads = plane, threads
        self._names = (f"pod-{number}" for number in itertools.count())
        self._bound: queue.Queue[tuple[str, float]] = queue.Queue()
        threading.Thread(target=plane.watch_bindings, args=[self._bound], daemon=True).start()

    def add_nodes(self, count: int) -> None:
        has = {"cpu": "64", "memory": "256Gi", "pods": "110", _GPU: str(harness.GPUS_PER_NODE)}
        ready = [{"type": "Ready", "status": "True"}]
        status = {"capacity": has, "allocatable": has, "conditions": ready}
        nodes = ({"metadata": {"name": f"node-{n}"}, "status": status} for n in range(count))
        self._each(lambda node: self._plane.call("POST", "/api/v1/nodes", node), nodes)

    def burst(self, count: int) -> harness.Figures:
        """The faster of two: as the scheduler starts, and after it was paused."""
        self._each(self._create, itertools.islice(self._names, count))
        scheduler = self._plane.start_scheduler(_RATE_LIMIT, _PERCENT_SCORED)
        first = self._time_backlog(count)
        scheduler.send_signal(signal.SIGSTOP)
        self._each(self._create, itertools.islice(self._names, count))
        scheduler.send_signal(signal.SIGCONT)
        return harness.fastest(first, self._time_backlog(count))

    def _time_backlog(self, count: int) -> harness.Figures:
        times = [at for _, at in self._bindings(count)]
        time.sleep(2)  # the scheduler's events drain
        return harness.rate(count - 1, times[-1] - times[0])

    def one_by_one(self, seconds: float) -> harness.Figures:
        waits, end = [], time.perf_counter() + seconds
        while (began := time.perf_counter()) < end:
            self._create(next(self._names))
            waits.append(self._bindings(1)[0][1] - began)
        return harness.latency(waits)

    def steady(self, seconds: float) -> harness.Figures:
        grants, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds:
            self._each(self._create, itertools.islice(self._names, _ALIVE_AT_ONCE))
            self._each(self._delete, [name for name, _ in self._bindings(_ALIVE_AT_ONCE)])
            grants += _ALIVE_AT_ONCE
        return harness.rate(grants, time.perf_counter() - began)

    def _create(self, name: str) -> None:
        limits = {"cpu": "4", "memory": "16Gi", _GPU: "1"}
        container = {"name": "job", "image": "none", "resources": {"limits": limits}}
        pod = {"metadata": {"name": name}, "spec": {"containers": [container]}}
        self._plane.call("POST", PODS, pod)

    def _delete(self, name: str) -> None:
        self._plane.call("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")

    def _bindings(self, count: int) -> list[tuple[str, float]]:
        return [self._bound.get(timeout=_WAIT_S) for _ in range(count)]

    def _each(self, call: Callable[..., None], items: Iterable[object]) -> None:
        list(self._threads.map(call, items))


def measure(arguments: argparse.Namespace, folder: Path) -> harness.Figures:
    plane = ControlPlane(arguments.peers / "kube" / "bin", folder)
    plane.start()
    threads = ThreadPoolExecutor(_CLIENTS)
    try:
        cluster = Cluster(plane, threads)
        cluster.add_nodes(arguments.nodes)
        return {
            "version": f"{plane.version('kube-scheduler')} with etcd {plane.version('etcd')}",
            "burst": cluster.burst(arguments.burst),
            "idle": cluster.one_by_one(arguments.seconds),
            "steady": cluster.steady(arguments.seconds),
            "memory_mib": harness.memory_mib(),
        }
    finally:
        threads.shutdown(cancel_futures=True)


if __name__ == "__main__":
    harness.run_driver(measure)
