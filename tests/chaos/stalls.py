"""Sends costly bursts to 1,000 nodes and three allocators, each with a bystander's request behind.

It gives how long the bystander waited for its answer, and how often the lead changed hands.
"""

import json
import random
import sys
import time

from tests.chaos.cluster import leader_among
from tests.support import Pool, wait_for
from tests.support.brokers import own_broker

NODES = 1000
TENANTS = 1000
FOR_LONG = 3600
ON_A100 = ["gpu.model=A100"]


def request(request_id, profile, **fields):
    head = {"v": 1, "type": "request", "request_id": request_id, "profile": profile}
    return head | {"ttl_s": FOR_LONG, "wait_s": FOR_LONG} | fields


class LoadedPool:
    """Every A100 is held by a preemptible lease, and one T4 is idle."""

    def __init__(self, pool):
        self.wire = pool.wire
        self.figures = {}
        self.allocators = [pool.start_core()[1]]
        self.allocators += [pool.start("allocator").wait_ready() for _ in range(2)]
        chance = random.Random(0)
        rows = [f"n{n},96000,{786432 - chance.randrange(1024)},8,A100" for n in range(NODES)]
        nodes = pool.dir / "nodes.csv"
        nodes.write_text(
            "\n".join(["sn,cpu_milli,memory_mib,gpu,model", *rows, "t4,8000,8192,1,T4"])
        )
        pool.start("fleet", nodes).wait_ready()
        self._wait_for_nodes()

    def takeovers(self):
        return sum(allocator.log().count("event=leading") for allocator in self.allocators)

    def burst(self, name, messages, topic="requests"):
        before = self.takeovers()
        self.wire.send_many(messages, topic)
        began = time.monotonic()
        answer = self.wire.request({"cpu": 0.01}, ttl_s=FOR_LONG)
        answered_s = time.monotonic() - began
        self.wire.wait_answer(answer["request_id"], "granted")
        self.figures[name] = {
            "answered_s": round(answered_s, 2),
            "granted_s": round(time.monotonic() - began, 2),
            "takeovers": self.takeovers() - before,
        }

    def load(self, messages):
        """Set-up, which is not timed."""
        self.wire.send_many(messages)
        self.wire.ask(messages[-1], timeout=180)

    def _wait_for_nodes(self):
        def count():
            return sum(self.wire.request({"gpu": 64}, dry_run=True)["nodes"].values())

        wait_for(lambda: count() == NODES + 1, "every node", interval=0.5)
        self.wire.wait_answer(self.wire.request({"cpu": 1})["request_id"], "granted")


def send_bursts(loaded):
    wire = loaded.wire
    packed = {"count": 50, "pack_by": "node"}
    shares = [request(f"share{n}", {"gpu": "0.15", "memory": n + 1}, **packed) for n in range(250)]
    loaded.burst("250 gangs of 50 shares on one node", shares)
    cordons = [
        {"v": 1, "type": "cordon", "request_id": f"c{n}", "node": f"n{n}"} for n in range(50)
    ]
    uncordons = [cordon | {"type": "uncordon"} for cordon in cordons]
    loaded.burst("50 cordons while those wait", cordons + uncordons, "commands")

    low = {"preemptible": True, "constraints": ON_A100}
    held = [f"low{n}" for n in range(8 * NODES)]
    loaded.load(
        [request(name, {"gpu": 1}, tenant=f"t{n % TENANTS}", **low) for n, name in enumerate(held)]
    )
    wire.wait_answer(held[-1], "granted")
    high = {"priority": 1, "constraints": ON_A100}
    loaded.burst(
        "250 preempting requests", [request(f"high{n}", {"gpu": 1}, **high) for n in range(250)]
    )
    gangs = [request(f"gang{n}", {"gpu": 8}, count=2, **high) for n in range(5)]
    loaded.burst("five preempting gangs", gangs)
    largest = [request(f"largest{n}", {"gpu": 1}, count=1024, **high) for n in range(3)]
    loaded.burst("three preempting gangs of 1,024", largest)

    quota = {"v": 1, "type": "quota", "limit": {"gpu": 8}}
    wire.send_many(
        [quota | {"request_id": f"q{n}", "tenant": f"t{n}"} for n in range(TENANTS)], "commands"
    )
    waiting = [
        request(f"w{n}", {"gpu": 1, "memory": 1 + n}, tenant=f"t{n % TENANTS}", constraints=ON_A100)
        for n in range(20_000)
    ]
    loaded.load(waiting)
    grants = [wire.wait_answer(name, "granted") for name in held[:250]]
    releases = [{key: grant[key] for key in ("v", "request_id", "token")} for grant in grants]
    releases = [release | {"type": "release"} for release in releases]
    loaded.burst("250 releases while 1,000 tenants wait", releases)

    before = loaded.takeovers()
    leader_among(loaded.allocators).terminate()
    wait_for(lambda: loaded.takeovers() > before, "a standby to lead")
    loaded.burst("a takeover with 20,000 shapes waiting", [])


def measure(pool):
    loaded = LoadedPool(pool)
    send_bursts(loaded)
    # The first leader, and the one that followed it when it was stopped.
    return {"bursts": loaded.figures, "leaders deposed": loaded.takeovers() - 2}


if __name__ == "__main__":
    with own_broker() as broker, Pool(broker.address) as own_pool:
        figures = measure(own_pool)
    print(json.dumps(figures, indent=2))
    is_slow = any(burst["answered_s"] > 1 for burst in figures["bursts"].values())
    sys.exit(is_slow or figures["leaders deposed"] > 0)
