"""The core's face: the events that a leader, or a simulator, feeds in.

Output gathers in `applier`. A leader calls `budget.begin_turn`, and each method then stops when the
turn's work is spent and says so; a simulator never does, so each runs to its end.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable

from slotbus.core.applier import Applier, Clock
from slotbus.core.budget import Budget, RoundRobin, Search, SearchError, SearchTask
from slotbus.core.enforcement.idle import IdleReclaim
from slotbus.core.enforcement.shares import MemoryShares
from slotbus.core.expiry import Expiry
from slotbus.core.faults import Faults
from slotbus.core.guard import FaultGuard
from slotbus.core.intake import Intake
from slotbus.core.jobs import retention
from slotbus.core.jobs.controller import JobController
from slotbus.core.jobs.submissions import Submissions
from slotbus.core.operations import Operations
from slotbus.core.proposals import Proposals
from slotbus.core.queueing.scheduler import Scheduler
from slotbus.core.reconcile import Reconciler
from slotbus.core.state.changes import NodeChange
from slotbus.core.state.node import Node
from slotbus.core.state.pool_state import PoolState
from slotbus.core.timers import Timers
from slotbus.messages import ClientMessage, Command, NodeRow, RowUpdate, ledger

# New requests may hold up the inputs behind them for this much work in all, and for a little more
# with each input. One that needs more is queued, and its search goes on in later turns.
_MOST_CREDIT = 120_000.0
_CREDIT_PER_INPUT = 500.0
_MOST_WORK_AT_ONCE = 20_000.0

_RETRY_NODE_S = 5.0


class Core:
    """Takes charge of a state, which restarts every TTL."""

    def __init__(self, state: PoolState, clock: Clock, faults: Faults | None = None) -> None:
        self.state = state
        self.budget = Budget()
        self.faults = faults or Faults()
        state.fleet.set_time(clock.wall, self.faults)
        self.applier = Applier(state, clock, self.budget)
        self.guard = FaultGuard(self.applier, self.faults)
        self._proposals = Proposals(self.applier, self.guard)
        self._jobs = JobController(self.applier, self.guard, self._proposals)
        self.submissions = Submissions(self.applier, self._jobs)
        self.operations = Operations(self.applier, self._jobs)
        self.reconciler = Reconciler(self.applier)
        self._intake = Intake(self.applier)
        self._expiry = Expiry(self.applier, self.guard, self._proposals)
        self._shares = MemoryShares(self.applier, self.guard)
        self._idle = IdleReclaim(self.applier, self.guard, self._proposals)
        self._untimed = [*state.leases, *state.queue.ids()]  # inherited, and with no timers yet
        self._unreconciled: OrderedDict[Node, None] = OrderedDict()
        self._reconciling: tuple[Node, SearchTask[None]] | None = None
        self._faulty_nodes = Timers()
        self._command: SearchTask[None] | None = None
        self._input_began_at: int | None = None  # the seq
        self._credit = _MOST_CREDIT
        self._activities = RoundRobin(
            self.budget,
            self._set_inherited_timers,
            self._reconcile,
            self._jobs.step,
            self._dispatch,
            self._proposals.search_aside,
            self._proposals.reserve,
            self._proposals.preempt,
            self._shares.step,
            self._idle.step,
        )

    @property
    def scheduler(self) -> Scheduler:
        return self._proposals.scheduler

    def on_time(self, clock: Clock) -> None:
        self.applier.clock = clock
        self.state.fleet.set_time(clock.wall, self.faults)

    def on_message(self, message: ClientMessage, *, decided: bool = False) -> bool:
        """False if those that wait must be served first: give it again in the next turn.

        `decided` means that an earlier leader acted on it, and only its answer may be owed.
        """
        if message.type in ("submit", "cancel", "inspect"):
            self._input_began_at = self.state.seq
            self.submissions.handle(message, decided=decided)
            self._input_began_at = None
            return True
        budget = self.budget
        scheduler = None
        most_work = 0.0
        if message.type == "request" and self._intake.needs_search(message, decided=decided):
            if not self._proposals.catch_up():
                return False
            is_settled = not self.state.queue.classes or self._dispatch_first()
            if not is_settled and self._credit > 0:
                return False
            scheduler = self._proposals.scheduler
            # Unless the queue is settled, a request joins it with no search, so as to pass nobody.
            if is_settled or message.dry_run:
                most_work = (
                    min(self._credit, _MOST_WORK_AT_ONCE) if budget.limit < math.inf else math.inf
                )
        began = budget.spent
        self._input_began_at = self.state.seq
        try:
            self._intake.handle(message, scheduler, most_work, decided)
        except SearchError as error:
            if error.args[0] is None:
                raise
            # The bug is another request's, which this one's search came across. This one waits.
            self._proposals.on_fault("searching", error)
            self._intake.handle(message, scheduler, 0, decided)
        self._input_began_at = None
        credit = self._credit + _CREDIT_PER_INPUT - (budget.spent - began)
        self._credit = _MOST_CREDIT if credit > _MOST_CREDIT else max(credit, -_MOST_WORK_AT_ONCE)
        return True

    def on_command(self, command: Command) -> bool:
        """False if it is not done yet: give it again in the next turn, before any other input."""
        if (task := self._command) is None:
            task = SearchTask(self.operations.handle(command))
            self._input_began_at = self.state.seq
        self._command = None
        if not task.advance(self.budget):
            self._command = task
        self._input_began_at = None if self._command is None else self._input_began_at
        return self._command is None

    def abandon_input(self) -> bool:
        """After an error in `on_message` or `on_command`: whether it had decided anything yet."""
        began_at = self._input_began_at
        self._input_began_at = None
        return self.applier.is_torn or began_at not in (None, self.state.seq)

    def on_idle(self) -> None:
        """No input waits."""
        self._credit = _MOST_CREDIT

    def on_row(self, row: NodeRow | RowUpdate) -> None:
        if self.state.fleet.observe(row):
            self.on_report(row.node)
        self.on_load(row)

    def on_load(self, row: NodeRow | RowUpdate) -> None:
        """The fleet has observed this row, even if it found nothing new but the cards' load."""
        self._idle.loads.observe(row)

    def on_report(self, name: str) -> None:
        """The fleet has observed a new row of this node, or its removal."""
        fleet = self.state.fleet
        if not fleet.has_machine(name):
            self.reconciler.forget(name)
            self._idle.loads.forget(name)
        self.reconcile_later(filter(None, [fleet.nodes.get(name), *fleet.successors(name)]))

    def reconcile_later(self, nodes: Iterable[Node]) -> None:
        due = dict.fromkeys(nodes)
        self._unreconciled.update(due)
        self._shares.review_later(due)

    def settle(self) -> bool:
        """Reconcile nodes, and start or make room for what waits. True once nothing is left."""
        now = self.applier.clock.now
        while name := self._faulty_nodes.pop_due(now):
            if node := self.state.fleet.nodes.get(name):
                self.reconcile_later([node])
                self.state.changes.note_node(node, NodeChange.RESHAPED)  # so it is indexed anew
        return self._activities.run()

    def expire(self, requests_read_until: float) -> bool:
        """End what has run out of time. True once nothing is left; `Expiry.step` has more."""
        while (
            self._set_inherited_timers() or self._expiry.step(requests_read_until) or self._prune()
        ):
            if self.budget.is_spent:
                return False
        return True

    def announce_again(self, decisions: Iterable[ledger.Decision]) -> Search[None]:
        """Answer for decisions that an earlier leader committed but may not have sent."""
        answered = set()
        for decision in decisions:
            if decision["op"] == "command":
                self.applier.tell(decision["reply"], decision["answer"])
            elif decision["op"] == "finish":
                number = decision["job"]
                self.guard.run("answering again", str(number), self._jobs.announce_end, number)
            elif (request_id := str(decision.get("id", ""))) and request_id not in answered:
                answered.add(request_id)
                self.guard.run("answering again", request_id, self.applier.repeat, request_id)
            if self.budget.charge(1):
                yield

    def _set_inherited_timers(self) -> bool:
        if not self._untimed:
            return False
        request_id = self._untimed.pop()
        self.guard.run("setting timers", request_id, self.applier.inherit, request_id)
        return True

    def _dispatch(self) -> bool:
        return self._jobs.refill() or self._proposals.dispatch()

    def _prune(self) -> bool:
        return self._jobs.is_idle and retention.prune(self.applier)

    def _reconcile(self) -> bool:
        if self.faults.nodes:
            self._note_faulty(*self.faults.nodes.popitem())
            return True
        if self._reconciling is None:
            if not self._unreconciled:
                return False
            node, _ = self._unreconciled.popitem(last=False)
            self._reconciling = (node, SearchTask(self.reconciler.reconcile(node)))
        node, task = self._reconciling
        self._reconciling = None

        def advance() -> None:
            if not task.advance(self.budget):
                self._reconciling = (node, task)

        # A node whose report cannot be handled may run anything, so it gets no grants.
        if not self.guard.run("reconciling a node", node.name, advance):
            self._note_faulty(node.name, closes=True)
        elif node.is_faulty and node.machine and self._reconciling is None:
            self.guard.run("reconciling a node", node.name, self.state.fleet.clear_faulty, node)
        return True

    def _note_faulty(self, name: str, closes: bool) -> None:
        if name not in self._faulty_nodes:
            self._faulty_nodes.set(name, self.applier.clock.now + _RETRY_NODE_S)
        if closes and name in self.state.fleet.nodes:
            self.state.fleet.set_faulty(self.state.fleet.nodes[name])

    def _dispatch_first(self) -> bool:
        """Start what waits and may start, within the credit. True once nothing more can."""
        budget = self.budget
        turn_limit = budget.limit
        began = budget.spent
        if turn_limit < math.inf:
            budget.limit = min(turn_limit, began + self._credit)
        try:
            while not budget.is_spent:
                if not self._dispatch():
                    return True
            return False
        finally:
            self._credit -= budget.spent - began
            budget.limit = turn_limit
