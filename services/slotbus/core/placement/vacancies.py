"""What ranking sees: nodes reduced to what is free on them, and requests to what they take.

Both are optimistic. They may let through what the matcher then refuses, but never the reverse.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

from slotbus.core.placement.attributes import models_of
from slotbus.core.placement.cards import booking
from slotbus.core.placement.matcher import Obstacle, screen
from slotbus.core.state.machine import Card, Machine, with_cards
from slotbus.core.state.node import Node
from slotbus.core.state.terms import Shape
from slotbus.messages import PoolSettings
from slotbus.messages.limits import MAX_COUNT, MAX_DEVICES_PER_NODE
from slotbus.resources import GPU, UNIT, ResourceProfile

_UNFILTERED = PoolSettings()
_MOST_EXCLUSIONS = 64
_OF_GPUS = f"{GPU}."


class Ask(NamedTuple):
    """One slot, in the units of `ResourceProfile.units`. It has cards or a share, never both."""

    cpu: int = 0
    memory: int = 0
    cards: int = 0
    share: int = 0

    @property
    def gpu(self) -> int:
        return self.cards * UNIT + self.share


def ask_of(shape: Shape, card_memory: int | None = None) -> Ask:
    """The least that a slot takes where the largest card has `card_memory`."""
    units = shape.asked
    gpu = units.get(GPU, 0)
    if shape.gpu_memory and gpu < UNIT:
        gpu = max(1, booking(card_memory, gpu, shape.gpu_memory)[0])
    cards = min(gpu // UNIT, MAX_DEVICES_PER_NODE)
    share = gpu if gpu < UNIT else 0
    return Ask(units.get("cpu", 0), units.get("memory", 0), cards, share)


def only_gpus(shape: Shape) -> Shape:
    """As many slots as a gang may have, each with the shape's GPUs and nothing else."""
    profile = ResourceProfile.from_units({GPU: shape.asked.get(GPU, 0)})
    return dataclasses.replace(shape, profile=profile, count=MAX_COUNT)


def is_known_to_kinds(name: str, told_apart: tuple[str, ...]) -> bool:
    """Whether all the machines of one kind meet a constraint on this attribute alike."""
    return not name.endswith(".id") and (name.startswith(_OF_GPUS) or name in told_apart)


def is_plain(node: Node, machine: Machine) -> bool:
    """Whether its free amounts and rooms say all about what fits on it."""
    if node.excluded or machine.reserved or machine.pools or machine.metered:
        return False
    cards = machine.by_id.values()
    if any(card.is_exclusive for card in cards):
        return False
    is_odd = any(c.state != "ok" or c.has_outsiders or c.kind == "mig" or c.draws for c in cards)
    return len(set(map(_spec, cards))) <= 1 and not is_odd


def kind_key(node: Node, machine: Machine, told_apart: tuple[str, ...]) -> Hashable:
    """It leaves out memory and other plain amounts, in which hardly two machines agree."""
    total = machine.units
    specs = [(card.index, _spec(card)) for card in machine.by_id.values()]
    health = [
        (card.state, card.has_outsiders, card.display_memory, card.id in node.excluded)
        for card in machine.by_id.values()
    ]
    known = [item for item in machine.attributes.items() if is_known_to_kinds(item[0], told_apart)]
    for_cards = total.get("memory") if machine.has_unified else None
    amounts = (total.get(GPU, 0), total.get("cpu", 0), for_cards, *total)
    kept = (*machine.reserved.items(), repr(machine.pools) if machine.pools else None)
    return told_apart, amounts, kept, tuple(known), tuple(specs), tuple(health)


def _spec(card: Card) -> Hashable:
    hardware = (card.resource, card.model, card.memory, card.kind, card.capacity, card.draws)
    selling = (card.usable, card.is_unified, card.is_exclusive)
    return hardware, selling, *card.attributes.items()


