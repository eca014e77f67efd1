"""What is free on a node, which is never negative, and running sums over the live nodes."""

import contextlib
import functools
from typing import NamedTuple

from slotbus.messages import Progress
from slotbus.messages.limits import MAX_PROFILE_FIELDS
from slotbus.resources import GPU, SIZE_FIELDS, ResourceError, ResourceProfile

_BASIC = ("cpu", GPU, *SIZE_FIELDS)


class NodeAmounts(NamedTuple):
    total: ResourceProfile = ResourceProfile.ZERO
    allocated: ResourceProfile = ResourceProfile.ZERO
    free: ResourceProfile = ResourceProfile.ZERO

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(total: ResourceProfile, allocated: ResourceProfile) -> "NodeAmounts":
        taken = allocated
        if not total.covers(allocated):  # the machine shrank under its leases
            has = total.units
            taken = ResourceProfile.from_units(
                {name: min(count, has.get(name, 0)) for name, count in allocated.units.items()}
            )
        return NodeAmounts(total, allocated, total.subtract(taken))


class PartitionTotals:
    """Moves by merge and subtract as nodes come, change and go."""

    def __init__(self) -> None:
        self.sums = NodeAmounts()
        self._counted: dict[str, NodeAmounts] = {}

    def count(self, node: str, amounts: NodeAmounts | None) -> None:
        """Replace what `node` adds to the sums. None takes it out."""
        if amounts == self._counted.get(node):
            return
        if before := self._counted.pop(node, None):
            self.sums = NodeAmounts(*map(ResourceProfile.subtract, self.sums, before))
        if amounts:
            # A node that would take a sum past 2^63 bytes keeps its row, and is left out here.
            with contextlib.suppress(ResourceError):
                self.sums = NodeAmounts(*map(ResourceProfile.merge, self.sums, amounts))
                self._counted[node] = amounts

    def progress(self, partition: int, read_to_ms: int) -> Progress:
        total, allocated, free = map(_within_limit, self.sums)
        return Progress(
            partition=partition,
            read_to_ms=read_to_ms,
            nodes=len(self._counted),
            total=total,
            allocated=allocated,
            free=free,
        )


def _within_limit(profile: ResourceProfile) -> ResourceProfile:
    """A fleet may have more kinds of resource than readers accept in one profile."""
    units = profile.units
    names = sorted(units, key=lambda name: (name not in _BASIC, name))[:MAX_PROFILE_FIELDS]
    return ResourceProfile.from_units({name: units[name] for name in names})
