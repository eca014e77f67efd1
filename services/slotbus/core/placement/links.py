"""Which of a node's idle cards to take together: NVLink, then PCIe switch, then NUMA."""

import functools
import itertools
import math
from collections.abc import Sequence

from slotbus.core.state.machine import Card

_PCIE = {"PIX": 5, "PXB": 4, "PHB": 3, "NODE": 2, "SYS": 0}
_NVLINK = 10
# Above this many subsets, sets are grown greedily from a few seeds instead of all being tried.
_MOST_SUBSETS = 2000
_MOST_PAIRS = 60_000  # over all the subsets
_MOST_SEEDS = 8
_MOST_CONSIDERED = 64

Matrix = tuple[tuple[int, ...], ...]


def best_connected(idle: Sequence[Card], count: int) -> Sequence[Card]:
    """The set whose weakest link is strongest, then whose links sum highest.

    Of equal sets it takes the one least tied to the cards that stay, which keeps those together.
    """
    if count == len(idle) or _are_alike(idle):
        return idle[:count]
    if len(idle) > _MOST_CONSIDERED:
        idle = sorted(idle, key=lambda card: (card.numa is None, card.numa))
        if count > _MOST_CONSIDERED // 2:
            return idle[:count]
        idle = idle[:_MOST_CONSIDERED]
    ids = [card.id for card in idle]
    links = tuple([tuple(map(card.links.get, ids)) for card in idle])
    return [idle[place] for place in _choose(links, tuple([card.numa for card in idle]), count)]


def _are_alike(cards: Sequence[Card]) -> bool:
    numa = cards[0].numa
    for card in cards:  # noqa: SIM110 (a generator takes twice as long, on the path of each grant)
        if card.links or card.numa != numa:
            return False
    return True


@functools.lru_cache(maxsize=1024)
def _choose(
    links: tuple[tuple[str | None, ...], ...], numas: tuple[int | None, ...], count: int
) -> tuple[int, ...]:
    places = range(len(links))
    strength = tuple(
        tuple(
            0 if a == b else _strength(links[a][b] or links[b][a], numas[a], numas[b])
            for b in places
        )
        for a in places
    )
    ties = [sum(row) for row in strength]

    def merit(chosen: tuple[int, ...]) -> tuple[int, int, int]:
        inside = [strength[a][b] for a, b in itertools.combinations(chosen, 2)]
        return min(inside, default=0), sum(inside), -sum(ties[place] for place in chosen)

    subsets = math.comb(len(links), count)
    if subsets <= _MOST_SUBSETS and subsets * math.comb(count, 2) <= _MOST_PAIRS:
        return max(itertools.combinations(places, count), key=merit)
    seeds = places[:: math.ceil(len(links) / _MOST_SEEDS)]
    return max((_grown(strength, seed, count) for seed in seeds), key=merit)


def _grown(strength: Matrix, seed: int, count: int) -> tuple[int, ...]:
    chosen = [seed]
    pull = {place: (link, link) for place, link in enumerate(strength[seed]) if place != seed}
    while len(chosen) < count:
        chosen.append(best := max(pull, key=pull.__getitem__))
        del pull[best]
        row = strength[best]
        pull = {p: (min(weakest, row[p]), total + row[p]) for p, (weakest, total) in pull.items()}
    return tuple(sorted(chosen))


def _strength(link: str | None, numa: int | None, other_numa: int | None) -> int:
    if link is not None and link.startswith("NV"):
        lanes = link[2:5]
        return 2 * (_NVLINK + (int(lanes) if lanes.isdecimal() else 1))
    is_near = numa is not None and numa == other_numa
    return 2 * _PCIE.get(link or "", _PCIE["NODE"] if is_near else 0) + is_near
