"""Weighted dominant resource fairness, and what each tenant's quota lets its classes do."""

import itertools

import numpy as np

from slotbus.core.placement.columns import Columns, Numbers, Rows
from slotbus.core.placement.node_index import MOST_RESOURCES
from slotbus.core.queueing import class_index as columns
from slotbus.core.queueing.context import SchedulingContext
from slotbus.core.queueing.nominations import Nominations
from slotbus.core.state.leases import Waiting

_WEIGHT = MOST_RESOURCES
_MOST_TURNS_SEEN = 64


class Fairness:
    """Each tenant that waits has a number, which is its row in a table of what tenants hold."""

    def __init__(self, context: SchedulingContext, nominations: Nominations) -> None:
        self.names: list[str | None] = []  # by number
        self.version = 0  # rises when what any tenant holds or may hold changes
        self._context = context
        self._tenants = context.state.tenants
        self._nominations = nominations
        self._numbers: dict[str | None, int] = {}
        self._spare_numbers: list[int] = []
        self._usage = Columns(_WEIGHT + 1)
        self._limited: set[str | None] = set()  # those whose classes may not be WITHIN_QUOTA

    def __len__(self) -> int:
        return len(self._numbers)

    def number_of(self, tenant: str | None) -> int:
        if tenant not in self._numbers:
            number = self._spare_numbers.pop() if self._spare_numbers else len(self.names)
            self.names[number : number + 1] = [tenant]
            self._numbers[tenant] = number
            self._usage.resize(len(self.names))
            self._usage[_WEIGHT][number] = 1
        return self._numbers[tenant]

    def rows_of(self, tenant: str | None) -> Rows:
        classes = self._context.classes
        rows = np.flatnonzero(classes.numbers[columns.TENANT] == self._numbers.get(tenant, -1))
        self._context.budget.charge(classes.cost(2) + classes.cost(10, len(rows)))
        return rows

    def review(self, tenant: str | None) -> bool:
        """Follow a change in what it holds, may hold or waits for. False if it did not wait."""
        self.version += 1
        if (number := self._numbers.get(tenant)) is None:
            return False
        if tenant not in self._context.state.queue.per_tenant:
            self._spare_numbers.append(self._numbers.pop(tenant))
            self._limited.discard(tenant)
            return True
        usage = self._tenants.usage.get(tenant, {})
        held = [usage.get(name, 0) for name in self._context.nodes.resources]
        self._usage.cells[: len(held), number] = held
        self._usage.cells[_WEIGHT, number] = self._tenants.weight(tenant)
        if tenant in self._tenants.limits or tenant in self._limited:
            self._limited.add(tenant)
            self._set_tiers(tenant)
        return True

    def share(self, tenant: str | None) -> float:
        """The largest part that the tenant holds of any resource in the pool, over its weight."""
        totals = self._context.nodes.totals
        usage = self._tenants.usage.get(tenant, {})
        parts = (float(units) / totals[name] for name, units in usage.items() if totals.get(name))
        return max(parts, default=0) / self._tenants.weight(tenant)

    def shares(self) -> Numbers:
        """The same by number, over the resources that the node index has columns for."""
        nodes = self._context.nodes
        totals = np.array([[float(nodes.totals.get(name) or np.inf)] for name in nodes.resources])
        self._context.budget.charge(12 + len(self.names) // 100)
        shares: Numbers = (self._usage[: len(totals)] / totals).max(axis=0) / self._usage[_WEIGHT]
        return shares

    def headroom(self, tenant: str | None, request_id: str | None = None) -> dict[str, int]:
        """Room that is being made for the tenant's other requests counts as held."""
        headroom = self._tenants.headroom(tenant)
        if nominated := self._nominations.by_tenant.get(tenant):
            own = self._nominations.taken_by(request_id)
            for name in headroom:
                headroom[name] -= nominated.get(name, 0) - own.get(name, 0)
        return headroom

    def has_had_a_turn(self, waiting: Waiting) -> bool:
        """Whether its tenant holds a lease that stood in the queue ahead of it."""
        turns = reversed(self._tenants.turns.get(waiting.terms.tenant, {}).values())
        latest = itertools.islice(turns, _MOST_TURNS_SEEN)
        return any(asked_at <= waiting.at < granted_at for asked_at, granted_at in latest)

    def _set_tiers(self, tenant: str | None) -> None:
        classes = self._context.classes
        rows = self.rows_of(tenant)
        is_within = classes.within(rows, self.headroom(tenant))
        is_within |= classes.flags[columns.NOMINATED][rows]
        beyond = columns.BORROWING if self._tenants.may_borrow(tenant) else columns.BARRED
        tiers = np.where(is_within, columns.WITHIN_QUOTA, beyond)
        is_better = tiers < classes.numbers[columns.TIER][rows]
        classes.wake(rows[is_better | classes.flags[columns.OVER_QUOTA][rows]])
        classes.settle(rows[tiers == columns.BARRED])
        classes.numbers[columns.TIER][rows] = tiers
        classes.flags[columns.OVER_QUOTA][rows] = False
