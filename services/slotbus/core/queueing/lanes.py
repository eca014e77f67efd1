"""Waiting requests that are alike form a lane, and all lanes form one table.

A release costs a few array operations on the table, however many requests and shapes wait.
"""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from sortedcontainers import SortedList

from slotbus.core.queueing.amounts import Amounts, asked_per_slot
from slotbus.core.state.leases import Waiting
from slotbus.core.state.terms import Shape, Terms
from slotbus.resources import SIZE_FIELDS, ResourceProfile

Mask = NDArray[np.bool_]
Numbers = NDArray[np.float64]

# Numbers. SEQ and AT are those of the lane's oldest request.
PRIORITY, SEQ, AT, COUNT, SHORTEST, TENANT, PIN, KIND, SEARCH_AT, _FIRST_RESOURCE = range(10)
# Flags. AWAKE: may fit on a node that has not changed. SEARCH: may find victims.
AWAKE, SEARCH, NEVER_FITS = range(3)

# Further resources get no column, and are left to the matcher.
_MOST_RESOURCES = 16
_ROUNDING = 1 + 1e-12


class Lane:
    """The requests of one shape, tenant and priority, oldest first."""

    __slots__ = ("by_runtime", "members", "place", "terms")

    def __init__(self, terms: Terms, place: int) -> None:
        self.terms, self.place = terms, place
        self.members: OrderedDict[str, None] = OrderedDict()
        self.by_runtime: SortedList | None = None  # (max_runtime_s, seq, id) of those with one

    @property
    def head(self) -> str:
        return next(iter(self.members))

    def add(self, waiting: Waiting) -> None:
        self.members[waiting.id] = None
        if (runtime_s := waiting.terms.max_runtime_s) is not None:
            if self.by_runtime is None:
                self.by_runtime = SortedList()
            self.by_runtime.add((runtime_s, waiting.seq, waiting.id))

    def remove(self, waiting: Waiting) -> None:
        del self.members[waiting.id]
        if self.by_runtime and waiting.terms.max_runtime_s is not None:
            self.by_runtime.remove((waiting.terms.max_runtime_s, waiting.seq, waiting.id))


