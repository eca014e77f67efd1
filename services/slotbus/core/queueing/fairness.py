"""Weighted dominant resource fairness, and how much of its quota a tenant has left."""

import itertools
from typing import NamedTuple

import numpy as np

from slotbus.core.queueing.amounts import Amounts
from slotbus.core.queueing.lanes import Mask, Numbers
from slotbus.core.queueing.survey import Survey
from slotbus.core.state.leases import Waiting
from slotbus.core.state.pool_state import PoolState

_MOST_TURNS_SEEN = 64
_MOST_CACHED_SHARES = 100_000


class _Share(NamedTuple):
    usage: dict[str, int]
    layout: int
    dominant: float


class Fairness:
    def __init__(self, state: PoolState, survey: Survey) -> None:
        self.promised: dict[str | None, dict[str, int]] = {}  # to requests that preempted
        self._tenants, self._table, self._survey = state.tenants, state.queue.table, survey
        self._shares: dict[str | None, _Share] = {}

    def share(self, tenant: str | None) -> float:
        """The largest part that the tenant holds of any resource in the pool, over its weight."""
        if (usage := self._tenants.usage.get(tenant)) is None:
            return 0.0
        survey = self._survey
        survey.refresh()
        known = self._shares.get(tenant)
        if known is None or known.layout != survey.layout or known.usage != usage:
            if len(self._shares) > _MOST_CACHED_SHARES:
                self._shares.clear()
            totals = survey.totals
            parts = (units / totals[name] for name, units in usage.items() if totals.get(name))
            known = self._shares[tenant] = _Share(
                usage.copy(), survey.layout, max(parts, default=0)
            )
        return known.dominant / self._tenants.weight(tenant)

    def headroom(self, tenant: str | None, own: Amounts | None = None) -> dict[str, int]:
        """What is promised counts as held, but for the asker's `own` part of it."""
        headroom = self._tenants.headroom(tenant)
        if promised := self.promised.get(tenant):
            for name in headroom:
                headroom[name] -= promised.get(name, 0) - (own.get(name, 0) if own else 0)
        return headroom

    def lane_shares(self) -> Numbers | None:
        """None if there is nobody to be fair between."""
        tenants = self._table.tenants
        return self._table.of_tenants(list(map(self.share, tenants))) if len(tenants) > 1 else None

    def lanes_within_quota(self) -> Mask:
        """By the amounts that they name; their slots may come to more."""
        if not self._tenants.limits:
            return np.ones(len(self._table.lanes), np.bool_)
        limits, tenants = self._tenants.limits, self._table.tenants
        return self._table.within([self.headroom(t) if t in limits else {} for t in tenants])

    def lanes_that_may_borrow(self) -> Mask:
        return self._table.of_tenants(list(map(self._tenants.may_borrow, self._table.tenants))) > 0

    def has_had_a_turn(self, waiting: Waiting) -> bool:
        """Whether its tenant holds a lease that stood in the queue ahead of it."""
        turns = reversed(self._tenants.turns.get(waiting.terms.tenant, {}).values())
        return any(
            asked_at <= waiting.at < at
            for asked_at, at in itertools.islice(turns, _MOST_TURNS_SEEN)
        )
