"""One seed: a pool runs under faults, must recover once they stop, and is then audited."""

import contextlib
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from slotbus.allocator import drafts
from slotbus.allocator.node_messages import are_attachments_behind, is_assignment_behind
from slotbus.audit import Evidence, Slack, Span, check
from slotbus.core import budget
from slotbus.core import faults as core_faults
from slotbus.core import pool as core_pool
from slotbus.core.jobs import controller
from slotbus.core.placement import placer
from slotbus.ledger import snapshot
from slotbus.ledger.table_feed import table_event
from slotbus.messages import NodeRow, topics
from slotbus.messages.limits import BATCH_BYTES
from slotbus.reporter import offer_desk, slots
from slotbus.resources import ResourceProfile
from slotbus.sealing import keys as sealing_keys
from slotbus.table import partition as table_partition
from tests.simulation import enforcement
from tests.simulation.allocators import AllocatorHost
from tests.simulation.bugs import Bugs
from tests.simulation.faults import FAULTS, JOB_FAULTS
from tests.simulation.log import SimulatedLog
from tests.simulation.machines import Hardware, SimulatedMachine
from tests.simulation.policies import Policies
from tests.simulation.submitters import Submitters
from tests.simulation.tables import SimulatedTable
from tests.simulation.truth import Truth, compare, ledger_view
from tests.simulation.users import Users
from tests.simulation.world import BrokenError, World

STORM_S = 12.0
CLIENTS = 9
SUBMITTERS = 4
"""In a seed with jobs, they take the place of as many clients."""
# Long enough for every client to run in turn.
_CALM_WITHIN_S = 200.0
_SETTLED_WITHIN_S = 20.0
_LONGEST_JOB_S = 15.0
_QUARANTINE_S = 5.0
_BEYOND_THE_AUDIT = (
    "requests that met a bug",
    "attempts that were lost",
    "seals, and what a job's processes did",
)
_AWAIT_MOVE_S = 60.0
_POLICIES_S = 1.5 * STORM_S
_SLOWDOWNS = (1, 50, 200)
_BUDGETS = (
    (budget, "TURN"),
    (core_pool, "_MOST_CREDIT"),
    (core_pool, "_CREDIT_PER_INPUT"),
    (core_pool, "_MOST_WORK_AT_ONCE"),
)


class SeedResult(NamedTuple):
    digest: str
    """Of every record and its time."""
    seconds: float
    seen: Counter


