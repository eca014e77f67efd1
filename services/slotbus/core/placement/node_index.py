"""The scheduler's one index of the fleet. Each node has a row, and `update` follows its changes.

It is read in two ways. Columns of numbers rule out thousands of nodes in a few array operations,
and open nodes with the same free amounts share a `Vacancy`, which a policy ranks once.
"""

import bisect
from collections import Counter
from collections.abc import Collection, Hashable, Iterable

import numpy as np

from slotbus.core.budget import Budget, Search
from slotbus.core.faults import Faults
from slotbus.core.placement.attribute_index import AttributeIndex
from slotbus.core.placement.attributes import CARD_FIELDS, NODE
from slotbus.core.placement.cards import room_on
from slotbus.core.placement.columns import Columns, Mask, Numbers
from slotbus.core.placement.diagnosis import mended
from slotbus.core.placement.vacancies import Kind, Vacancy, VacancyKey, is_plain, kind_key
from slotbus.core.state.changes import Changes, NodeChange
from slotbus.core.state.machine import Machine
from slotbus.core.state.node import UNSCHEDULABLE_REASONS, Node
from slotbus.messages.limits import MAX_DEVICES_PER_NODE
from slotbus.resources import GPU, UNIT

Shelf = dict[Vacancy, None]
"""Vacancies in the order in which a node last joined them."""

# Any further resource gets no column, and is left to the matcher.
MOST_RESOURCES = 24
# The first three are values of `stamp`. Then come the node's kind and its state; its cards that
# are idle and that are in service; the largest one's memory for shares and whole; and its free GPU
# in all and on the emptiest card. Last, for each resource, what it has when healthy and is free.
CHANGED_AT, FREED_AT, RESHAPED_AT, KIND, REASON = range(5)
IDLE_CARDS, USABLE_CARDS, CARD_MEMORY, SOLD_AS, GPU_ROOM, LARGEST_ROOM, TOTAL = range(5, 12)
FREE = TOTAL + MOST_RESOURCES
EXISTS, IS_OPEN, IS_PLAIN = range(3)

_RANKED = ("cpu", "memory", GPU)
_MOST_ATTRIBUTES = 64
# An attribute with few values is one that policies may learn about, so kinds are told apart by it.
_FEW_VALUES = 16
_MOST_TOLD_APART = 8


