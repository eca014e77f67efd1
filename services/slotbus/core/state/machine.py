"""A node's inventory, in the compact form that placement reads."""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slotbus.messages import Device, Inventory, ItemPool
from slotbus.messages.card_names import sold_as
from slotbus.messages.inventory import OUTSIDE_MEMORY_FLOOR
from slotbus.resources import GPU, ResourceProfile


class Card(NamedTuple):
    """Any device; most fields are those of `Device`. An unknown size is 0 in the last two."""

    id: str
    resource: str
    index: int | None  # type: ignore[assignment]  # hides tuple.index
    model: str | None
    memory: int | None
    kind: str
    parent: str | None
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
    display_memory: int
    is_unified: bool
    is_exclusive: bool
    usable: int  # the memory that its shares divide
    sold_as: int  # the most gpu_memory that it serves whole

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
    has_unified: bool  # some of its cards have no memory but the node's
    has_draws: bool  # some of its cards take other resources from the node
    is_linked: bool  # some of its cards are closer to each other than others
    refusal: str | None  # why it can start no job
    former_names: tuple[str, ...]


JOBS_ATTRIBUTE = "slotbus.jobs"
"""Whose jobs a machine can start. It is an attribute so that a constraint can ask for it."""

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
        attributes=_attributes(inventory),
        by_id={},
        metered=(),
        has_unified=any(device.is_unified for device in devices),
        has_draws=any(device.draws for device in devices),
        is_linked=any(device.links or device.numa != devices[0].numa for device in devices),
        refusal=inventory.why_no_jobs,
        former_names=tuple(dict.fromkeys(inventory.former_names)),
    )
    node_memory = bare.units.get("memory")
    return with_cards(bare, [_card(device, node_memory) for device in devices])


def with_cards(machine: Machine, cards: Sequence[Card]) -> Machine:
    by_resource: dict[str, list[Card]] = {}
    for card in cards:
        by_resource.setdefault(card.resource, []).append(card)
    return machine._replace(
        cards={resource: tuple(found) for resource, found in by_resource.items()},
        by_id={card.id: card for card in cards},
        metered=tuple(card for card in cards if card.capacity is not None),
    )


def _attributes(inventory: Inventory) -> Mapping[str, str]:
    attributes = dict(inventory.attributes)
    attributes.pop(JOBS_ATTRIBUTE, None)
    if inventory.jobs_for:
        attributes[JOBS_ATTRIBUTE] = inventory.jobs_for
    return _shared(attributes)


def _card(device: Device, node_memory: int | None) -> Card:
    memory = device.memory or (node_memory if device.is_unified else None)
    named = device.attributes.get(f"{device.resource}.mig") or device.model
    name = named if named and device.memory else ""  # a model says nothing of the node's memory
    is_product = device.resource == GPU or device.api in ("cuda", "rocm")
    return Card(
        sys.intern(device.id),
        device.resource,
        device.index,
        device.model and sys.intern(device.model),
        memory,
        device.kind,
        device.parent,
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
        device.display_memory,
        device.is_unified,
        device.is_exclusive,
        max(1, memory - device.reserved_memory) if memory else 0,
        sold_as(memory, name) if memory and is_product else memory or 0,
    )


def _shared(texts: Mapping[str, str]) -> Mapping[str, str]:
    """A fleet repeats a few strings many thousand times."""
    return {sys.intern(name): sys.intern(value) for name, value in texts.items()} or _NOTHING