class SimulatedPool:
    def __init__(self, seed, trace, faults, patches, has_jobs, is_enforced, has_policies):
        self.has_jobs = has_jobs
        self.is_enforced = is_enforced
        self.world = World(seed, trace)
        self.random = self.world.random
        choice = self.random.choice
        self.log = SimulatedLog(self.world, choice((1, 1, 2)))
        self.committed = {}  # the table's offsets
        self.bookings = enforcement.Bookings(self, seed)
        self.policies = Policies(self, seed) if has_policies else None
        self.truth = Truth(self)
        self.log.observers[topics.LEDGER] = self.truth.on_ledger
        self.log.observers[topics.REQUESTS] = self.truth.lapses.on_request
        self.bugs = Bugs(patches, self.truth.seen)
        self._scale_down(patches)
        patches.enter_context(patch.object(offer_desk, "rendezvous_port", lambda: 29500))
        nonces = SimpleNamespace(token_bytes=self.random.randbytes)
        patches.enter_context(patch.object(sealing_keys, "secrets", nonces))
        self.most_skew_s = choice((0.3, 0.3, 3, 40))
        self.machines = [
            SimulatedMachine(self, f"n{number}", hardware)
            for number, hardware in enumerate(self._choose_hardware(), start=1)
        ]
        for machine in self.machines:
            machine.start_reporter()
        self.table = SimulatedTable(self)
        self.users = Users(self)
        self.submitters = Submitters(self)
        snapshot_rate = choice((0, 0.01, 0.03))
        self.hosts = [
            AllocatorHost(self, f"allocator{n}", snapshot_rate) for n in range(choice((1, 2, 2, 3)))
        ]
        self._kinds = faults
        self._faults = 0  # that have yet to end

    def machine_called(self, name):
        """The one that has or had this name. A clone runs no jobs, so it is left out."""
        return next(machine for machine in self.machines if name in machine.names)

    def _scale_down(self, patches):
        """With the real limits, a pool this small would never reach one."""
        size = self.random.choice((1, 400, BATCH_BYTES, BATCH_BYTES))
        limits = [
            (drafts, "BATCH_BYTES", size),
            (snapshot, "SLICE_BYTES", size),
            (core_faults, "_QUARANTINE_S", _QUARANTINE_S),
            (controller, "WINDOW", 2),
            (slots, "_AWAIT_MOVE_S", _AWAIT_MOVE_S),
            (table_partition, "USAGE_INTERVAL_MS", 1000),
        ]
        # A slower allocator with smaller budgets is like a real one in a far larger pool.
        slowdown = self.random.choice(_SLOWDOWNS)
        self.work_s = slowdown * 1e-6  # for one unit of work
        limits += [(owner, name, getattr(owner, name) / slowdown) for owner, name in _BUDGETS]
        limits.append((placer, "_LEARNING", placer._LEARNING // slowdown))  # most of a turn
        for owner, name, value in limits:
            patches.enter_context(patch.object(owner, name, value))

    def _choose_hardware(self):
        """Two machines that together can serve any request, and perhaps an odd third."""
        choice = self.random.choice
        sizes = [(choice((2, 2, 3)), choice((6, 8, 12))) for _ in range(2)]
        sizes += choice(([], [], [(1, 3)], [(4, 4)]))
        kinds = ("hardware", "hardware", "positions", "none")
        return [Hardware(*size, choice(("T4", "A10")), choice(kinds)) for size in sizes]

    def script(self):
        yield from self._storm()
        self.world.say("world", "is calm")
        yield from self._until(lambda: not self._faults and not self.log.late_writes, "calm", 100)
        yield from self._until(lambda: not self.users.commands_open, "answers to the operator")
        self.users.spawn(self._lift_cordons())
        self.users.spawn(self._forget_doubtful_nodes())
        yield from self._until(self._is_idle, "every request to be served and end", _CALM_WITHIN_S)
        yield from self._until(self._are_old_names_silent, "old names to fall silent")
        yield from self._until(self._are_clones_gone, "each name to be its own machine's again")
        yield from self._until(self._are_books_empty, "reporters to drop slots", 2 * _AWAIT_MOVE_S)
        yield from self._fill()

    def _storm(self):
        log = self.log
        random = self.random
        log.write_fault_rate = random.choice((0, 0.02, 0.06, 0.15))
        log.longest_delay_s = random.choice((0.5, 3, 6))
        log.latency_s = random.choice((0.02, 0.2))
        settings = {"preemption_grace_s": 1.0, "reserve_after_s": random.choice((1.0, 10.0))}
        settings["queue_order"] = random.choice(("fair", "fair", "greedy", "fifo"))
        settings |= enforcement.SETTINGS if self.is_enforced else {}
        self.users.begin(self.users.command("configure", settings=settings))
        if self.policies:
            self.users.begin(self.policies.change_for(_POLICIES_S))
        for number in range(CLIENTS):
            is_job = self.has_jobs and number < SUBMITTERS
            user = self.submitters.submit if is_job else self.users.client
            self.users.begin(user(f"r{number}", random.uniform(0, STORM_S * 0.75)))
        # A few kinds at a time, since all at once would mostly keep the pool from doing anything.
        kinds = self._kinds or random.sample(FAULTS, random.randint(2, 8))
        if self.has_jobs and not self._kinds:
            kinds += random.sample(JOB_FAULTS, 2)
        for _ in range(random.randint(2, 9)):
            self._faults += 1
            self.world.itself.spawn(self._inject(random.choice(kinds), random.uniform(1, STORM_S)))
        yield STORM_S + random.uniform(0, 4)
        log.write_fault_rate = 0.0
        log.latency_s = 0.02

    def _inject(self, fault, delay_s):
        yield delay_s
        self.world.say("world", fault.__name__)
        self.truth.seen[fault.__name__] += 1
        yield from fault(self)
        self._faults -= 1

    def _lift_cordons(self):
        while True:
            for name, node in list(self.truth.follower.state.fleet.nodes.items()):
                if node.cordons:
                    yield from self.users.command("uncordon", node=name)
            yield 1.0

    def _forget_doubtful_nodes(self):
        """The pool keeps what it cannot prove empty. Only those names get an operator's help."""
        names = sorted(name for machine in self.machines for name in machine.doubtful_names)
        nodes = self.truth.follower.state.fleet.nodes
        before = {}
        while names:
            attached = {name: set(nodes[name].attached) for name in names if name in nodes}
            for name, keys in attached.items():
                if keys & before.get(name, set()):
                    self.truth.seen["forget of a doubtful node"] += 1
                    yield from self.users.command("forget", node=name)
            before = attached
            yield _LONGEST_JOB_S

    def _is_idle(self):
        state = self.truth.follower.state
        is_held = state.leases or state.vacating
        return not (self.users.busy or is_held or len(state.queue) or state.jobs.live)

    def _are_old_names_silent(self):
        """Until then they may get grants, as any dead node does."""
        old = [name for each in self.machines for name in each.names if name != each.name]
        rows = self._last_rows(old)
        nodes = [leader.state.fleet.nodes.get(name) for leader in self._leaders() for name in old]
        is_shown = any(isinstance(row, NodeRow) and row.is_heard for row in rows)
        return not is_shown and not any(node and node.status.is_heard for node in nodes)

    def _are_clones_gone(self):
        """A clone that held a name and stopped may get grants until it is found silent."""
        rows = self._last_rows(machine.name for machine in self.machines)
        heard = [isinstance(row, NodeRow) and row.is_heard and row.incarnation for row in rows]
        return heard == [machine.reporter.incarnation for machine in self.machines]

    def _are_books_empty(self):
        """One that has a new name keeps an ended attempt for a while, in case it is moved there."""
        return not any(machine.reporter.book.slots for machine in self.machines)

    def _fill(self):
        """Nothing has leaked if one lease can take every card."""
        cards = sum(machine.hardware.gpus for machine in self.machines)
        request = {"type": "request", "request_id": "all", "profile": {"gpu": 1}, "count": cards}
        self.users.begin(self.users.ask(request))
        state = self.truth.follower.state
        yield from self._until(lambda: "all" in state.leases, "a grant of every card")
        yield from self._until(self._table_agrees, "the table to agree with the ledger")
        yield from self._until(self._is_at_rest, "one leader with nothing left to say")
        (leader,) = self._leaders()
        compare("the replayed state", state, ledger_view(leader.state))

    def _leaders(self):
        return [host.process.replica for host in self.hosts if host.process.leader]

    def _is_at_rest(self):
        follower = self.truth.follower
        leaders = self._leaders()
        ends = {topic: self.log.of(topic)[0].end for topic in (topics.REQUESTS, topics.COMMANDS)}
        is_one = len(leaders) == 1 and leaders[0].state.seq == follower.state.seq
        if not is_one or follower.chain.tip.announced_offsets != ends:
            return False
        state = leaders[0].state
        return not any(
            is_assignment_behind(state.fleet, node) or are_attachments_behind(state, node)
            for node in state.fleet.nodes.values()
            if node.status.is_heard
        )

    def _last_rows(self, names):
        """The last record of each node, which is all that compaction leaves to a new reader."""
        last = {r.key: r.value for p in self.log.of(topics.SLOT_TABLE) for r in p.records}
        return [table_event(key, last.get(key)) for key in map(str.encode, names)]

    def _table_agrees(self):
        rows = self._last_rows(machine.name for machine in self.machines)
        for machine, row in zip(self.machines, rows, strict=True):
            if not isinstance(row, NodeRow) or row.state != "alive" or row.slots:
                return False
            if row.allocated != ResourceProfile.from_wire({"gpu": machine.hardware.gpus}):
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
        unchecked = [gap for gap in report.unchecked if gap[0] not in _BEYOND_THE_AUDIT]
        if unchecked and not trimmed:
            raise BrokenError(f"the audit could not check {unchecked}")
        self.truth.seen["takeover"] = report.checked["takeovers"]


def run_seed(seed, trace=None, faults=(), has_jobs=None, is_enforced=None, has_policies=None):
    """Raises BrokenError, or whatever the pool's own code raised.

    `faults` replace the seed's. Half of the seeds have submitted jobs, unless `has_jobs` says.
    A third enforce bookings, and two in five have owners and changing policies. Neither is so for
    a seed that is chosen for something else, unless `is_enforced` or `has_policies` says.
    """
    is_any = has_jobs is None and not faults
    if is_enforced is None:
        is_enforced = is_any and seed % 3 == 1
    if has_policies is None:
        has_policies = is_any and seed % 5 in (2, 4)
    has_jobs = seed % 8 < 4 if has_jobs is None else has_jobs
    with contextlib.ExitStack() as patches:
        pool = SimulatedPool(seed, trace, faults, patches, has_jobs, is_enforced, has_policies)
        pool.world.run(pool.script())
    if pool.log.ledger.start and seed % 4 == 0:
        pool.audit(trimmed=True)
    pool.audit(trimmed=False)
    return SeedResult(
        pool.log.digest.hexdigest(), pool.world.now, pool.truth.seen + pool.log.write_faults
    )
