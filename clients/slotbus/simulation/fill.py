"""A fill: requests arrive one by one, each now or never, and nothing leaves."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from slotbus.core.state.slots import Slot
from slotbus.messages import Inventory, PoolSettings
from slotbus.runtime.errors import ConfigError
from slotbus.simulation.request_list import Pod
from slotbus.simulation.virtual_pool import gpu_capacity, virtual_pool

MAX_TOPPED_UP = 2_000_000


class Fill(NamedTuple):
    """Loads and allocations are percentages of the fleet's GPUs."""

    pods: Sequence[Pod]
    slots: Sequence[Slot | None]  # for each pod
    capacity: int  # in units

    def refused(self) -> int:
        return self.slots.count(None)

    def load(self) -> float:
        return self._percent(sum(pod.gpu for pod in self.pods))

    def allocated(self) -> float:
        return self._percent(sum(p.gpu for p, s in zip(self.pods, self.slots, strict=True) if s))

    def first_refusal(self) -> float | None:
        """The load that had arrived before a GPU request first found no room."""
        arrived = 0
        for pod, slot in zip(self.pods, self.slots, strict=True):
            if pod.gpu and slot is None:
                return self._percent(arrived)
            arrived += pod.gpu
        return None

    def curve(self) -> dict[int, float]:
        """For each whole load, the mean allocation after the arrivals whose load rounds to it."""
        seen: dict[int, list[float]] = {}
        arrived = granted = 0
        for pod, slot in zip(self.pods, self.slots, strict=True):
            arrived += pod.gpu
            granted += pod.gpu if slot else 0
            seen.setdefault(round(self._percent(arrived)), []).append(self._percent(granted))
        return {load: statistics.fmean(allocations) for load, allocations in seen.items()}

    def _percent(self, units: int) -> float:
        return 100 * units / self.capacity if self.capacity else 0.0


def fill(
    nodes: Mapping[str, Inventory],
    pods: Sequence[Pod],
    settings: PoolSettings,
    on_request: Callable[[], object] = lambda: None,
) -> Fill:
    core = virtual_pool(nodes, settings)
    slots = []
    for number, pod in enumerate(pods):
        core.on_message(pod.request.model_copy(update={"request_id": str(number)}))
        lease = core.state.leases.get(str(number))
        slots.append(lease.slots[0] if lease else None)
        core.applier.decisions.clear()
        core.applier.answers.clear()
        on_request()
    return Fill(pods, slots, gpu_capacity(nodes))


def shuffled(
    nodes: Mapping[str, Inventory], pods: Sequence[Pod], load: float, seed: int
) -> tuple[dict[str, Inventory], list[Pod]]:
    """Shuffle both, then cut the requests, or draw more with replacement, to `load` percent."""
    target = gpu_capacity(nodes) * load / 100
    demand = sum(pod.gpu for pod in pods)
    if not target or not demand:
        lacking = "no request asks for a GPU" if target else "no node has a GPU"
        raise ConfigError(f"a load is GPU demand over GPU capacity, but {lacking}")
    if target / demand * len(pods) > MAX_TOPPED_UP:
        raise ConfigError(f"a load of {load:g}% takes over {MAX_TOPPED_UP:,} of these requests")
    chance = random.Random(seed)
    order = chance.sample(pods, len(pods))
    while demand <= target:
        order.append(chance.choice(pods))
        demand += order[-1].gpu
    while demand > target:
        demand -= order.pop().gpu
    return {name: nodes[name] for name in chance.sample(list(nodes), len(nodes))}, order
