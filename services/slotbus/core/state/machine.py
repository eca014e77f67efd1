"""A node's inventory, in the compact form that placement reads."""

import sys
from collections.abc import Mapping, Sequence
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
    units: dict[str, int]  # the same, in the form that is quickest to read
    default_slot: ResourceProfile
    reserved: Mapping[str, ResourceProfile]
    pools: tuple[ItemPool, ...]
    cards: Mapping[str, tuple[Card, ...]]  # by resource
    attributes: Mapping[str, str]
    by_id: Mapping[str, Card]
    metered: tuple[Card, ...]  # those of the cards that are sold by amounts
    is_linked: bool  # some of its cards are closer to each other than others
    refusal: str | None  # why it can start no job
    former_names: tuple[str, ...]


_NOTHING: Mapping[str, str] = {}


def machine_of(inventory: Inventory) -> Machine:
    devices = inventory.with_logical_gpus().devices
    bare = Machine(
        total=inventory.total,
        units=dict(inventory.total.units),
        default_slot=inventory.default_slot or inventory.total,
        reserved=inventory.reserved,
        pools=tuple(inventory.pools),
        cards={},
        attributes=_shared(inventory.attributes),
        by_id={},
        metered=(),
        is_linked=any(device.links or device.numa != devices[0].numa for device in devices),
        refusal=inventory.why_no_jobs,
        former_names=tuple(dict.fromkeys(inventory.former_names)),
    )
    return with_cards(bare, [_card(device) for device in devices])


def with_cards(machine: Machine, cards: Sequence[Card]) -> Machine:
    by_resource: dict[str, list[Card]] = {}
    for card in cards:
        by_resource.setdefault(card.resource, []).append(card)
    return machine._replace(
        cards={resource: tuple(found) for resource, found in by_resource.items()},
        by_id={card.id: card for card in cards},
        metered=tuple(card for card in cards if card.capacity is not None),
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
