"""Guarantee 1: the audit's own sums of what is held on each node and device."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator

from slotbus.messages.ledger import Amounts, SlotRecord
from slotbus.resources import UNIT, to_units, units_to_wire

Measure = tuple[str, ...]
"""("total", resource), ("share", device), ("item", resource, item) or ("part", device, name)."""

units = functools.lru_cache(maxsize=4096)(to_units)


def in_units(amounts: Amounts) -> frozenset[tuple[str, int]]:
    return frozenset((name, units(amount)) for name, amount in amounts.items() if units(amount))


class Holdings:
    def __init__(self) -> None:
        self._totals: dict[str, dict[str, int]] = {}
        self._held: defaultdict[str, Counter[Measure]] = defaultdict(Counter)
        self.peaks: dict[tuple[str, str, str], tuple[int, float]] = {}
        """By node, device and resource: the most that was held and when. Heartbeats bound it."""

    def set_total(self, node: str, total: Amounts) -> None:
        self._totals[node] = dict(in_units(total))

    def take(self, slot: SlotRecord, at: float) -> list[str]:
        """Book the slot, and say what is now beyond its capacity."""
        node, excesses = slot["node"], []
        held = self._held[node]
        for measure, amount in _measures(slot):
            held[measure] += amount
            if measure[0] == "part":
                key = (node, measure[1], measure[2])
                self.peaks[key] = max(self.peaks.get(key, (0, at)), (held[measure], at))
                continue
            most = self._totals.get(node, {}).get(measure[1], 0) if measure[0] == "total" else UNIT
            if held[measure] > most:
                what = " ".join(measure[1:])
                amounts = f"{units_to_wire(held[measure])} of {units_to_wire(most)}"
                excesses.append(f"{what} on {node} is held at {amounts}")
        return excesses

    def give_back(self, slot: SlotRecord) -> None:
        held = self._held[slot["node"]]
        for measure, amount in _measures(slot):
            held[measure] -= amount
            if not held[measure]:
                del held[measure]


def _measures(slot: SlotRecord) -> Iterator[tuple[Measure, int]]:
    for name, amount in slot["profile"].items():
        yield ("total", name), units(amount)
    for device in slot["devices"]:
        yield ("share", device["id"]), units(device["share"])
        if "memory" in device:
            yield ("part", device["id"], "card memory"), units(device["memory"])
        for name, amount in device.get("amounts", {}).items():
            yield ("part", device["id"], name), units(amount)
    for resource, items in slot.get("items", {}).items():
        for item in items:
            yield ("item", resource, str(item)), UNIT
