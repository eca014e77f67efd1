"""Made-up fleets and requests that are unlike openb's, so that a policy cannot suit only those."""

import random
from collections.abc import Callable

from slotbus.messages import Device, Inventory, Request
from slotbus.resources import GPU, UNIT, ResourceProfile
from slotbus.simulation.request_list import Pod

GIB = 1024**3
Mix = tuple[dict[str, Inventory], list[Pod]]


def _fleet(*types: tuple[int, int, int, int, str, int]) -> dict[str, Inventory]:
    """Each type is how many, then GPUs, cores, GiB, model and GiB on a card."""
    nodes = {}
    for number, gpus, cpu, memory, model, card_memory in types:
        inventory = Inventory(
            total=ResourceProfile(cpu=cpu, memory=memory * GIB, extended={GPU: gpus}),
            devices=[
                Device(id=f"gpu{n}", index=n, model=model, memory=card_memory * GIB)
                for n in range(gpus)
            ],
        )
        nodes |= {f"{model}-{gpus}-{n}": inventory for n in range(number)}
    return nodes


def _pod(gpu: float, cpu: float, memory: float, models: str = "") -> Pod:
    profile = ResourceProfile(cpu=round(cpu, 1), memory=int(memory * GIB), extended={GPU: gpu})
    constraints = [f"gpu.model={models}"] if models else None
    request = Request(request_id="row", profile=profile, constraints=constraints, wait_s=0)
    return Pod("", request, round(gpu * UNIT))


def wide_nodes(chance: random.Random) -> Mix:
    """4 and 16 GPUs a node; simple fractions, and up to 16 cards."""
    nodes = _fleet((150, 4, 48, 384, "L40", 48), (60, 16, 192, 2048, "B200", 180))
    sizes = chance.choices(
        [0.125, 0.25, 0.5, 0.75, 1, 2, 4, 16], [6, 12, 14, 8, 40, 12, 6, 1], k=3000
    )
    return nodes, [
        _pod(g, g * chance.choice([4, 8, 12, 12, 16 if g < 4 else 8]), g * 64) for g in sizes
    ]


def whole_cards(chance: random.Random) -> Mix:
    """Training only: whole cards on nodes of 2, 6 and 8, with CPU in short supply."""
    nodes = _fleet(
        (100, 8, 64, 512, "H100", 80), (80, 6, 84, 512, "GH", 96), (100, 2, 32, 256, "A30", 24)
    )
    sizes = chance.choices([0, 1, 2, 3, 4, 6, 8], [10, 50, 15, 5, 10, 3, 5], k=3000)
    return nodes, [
        _pod(g, max(g, 1) * chance.choice([4, 6, 8, 14 if g < 8 else 8]), max(g, 1) * 40)
        for g in sizes
    ]


def picky(chance: random.Random) -> Mix:
    """Two requests in five name their models."""
    nodes = _fleet(
        (120, 4, 64, 256, "MI300", 192), (60, 8, 96, 768, "L4", 24), (200, 1, 16, 64, "RTX", 24)
    )
    sizes = chance.choices([0.2, 0.3, 0.4, 0.7, 1, 2], [10, 15, 15, 15, 40, 5], k=3000)
    models = chance.choices(["", "MI300", "L4|RTX", "L4"], [60, 25, 10, 5], k=3000)
    return nodes, [
        _pod(g, g * chance.choice([6, 12]), g * 32, m) for g, m in zip(sizes, models, strict=True)
    ]


def all_different(chance: random.Random) -> Mix:
    """Hardly two requests are alike."""
    nodes = _fleet((100, 8, 96, 768, "A100", 80), (100, 4, 32, 256, "A10", 24))
    sizes = [chance.choice([1, 1, 2, *[chance.randint(5, 95) / 100] * 5]) for _ in range(3000)]
    return nodes, [_pod(g, g * chance.uniform(2, 16), g * chance.uniform(16, 100)) for g in sizes]


MIXES: dict[str, Callable[[random.Random], Mix]] = {
    mix.__name__.replace("_", "-"): mix for mix in (wide_nodes, whole_cards, picky, all_different)
}
