"""Plain sums of resources. They only rule things out; the matcher has the last word."""

from collections.abc import Iterable, Mapping

from slotbus.core.state.node import Node
from slotbus.core.state.slots import Slot, add_units
from slotbus.core.state.terms import Shape
from slotbus.resources import ResourceProfile

Amounts = Mapping[str, int]


def asked_per_slot(shape: Shape) -> Amounts:
    """What every slot takes at least. gpu_memory and UNKNOWN come to more, by node."""
    return {} if shape.profile is ResourceProfile.UNKNOWN else shape.profile.units


def taken_by(slots: Iterable[Slot]) -> dict[str, int]:
    taken: dict[str, int] = {}
    for slot in slots:
        add_units(taken, slot.profile, 1)
    return taken


def free_on(node: Node) -> dict[str, int]:
    total, used = node.machine.total.units if node.machine else {}, node.used
    return {name: max(0, units - used.get(name, 0)) for name, units in total.items()}


def most_of(rooms: Iterable[Amounts]) -> dict[str, int]:
    """The largest amount of each resource."""
    most: dict[str, int] = {}
    for room in rooms:
        for name, units in room.items():
            most[name] = max(units, most.get(name, 0))
    return most


def covers(room: Amounts, wanted: Amounts) -> bool:
    return all(room.get(name, 0) >= units for name, units in wanted.items())


def over_limit(taken: Amounts, headroom: Amounts) -> str | None:
    """The first limited resource of which too much would be taken."""
    for name, left in headroom.items():
        if taken.get(name, 0) > max(0, left):
            return name
    return None
