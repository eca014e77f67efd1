"""Room that is kept for a waiting request: by a reservation, or after a preemption."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from slotbus.core.budget import Search
from slotbus.core.placement.trials import Trials
from slotbus.core.state.leases import Waiting
from slotbus.core.state.node import Node, SlotKey
from slotbus.core.state.slots import Slot, Slots


@dataclass(frozen=True, eq=False)
class RoomClaim:
    waiting: Waiting
    slots: Slots  # where it could go; any other slots on the same nodes would do as well
    counts: Mapping[str, int]  # of those slots, by node
    awaited: Mapping[str, Sequence[SlotKey]]  # the slots that must go first, by node
    due: float | None = None  # the latest of the ends that those slots are certain to have
    is_firm: bool = True  # False if nobody was preempted for it

    def is_delayed_by(self, runtime_s: float | None, wall: float) -> bool:
        return self.due is None or runtime_s is None or wall + runtime_s > self.due


def counts_by_node(slots: Iterable[Slot]) -> Mapping[str, int]:
    return Counter(slot.node for slot in slots)


def future_of(
    trials: Trials,
    node: Node,
    claims: Sequence[RoomClaim],
    added: Iterable[Slot] = (),
    role: str | None = None,
) -> Search[Node | None]:
    """A copy of the node once the claims have started beside `added`. None if they cannot."""
    keys = (key for claim in claims for key in claim.awaited.get(node.name, ()))
    copy = trials.without(node, [node.slots[key] for key in keys if key in node.slots])
    for slot in added:
        copy.book(slot, role, 1)
    for claim in list(claims):
        count = claim.counts[node.name]
        if (yield from trials.book_slots(copy, claim.waiting.terms.shape, count)) < count:
            return None
    return copy
