"""One slot on one node, or why not. The cause is found by asking the matcher "what if"."""

from typing import Literal, NamedTuple

from slotbus.core.placement.cards import room_on
from slotbus.core.placement.matcher import Obstacle, available, match
from slotbus.core.state.machine import Card, Machine, with_cards
from slotbus.core.state.node import Node
from slotbus.core.state.slots import Slot
from slotbus.core.state.terms import Shape
from slotbus.messages import PoolSettings
from slotbus.messages.limits import MAX_SLOTS_PER_NODE
from slotbus.resources import GPU, SIZE_FIELDS, UNIT, ResourceProfile, format_size, units_to_wire

Cause = Literal[
    "constraint", "filtered", "too_small", "busy", "fragmented", "reserved", "unhealthy"
]


class Miss(NamedTuple):
    cause: Cause
    resource: str  # what is short or, for a constraint, its text
    detail: str
    short: float  # the part of the amount that is missing, 0 to 1; above 1 if waiting cannot help


def diagnose(node: Node, shape: Shape, settings: PoolSettings) -> Slot | Miss:
    """One slot of `shape` on `node` as it is booked now, whether or not the node is open."""
    machine = node.machine
    if machine is None:
        return Miss("too_small", "", "it has reported no resources", 3.0)
    obstacle = match(node, shape, settings)
    if isinstance(obstacle, Slot):
        return obstacle
    if obstacle.kind == "constraint":
        return Miss("constraint", obstacle.resource, f"does not meet {obstacle.resource}", 3.0)
    if obstacle.kind == "filtered":
        return Miss("filtered", GPU, "is kept for GPU work (filter_gpu_resources)", 3.0)
    healthy = mended(machine)
    unreserved = _unreserved(healthy)
    if isinstance(at_best := match(Node(node.name, unreserved), shape, settings), Obstacle):
        return _miss("too_small", at_best, "in all", 1.0)
    if (healthy is not machine or node.excluded) and _fits_as(node, healthy, shape, settings):
        return _miss("unhealthy", obstacle, f"usable ({_ailments(node, machine)})")
    if unreserved is not healthy and _fits_as(node, unreserved, shape, settings):
        others = [*machine.reserved, *(pool.role for pool in machine.pools)]
        roles = ", ".join(sorted({role for role in others if role and role != shape.role}))
        return _miss("reserved", obstacle, f"free outside what is reserved for {roles}")
    if obstacle.kind == "cards" and _free_in_all(node, machine, shape, obstacle) >= obstacle.wanted:
        return _miss("fragmented", obstacle, "free")
    return _miss("busy", obstacle, "free")


def at_its_best(node: Node) -> Node:
    """A copy of the node that is empty and healthy, and keeps nothing for a role."""
    return Node(node.name, node.machine and _unreserved(mended(node.machine)))


def _miss(cause: Cause, obstacle: Obstacle, state: str, beyond: float = 0.0) -> Miss:
    kind, resource, wanted, found = obstacle
    if kind == "slots":
        detail = f"is at the limit of {MAX_SLOTS_PER_NODE:,} slots on one node"
    elif kind == "named":
        detail = f"the lease would name {wanted:,} devices and items; the limit is {found:,}"
    else:
        where = ""
        if kind == "cards":
            is_whole = resource == GPU and wanted >= UNIT
            where = "in suitable whole cards " if is_whole else "on one card "
        has = f"{show_amount(resource, found)} {where}{state}"
        detail = f"needs {resource} {show_amount(resource, wanted)}, has {has}"
    return Miss(cause, resource, detail, beyond + 1 - found / wanted)


def show_amount(resource: str, units: int) -> str:
    if resource in SIZE_FIELDS or resource == "gpu_memory":
        return format_size(units)
    return format_size(units // UNIT) if resource == "gmemory" else str(units_to_wire(units))


def _free_in_all(node: Node, machine: Machine, shape: Shape, obstacle: Obstacle) -> int:
    cards = machine.cards.get(GPU if obstacle.resource == "gpu_memory" else obstacle.resource, ())
    if obstacle.resource == "gpu_memory":
        return sum(room_on(node, card)[1] for card in cards)
    if not cards or cards[0].capacity is not None:
        return available(node, machine, obstacle.resource, shape.role)
    rooms = [room_on(node, card)[0] for card in cards]
    # Idle cards that the request cannot use, for their model or size, are not fragments.
    return obstacle.found // UNIT * UNIT + sum(room for room in rooms if room < UNIT)


def _fits_as(node: Node, machine: Machine, shape: Shape, settings: PoolSettings) -> bool:
    copy = node.copy()
    copy.machine = machine
    copy.excluded = frozenset()
    return isinstance(match(copy, shape, settings), Slot)


def _is_ailing(card: Card) -> bool:
    return card.state != "unavailable" and (card.state != "ok" or card.has_outsiders)


def mended(machine: Machine) -> Machine:
    """The machine with every card well. The total may have left out those that are not."""
    if not any(map(_is_ailing, machine.by_id.values())):
        return machine
    cards = [
        card._replace(state="ok", outside_memory=0, outside_unmeasured=False)
        if _is_ailing(card)
        else card
        for card in machine.by_id.values()
    ]
    healthy = with_cards(machine, cards)
    total = dict(machine.units)
    for resource, found in machine.cards.items():
        well = sum(card.state == "ok" for card in found)
        if found[0].capacity is None and total.get(resource, 0) == well * UNIT:
            total[resource] = sum(card.state == "ok" for card in healthy.cards[resource]) * UNIT
    return healthy._replace(total=ResourceProfile.from_units(total), units=total)


def _unreserved(machine: Machine) -> Machine:
    if not machine.reserved and not any(pool.role for pool in machine.pools):
        return machine
    pools = tuple(pool.model_copy(update={"role": None}) for pool in machine.pools)
    return machine._replace(reserved={}, pools=pools)


def _ailments(node: Node, machine: Machine) -> str:
    found = [
        f"{card.id} is {_ailment(node, card)}"
        for card in machine.by_id.values()
        if card.id in node.excluded or _is_ailing(card)
    ]
    return ", ".join(found[:2]) + (f" and {len(found) - 2} more" if len(found) > 2 else "")


def _ailment(node: Node, card: Card) -> str:
    if card.id in node.cordons:
        return "cordoned"
    if card.id in node.withheld:
        return f"also on node {node.withheld[card.id]}"
    return "used outside any lease" if card.state == "ok" else card.state
