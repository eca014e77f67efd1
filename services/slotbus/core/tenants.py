"""Each tenant's quota, and what it holds."""

from slotbus.core.node import add_units
from slotbus.core.slots import Slot
from slotbus.messages.ledger import TenantRecord


class Tenants:
    def __init__(self) -> None:
        self.quotas: dict[str, TenantRecord] = {}
        self.usage: dict[str | None, dict[str, int]] = {}

    def set_quota(self, tenant: str, quota: TenantRecord | None) -> None:
        if quota is None:
            self.quotas.pop(tenant, None)
        else:
            self.quotas[tenant] = quota

    def book(self, tenant: str | None, slot: Slot, sign: int) -> None:
        usage = self.usage.setdefault(tenant, {})
        add_units(usage, slot.profile, sign)
        if not usage:
            del self.usage[tenant]
