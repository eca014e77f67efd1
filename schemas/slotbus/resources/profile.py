"""ResourceProfile, which answers as Flink's class of that name does."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from types import MappingProxyType
from typing import Any, ClassVar

from slotbus.resources.amounts import Amount, from_units, to_units, units_to_wire
from slotbus.resources.errors import ResourceError, shown
from slotbus.resources.resource import GPU, Resource
from slotbus.resources.sizes import MAX_BYTES, format_size, parse_size

SIZE_FIELDS = ("memory", "off_heap", "managed", "network")
_OWN_FIELDS = ("cpu", *SIZE_FIELDS)

WireProfile = dict[str, int | str] | str
Extended = Mapping[str, Amount | Resource] | Iterable[Resource]


class ResourceProfile:
    """An immutable set of resources: CPU cores, four kinds of memory, and any named amounts."""

    ZERO: ClassVar[ResourceProfile]
    ANY: ClassVar[ResourceProfile]
    UNKNOWN: ClassVar[ResourceProfile]

    __slots__ = ("_constant", "_hash", "_units", "_wire")

    def __init__(
        self,
        cpu: Amount = 0,
        memory: int | str = 0,
        off_heap: int | str = 0,
        managed: int | str = 0,
        network: int | str = 0,
        extended: Extended | None = None,
    ) -> None:
        given = dict(zip(_OWN_FIELDS, (cpu, memory, off_heap, managed, network), strict=True))
        given |= _extended_amounts(extended)
        self._set({name: _read(name, value) for name, value in given.items()})

    def _set(self, units: Mapping[str, int]) -> None:
        self._units = {name: count for name, count in units.items() if count}
        self._constant: str | None = None
        self._hash: int | None = None
        self._wire: dict[str, int | str] | None = None

    @classmethod
    def from_units(cls, units: Mapping[str, int]) -> ResourceProfile:
        """The inverse of `units`."""
        for name, count in units.items():
            if count < 0:
                raise ResourceError(f"{name} would be negative")
            if count > MAX_BYTES and name in SIZE_FIELDS:
                raise ResourceError(f"{name} would be more than 2^63-1 bytes")
        profile = cls.__new__(cls)
        profile._set(units)
        return profile

    @classmethod
    def from_wire(cls, wire: object) -> ResourceProfile:
        """Read a flat map such as `{"cpu": 4, "memory": "16g", "gpu": 2}`, or a constant's name."""
        if wire in ("UNKNOWN", "ANY", "ZERO"):
            return {"UNKNOWN": cls.UNKNOWN, "ANY": cls.ANY, "ZERO": cls.ZERO}[str(wire)]
        if not isinstance(wire, Mapping):
            raise ResourceError(f"a profile is a map of amounts, not {shown(wire)}")
        return cls.from_units({_name(name): _read(name, value) for name, value in wire.items()})

    def to_wire(self) -> WireProfile:
        """The flat map of integers and decimal strings, without the zeros."""
        if self._constant:
            return self._constant
        if self._wire is None:
            self._wire = {
                name: count if name in SIZE_FIELDS else units_to_wire(count)
                for name, count in self._units.items()
            }
        return self._wire.copy()

    @property
    def units(self) -> Mapping[str, int]:
        """Every non-zero field: sizes in bytes, all else in 10^-8 units."""
        if self._constant == "UNKNOWN":
            raise ResourceError("the UNKNOWN profile has no values")
        return MappingProxyType(self._units)

    def add_to(self, totals: dict[str, int], sign: int = 1) -> None:
        """Add its units to running totals, or with -1 take them off. A zero total is dropped."""
        for name, units in self._units.items():
            if total := totals.get(name, 0) + sign * units:
                totals[name] = total
            else:
                del totals[name]

    @property
    def cpu(self) -> Decimal:
        return from_units(self.units.get("cpu", 0))

    @property
    def memory(self) -> int:
        return self.units.get("memory", 0)

    @property
    def off_heap(self) -> int:
        return self.units.get("off_heap", 0)

    @property
    def managed(self) -> int:
        return self.units.get("managed", 0)

    @property
    def network(self) -> int:
        return self.units.get("network", 0)

    @property
    def gpu(self) -> Decimal:
        return from_units(self.units.get(GPU, 0))

    @property
    def extended(self) -> dict[str, Decimal]:
        return {n: from_units(count) for n, count in self.units.items() if n not in _OWN_FIELDS}

    def merge(self, other: ResourceProfile) -> ResourceProfile:
        if constant := self._absorbing(other):
            return constant
        units = self._units.copy()
        for name, count in other._units.items():
            units[name] = units.get(name, 0) + count
        return self.from_units(units)

    def subtract(self, other: ResourceProfile) -> ResourceProfile:
        if constant := self._absorbing(other):
            return constant
        units = self._units.copy()
        for name, count in other._units.items():
            units[name] = units.get(name, 0) - count
            if units[name] < 0:
                raise ResourceError(f"cannot take ({other}) from ({self}): too little {name}")
        return self.from_units(units)

    def multiply(self, factor: int) -> ResourceProfile:
        if type(factor) is not int or factor < 0:
            raise ResourceError(f"a multiplier is a whole number from 0 up, not {shown(factor)}")
        if self._constant:
            return self
        return self.from_units({name: count * factor for name, count in self._units.items()})

    def is_matching(self, required: ResourceProfile) -> bool:
        """Whether a slot of this profile serves `required`: equal, not merely large enough."""
        if self._constant == "UNKNOWN":
            raise ResourceError("the UNKNOWN profile cannot be matched against a requirement")
        required = _profile(required)
        return self._constant == "ANY" or self == required or required._constant == "UNKNOWN"

    def covers(self, other: ResourceProfile) -> bool:
        """Whether `other` fits into this profile: Flink's `allFieldsNoLessThan`."""
        if _profile(other)._constant == "UNKNOWN" or self._constant == "ANY":
            return True
        if self._constant == "UNKNOWN":
            return False
        return all(self._units.get(name, 0) >= count for name, count in other._units.items())

    def _absorbing(self, other: ResourceProfile) -> ResourceProfile | None:
        constants = (self._constant, _profile(other)._constant)
        if "ANY" in constants:
            return self.ANY
        return self.UNKNOWN if "UNKNOWN" in constants else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ResourceProfile):
            return NotImplemented
        return self._constant == other._constant and self._units == other._units

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self._constant, frozenset(self._units.items())))
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return ResourceProfile.from_wire, (self.to_wire(),)

    def __str__(self) -> str:
        parts = (
            f"{name} {format_size(count) if name in SIZE_FIELDS else units_to_wire(count)}"
            for name, count in self._units.items()
        )
        return self._constant or ", ".join(parts) or "nothing"

    def __repr__(self) -> str:
        return f"ResourceProfile.from_wire({self.to_wire()!r})"


