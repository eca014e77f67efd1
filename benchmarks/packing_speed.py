"""What choosing a place costs: CPU time in the placer alone, by fleet size and kind of request."""

import gc
import itertools
import random
import time
from collections.abc import Callable

from slotbus.core.placement.placer import Placer
from slotbus.core.state.machine import machine_of
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.terms import Shape
from slotbus.messages import Device, Inventory
from slotbus.resources import GPU, ResourceProfile

GIB = 1024**3
GRANTS = 6000


def _shape(gpu: float, cpu: float, memory: int) -> Shape:
    return Shape(ResourceProfile(cpu=cpu, memory=memory, extended={GPU: gpu}))


def _any_shape(chance: random.Random) -> Shape:
    gpu = chance.choice([0, 0.25, 0.5, 0.8, 1, 1, 1, 2])
    return _shape(gpu, chance.randint(1, 12), chance.randint(GIB, 48 * GIB))


def _shapes(distinct: int) -> list[Shape]:
    chance = random.Random(0)
    if distinct == 1:
        return [_shape(1, 4, 16 * GIB)] * GRANTS
    shapes = [_any_shape(chance) for _ in range(distinct)]
    return list(itertools.islice(itertools.cycle(shapes), GRANTS))


def _state(nodes: int) -> PoolState:
    total = ResourceProfile(cpu=96, memory=384 * GIB, extended={GPU: 8})
    devices = [Device(id=f"gpu{n}", index=n) for n in range(8)]
    machine, state = machine_of(Inventory(total=total, devices=devices)), PoolState()
    for number in range(nodes):
        node = state.fleet.node(f"n{number}")
        node.machine, node.unschedulable = machine, None
    return state


def _timed(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(nodes: int, distinct: int) -> str:
    state = _state(nodes)
    placer, too_large = Placer(state), _shape(9, 1, 1)
    first = _timed(lambda: placer.place(too_large))
    refusal = _timed(lambda: [placer.place(too_large) for _ in range(10_000)]) / 10_000
    spent = []
    for shape in _shapes(distinct):
        start = time.process_time()
        placer.observe(shape)
        slots = placer.place(shape)
        spent.append(time.process_time() - start)
        for slot in slots or ():
            state.fleet.nodes[slot.node].book(slot, None, 1)
            state.fleet.taken(state.fleet.nodes[slot.node])
    return (
        f"{nodes:6} nodes, {distinct:4} shapes: {sum(spent) / GRANTS * 1e6:4.0f} us a grant, "
        f"longest {max(spent) * 1e3:3.0f} ms; known refusal {refusal * 1e6:.1f} us; "
        f"first look at the fleet {first * 1e3:.0f} ms"
    )


if __name__ == "__main__":
    gc.freeze()
    for distinct_shapes, fleet_size in itertools.product((1, 100, GRANTS), (1000, 10_000)):
        print(measure(fleet_size, distinct_shapes), flush=True)
