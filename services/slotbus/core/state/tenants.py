"""Each tenant's quota, and what it holds."""

from collections import Counter

from slotbus.core.state.leases import Lease
from slotbus.core.state.slots import Slot, add_units
from slotbus.messages.fields import read_profile
from slotbus.messages.ledger import TenantRecord


class Tenants:
    def __init__(self) -> None:
        self.quotas: dict[str, TenantRecord] = {}
        self.limits: dict[str | None, dict[str, int]] = {}  # in units, with the zeros
        self.usage: dict[str | None, dict[str, int]] = {}
        self.preemptible: dict[str, None] = {}  # the ids of such leases, oldest first
        self.preemptible_priorities: Counter[int] = Counter()
        # The leases that came out of the queue, by token: when each was asked for and granted.
        self.turns: dict[str | None, dict[int, tuple[float, float]]] = {}
        self.warned: dict[str, None] = {}  # the ids of the leases that were told to leave
        self.version = self.quota_version = 0

    def set_quota(self, tenant: str, quota: TenantRecord | None) -> None:
        self.version += 1
        self.quota_version += 1
        self.limits.pop(tenant, None)
        if quota is None:
            self.quotas.pop(tenant, None)
            return
        self.quotas[tenant] = quota
        if limit := quota["limit"]:
            self.limits[tenant] = dict.fromkeys(limit, 0) | dict(read_profile(limit).units)

    def book(self, tenant: str | None, slot: Slot, sign: int) -> None:
        self.version += 1
        usage = self.usage.setdefault(tenant, {})
        add_units(usage, slot.profile, sign)
        if not usage:
            del self.usage[tenant]

    def add_lease(self, lease: Lease) -> None:
        if lease.terms.preemptible:
            self.preemptible[lease.id] = None
            self.preemptible_priorities[lease.terms.priority] += 1
        if lease.at > lease.asked_at:
            self.turns.setdefault(lease.terms.tenant, {})[lease.token] = lease.asked_at, lease.at

    def remove_lease(self, lease: Lease) -> None:
        terms = lease.terms
        self.warned.pop(lease.id, None)
        if terms.preemptible:
            del self.preemptible[lease.id]
            self.preemptible_priorities[terms.priority] -= 1
            if not self.preemptible_priorities[terms.priority]:
                del self.preemptible_priorities[terms.priority]
        if lease.at > lease.asked_at:
            del self.turns[terms.tenant][lease.token]
            if not self.turns[terms.tenant]:
                del self.turns[terms.tenant]

    def weight(self, tenant: str | None) -> float:
        return self.quotas[tenant]["weight"] if tenant in self.quotas else 1.0

    def may_borrow(self, tenant: str | None) -> bool:
        return tenant in self.quotas and self.quotas[tenant]["borrow"]

    def headroom(self, tenant: str | None) -> dict[str, int]:
        """What is left of each limited resource; negative where the tenant is over."""
        usage = self.usage.get(tenant, {})
        limit = self.limits.get(tenant, {})
        return {name: most - usage.get(name, 0) for name, most in limit.items()}

    def borrowers(self) -> list[str | None]:
        """The tenants that hold more than their limit."""
        return [tenant for tenant in self.limits if min(self.headroom(tenant).values()) < 0]