class LaneTable:
    def __init__(self) -> None:
        self.lanes: list[Lane] = []
        self.tenants: list[str | None] = []  # by the number in TENANT; may list some that left
        self._tenant_numbers: dict[str | None, int] = {}
        self._resources: dict[str, int] = {}
        self._numbers: Numbers = np.zeros((_FIRST_RESOURCE + _MOST_RESOURCES, 16))
        self._flags: Mask = np.zeros((3, 16), np.bool_)

    def numbers(self, row: int) -> Numbers:
        found: Numbers = self._numbers[row, : len(self.lanes)]
        return found

    def flags(self, row: int) -> Mask:
        found: Mask = self._flags[row, : len(self.lanes)]
        return found

    def open_lane(self, terms: Terms) -> Lane:
        lane, shape = Lane(terms, len(self.lanes)), terms.shape
        if lane.place == self._flags.shape[1]:
            self._numbers = np.hstack([self._numbers, np.zeros_like(self._numbers)])
            self._flags = np.hstack([self._flags, np.zeros_like(self._flags)])
        if len(self.tenants) > 2 * len(self.lanes) + 64:
            self._renumber_tenants()
        self.lanes.append(lane)
        numbers = self._numbers[:, lane.place]
        numbers[:] = 0
        numbers[PRIORITY], numbers[COUNT] = terms.priority, shape.count
        numbers[TENANT], numbers[KIND] = self._number_of(terms.tenant), _code(bare(shape))
        numbers[PIN] = 0 if shape.node is None else _code(shape.node)
        for name, units in asked_per_slot(shape).items():
            if name not in self._resources and len(self._resources) < _MOST_RESOURCES:
                self._resources[name] = _FIRST_RESOURCE + len(self._resources)
            if name in self._resources:
                numbers[self._resources[name]] = float(units)
        self._flags[:, lane.place] = True, True, False
        return lane

    def close_lane(self, lane: Lane) -> None:
        last = self.lanes.pop()
        if last is not lane:
            self._numbers[:, lane.place] = self._numbers[:, last.place]
            self._flags[:, lane.place] = self._flags[:, last.place]
            self.lanes[lane.place], last.place = last, lane.place
        elif not self.lanes:
            self._resources.clear()

    def describe(self, lane: Lane, head: Waiting) -> None:
        numbers, place = self._numbers, lane.place
        numbers[SEQ, place], numbers[AT, place] = head.seq, head.at
        numbers[SHORTEST, place] = lane.by_runtime[0][0] if lane.by_runtime else math.inf

    def fitting(self, room: Amounts, names: Iterable[str] | None = None) -> Mask:
        """The lanes with a slot no larger than `room`, that may go on one of the named nodes."""
        pins = self.numbers(PIN)
        mask: Mask = np.ones(len(pins), np.bool_)
        for name, row in self._resources.items():
            mask &= self.numbers(row) <= float(room.get(name, 0))
        if names is not None and pins.any():
            mask &= np.isin(pins, [0, *map(_code, names)])
        return mask

    def of_tenants(self, values: Sequence[float]) -> Numbers:
        """A value for each of `tenants`, spread out to one for each lane."""
        return np.array(values, np.float64)[self.numbers(TENANT).astype(np.intp)]

    def of_tenant(self, tenant: str | None) -> Mask:
        mask: Mask = self.numbers(TENANT) == self._tenant_numbers.get(tenant, -1)
        return mask

    def within(self, headrooms: Sequence[Amounts]) -> Mask:
        """The lanes that do not ask for more than the headroom of their tenant."""
        mask: Mask = np.ones(len(self.lanes), np.bool_)
        for name, row in self._resources.items():
            if any(name in headroom for headroom in headrooms):
                left = [max(0, headroom.get(name, math.inf)) * _ROUNDING for headroom in headrooms]
                mask &= self.numbers(row) * self.numbers(COUNT) <= self.of_tenants(left)
        return mask

    def sharing(self, row: int, lane: Lane) -> Mask:
        """The lanes with the same number in `row` as this one."""
        mask: Mask = self.numbers(row) == self._numbers[row, lane.place]
        return mask

    def first(self, mask: Mask, shares: Numbers | None = None) -> Lane | None:
        """Of the lanes in `mask`: the highest priority, then the least share, then the oldest."""
        places = mask.nonzero()[0]
        if len(places) <= 1:
            return self.lanes[places[0]] if len(places) else None
        priorities = self._numbers[PRIORITY][places]
        places = places[priorities == priorities.max()]
        if shares is not None:
            theirs = shares[places]
            places = places[theirs == theirs.min()]
        return self.lanes[int(places[self._numbers[SEQ][places].argmin()])]

    def _number_of(self, tenant: str | None) -> int:
        if tenant not in self._tenant_numbers:
            self._tenant_numbers[tenant] = len(self.tenants)
            self.tenants.append(tenant)
        return self._tenant_numbers[tenant]

    def _renumber_tenants(self) -> None:
        self.tenants, self._tenant_numbers = [], {}
        self.numbers(TENANT)[:] = [self._number_of(lane.terms.tenant) for lane in self.lanes]


def bare(shape: Shape) -> Shape:
    """One slot without its CPU and memory. Where that does not fit, no lane of its KIND does."""
    profile = shape.profile
    if profile is not ResourceProfile.UNKNOWN:
        units = {n: u for n, u in profile.units.items() if n != "cpu" and n not in SIZE_FIELDS}
        profile = ResourceProfile.from_units(units)
    return dataclasses.replace(shape, profile=profile, count=1, pack_by=None, spread_by=None)


def _code(value: object) -> int:
    """Only ever compared for equality, and small enough to be exact as a float."""
    return hash(value) % 2**52 + 1
