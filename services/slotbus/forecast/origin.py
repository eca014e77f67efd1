"""The pool at one moment, from which each rehearsal gets a core of its own."""

from slotbus.core.applier import Clock
from slotbus.core.budget import Budget, Search
from slotbus.core.pool import Core
from slotbus.core.state import records
from slotbus.core.state.node import Node, NodeStatus
from slotbus.core.state.pool_state import PoolState
from slotbus.forecast.luck import Luck
from slotbus.messages import Progress, ledger

# To copy one, and to index it in the new core.
_WORK_PER_RECORD = 30
_WORK_PER_NODE = 150
_MOST_TAUGHT = 2048

_CURRENT = Progress(partition=0, read_to_ms=2**62)
_STALE = -1


def work_to_copy(state: PoolState) -> int:
    """Roughly, and without reading the state through."""
    requests = len(state.queue) + 3 * len(state.leases) + 3 * len(state.jobs.live)
    return _WORK_PER_RECORD * requests + _WORK_PER_NODE * len(state.fleet.nodes)


class Origin:
    """The state may change once this is made."""

    def __init__(self, state: PoolState, wall: float) -> None:
        self.wall = wall
        self._last_ended = state.last_ended
        self._nominees = list(state.queue.victims)
        self._unread = records.capture(records.without_the_past(state))
        self._records: list[ledger.Decision] = []
        fleet = state.fleet
        nodes = fleet.nodes.values()
        self._reports = [(n.name, _standing(n, fleet.is_current(n)), n.machine) for n in nodes]
        self._faulty = [node.name for node in nodes if node.is_faulty]
        # Nobody can say when the processes of these will be gone.
        self.stuck = {
            key
            for key, held in state.vacating.items()
            if (status := fleet.nodes[held.slot.node].status).is_stuck(key) or not status.is_heard
        }

    def core(self, budget: Budget, luck: Luck) -> Search[Core]:
        """Its nodes stay as open or closed as they are now.

        What the leader's placement policy has learned is not stored, so this one learns from the
        requests that are there.
        """
        for record in self._unread:
            self._records.append(record)
            if budget.charge(3):
                yield
        state = PoolState()
        for name, *_ in luck.order(self._reports):
            state.fleet.node(name)  # their order breaks ties in placement
        for record in self._records:
            state.apply(record)
            if budget.charge(_WORK_PER_RECORD):
                yield
        state.last_ended = self._last_ended
        victims = state.queue.victims  # the room that they leave is shared out in this order
        state.queue.victims = {nominee: victims[nominee] for nominee in luck.order(self._nominees)}
        state.fleet.observe_progress(_CURRENT)
        for report in self._reports:
            state.fleet.observe_copy(*report)
            if budget.charge(_WORK_PER_NODE):
                yield
        for name in self._faulty:
            state.fleet.set_faulty(state.fleet.nodes[name])
        core = Core(state, Clock(self.wall, self.wall))
        core.budget.begin_turn()
        while not core.scheduler.catch_up():
            yield
            core.budget.begin_turn()
        held = [(lease.asked_at, lease.terms) for lease in state.leases.values()]
        waiting = [(each.at, each.terms) for each in state.queue]
        arrivals = sorted(held + waiting, key=lambda arrival: arrival[0])[-_MOST_TAUGHT:]
        core.scheduler.observe_all(terms for _, terms in luck.some(arrivals))
        if budget.charge(core.budget.spent):
            yield
        return core


def _standing(node: Node, is_current: bool) -> NodeStatus:
    """Without the processes of its leases, so that a slot is free as soon as it is let go."""
    status = node.status
    return status._replace(
        partition=_CURRENT.partition if is_current else _STALE,
        started={key: status.started[key] for key in node.strays if key in status.started},
        starting={},
        awaiting=frozenset(),
        offers={},
    )
