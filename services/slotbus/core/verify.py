"""The last check of a grant, which shares no code with the placement that proposed it."""

from slotbus.core.node import Node
from slotbus.core.slots import Slot
from slotbus.resources import UNIT


class OverbookedError(RuntimeError):
    """A bug: placement proposed what does not fit. Nothing of it has been written."""


def verify_booked(node: Node, slot: Slot) -> None:
    """Raise unless `node`, with `slot` booked, is open and within its capacity."""
    if node.machine is None or node.closure is not None:
        raise OverbookedError(f"{node.name} is {node.closure}")
    total = node.machine.total.units
    for name in slot.profile.units:
        if node.used[name] > total.get(name, 0):
            raise OverbookedError(f"{node.name} would be over its {name}")
    for device in slot.devices:
        share, memory, amounts = node.device_use[device.id]
        if share > UNIT or device.id in node.cordons:
            raise OverbookedError(f"{device.id} on {node.name} is taken or cordoned")
        if device.memory or device.amounts:
            card = next(c for c in node.machine.cards[device.resource] if c.id == device.id)
            is_over_memory = card.memory is not None and memory > card.memory
            if is_over_memory or (card.capacity and not card.capacity.covers(amounts)):
                raise OverbookedError(f"{device.id} on {node.name} would be over its capacity")
    if slot.items:
        held = [(r, item) for _, s in node.slots.values() for r, items in s.items for item in items]
        if len(set(held)) < len(held):
            raise OverbookedError(f"a port or item of {node.name} would be held twice")
