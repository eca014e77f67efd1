"""With tiny turns every search is suspended, and anything may happen before it goes on."""

import math
import random

import pytest

from benchmarks.turns.leader import TimedLeader
from benchmarks.turns.scenarios import FOR_EVER
from slotbus.core import budget, pool
from slotbus.core.queueing import dispatch
from slotbus.core.state.pool_state import PoolState
from slotbus.messages import Explanation, Inventory, Progress
from slotbus.simulation.virtual_pool import idle_row
from tests.queueing.test_random_histories import LIMITS, random_machine, random_terms
from tests.support import inventory


class SteppedPool:
    """The real leader, which takes a turn only when it is told to."""

    def __init__(self, machines):
        self.state = PoolState()
        self.state.fleet.observe_progress(Progress(partition=0, read_to_ms=2**62))
        self.leader = TimedLeader(self.state, 1000.0)
        self.rows = {}
        self._sent = 0
        for name, machine in machines.items():
            self.report(name, inventory=Inventory.model_validate(machine))

    def report(self, name, **fields):
        self._sent += 1
        row = self.rows.get(name) or idle_row(name, fields["inventory"])
        self.rows[name] = row.model_copy(update=fields | {"version": self._sent})
        self.leader.observe(self.rows[name])

    def remove(self, name):
        del self.rows[name]
        self.leader.observe(name)

    def ask(self, request_id, **fields):
        self.leader.send("request", request_id, **{"ttl_s": FOR_EVER, "wait_s": FOR_EVER} | fields)

    def release(self, request_id):
        lease = self.state.leases.get(request_id)
        self.leader.send("release", request_id, **({"token": lease.token} if lease else {}))

    def command(self, kind, **fields):
        self._sent += 1
        self.leader.send(kind, f"command{self._sent}", **fields)

    def settle(self):
        for _ in range(3):
            self.leader.now += 1.1
            assert self.leader.settle(30_000), "its turns never end"

    def warned(self):
        return [lease.id for lease in self.state.leases.values() if lease.eviction]


def disturb(stepped, chance, step):
    state = stepped.state
    node = chance.choice(list(stepped.rows))
    luck = chance.random()
    if luck < 0.45:
        stepped.ask(f"r{step}", **random_terms(chance))
    elif luck < 0.75 and (live := [*state.leases, *state.queue.ids()]):
        stepped.release(chance.choice(live))
    elif luck < 0.8:
        stepped.command(chance.choice(["cordon", "uncordon", "uncordon"]), node=node)
    elif luck < 0.86:
        name = chance.choice([node, f"new{step}"])
        stepped.report(name, inventory=Inventory.model_validate(random_machine(chance, name)))
    elif luck < 0.88 and len(stepped.rows) > 2:
        stepped.remove(node)
    elif luck < 0.91:
        limit = {"gpu": chance.choice([0, 3, 8])}
        stepped.command("quota", tenant=chance.choice(list(LIMITS)), limit=limit, borrow=luck < 0.9)
    elif luck < 0.93:
        order = chance.choice(["fair", "fifo", "greedy"])
        stepped.command("configure", settings={"queue_order": order})
    else:
        stepped.leader.now += chance.choice([1, 8, 40])


@pytest.mark.parametrize("seed", range(20))
def test_once_it_is_settled_nothing_waits_that_could_start(monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(budget, "TURN", chance.choice([50, 300, 1500]))
    monkeypatch.setattr(pool, "_MOST_CREDIT", chance.choice([200, 2000]))
    monkeypatch.setattr(dispatch, "_PATIENCE", chance.choice([300, 1000, 100_000]))
    monkeypatch.setattr(dispatch, "_SHORT_SEARCH", chance.choice([30, 100]))
    names = [f"n{n}" for n in range(chance.choice([3, 5, 15]))]
    stepped = SteppedPool({name: random_machine(chance, name) for name in names})
    core = stepped.leader.leader.core
    for step in range(120):
        disturb(stepped, chance, step)
        for _ in range(chance.choice([0, 1, 1, 3, 20])):
            stepped.leader.turn()
        if step % 12 == 11:
            stepped.settle()
            core.budget.limit = math.inf
            for waiting in stepped.state.queue:
                why = core.scheduler.explain(waiting.terms, core.applier.clock.wall, waiting.id)
                assert waiting.terms.wait_s and isinstance(why, Explanation), waiting


def test_a_change_to_greedy_ends_the_wait_for_a_reservation():
    stepped = SteppedPool({"n": inventory(gpu=1)})
    stepped.command("quota", tenant="t", limit={"gpu": 0}, borrow=True)
    stepped.ask("held", profile={"gpu": 1})
    stepped.ask("borrower", profile={"gpu": 1}, tenant="t")
    stepped.settle()

    stepped.command("configure", settings={"queue_order": "greedy"})
    stepped.leader.now += 60

    stepped.settle()


@pytest.mark.parametrize("meanwhile", ["nothing", "a node goes", "its quota is lowered"])
def test_nobody_is_evicted_for_a_gang_that_lost_its_chance_during_the_search(meanwhile):
    stepped = SteppedPool({f"n{n}": inventory(f"n{n}", gpu=8) for n in range(32)})
    for number in range(256):
        stepped.ask(f"low{number}", profile={"gpu": 1}, preemptible=True)
    stepped.settle()
    stepped.ask("gang", profile={"gpu": 8}, count=32, priority=1, tenant="t")
    for _ in range(2):
        stepped.leader.turn()
    assert not stepped.warned()

    if meanwhile == "a node goes":
        stepped.remove("n0")
    elif meanwhile == "its quota is lowered":
        stepped.command("quota", tenant="t", limit={"gpu": 8})
    stepped.settle()

    assert len(stepped.warned()) == (256 if meanwhile == "nothing" else 0)


def test_a_request_whose_searches_are_long_keeps_its_priority():
    def mixed(name):
        machine = inventory(name, gpu=8, model="T4")
        machine["devices"][0]["model"] = "A100"
        return machine

    stepped = SteppedPool({f"n{n}": mixed(f"n{n}") for n in range(800)})
    an_a100 = {"profile": {"gpu": 1}, "constraints": ["gpu.model=A100"]}
    stepped.ask("held", **an_a100, count=799)
    stepped.settle()
    stepped.ask("last", **an_a100)
    stepped.settle()
    stepped.ask("high", **an_a100, priority=9)
    stepped.ask("low", **an_a100, node=stepped.state.leases["last"].slots[0].node)
    stepped.settle()

    stepped.release("last")
    stepped.settle()

    assert "high" in stepped.state.leases