def _profile(value: object) -> ResourceProfile:
    if not isinstance(value, ResourceProfile):
        raise ResourceError(f"{shown(value)} is not a ResourceProfile")
    return value


def _name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ResourceError(f"{shown(name)} is not a resource name")
    return name


def _read(name: str, value: Any) -> int:
    try:
        if name in SIZE_FIELDS:
            return parse_size(value)
        if name not in ("cpu", GPU) and isinstance(value, str) and _has_unit(value):
            return to_units(parse_size(value))  # such as gmemory, which counts bytes
        return to_units(value)
    except ResourceError as error:
        raise ResourceError(f"{name}: {error}") from None


def _has_unit(text: str) -> bool:
    text = text.strip()
    return text[:1].isdigit() and text[-1:].isalpha()


def _extended_amounts(extended: Extended | None) -> dict[str, Amount]:
    if extended is None:
        return {}
    if isinstance(extended, Mapping):
        pairs = list(extended.items())
    elif isinstance(extended, Iterable) and not isinstance(extended, str | bytes):
        pairs = [(getattr(resource, "name", resource), resource) for resource in extended]
    else:
        raise ResourceError(f"extended maps names to amounts; {shown(extended)} does not")
    amounts: dict[str, Amount] = {}
    for name, value in pairs:
        if _name(name) in _OWN_FIELDS or name in amounts:
            raise ResourceError(f"{name!r} is already a field of this profile")
        if isinstance(value, Resource) and value.name != name:
            raise ResourceError(f"{value!r} is listed under the name {name!r}")
        amounts[name] = value.value if isinstance(value, Resource) else value
    return amounts


def _constant(name: str, profile: ResourceProfile) -> ResourceProfile:
    profile._constant = name
    return profile


ResourceProfile.ZERO = ResourceProfile()
ResourceProfile.UNKNOWN = _constant("UNKNOWN", ResourceProfile())
ResourceProfile.ANY = _constant(
    "ANY", ResourceProfile(sys.float_info.max, MAX_BYTES, MAX_BYTES, MAX_BYTES, MAX_BYTES)
)
