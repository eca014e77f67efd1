"""Every node, and which of them take grants."""

from slotbus.core.machine import machine_of
from slotbus.core.node import Closure, Node, Sighting
from slotbus.messages import NodeRow, Progress, RowUpdate
from slotbus.messages.nodes import is_fresh


class Changes:
    """The nodes that changed since a watcher last looked, in order. The watcher clears it."""

    def __init__(self) -> None:
        self.touched: dict[Node, None] = {}  # in any way; a dropped node comes as "absent"
        self.gained: dict[Node, None] = {}  # something that did not fit there may fit now
        self.reshaped: dict[Node, None] = {}  # its machine, cordons or closure


class Fleet:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.reattached: dict[str, None] = {}  # whose attachments changed; the leader clears it
        self._read_to: dict[int, float] = {}
        self._fresh: set[int] = set()
        self._watchers: list[Changes] = []

    def watch(self) -> Changes:
        changes = Changes()
        for seen in (changes.touched, changes.gained, changes.reshaped):
            seen.update(dict.fromkeys(self.nodes.values()))
        self._watchers.append(changes)
        return changes

    def unwatch(self, changes: Changes) -> None:
        self._watchers.remove(changes)

    def node(self, name: str) -> Node:
        if (node := self.nodes.get(name)) is None:
            node = self.nodes[name] = Node(name)
        return node

    def observe(self, row: NodeRow | RowUpdate) -> Node | None:
        """Take in a row, and return its node unless a newer row is known."""
        node = self.node(row.node)
        if row.version <= node.sighting.version:
            return None
        node.sighting = Sighting(
            row.version,
            row.partition,
            row.is_heard,
            row.reporter,
            row.applied,
            row.assigned,
            row.leases,
            tuple(row.slots),
        )
        if isinstance(row, NodeRow) and (machine := machine_of(row.inventory)) != node.machine:
            node.machine = machine
            self.reshaped(node)
        self.review(node)
        return node

    def observe_removal(self, name: str) -> None:
        if (node := self.nodes.get(name)) is not None:
            node.machine, node.sighting = None, Sighting(version=node.sighting.version)
            self.reshaped(node)
            self.review(node)
            self.drop_if_unused(node)

    def observe_progress(self, progress: Progress) -> None:
        read_to = progress.read_to_ms / 1000
        self._read_to[progress.partition] = max(read_to, self._read_to.get(progress.partition, 0))

    def set_time(self, wall: float) -> None:
        """Close the nodes of partitions that the table has fallen behind on, and open the rest."""
        fresh = {p for p, read_to in self._read_to.items() if is_fresh(read_to, wall)}
        if fresh != self._fresh:
            self._fresh = fresh
            for node in self.nodes.values():
                self.review(node)

    def has_machine(self, name: str) -> bool:
        return name in self.nodes and self.nodes[name].machine is not None

    def is_current(self, node: Node) -> bool:
        return node.sighting.partition in self._fresh

    def drop_if_unused(self, node: Node) -> None:
        if node.machine is None and not node.slots and not node.cordons:
            del self.nodes[node.name]

    def review(self, node: Node) -> None:
        if (closure := self._closure(node)) != node.closure:
            node.closure = closure
            self.reshaped(node)

    def attachments_changed(self, name: str, seq: int) -> None:
        self.node(name).attachments_version = seq
        self.reattached[name] = None

    def taken(self, node: Node) -> None:
        for changes in self._watchers:
            changes.touched[node] = None

    def freed(self, node: Node) -> None:
        for changes in self._watchers:
            changes.touched[node] = changes.gained[node] = None

    def reshaped(self, node: Node) -> None:
        for changes in self._watchers:
            changes.touched[node] = changes.gained[node] = changes.reshaped[node] = None

    def _closure(self, node: Node) -> Closure | None:
        if node.machine is None:
            return "absent"
        if not node.sighting.is_heard:
            return "silent"
        if not self.is_current(node):
            return "stale"
        if None in node.cordons:
            return "cordoned"
        return "reconciling" if node.has_strays() or node.has_changed_hands() else None
