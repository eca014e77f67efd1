"""Amounts, held as whole numbers of 10^-8 units so that no sum ever rounds."""

import re
from decimal import Decimal
from typing import Final

from slotbus.resources.errors import ResourceError, shown

Amount = int | float | str | Decimal

DECIMALS: Final = 8
UNIT: Final[int] = 10**DECIMALS
# Room for Java's largest double, which is the CPU of Flink's ANY.
_MAX_DIGITS = 400
_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,4})?\s*", re.ASCII)


def to_units(amount: Amount) -> int:
    """Cut `amount` toward zero at 8 decimals. A float counts as it prints."""
    units = amount * UNIT if type(amount) is int else _cut(_to_decimal(amount))
    if units < 0:
        raise ResourceError(f"{shown(amount)} is negative")
    return units


def from_units(units: int) -> Decimal:
    return Decimal(units_to_wire(units))


def units_to_wire(units: int) -> int | str:
    """An integer where msgpack can hold it, else a decimal string."""
    whole, fraction = divmod(units, UNIT)
    if fraction:
        return f"{whole}.{fraction:08d}".rstrip("0")
    return whole if whole < 2**63 else str(whole)


def _to_decimal(amount: object) -> Decimal:
    if isinstance(amount, float):
        number = Decimal(repr(float(amount)))
    elif isinstance(amount, Decimal) or (isinstance(amount, str) and _NUMBER.fullmatch(amount)):
        number = Decimal(amount)
    else:
        raise ResourceError(f"{shown(amount)} is not a number")
    if not number.is_finite():
        raise ResourceError(f"{shown(amount)} is not a finite number")
    return number


def _cut(number: Decimal) -> int:
    if not number or number.adjusted() < -DECIMALS:
        return 0
    if number.adjusted() > _MAX_DIGITS:
        raise ResourceError(f"{shown(str(number))} is too large")
    # Decimal's own arithmetic would round to the context's 28 digits.
    numerator, denominator = number.as_integer_ratio()
    units = abs(numerator) * UNIT // denominator
    return -units if numerator < 0 else units
