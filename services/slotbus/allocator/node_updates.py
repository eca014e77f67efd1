"""When to send a node's assignment and attachments, and when to send them again."""

import itertools
from collections.abc import Iterator, Mapping

from slotbus.bus import Envelope, partition_for
from slotbus.core import node_messages
from slotbus.core.pool import Core
from slotbus.core.state.node import Node
from slotbus.messages import Outgoing, pack, topics

REPAIR_AFTER_S = 4.0
_REPAIR_EVERY_S = 1.0
_MOST_PER_BATCH = 500
# The table has to join each assignment, so the busier the pool, the longer they are coalesced.
_PAUSE_S, _PAUSE_PER_NODE_S, _LONGEST_PAUSE_S = 0.1, 0.002, 1.0
_NEVER = (0, float("-inf"))


class NodeUpdates:
    def __init__(self, core: Core, partition_counts: Mapping[str, int]) -> None:
        self._core, self._fleet = core, core.state.fleet
        self._partition_counts = partition_counts
        self._changes = self._fleet.watch()
        self._changes.touched.clear()  # the first repair finds what is really behind
        self._fleet.reattached.clear()
        self._owed: dict[Node, None] = {}
        self._assigned: dict[str, tuple[int, float]] = {}  # the version sent, and when
        self._attached_at: dict[str, float] = {}
        self._flush_at = self._repair_at = float("-inf")

    def has_backlog(self) -> bool:
        return bool(self._owed)

    def due(self, now: float) -> list[Envelope]:
        """These show the state as it is, so they go with the batch that holds its last decision."""
        if now >= self._repair_at:
            self._repair_at = now + _REPAIR_EVERY_S
            self._find_lagging(now)
        if now >= self._flush_at and self._changes.touched:
            self._gather_changed(now)
        if not (self._owed or self._fleet.reattached):
            return []
        return [*self._attachments(now), *self._assignments(now)]

    def _gather_changed(self, now: float) -> None:
        changes = self._changes
        for node in changes.touched:
            sent = max(node.status.assigned, self._assigned.get(node.name, _NEVER)[0])
            if node.version > sent:
                self._owed[node] = None
        for seen in (changes.touched, changes.gained, changes.reshaped):
            seen.clear()
        self._flush_at = now + min(_PAUSE_S + _PAUSE_PER_NODE_S * len(self._owed), _LONGEST_PAUSE_S)

    def _find_lagging(self, now: float) -> None:
        """A row that lags means a lost message, or an old one that a paused leader put on top."""
        long_ago, nodes = now - REPAIR_AFTER_S, self._fleet.nodes
        self._assigned = {n: sent for n, sent in self._assigned.items() if sent[1] > long_ago}
        self._attached_at = {n: at for n, at in self._attached_at.items() if at > long_ago}
        for name, node in nodes.items():
            if not self._fleet.is_current(node):
                continue
            if node_messages.is_assignment_behind(self._fleet, node) and name not in self._assigned:
                self._owed[node] = None
            is_owed = node.status.is_heard and node_messages.are_attachments_behind(node)
            if is_owed and name not in self._attached_at:
                self._fleet.reattached[name] = None

    def _attachments(self, now: float) -> Iterator[Envelope]:
        for name in self._fleet.reattached:
            node = self._fleet.nodes.get(name)
            if node is not None and node_messages.may_get_attachments(self._core.state, node):
                self._attached_at[name] = now
                refusals = self._core.reconciler.refusals.get(name, {})
                message = node_messages.attachments(self._core.state, node, refusals)
                yield self._envelope(topics.ATTACHMENTS, node, message)
        self._fleet.reattached.clear()

    def _assignments(self, now: float) -> Iterator[Envelope]:
        state = self._core.state
        for node in list(itertools.islice(self._owed, _MOST_PER_BATCH)):
            del self._owed[node]
            # A node that was dropped may since have come back as another object.
            node = self._fleet.nodes.get(node.name, node)
            self._assigned[node.name] = (state.seq, now)
            yield self._envelope(topics.ASSIGNMENTS, node, node_messages.assignment(state, node))

    def _envelope(self, topic: str, node: Node, message: Outgoing) -> Envelope:
        key = node.name.encode()
        return topic, partition_for(key, self._partition_counts[topic]), key, pack(message)
