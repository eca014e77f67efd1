"""One node: what the ledger has granted on it, beside what the table says of it."""

from typing import Literal, NamedTuple

from slotbus.core.machine import Machine
from slotbus.core.slots import Slot
from slotbus.messages import SlotReport
from slotbus.resources import UNIT, ResourceProfile

SlotKey = tuple[int, int]
"""A lease's token, and the slot's place in the lease."""

Closure = Literal["absent", "silent", "stale", "cordoned", "reconciling"]


class DeviceUse(NamedTuple):
    share: int = 0
    memory: int = 0
    amounts: ResourceProfile = ResourceProfile.ZERO


UNUSED, _TAKEN_WHOLE = DeviceUse(), DeviceUse(UNIT)


class Sighting(NamedTuple):
    """The node's newest row, less its inventory."""

    version: int = -1
    partition: int = -1
    is_heard: bool = False
    reporter: str = ""
    applied: int = 0
    assigned: int = 0
    leases: int = 0
    reports: tuple[SlotReport, ...] = ()


class Node:
    __slots__ = (
        "attached",
        "attachments_version",
        "capacity",
        "closure",
        "cordons",
        "device_use",
        "forgotten_at",
        "machine",
        "name",
        "sighting",
        "slot_count",
        "slots",
        "used",
        "used_by_role",
        "used_items",
        "version",
    )

    def __init__(self, name: str) -> None:
        self.name = name
        self.closure: Closure | None = "absent"  # why it takes no grants
        # From the table:
        self.machine: Machine | None = None
        self.sighting = Sighting()
        # From the ledger:
        self.slots: dict[SlotKey, tuple[str, Slot]] = {}  # with the request's id
        self.attached: dict[SlotKey, str] = {}  # with the reporter that attached it
        self.slot_count = 0  # unlike len(slots), it follows a trial booking
        self.used: dict[str, int] = {}
        self.used_by_role: dict[str, dict[str, int]] = {}
        self.used_items: dict[str, set[int | str]] = {}
        self.device_use: dict[str, DeviceUse] = {}
        self.cordons: dict[str | None, str] = {}  # reasons, by device; None is the whole node
        self.capacity: ResourceProfile | None = None
        self.version = self.attachments_version = self.forgotten_at = 0

    def book(self, slot: Slot, role: str | None, sign: int) -> None:
        """Count a slot in (1) or out (-1). Placement may do so for a trial, and undo it."""
        self.slot_count += sign
        add_units(self.used, slot.profile, sign)
        if role is not None:
            add_units(self.used_by_role.setdefault(role, {}), slot.profile, sign)
            if not self.used_by_role[role]:
                del self.used_by_role[role]
        for device in slot.devices:
            share, memory, amounts = self.device_use.get(device.id, UNUSED)
            if device.amounts is not None:
                amounts = (amounts.merge if sign > 0 else amounts.subtract)(device.amounts)
            use = (share + sign * device.share, memory + sign * device.memory, amounts)
            if use[0]:
                self.device_use[device.id] = (
                    _TAKEN_WHOLE if use == _TAKEN_WHOLE else DeviceUse(*use)
                )
            else:
                del self.device_use[device.id]
        for resource, items in slot.items:
            taken = self.used_items.setdefault(resource, set())
            (taken.update if sign > 0 else taken.difference_update)(items)
            if not taken:
                del self.used_items[resource]

    def has_strays(self) -> bool:
        """Whether it runs processes that the ledger does not know, as after `forget`."""
        return any(
            report.state in ("running", "stuck")
            and (report.token, report.slot) not in self.attached
            for report in self.sighting.reports
        )

    def has_changed_hands(self) -> bool:
        """Whether jobs were attached by another reporter than the one that now has the name."""
        return any(reporter != self.sighting.reporter for reporter in self.attached.values())


def add_units(totals: dict[str, int], profile: ResourceProfile, sign: int) -> None:
    for name, units in profile.units.items():
        if total := totals.get(name, 0) + sign * units:
            totals[name] = total
        else:
            del totals[name]
