"""One seed: a pool under faults, then in calm, then the audit."""

import random
from collections import Counter
from typing import NamedTuple
from unittest.mock import patch

from slotbus.allocator import drafts
from slotbus.audit import Evidence, Slack, Span, check
from slotbus.core.node_messages import are_attachments_behind, is_assignment_behind
from slotbus.ledger import snapshot
from slotbus.ledger.table_feed import table_event
from slotbus.messages import NodeRow, topics
from slotbus.messages.limits import BATCH_BYTES
from slotbus.resources import ResourceProfile
from tests.simulation.allocators import Seat
from tests.simulation.faults import FAULTS
from tests.simulation.log import Log
from tests.simulation.machines import Machine
from tests.simulation.tables import TableWorker
from tests.simulation.truth import Truth, compare, essence
from tests.simulation.users import Users
from tests.simulation.world import BrokenError, World

STORM_S = 12.0
CLIENTS = 9
# Long enough for every client to run in turn.
_CALM_WITHIN_S = 200.0
_SETTLED_WITHIN_S = 20.0


class Outcome(NamedTuple):
    digest: str
    """Of every record and its time."""
    seconds: float
    seen: Counter


class SimulatedPool:
    def __init__(self, seed, trace=None):
        self.world = world = World(seed, trace)
        self.random: random.Random = world.random
        choice = self.random.choice
        self.log, self.machines, self.committed = Log(world, choice((1, 1, 2))), {}, {}
        self.truth = Truth(world, self.machines)
        self.log.on_ledger = self.truth.on_ledger
        self.most_skew_s = choice((0.3, 0.3, 3, 40))
        for name in ("n1", "n2", "n3")[: choice((2, 2, 3))]:
            self.machines[name] = Machine(self, name, gpus=choice((2, 2, 3)))
        self.table, self.users = TableWorker(self), Users(self)
        snapshot_rate = choice((0, 0.01, 0.03))
        self.seats = [
            Seat(self, f"allocator{n}", snapshot_rate) for n in range(choice((1, 2, 2, 3)))
        ]
        self._faults = 0

    def script(self):
        yield from self._storm()
        self.world.say("world", "is calm")
        yield from self._until(lambda: not self._faults and not self.log.stragglers, "calm", 100)
        yield from self._until(lambda: not self.users.commands_open, "answers to the operator")
        for name in self.machines:
            self.users.begin(self._reopen(name))
        yield from self._until(self._is_idle, "every request to be served and end", _CALM_WITHIN_S)
        yield from self._fill()

    def _storm(self):
        log, random = self.log, self.random
        log.mishap_rate = random.choice((0, 0.02, 0.06, 0.15))
        log.longest_delay_s, log.latency_s = random.choice((0.5, 3, 6)), random.choice((0.02, 0.2))
        settings = {"preemption_grace_s": 1.0, "reserve_after_s": random.choice((1.0, 10.0))}
        settings["queue_order"] = random.choice(("fair", "fair", "greedy", "fifo"))
        self.users.begin(self.users.command("configure", settings=settings))
        for number in range(CLIENTS):
            self.users.begin(self.users.client(f"r{number}", random.uniform(0, STORM_S * 0.75)))
        # A few kinds at a time, since all at once would mostly keep the pool from doing anything.
        kinds = random.sample(FAULTS, random.randint(2, 8))
        for _ in range(random.randint(2, 9)):
            self._faults += 1
            self.world.itself.spawn(self._inject(random.choice(kinds), random.uniform(1, STORM_S)))
        yield STORM_S + random.uniform(0, 4)
        log.mishap_rate, log.latency_s = 0.0, 0.02

    def _inject(self, fault, delay_s):
        yield delay_s
        self.world.say("world", fault.__name__)
        self.truth.seen[fault.__name__] += 1
        yield from fault(self)
        self._faults -= 1

    def _reopen(self, name):
        while (node := self.truth.follower.state.fleet.nodes.get(name)) and node.cordons:
            yield from self.users.command("uncordon", node=name)

    def _is_idle(self):
        state = self.truth.follower.state
        return not (self.users.busy or state.leases or state.vacating or len(state.queue))

    def _fill(self):
        """Nothing has leaked if one lease can take every card."""
        cards = sum(machine.gpus for machine in self.machines.values())
        request = {"type": "request", "request_id": "all", "profile": {"gpu": 1}, "count": cards}
        self.users.begin(self.users.ask(request))
        state = self.truth.follower.state
        yield from self._until(lambda: "all" in state.leases, "a grant of every card")
        yield from self._until(self._table_agrees, "the table to agree with the ledger")
        yield from self._until(self._is_at_rest, "one leader with nothing left to say")
        (leader,) = self._leaders()
        compare("the replayed state", state, essence(leader.state))

    def _leaders(self):
        return [seat.process.replica for seat in self.seats if seat.process.leader]

    def _is_at_rest(self):
        follower, leaders = self.truth.follower, self._leaders()
        ends = {topic: self.log.of(topic)[0].end for topic in (topics.REQUESTS, topics.COMMANDS)}
        is_one = len(leaders) == 1 and leaders[0].state.seq == follower.state.seq
        if not is_one or follower.chain.tip.announced_offsets != ends:
            return False
        fleet = leaders[0].state.fleet
        nodes = fleet.nodes.values()
        return not any(is_assignment_behind(fleet, n) or are_attachments_behind(n) for n in nodes)

    def _table_agrees(self):
        """By the last record of each node, which is all that compaction leaves to a new reader."""
        last = {r.key: r.value for p in self.log.of(topics.SLOT_TABLE) for r in p.records}
        for name, machine in self.machines.items():
            row = table_event(name.encode(), last.get(name.encode()))
            if not isinstance(row, NodeRow) or row.state != "alive" or row.slots:
                return False
            if row.allocated != ResourceProfile.from_wire({"gpu": machine.gpus}):
                return False
        return True

    def _until(self, condition, what, within_s=_SETTLED_WITHIN_S):
        give_up_at = self.world.now + within_s
        while not condition():
            if self.world.now > give_up_at:
                raise BrokenError(f"waited {within_s:g} s in vain for {what}")
            yield 0.35

    def audit(self, *, trimmed):
        spans = {
            topic: [Span(p.start if trimmed else 0, p.end, p.read) for p in self.log.of(topic)]
            for topic in self.log.partition_counts
        }
        skew_s = 2 * self.most_skew_s if self.truth.seen["skew_broker_clock"] else 0
        # The leader reads the broker's clock from acknowledgements that take up to a second.
        slack = Slack(clocks_s=skew_s + 0.6, commit_s=0)
        report = check(Evidence(spans, self.log.ledger.end, self.users.observed, slack))
        if report.violations:
            raise BrokenError(f"the audit found {report.violations[0]}")
        if report.unchecked and not trimmed:
            raise BrokenError(f"the audit could not check {dict(report.unchecked)}")
        self.truth.seen["takeover"] = report.checked["takeovers"]


def run_seed(seed, trace=None):
    """Raises BrokenError, or whatever the pool's own code raised."""
    pool = SimulatedPool(seed, trace)
    # With real sizes, a pool this small would never split a batch or a snapshot.
    size = pool.random.choice((1, 400, BATCH_BYTES, BATCH_BYTES))
    with patch.object(drafts, "BATCH_BYTES", size), patch.object(snapshot, "SLICE_BYTES", size):
        pool.world.run(pool.script())
    if pool.log.ledger.start and seed % 4 == 0:
        pool.audit(trimmed=True)
    pool.audit(trimmed=False)
    return Outcome(pool.log.digest.hexdigest(), pool.world.now, pool.truth.seen + pool.log.mishaps)
