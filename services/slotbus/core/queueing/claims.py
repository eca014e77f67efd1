"""Room that is kept for a waiting request: by a reservation, or after a preemption."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from slotbus.core.queueing.amounts import free_on
from slotbus.core.queueing.trials import book_slots, holding, without
from slotbus.core.state.leases import Waiting
from slotbus.core.state.node import Node, SlotKey
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slot


class Claim(NamedTuple):
    waiting: Waiting
    counts: Mapping[str, int]  # of its slots, by node
    awaited: Mapping[str, Sequence[SlotKey]]  # the slots that must go first, by node
    due: float | None = None  # the latest of the ends that those slots are certain to have

    def is_delayed_by(self, runtime_s: float | None, wall: float) -> bool:
        return self.due is None or runtime_s is None or wall + runtime_s > self.due


def future_of(
    state: PoolState,
    node: Node,
    claims: Sequence[Claim],
    added: Iterable[Slot] = (),
    role: str | None = None,
) -> Node | None:
    """A copy of the node once the claims have started beside `added`. None if they cannot."""
    keys = dict.fromkeys(key for claim in claims for key in claim.awaited.get(node.name, ()))
    twin = without(node, [holding(state, node, key) for key in keys if key in node.slots])
    for slot in added:
        twin.book(slot, role, 1)
    for claim in claims:
        count = claim.counts[node.name]
        if book_slots(twin, claim.waiting.terms.shape, count, state.settings) < count:
            return None
    return twin


def spare_on(state: PoolState, node: Node, claims: Sequence[Claim]) -> dict[str, int]:
    """What is free now and will not be needed by the claims."""
    future = future_of(state, node, claims)
    later = free_on(future) if future else {}
    return {name: min(units, later.get(name, 0)) for name, units in free_on(node).items()}
