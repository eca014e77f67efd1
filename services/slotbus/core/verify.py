"""The check of a proposed grant, which shares no code with the placement that proposed it."""

from slotbus.core.state.node import UNUSED, Node
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slot, Slots, taken_by
from slotbus.resources import GPU, UNIT


class OverbookedError(Exception):
    """A proposal does not fit the state. Nothing of it has been applied."""


def verify(state: PoolState, tenant: str | None, slots: Slots, owner: str | None = None) -> None:
    """Raise unless every slot's node takes grants and has room, and no limit forbids them."""
    tenants = state.tenants
    if tenant in tenants.limits and not tenants.may_borrow(tenant):
        taken = taken_by(slots)
        for name, left in tenants.headroom(tenant).items():
            if name in taken and taken[name] > left:
                raise OverbookedError(f"tenant {tenant} would be over its limit of {name}")
    left_gpus = state.gpus_left(owner)
    if left_gpus is not None and taken_by(slots).get(GPU, 0) > max(0, left_gpus):
        raise OverbookedError(f"{owner} would be over max_gpus_per_owner")
    earlier: dict[str, tuple[Node, Slot]] = {}  # for a node that gets several of the slots
    for slot in slots:
        node = state.fleet.nodes.get(slot.node)
        if node is None or node.unschedulable is not None:
            raise OverbookedError(f"{slot.node} is {node.unschedulable if node else 'absent'}")
        if slot.node in earlier:
            trial, previous = earlier[slot.node]
            node = node.copy() if trial is node else trial
            node.book(previous, None, 1)
        _verify_slot(node, slot)
        earlier[slot.node] = (node, slot)


def _verify_slot(node: Node, slot: Slot) -> None:
    if (machine := node.machine) is None:
        raise OverbookedError(f"{node.name} has no machine")
    for name, units in slot.profile.units.items():
        if node.used.get(name, 0) + units > machine.units.get(name, 0):
            raise OverbookedError(f"{node.name} would be over its {name}")
    if len(slot.devices) > 1 and len({each.id for each in slot.devices}) < len(slot.devices):
        raise OverbookedError(f"a slot on {node.name} names one device twice")
    if machine.has_unified:
        drawn = sum(device.amounts.memory for device in slot.devices if device.amounts)
        if drawn > slot.profile.memory:
            raise OverbookedError(f"a card on {node.name} would take memory that is not booked")
    for device in slot.devices:
        card = machine.by_id.get(device.id)
        share, memory, amounts = node.device_use.get(device.id, UNUSED)
        if card is None or card.state != "ok" or device.id in node.excluded:
            raise OverbookedError(f"{device.id} on {node.name} is out of service")
        is_over = share + device.share > UNIT
        if card.is_exclusive:
            is_over |= device.share < UNIT and card.capacity is None
        if device.memory and card.usable:
            is_over |= memory + device.memory > card.usable
        if device.amounts and card.capacity:
            is_over |= not card.capacity.covers(amounts.merge(device.amounts))
        if is_over:
            raise OverbookedError(f"{device.id} on {node.name} would be over its capacity")
    for resource, items in slot.items:
        if len(set(items).difference(node.used_items.get(resource, ()))) < len(items):
            raise OverbookedError(f"a port or item of {node.name} would be held twice")
