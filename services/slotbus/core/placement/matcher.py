"""The exact matcher: one slot of a shape on one node, or the first thing that stops it."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from slotbus.core.placement.attributes import defines, node_values, satisfying
from slotbus.core.placement.cards import (
    booking_on,
    drawn_by,
    metered_part,
    part_of,
    room_on,
    with_host_memory,
)
from slotbus.core.placement.links import best_connected
from slotbus.core.state.machine import Card, Machine
from slotbus.core.state.node import Node
from slotbus.core.state.slots import DeviceShare, Slot
from slotbus.core.state.terms import Shape
from slotbus.messages import PoolSettings
from slotbus.messages.limits import MAX_NAMED_PER_LEASE, MAX_SLOTS_PER_NODE
from slotbus.resources import GPU, UNIT, ResourceProfile

METERED = ""
"""Stands for the resource of whichever card is sold by amounts."""

_MOST_COMBINATIONS = 256
_PART = operator.itemgetter(1)

Pick = tuple[tuple[Card, DeviceShare], ...]


class Obstacle(NamedTuple):
    kind: Literal["constraint", "filtered", "amount", "cards", "items", "slots", "named"]
    resource: str  # or the constraint
    wanted: int = 1
    found: int = 0


def match(
    node: Node, shape: Shape, settings: PoolSettings, room: int | None = None
) -> Slot | Obstacle:
    """A share goes on a card with `room` left if there is one, and else on the fullest."""
    machine = node.machine
    if machine is None:
        return Obstacle("slots", "slots")
    profile = profile_on(machine, shape)
    units = shape.asked or profile.units
    cards = screen(node.name, machine, shape, units, settings)
    if isinstance(cards, Obstacle):
        return cards
    if refusal := shortage(node, machine, units, shape.role):
        return refusal
    if node.slot_count >= MAX_SLOTS_PER_NODE:
        return Obstacle("slots", "slots")
    choices = []
    for resource, eligible in cards.items():
        picks = _picks(node, shape, resource, units, eligible, room)
        if isinstance(picks, Obstacle):
            return picks
        choices.append(picks)
    if len(choices) == 1 and len(choices[0]) == 1:
        return _slot(node, machine, shape, profile, choices[0][0])
    # Cards differ in what they take from the node's total, so the first choice may not do.
    for combination in itertools.islice(itertools.product(*choices), _MOST_COMBINATIONS):
        outcome = _slot(node, machine, shape, profile, sum(combination, ()))
        if isinstance(outcome, Slot):
            break
    return outcome


def profile_on(machine: Machine, shape: Shape) -> ResourceProfile:
    return machine.default_slot if shape.profile is ResourceProfile.UNKNOWN else shape.profile


def screen(
    node_name: str, machine: Machine, shape: Shape, units: Mapping[str, int], settings: PoolSettings
) -> dict[str, Sequence[Card]] | Obstacle:
    """The cards that the shape may take, unless the machine is ruled out however idle it is."""
    if shape.node is not None and shape.node != node_name:
        return Obstacle("constraint", f"node={shape.node}")
    cards = _cards_asked(machine, units, shape.gpu_memory)
    if shape.constraints and (refusal := _narrow(node_name, machine, shape, cards)):
        return refusal
    if settings.filter_gpu_resources and _is_filtered(machine, shape, units, cards):
        return Obstacle("filtered", GPU)
    return cards


def available(node: Node, machine: Machine, resource: str, role: str | None) -> int:
    """What is free, less what other roles have reserved and not used."""
    free = machine.units.get(resource, 0) - node.used.get(resource, 0)
    for other, kept in machine.reserved.items():
        if other != role:
            used = node.used_by_role.get(other, {}).get(resource, 0)
            free -= max(0, kept.units.get(resource, 0) - used)
    return free


def _cards_asked(
    machine: Machine, units: Mapping[str, int], gpu_memory: int | None
) -> dict[str, Sequence[Card]]:
    """For each resource that is granted card by card, the cards to choose from."""
    asked: dict[str, Sequence[Card]] = {}
    for resource, cards in machine.cards.items():
        if resource in units and cards[0].capacity is None:
            asked[resource] = cards
    if gpu_memory:
        asked[GPU] = [card for card in machine.cards.get(GPU, ()) if card.capacity is None]
    if machine.metered and _metered_amounts(machine.metered, units):
        asked[METERED] = machine.metered
    return asked


def _metered_amounts(cards: Sequence[Card], units: Mapping[str, int]) -> dict[str, int]:
    sold = {name for card in cards if card.capacity for name in card.capacity.units}
    return {name: count for name, count in units.items() if name in sold}


def _narrow(
    node_name: str, machine: Machine, shape: Shape, cards: dict[str, Sequence[Card]]
) -> Obstacle | None:
    """Drop from `cards` those that a constraint rules out."""
    everything = dict(cards)
    for constraint in shape.constraints:
        filtered = [
            r for r, found in everything.items() if defines(machine, found, constraint.name)
        ]
        if not filtered and not constraint.holds(node_values(node_name, machine, constraint.name)):
            return Obstacle("constraint", str(constraint))
        for resource in filtered:
            cards[resource] = satisfying(machine, cards[resource], constraint)
            if not cards[resource]:
                return Obstacle("constraint", str(constraint))
    return None


def _is_filtered(
    machine: Machine, shape: Shape, units: Mapping[str, int], cards: Mapping[str, object]
) -> bool:
    takes_gpu = GPU in units or GPU in cards or METERED in cards
    return not takes_gpu and not shape.gpu_resources and GPU in machine.units


def shortage(
    node: Node, machine: Machine, units: Mapping[str, int], role: str | None
) -> Obstacle | None:
    """The resource of which the largest part is missing."""
    total = machine.units
    used = node.used
    worst = None
    for name, wanted in units.items():
        if machine.reserved:
            free = available(node, machine, name, role)
        else:
            free = total.get(name, 0) - used.get(name, 0)
        if free < wanted and (worst is None or free * worst.wanted < worst.found * wanted):
            worst = Obstacle("amount", name, wanted, max(0, free))
    return worst


def _picks(
    node: Node,
    shape: Shape,
    resource: str,
    units: Mapping[str, int],
    cards: Sequence[Card],
    room: int | None,
) -> list[Pick] | Obstacle:
    """The ways to take one resource from its cards, best first."""
    if resource == METERED:
        return _metered_picks(node, units, cards)
    wanted = units.get(resource, 0)
    memory = (shape.gpu_memory or 0) if resource == GPU else 0
    if wanted < UNIT:
        return _shared_picks(node, resource, cards, wanted, memory, room)
    count, fraction = divmod(wanted, UNIT)
    # One process can use only one MIG slice, so slices are no answer to "several GPUs".
    takes_slices = count == 1 or any(c.name.startswith("gpu.mig") for c in shape.constraints)
    use = node.device_use
    excluded = node.excluded
    is_any_as_good = count == 1 and node.machine is not None and not node.machine.is_linked
    idle = []
    for card in cards:
        if card.id in use or card.state != "ok" or card.id in excluded:
            continue
        if (card.outside_memory or card.outside_unmeasured) and card.has_outsiders:
            continue
        if card.sold_as < memory or (card.kind == "mig" and not takes_slices):
            continue
        if is_any_as_good and card.kind != "mig" and not (fraction or card.is_unified):
            return [((card, part_of(card)),)]
        idle.append(card)
    if len(idle) < count or fraction:
        return Obstacle("cards", resource, wanted, min(len(idle), count) * UNIT)
    if memory and any(card.is_unified for card in idle):
        # Cards with memory of their own go first, as they take none of the node's.
        own = [card for card in idle if not card.is_unified]
        unified = [card for card in idle if card.is_unified]
        idle = own + unified[: max(0, count - len(own))] if own else unified
    if count == 1:
        idle = [card for card in idle if card.kind != "mig"] or idle
    return [tuple([(card, part_of(card)) for card in best_connected(idle, count)])]


def _shared_picks(
    node: Node, resource: str, cards: Sequence[Card], share: int, memory: int, room: int | None
) -> list[Pick] | Obstacle:
    best: dict[object, tuple[tuple[bool, bool, int, int], Card, int, int]] = {}
    most = 0
    for card in cards:
        free_share, free_memory = room_on(node, card)
        # A desktop's memory comes and goes, so it counts only against a request for exact bytes.
        if (free := free_memory - card.display_memory if memory else free_share) > most:
            most = free
        if free_share < share or (booked := booking_on(card, share, memory)) is None:
            continue
        taken_share, taken_memory = booked
        has_bytes = taken_memory <= free_memory and (memory <= free or not taken_memory)
        if taken_share <= free_share and has_bytes:
            # The smallest share first: it leaves most of the node's total to a gang's other slots.
            order = (memory > 0 and card.is_unified, free_share != room, taken_share, free_share)
            cost = (taken_share, card.draws, card.is_unified)
            if cost not in best or order < best[cost][0]:
                best[cost] = order, card, taken_share, taken_memory
    if not best:
        if memory and (most < memory or not share):
            return Obstacle("cards", "gpu_memory", memory, min(most, memory - 1))
        most = max((room_on(node, card)[0] for card in cards if not card.is_exclusive), default=0)
        return Obstacle("cards", resource, share, min(most, share - 1))
    ranked = sorted(best.values(), key=lambda found: found[0])
    return [((card, part_of(card, *taken)),) for _, card, *taken in ranked]


def _metered_picks(
    node: Node, units: Mapping[str, int], cards: Sequence[Card]
) -> list[Pick] | Obstacle:
    amounts = _metered_amounts(node.machine.metered if node.machine else (), units)
    fullest_first = sorted(cards, key=lambda card: room_on(node, card)[0])
    picks: list[Pick] = [
        ((card, part),) for card in fullest_first if (part := metered_part(node, card, amounts))
    ]
    if picks:
        return picks
    name = max(amounts, key=lambda name: amounts[name] / max(1, _most_left(node, cards, name)))
    return Obstacle("cards", name, amounts[name], min(_most_left(node, cards, name), amounts[name]))


def _most_left(node: Node, cards: Sequence[Card], name: str) -> int:
    left = [0]
    for card in cards:
        if card.capacity and room_on(node, card)[0]:
            use = node.device_use.get(card.id)
            used = use.amounts.units.get(name, 0) if use else 0
            left.append(card.capacity.units.get(name, 0) - used)
    return max(left)


def _slot(
    node: Node, machine: Machine, shape: Shape, profile: ResourceProfile, pick: Pick
) -> Slot | Obstacle:
    if shape.gpu_memory and machine.has_unified:
        pick = tuple((card, with_host_memory(card, part, shape.gpu_memory)) for card, part in pick)
    if shape.gpu_memory or (machine.has_draws and any(card.draws for card, _ in pick)):
        profile = _all_taken(shape, profile, pick)
        if refusal := shortage(node, machine, profile.units, shape.role):
            return refusal
    devices = tuple(map(_PART, pick))
    items = []
    named = len(devices)
    for resource in {pool.resource: None for pool in machine.pools} if machine.pools else ():
        if wanted := profile.units.get(resource, 0):
            count, fraction = divmod(wanted, UNIT)
            if (named := named + count) * shape.count > MAX_NAMED_PER_LEASE:
                break
            found = tuple(itertools.islice(_free_items(node, machine, resource, shape.role), count))
            if len(found) < count or fraction:
                return Obstacle("items", resource, wanted, len(found) * UNIT)
            items.append((resource, found))
    if named * shape.count > MAX_NAMED_PER_LEASE:
        return Obstacle("named", "items", named * shape.count, MAX_NAMED_PER_LEASE)
    return Slot(node.name, profile, devices, tuple(items))


def _all_taken(shape: Shape, profile: ResourceProfile, pick: Pick) -> ResourceProfile:
    """`profile` with the share that gpu_memory comes to, and what the cards draw."""
    units = dict(profile.units)
    if shape.gpu_memory:
        units[GPU] = sum(part.share for _, part in pick if part.resource == GPU)
    # A default slot is a part of the whole machine, so it has its cards' draw in it.
    if shape.profile is not ResourceProfile.UNKNOWN:
        for card, part in pick:
            for name, drawn in drawn_by(card, part).items():
                units[name] = units.get(name, 0) + drawn
    return profile if units == profile.units else ResourceProfile.from_units(units)


def _free_items(
    node: Node, machine: Machine, resource: str, role: str | None
) -> Iterator[int | str]:
    taken = node.used_items.get(resource, ())
    given: set[int | str] = set()  # pools may overlap
    for owner in dict.fromkeys((role, None)):
        for pool in machine.pools:
            if (pool.resource, pool.role) == (resource, owner):
                ranges = [range(first, last + 1) for first, last in pool.ranges]
                items: Iterator[int | str] = itertools.chain(*ranges, pool.items)
                for item in items:
                    if item not in taken and item not in given:
                        given.add(item)
                        yield item