class Kind:
    """Machines with the same cards and cores, and equal in every attribute that kinds know."""

    def __init__(
        self, key: Hashable, number: int, machine: Machine, told_apart: tuple[str, ...]
    ) -> None:
        self.key = key
        self.number = number
        self.machine = machine  # any one of them
        self.gpus = machine.units.get(GPU, 0)
        gpus = machine.cards.get(GPU, ())
        self.card_memory = max((card.usable for card in gpus), default=0)
        self.sold_as = max((card.sold_as for card in gpus), default=0)
        self.has_no_shares = bool(gpus) and all(card.is_exclusive for card in gpus)
        self.members = 0
        self.work = 0  # done since a caller last charged it to the budget
        self.memo: Any = None  # the policy's own, like a vacancy's
        self._told_apart = told_apart
        # Constraints that kinds know, but for the index, see no difference between like cards.
        distinct = {_spec(card): card for card in machine.by_id.values()}
        self._reduced = with_cards(machine, list(distinct.values()))
        self.models = models_of(self._reduced)
        self._exclusions: dict[Hashable, str | None] = {}

    def admits(self, shape: Shape, settings: PoolSettings = _UNFILTERED) -> bool:
        """Whether such a machine may take the shape, by its cards and the shape's constraints."""
        if shape.gpu_memory and shape.gpu_memory > self.sold_as:
            return False
        if self.has_no_shares and 0 < shape.asked.get(GPU, 0) < UNIT:
            return False
        return self.exclusion(shape, settings) is None

    def take_work(self) -> int:
        work = self.work
        self.work = 0
        return work

    def exclusion(self, shape: Shape, settings: PoolSettings) -> str | None:
        """What keeps the shape off such a machine, if anything: `constraint` or `filtered`."""
        is_filtered = settings.filter_gpu_resources and not shape.gpu_resources
        # Default slots differ within a kind.
        if not (shape.constraints or is_filtered) or shape.profile is ResourceProfile.UNKNOWN:
            return None
        known = [c for c in shape.constraints if is_known_to_kinds(c.name, self._told_apart)]
        key = (*known, is_filtered, bool(shape.gpu_memory), *shape.asked)
        if key not in self._exclusions:
            if len(self._exclusions) >= _MOST_EXCLUSIONS:
                self._exclusions.clear()
            shape = dataclasses.replace(shape, node=None, constraints=tuple(known))
            names_index = any(constraint.name.endswith(".index") for constraint in known)
            machine = self.machine if names_index else self._reduced
            # Each model that is named is compared with each card's, word by word.
            tests = sum(len(one.values) if one.names_models else 1 for one in known)
            self.work += 15 + 5 * len(machine.by_id) * tests
            found = screen("", machine, shape, shape.asked, settings)
            self._exclusions[key] = found.kind if isinstance(found, Obstacle) else None
        return self._exclusions[key]


class Vacancy:
    """What is free on one or more nodes, which are therefore equally good places."""

    __slots__ = ("cpu", "gpu", "idle", "key", "kind", "memo", "memory", "places", "rooms", "stamp")

    def __init__(self, key: "VacancyKey") -> None:
        self.key = key
        self.kind, self.cpu, self.memory, self.rooms, _ = key
        self.gpu = sum(self.rooms)
        self.idle = self.rooms.count(UNIT)
        self.places: list[int] = []  # its nodes' rows in the index, negated and ascending
        self.stamp = 0  # when a node last joined
        self.memo: Any = None  # the policy's own; cleared whenever its costs change

    def holds(self, ask: Ask) -> bool:
        cpu, memory, cards, share = ask
        if cpu > self.cpu or memory > self.memory or cards > self.idle:
            return False
        return not share or (self.gpu > 0 and share <= self.rooms[-1])

    def copies(self, ask: Ask) -> int | None:
        """At most how many such slots one node takes. None if they take none of these amounts."""
        amounts = ((self.cpu, ask.cpu), (self.memory, ask.memory), (self.idle, ask.cards))
        limits = [free // asked for free, asked in amounts if asked]
        if ask.share:
            limits.append(sum([room // ask.share for room in self.rooms]))
        return min(limits, default=None)


VacancyKey = tuple[Kind, int, int, tuple[int, ...], Hashable]
"""The kind; free cpu and memory; each GPU's free share, ascending and without zeros; all else."""
