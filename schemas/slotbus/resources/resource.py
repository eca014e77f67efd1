"""One named amount."""

from __future__ import annotations

import copy
from decimal import Decimal
from typing import Self

from slotbus.resources.amounts import UNIT, Amount, from_units, to_units
from slotbus.resources.errors import ResourceError, shown

GPU = "gpu"


class Resource:
    """An immutable amount of one named resource, exact to 8 decimals."""

    __slots__ = ("_name", "_units")

    def __init__(self, name: str, value: Amount) -> None:
        if not isinstance(name, str) or not name:
            raise ResourceError(f"{shown(name)} is not a resource name")
        self._name = name
        self._units = to_units(value)

    @property
    def name(self) -> str:
        return self._name

    @property
    def value(self) -> Decimal:
        return from_units(self._units)

    def is_zero(self) -> bool:
        return not self._units

    def merge(self, other: Resource) -> Self:
        return self._with_units(self._units + self._units_of(other))

    def subtract(self, other: Resource) -> Self:
        if not self.covers(other):
            raise ResourceError(f"cannot take {other.value:f} from {self.value:f} {self._name}")
        return self._with_units(self._units - other._units)

    def multiply(self, factor: Amount) -> Self:
        return self._with_units(self._units * to_units(factor) // UNIT)

    def is_matching(self, required: Resource) -> bool:
        return self == required

    def covers(self, other: Resource) -> bool:
        return self._units >= self._units_of(other)

    def _units_of(self, other: Resource) -> int:
        if not isinstance(other, Resource) or other._name != self._name:
            raise ResourceError(f"{shown(other)} is not an amount of {self._name!r}")
        return other._units

    def _with_units(self, units: int) -> Self:
        result = copy.copy(self)
        result._units = units
        return result

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Resource):
            return NotImplemented
        return (self._name, self._units) == (other._name, other._units)

    def __hash__(self) -> int:
        return hash((self._name, self._units))

    def __repr__(self) -> str:
        return f"Resource({self._name!r}, '{self.value:f}')"


class GPUResource(Resource):
    """The resource named `gpu`."""

    __slots__ = ()

    def __init__(self, value: Amount) -> None:
        super().__init__(GPU, value)