class IndexedNode:
    """A node that has a machine, with all that changes only when the node is reshaped."""

    __slots__ = ("_default_slot", "_offers", "kind", "machine", "node", "others", "vacancy")
    kind: Kind

    def __init__(self, node: Node, machine: Machine) -> None:
        self.node = node
        self.machine = machine
        self.vacancy: Vacancy | None = None  # None unless it takes grants
        self.others = tuple([name for name in machine.units if name not in _RANKED])
        self._default_slot = frozenset(machine.default_slot.units.items())
        self._offers: dict[str, int] | None = None  # each GPU's share when no lease is on it
        if (cards := machine.cards.get(GPU)) and not any(card.capacity for card in cards):
            empty = node.emptied()
            self._offers = {card.id: room_on(empty, card)[0] for card in cards}

    def usable_cards(self) -> int:
        if self._offers is None:
            return -(-self.kind.gpus // UNIT)
        return sum(map(bool, self._offers.values()))

    def key(self) -> VacancyKey:
        """Nodes with one key are short of the same amounts, though their cards may differ."""
        used = self.node.used
        total = self.machine.units
        gpu = self.kind.gpus - used.get(GPU, 0)
        if self._offers is None:
            whole, part = divmod(max(0, gpu), UNIT)
            rooms = [part, *[UNIT] * min(whole, MAX_DEVICES_PER_NODE)]
        else:
            use = self.node.device_use
            rooms = [r - use[i][0] if i in use else r for i, r in self._offers.items()]
            rooms.sort()
        rest: tuple[Hashable, ...] = (gpu, self._default_slot)
        for name in self.others:
            rest += (total[name] - used.get(name, 0),)
        for role, kept in self.machine.reserved.items():
            by_role = self.node.used_by_role.get(role, {})
            rest += tuple([max(0, units - by_role.get(n, 0)) for n, units in kept.units.items()])
        # A machine may shrink below what it has granted.
        cpu = total.get("cpu", 0) - used.get("cpu", 0)
        memory = total.get("memory", 0) - used.get("memory", 0)
        free = tuple(rooms[bisect.bisect(rooms, 0) :])
        return self.kind, cpu if cpu > 0 else 0, memory if memory > 0 else 0, free, rest


class NodeIndex:
    """Masks have `size` entries. A search that holds one must be dropped when that grows."""

    def __init__(self, changes: Changes, budget: Budget, faults: Faults) -> None:
        self._faults = faults
        self.size = 0
        self.rows: dict[str, int] = {}  # in the order first seen, which settles ties
        self.members: list[IndexedNode] = []  # by row; one that left stays until its row is reused
        self.numbers = Columns(FREE + MOST_RESOURCES)
        self.flags = Columns(3, np.bool_)
        self.resources = {name: column for column, name in enumerate(_RANKED)}
        self.totals: dict[str, int] = {}  # over all machines
        self.kinds: dict[Hashable, Kind] = {}
        self.models: Counter[str] = Counter()  # of GPUs, with how many kinds have each
        self.told_apart: tuple[str, ...] = ()  # the nodes' attributes that every kind knows
        self.without_gpus: Shelf = {}
        self.with_gpus: Shelf = {}
        self.with_free_gpu: Shelf = {}
        self.stamp = 0  # rises with each change of a node
        self.freed_at = 0
        self.reshaped_at = 0
        self._changes = changes
        self._budget = budget
        self._vacancies: dict[VacancyKey, Vacancy] = {}
        self._attributes: dict[str, AttributeIndex] = {}
        self._defined = {NODE}  # every attribute that a machine has had
        self._spare_rows: list[int] = []
        self.kinds_seen = 0
        self._gpu_freed = 0
        self._gpu_taken = 0

    def vacancies(self) -> Collection[Vacancy]:
        return self._vacancies.values()

    def nodes(self, mask: Mask) -> Iterable[Node]:
        for row in np.flatnonzero(mask).tolist():
            yield self.members[row].node

    def mask_of(self, names: Iterable[str]) -> Mask:
        mask: Mask = np.zeros(self.size, np.bool_)
        mask[[self.rows[name] for name in names if name in self.rows]] = True
        return mask

    def amounts(self, first_column: int, resource: str) -> Numbers:
        """The TOTAL or FREE of a resource. Without a column it is none, or else any amount."""
        if resource in self.resources:
            return self.numbers[first_column + self.resources[resource]]
        return np.full(self.size, 1e30 if self.totals.get(resource) else 0.0)

    def charge(self, operations: int) -> bool:
        """For that many operations on whole columns."""
        return self._budget.charge(operations * (2 + self.size // 1500))

    def turnover(self) -> float:
        """GPU given back over GPU taken, at most 1. Each call halves the weight of the past."""
        ratio = min(1.0, self._gpu_freed / max(1, self._gpu_taken))
        self._gpu_freed //= 2
        self._gpu_taken //= 2
        return ratio

    def attribute(self, name: str) -> Search[AttributeIndex]:
        """It is indexed when it is first asked for."""
        if name not in self._defined:
            return AttributeIndex(name, self.size)
        if (found := self._attributes.get(name)) is None:
            if len(self._attributes) >= _MOST_ATTRIBUTES:
                del self._attributes[next(iter(self._attributes))]
            found = self._attributes[name] = AttributeIndex(name, self.size)
        while found.filled < len(self.members):
            member = self.members[found.filled]
            with self._faults.contained("indexing a node", member.node.name):
                found.set(found.filled, member.node)
            found.filled += 1
            if self._budget.charge(8 + 2 * len(member.machine.by_id)):
                yield
        return found

    def tell_apart(self, name: str) -> None:
        """Have every node indexed again, by a kind that knows this attribute, if it is worth it."""
        is_coarse = name != NODE and 0 < len(self._attributes.get(name, ())) <= _FEW_VALUES
        if is_coarse and name not in self.told_apart and len(self.told_apart) < _MOST_TOLD_APART:
            self.told_apart += (name,)
            for row in self.rows.values():
                self._changes.nodes[self.members[row].node] = NodeChange.RESHAPED
            self._budget.charge(len(self.rows))

    def update(self, node: Node, change: NodeChange) -> None:
        self.stamp += 1
        if change is NodeChange.RESHAPED:
            self._enrol(node)
        row = self.rows.get(node.name)
        if row is None or (member := self.members[row]).node is not node:
            return
        self._budget.spent += 12 + len(member.machine.by_id) // 2
        cells = self.numbers.view
        cells[CHANGED_AT, row] = self.stamp
        if change:
            cells[FREED_AT, row] = self.freed_at = self.stamp
        if node.unschedulable is not None:
            return
        before = self._leave(row)
        after = self._join(row, member.key())
        if before is not None and after.gpu > before.gpu:
            self._gpu_freed += after.gpu - before.gpu
        elif before is not None:
            self._gpu_taken += before.gpu - after.gpu
        cells[IDLE_CARDS, row] = after.idle
        cells[GPU_ROOM, row] = after.gpu
        cells[LARGEST_ROOM, row] = after.rooms[-1] if after.rooms else 0
        cells[FREE, row] = after.cpu
        cells[FREE + 1, row] = after.memory
        gpu = member.kind.gpus - node.used.get(GPU, 0)
        cells[FREE + 2, row] = gpu if gpu > 0 else 0
        for name in member.others:
            if name in self.resources:
                free = member.machine.units[name] - node.used.get(name, 0)
                cells[FREE + self.resources[name], row] = max(0, free)

    def remove(self, name: str) -> None:
        if (row := self.rows.pop(name, None)) is None:
            return
        member = self.members[row]
        self._leave(row)
        self._spare_rows.append(row)
        self.numbers.cells[:, row] = self.flags.cells[:, row] = 0
        self.numbers.cells[[CHANGED_AT, RESHAPED_AT], row] = self.reshaped_at = self.stamp
        for resource, units in member.machine.units.items():
            self.totals[resource] -= units
        member.kind.members -= 1
        if not member.kind.members:
            del self.kinds[member.kind.key]
            for model in member.kind.models:
                self.models[model] -= 1
                if not self.models[model]:
                    del self.models[model]

    def _enrol(self, node: Node) -> None:
        self.remove(node.name)  # its row is the next to be given out, so it keeps it
        if (machine := node.machine) is None:
            return
        self._budget.charge(50 + len(machine.by_id) * (6 + 2 * len(self._attributes)))
        member = IndexedNode(node, machine)
        member.kind = self._kind_of(node, machine)
        row = self._spare_rows.pop() if self._spare_rows else self._new_row()
        self.members[row : row + 1] = [member]
        self.rows[node.name] = row
        for name, units in machine.units.items():
            self.totals[name] = self.totals.get(name, 0) + units
        cells = self.numbers.cells[:, row]
        for name, units in mended(machine).units.items():
            if name in self.resources or len(self.resources) < MOST_RESOURCES:
                cells[TOTAL + self.resources.setdefault(name, len(self.resources))] = units
        cells[RESHAPED_AT] = self.reshaped_at = self.stamp
        cells[KIND] = member.kind.number
        cells[REASON] = UNSCHEDULABLE_REASONS.index(node.unschedulable or "absent")
        cells[USABLE_CARDS] = member.usable_cards()
        cells[CARD_MEMORY] = member.kind.card_memory
        cells[SOLD_AS] = member.kind.sold_as
        self.flags.cells[:, row] = (True, node.unschedulable is None, is_plain(node, machine))
        self._defined.update(machine.attributes)
        for attribute in self._attributes.values():
            attribute.set(row, node)

    def _new_row(self) -> int:
        if len(self.members) == self.size:
            added = 16 + self.size // 8
            self.size += added
            self.numbers.resize(self.size)
            self.flags.resize(self.size)
            for attribute in self._attributes.values():
                attribute.entry_of_row = np.pad(attribute.entry_of_row, (0, added))
        return len(self.members)

    def _kind_of(self, node: Node, machine: Machine) -> Kind:
        key = kind_key(node, machine, self.told_apart)
        if (kind := self.kinds.get(key)) is None:
            self.kinds_seen += 1
            kind = self.kinds[key] = Kind(key, self.kinds_seen, machine, self.told_apart)
            self.models.update(kind.models)
            for card in machine.by_id.values():
                self._defined.update(card.attributes)
                self._defined.update(f"{card.resource}.{field}" for field in CARD_FIELDS)
        kind.members += 1
        return kind

    def _join(self, row: int, key: VacancyKey) -> Vacancy:
        if (vacancy := self._vacancies.get(key)) is None:
            vacancy = self._vacancies[key] = Vacancy(key)
        self.members[row].vacancy = vacancy
        bisect.insort(vacancy.places, -row)
        vacancy.stamp = self.stamp
        for shelf in self._shelves(vacancy):
            shelf.pop(vacancy, None)
            shelf[vacancy] = None
        return vacancy

    def _leave(self, row: int) -> Vacancy | None:
        if (vacancy := self.members[row].vacancy) is None:
            return None
        self.members[row].vacancy = None
        del vacancy.places[bisect.bisect_left(vacancy.places, -row)]
        if not vacancy.places:
            vacancy.stamp = 0
            del self._vacancies[vacancy.key]
            for shelf in self._shelves(vacancy):
                del shelf[vacancy]
        return vacancy

    def _shelves(self, vacancy: Vacancy) -> tuple[Shelf, ...]:
        if not vacancy.kind.gpus:
            return (self.without_gpus,)
        return (self.with_gpus, self.with_free_gpu) if vacancy.gpu else (self.with_gpus,)
