"""What ranking sees: nodes reduced to what is free on them, and requests to what they take.

Both are optimistic. They may let through what the matcher then refuses, but never the reverse.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

from slotbus.core.placement.attributes import NODE
from slotbus.core.placement.cards import booking
from slotbus.core.placement.matcher import Obstacle, profile_on, screen
from slotbus.core.state.machine import Machine
from slotbus.core.state.terms import Shape
from slotbus.messages import PoolSettings
from slotbus.messages.constraints import Constraint
from slotbus.messages.limits import MAX_DEVICES_PER_NODE
from slotbus.resources import GPU, UNIT, ResourceProfile

_UNFILTERED = PoolSettings()
_MOST_VERDICTS = 64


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
    if shape.profile is ResourceProfile.UNKNOWN:
        return Ask()
    units = shape.profile.units
    gpu = units.get(GPU, 0)
    if shape.gpu_memory and gpu < UNIT:
        gpu = max(1, booking(card_memory, gpu, shape.gpu_memory)[0])
    cards, share = min(gpu // UNIT, MAX_DEVICES_PER_NODE), gpu if gpu < UNIT else 0
    return Ask(units.get("cpu", 0), units.get("memory", 0), cards, share)


def is_identity(name: str) -> bool:
    """Whether the attribute names one node or device, so that no two machines share a value."""
    return name == NODE or name.endswith(".id")


class Kind:
    """Machines with the same cards and cores, and equal in every attribute that was asked about."""

    __slots__ = ("_verdicts", "card_memory", "gpus", "key", "machine", "members", "memo")

    def __init__(self, key: Hashable, machine: Machine) -> None:
        self.key = key
        self.machine = machine  # any one of them
        self.gpus = machine.total.units.get(GPU, 0)
        self.card_memory = max((c.memory or 0 for c in machine.cards.get(GPU, ())), default=0)
        self.members = 0
        self.memo: Any = None  # the policy's own, like a vacancy's
        self._verdicts: dict[tuple[tuple[Constraint, ...], bool], bool] = {}

    def admits(self, shape: Shape, settings: PoolSettings = _UNFILTERED) -> bool:
        """Whether the constraints and the pool's filter let the shape on such a machine."""
        if shape.profile is ResourceProfile.UNKNOWN:
            return True  # default slots differ within a kind
        if shape.gpu_memory and shape.gpu_memory > self.card_memory:
            return False
        if settings.filter_gpu_resources or self.machine.metered or len(self.machine.cards) > 1:
            return self._screen(shape, settings)
        if not shape.constraints:
            return True
        takes_cards = shape.gpu_memory or not shape.profile.units.keys().isdisjoint(
            self.machine.cards
        )
        key = (shape.constraints, bool(takes_cards))
        if (verdict := self._verdicts.get(key)) is None:
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            verdict = self._verdicts[key] = self._screen(shape, settings)
        return verdict

    def _screen(self, shape: Shape, settings: PoolSettings) -> bool:
        shared = tuple(c for c in shape.constraints if not is_identity(c.name))
        if shape.node is not None or shared != shape.constraints:
            shape = dataclasses.replace(shape, node=None, constraints=shared)
        units = profile_on(self.machine, shape).units
        return not isinstance(screen("", self.machine, shape, units, settings), Obstacle)


class Vacancy:
    """What is free on one or more nodes, which are therefore equally good places."""

    __slots__ = ("cpu", "gpu", "idle", "key", "kind", "memo", "memory", "places", "rooms", "stamp")

    def __init__(self, key: "VacancyKey") -> None:
        self.key = key
        self.kind, self.cpu, self.memory, self.rooms, _ = key
        self.gpu = sum(self.rooms)
        self.idle = self.rooms.count(UNIT)
        self.places: list[int] = []  # its nodes' places in the fleet, negated and ascending
        self.stamp = 0  # when a node last joined
        self.memo: Any = None  # the policy's own; cleared whenever its costs change

    def holds(self, ask: Ask) -> bool:
        cpu, memory, cards, share = ask
        if cpu > self.cpu or memory > self.memory or cards > self.idle:
            return False
        return not share or (self.gpu > 0 and share <= self.rooms[-1])

    def copies(self, ask: Ask) -> int | None:
        """At most how many such slots one node takes. None if they take none of these amounts."""
        cpu, memory, cards, share = ask
        limits = [
            f // n for f, n in ((self.cpu, cpu), (self.memory, memory), (self.idle, cards)) if n
        ]
        if share:
            limits.append(sum([room // share for room in self.rooms]))
        return min(limits, default=None)


VacancyKey = tuple[Kind, int, int, tuple[int, ...], Hashable]
"""The kind; free cpu and memory; each GPU's free share, ascending and without zeros; all else."""
