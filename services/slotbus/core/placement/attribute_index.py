"""One attribute over all the nodes of the index, for constraints and for a gang's groups."""

from collections.abc import Iterator

import numpy as np

from slotbus.core.budget import Budget, Search
from slotbus.core.placement.attributes import defines, node_values
from slotbus.core.placement.columns import Columns, Mask, Numbers
from slotbus.core.state.node import Node
from slotbus.messages.constraints import Constraint

_ENTRY, _VALUE = range(2)


class AttributeIndex:
    """Nodes with the same values share an entry, so a question is put once to each entry."""

    def __init__(self, name: str, size: int) -> None:
        self.filled = 0  # the rows below this are indexed
        self.entry_of_row = np.zeros(size, np.intp)
        self._name = name
        # An entry is a node's values, and whether its cards define the attribute.
        self._entries: dict[tuple[tuple[str, ...], bool], int] = {((), False): 0}
        self._by_cards: list[int] = []
        self._values: dict[str, int] = {}
        self._entries_with: list[list[int]] = []  # by value
        self._pairs = Columns(2, np.intp)  # each entry with each of its values

    def __len__(self) -> int:
        return len(self._entries)

    def set(self, row: int, node: Node) -> None:
        key: tuple[tuple[str, ...], bool] = ((), False)
        if machine := node.machine:
            is_by_cards = defines(machine, machine.by_id.values(), self._name)
            key = (tuple(node_values(node.name, machine, self._name)), is_by_cards)
        if key not in self._entries:
            self._add_entry(*key)
        self.entry_of_row[row] = self._entries[key]

    def satisfying(self, constraint: Constraint, budget: Budget) -> Search[Mask]:
        """Where the constraint would choose among a node's cards, only `=` rules the node out."""
        entry_of_row = self.entry_of_row.copy()
        verdicts = np.full(len(self), constraint.relation == "!=")
        if constraint.relation in ("=", "!="):
            for value in self._values.keys() & constraint.values:
                verdicts[self._entries_with[self._values[value]]] = constraint.relation == "="
        else:
            for (values, _), entry in list(self._entries.items()):
                verdicts[entry] = constraint.holds(values)
                if budget.charge(3 + 12 * len(values)):
                    yield
        if constraint.relation != "=":
            verdicts[[entry for entry in self._by_cards if entry < len(verdicts)]] = True
        mask: Mask = verdicts[entry_of_row]
        return mask

    def sums(self, by_row: Numbers) -> Numbers:
        """For each value, the sum over the nodes that have it."""
        by_entry = np.bincount(self.entry_of_row, by_row, len(self))
        pairs = self._pairs
        return np.bincount(pairs[_VALUE], by_entry[pairs[_ENTRY]], 1).astype(np.float64)

    def groups(self, room: Numbers, least: int, costs: Numbers) -> Iterator[Mask]:
        """The nodes of each value that has `least` room, by the lowest sum of `costs` first."""
        order = np.where(self.sums(room) >= least, self.sums(costs), np.inf)
        while order[value := int(order.argmin())] < np.inf:
            order[value] = np.inf
            yield np.isin(self.entry_of_row, self._entries_with[value]) & (room > 0)

    def _add_entry(self, values: tuple[str, ...], is_by_cards: bool) -> None:
        entry = self._entries[values, is_by_cards] = len(self)
        if is_by_cards:
            self._by_cards.append(entry)
        for value in values:
            if (number := self._values.setdefault(value, len(self._values))) == len(
                self._entries_with
            ):
                self._entries_with.append([])
            self._entries_with[number].append(entry)
            self._pairs.resize(self._pairs.size + 1)
            self._pairs.cells[:, self._pairs.size - 1] = (entry, number)
