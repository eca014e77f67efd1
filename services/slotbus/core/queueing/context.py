"""What every part of the scheduler reads: the state, and the indexes over it."""

from slotbus.core.budget import Budget
from slotbus.core.faults import Faults
from slotbus.core.placement.feasibility import FeasibilityCheck
from slotbus.core.placement.filters import Filters
from slotbus.core.placement.node_index import NodeIndex
from slotbus.core.placement.placer import Placer
from slotbus.core.placement.trials import Trials
from slotbus.core.queueing.class_index import ClassIndex
from slotbus.core.state.pool_state import PoolState


class SchedulingContext:
    def __init__(self, state: PoolState, budget: Budget, faults: Faults) -> None:
        self.state = state
        self.budget = budget
        self.faults = faults
        self.version = 0  # rises whenever the indexes have followed a change
        self.trials = Trials(state, budget, faults)
        self.nodes = NodeIndex(state.changes, budget, faults)
        self.filters = Filters(self.nodes, self.trials)
        self.placer = Placer(self.nodes, self.filters, self.trials)
        self.feasibility = FeasibilityCheck(self.nodes, self.filters, self.trials)
        self.classes = ClassIndex(self.nodes)
