"""Ray's placement groups, in memory only.

Ray runs a process for each node, so all the GPUs are on one. They are a plain counter with no
device ids, and a group asks for nothing else: Ray is fastest that way.
"""

import argparse
import os
import time
from pathlib import Path

from benchmarks.speed.peers import harness

_BUNDLE = {"cards": 1}
_WAIT_S = 60
# Ray slows as groups accumulate. This is the number in its own microbenchmark.
_ALIVE_AT_ONCE = 100


def measure(arguments: argparse.Namespace, folder: Path) -> harness.Figures:
    os.environ.update(
        HOME=str(folder),
        RAY_TMPDIR=str(folder),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # or it looks for a route to a public address
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
    )
    import ray
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # It asks cloud metadata addresses whatever the settings say, and groups do not need it.
    if not hasattr(Node, "start_api_server"):
        raise SystemExit("refusing to run: this Ray's API server cannot be kept from starting")
    Node.start_api_server = lambda *_, **__: None

    cluster = Cluster()
    try:
        cluster.add_node(
            num_cpus=0,
            num_gpus=0,
            resources={"cards": arguments.nodes * harness.GPUS_PER_NODE},
            node_ip_address="127.0.0.1",
            include_dashboard=False,
            object_store_memory=80 << 20,
        )
        ray.init(
            cluster.address,
            _node_ip_address="127.0.0.1",
            log_to_driver=False,
            logging_level="ERROR",
        )
        _remove(_place(_ALIVE_AT_ONCE))  # warms it up
        first = _burst(arguments.burst)
        return {
            "version": ray.__version__,
            "idle": harness.latency(_one_by_one(arguments.seconds)),
            "steady": _steady(arguments.seconds),
            "burst": harness.fastest(first, _burst(arguments.burst)),
            "memory_mib": harness.memory_mib(),
        }
    finally:
        started = harness.children()  # shutdown orphans some
        ray.shutdown()
        harness.kill(started)


def _place(count: int) -> list[object]:
    from ray.util import placement_group

    groups = [placement_group([_BUNDLE]) for _ in range(count)]
    if not all(group.wait(_WAIT_S) for group in groups):
        raise RuntimeError("a group was not placed")
    return groups


def _remove(groups: list[object]) -> None:
    from ray.util import remove_placement_group

    for group in groups:
        remove_placement_group(group)


def _one_by_one(seconds: float) -> list[float]:
    waits, end = [], time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        groups = _place(1)
        waits.append(time.perf_counter() - began)
        _remove(groups)
    return waits


def _steady(seconds: float) -> harness.Figures:
    grants, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        _remove(_place(_ALIVE_AT_ONCE))
        grants += _ALIVE_AT_ONCE
    return harness.rate(grants, time.perf_counter() - began)


def _burst(count: int) -> harness.Figures:
    time.sleep(1)  # the removals finish
    began = time.perf_counter()
    groups = _place(count)
    rate = harness.rate(count, time.perf_counter() - began)
    _remove(groups)
    time.sleep(1)
    return rate


if __name__ == "__main__":
    harness.run_driver(measure)
