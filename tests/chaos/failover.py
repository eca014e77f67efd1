"""Measures how soon grants resume without the leader, and how long a dead node still gets them."""

import argparse
import functools
import json
import math
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.chaos.cluster import leader_among
from tests.support import Pool, wait_for
from tests.support.brokers import own_broker

_REPORTERS = 10
_NAMES_A_LEASE = ("request_id", "token")
_REFUSED_FOR_S = 3
_GIVE_UP_S = 60


def summary(seconds):
    ordered = sorted(seconds)
    p95 = ordered[math.ceil(0.95 * len(ordered)) - 1]
    figures = {"median": statistics.median(ordered), "p95": p95, "max": ordered[-1]}
    return {"trials": len(ordered)} | {name: round(value, 2) for name, value in figures.items()}


def time_takeover(pool, allocators, *, kill):
    """From the signal to the grant of a request that is sent right after it."""
    leader = wait_for(lambda: leader_among(allocators), "a leader")
    readies = leader.log().count("event=ready")
    time.sleep(random.uniform(0.5, 1.0))
    began = time.monotonic()
    leader.kill() if kill else leader.pause()
    grant = pool.wire.request({"gpu": 1})
    seconds = time.monotonic() - began
    assert grant["type"] == "granted", grant
    pool.wire.release(grant)
    leader.restart() if kill else leader.resume()
    wait_for(lambda: leader.log().count("event=ready") > readies, "it to stand by again")
    return seconds


def time_dead_node(pool, node, reporter):
    """From SIGKILL of its reporter, at any point between two heartbeats, to its last grant."""

    def gets_a_grant():
        answer = pool.wire.request({"cpu": 1}, node=node, wait_s=0)
        if is_granted := answer["type"] == "granted":
            pool.wire.send({"v": 1, "type": "release"} | {k: answer[k] for k in _NAMES_A_LEASE})
        return is_granted

    assert gets_a_grant(), f"{node} is refused even while it lives"
    time.sleep(random.uniform(0, 2.5))
    began = last = time.monotonic()
    reporter.kill()
    while time.monotonic() - last < _REFUSED_FOR_S and time.monotonic() - began < _GIVE_UP_S:
        if gets_a_grant():
            last = time.monotonic()
        time.sleep(0.1)
    return last - began


def measure(pool, trials):
    allocators = [pool.start_core()[1], pool.start("allocator").wait_ready()]
    pool.add_node("n1", gpu=8)
    figures = {"load before": round(os.getloadavg()[0], 1)}
    for name, kill in (("after SIGKILL", True), ("after SIGSTOP", False)):
        figures[name] = summary([time_takeover(pool, allocators, kill=kill) for _ in range(trials)])
    options = ("cpus:8;mem:8192", "--isolation", "environment")
    names = [f"r{n}" for n in range(min(trials, _REPORTERS))]
    reporters = [pool.start_reporter(name, *options) for name in names]
    with ThreadPoolExecutor(len(names)) as threads:
        seconds = list(threads.map(functools.partial(time_dead_node, pool), names, reporters))
    return figures | {"dead node": summary(seconds), "load after": round(os.getloadavg()[0], 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.failover", description=__doc__)
    parser.add_argument("--trials", type=int, default=20, choices=range(1, 1001), metavar="N")
    count = parser.parse_args().trials
    with own_broker() as broker, Pool(broker.address) as own_pool:
        print(json.dumps(measure(own_pool, count), indent=2))
