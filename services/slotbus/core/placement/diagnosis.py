"""One slot on one node, or why not. The cause is found by asking the matcher "what if"."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from slotbus.core.placement.cards import room_on
from slotbus.core.placement.matcher import Obstacle, available, match, screen
from slotbus.core.state.machine import JOBS_ATTRIBUTE, Card, Machine, with_cards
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
    is_size_unknown: bool = False  # of its cards, which is why they do not do


def diagnose(node: Node, shape: Shape, settings: PoolSettings) -> Slot | Miss:
    """One slot of `shape` on `node` as it is booked now, whether or not the node is open."""
    machine = node.machine
    if machine is None:
        return Miss("too_small", "", "it has reported no resources", 3.0)
    obstacle = match(node, shape, settings)
    if isinstance(obstacle, Slot):
        return obstacle
    if obstacle.kind == "constraint" and obstacle.resource.startswith(f"{JOBS_ATTRIBUTE}="):
        detail = "starts no submitted jobs for this account; `slotbus nodes` says why"
        return Miss("constraint", JOBS_ATTRIBUTE, detail, 3.0)
    if obstacle.kind == "constraint":
        return Miss("constraint", obstacle.resource, f"does not meet {obstacle.resource}", 3.0)
    if obstacle.kind == "filtered":
        return Miss("filtered", GPU, "is kept for GPU work (filter_gpu_resources)", 3.0)
    healthy = mended(machine)
    unreserved = _unreserved(healthy)
    if isinstance(at_best := match(Node(node.name, unreserved), shape, settings), Obstacle):
        miss = _miss("too_small", at_best, "in all", 1.0)
        cards = screen(node.name, healthy, shape, shape.asked, settings)
        gpus = () if isinstance(cards, Obstacle) else cards.get(GPU, ())
        is_about_gpus = at_best.kind == "cards" and at_best.resource in (GPU, "gpu_memory")
        return _unsuitable(miss, gpus, shape) if is_about_gpus else miss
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


def _unsuitable(miss: Miss, cards: Sequence[Card], shape: Shape) -> Miss:
    """The miss in other words, if the node has cards and it is their size or mode that is wrong."""
    cards = [card for card in cards if card.state == "ok"]
    memory = shape.gpu_memory or 0
    large_enough = [card for card in cards if card.sold_as >= memory]
    is_share = 0 < shape.asked.get(GPU, 0) < UNIT
    if is_share and large_enough and all(card.is_exclusive for card in large_enough):
        detail = "its cards have no shares, as their compute mode is Exclusive Process"
        return miss._replace(resource=GPU, detail=detail)
    if large_enough or not memory:
        return miss
    needs = f"needs gpu_memory {format_size(memory)}"
    if not cards:
        return miss._replace(detail=f"{needs}, and has no GPU")
    largest = max(cards, key=lambda card: card.sold_as)
    miss = miss._replace(resource="gpu_memory", short=2 - largest.sold_as / memory)
    if not largest.memory:
        detail = f"{needs}, and the size of its cards is unknown"
        return miss._replace(detail=detail, is_size_unknown=True)
    size = format_size(largest.memory)
    if (on_the_box := format_size(largest.sold_as)) != size:
        size += f" (sold as {on_the_box})"
    if largest.is_unified:
        size += ", which is the machine's own memory"
    return miss._replace(detail=f"{needs}, and its largest card has {size}")


def show_amount(resource: str, units: int) -> str:
    if resource in SIZE_FIELDS or resource == "gpu_memory":
        return format_size(units)
    return format_size(units // UNIT) if resource == "gmemory" else str(units_to_wire(units))


def _free_in_all(node: Node, machine: Machine, shape: Shape, obstacle: Obstacle) -> int:
    cards = machine.cards.get(GPU if obstacle.resource == "gpu_memory" else obstacle.resource, ())
    if obstacle.resource == "gpu_memory":
        return sum(max(0, room_on(node, card)[1] - card.display_memory) for card in cards)
    if not cards or cards[0].capacity is not None:
        return available(node, machine, obstacle.resource, shape.role)
    rooms = [room_on(node, card)[0] for card in cards if not card.is_exclusive]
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
    if card.id in node.in_doubt:
        return f"perhaps leased as {node.in_doubt[card.id]}"
    return "used outside any lease" if card.state == "ok" else card.state
