"""A node's inventory, in the compact form that placement reads."""

import sys
from collections.abc import Mapping
from typing import NamedTuple

from slotbus.messages import Device, Inventory, ItemPool
from slotbus.messages.inventory import OUTSIDE_MEMORY_FLOOR
from slotbus.resources import ResourceProfile


class Card(NamedTuple):
    """Any device; the fields are those of `Device`."""

    id: str
    resource: str
    index: int | None  # type: ignore[assignment]  # hides tuple.index
    model: str | None
    memory: int | None
    kind: str
    api: str | None
    selector: str | None
    state: str
    reason: str
    numa: int | None
    links: Mapping[str, str]
    attributes: Mapping[str, str]
    capacity: ResourceProfile | None
    draws: ResourceProfile | None
    outside_memory: int
    outside_unmeasured: bool

    @property
    def has_outsiders(self) -> bool:
        return self.outside_unmeasured or self.outside_memory >= OUTSIDE_MEMORY_FLOOR


class Machine(NamedTuple):
    total: ResourceProfile
    default_slot: ResourceProfile
    reserved: Mapping[str, ResourceProfile]
    pools: tuple[ItemPool, ...]
    cards: Mapping[str, tuple[Card, ...]]  # by resource
    attributes: Mapping[str, str]
    metered: tuple[Card, ...] = ()  # those of the cards that are sold by amounts

    def all_cards(self) -> list[Card]:
        return [card for cards in self.cards.values() for card in cards]


_NOTHING: Mapping[str, str] = {}


def machine_of(inventory: Inventory) -> Machine:
    cards: dict[str, list[Card]] = {}
    for device in inventory.devices:
        cards.setdefault(device.resource, []).append(_card(device))
    return Machine(
        inventory.total,
        inventory.default_slot or inventory.total,
        inventory.reserved,
        tuple(inventory.pools),
        {resource: tuple(found) for resource, found in cards.items()},
        _shared(inventory.attributes),
        tuple(card for found in cards.values() for card in found if card.capacity is not None),
    )


def _card(device: Device) -> Card:
    return Card(
        sys.intern(device.id),
        device.resource,
        device.index,
        device.model and sys.intern(device.model),
        device.memory,
        device.kind,
        device.api,
        device.selector,
        device.state,
        device.reason,
        device.numa,
        _shared(device.links),
        _shared(device.attributes),
        device.capacity,
        device.draws,
        device.outside_memory,
        device.outside_unmeasured,
    )


def _shared(texts: Mapping[str, str]) -> Mapping[str, str]:
    """A fleet repeats a few strings many thousand times."""
    return {sys.intern(name): sys.intern(value) for name, value in texts.items()} or _NOTHING
