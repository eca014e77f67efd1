"""The value types that messages share."""

import functools
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any

import msgpack
from pydantic import Field, GetPydanticSchema
from pydantic_core import core_schema

from slotbus.messages import limits
from slotbus.messages.codec import pack
from slotbus.messages.dialects import as_integer, is_unset
from slotbus.resources import (
    GPU,
    SIZE_FIELDS,
    UNIT,
    ResourceError,
    ResourceProfile,
    from_units,
    parse_size,
    to_units,
    units_to_wire,
)
from slotbus.resources.errors import shown

# Any name is a valid extended resource, so only these can be told to be slips.
_MISSPELT = {
    "cpus": "cpu",
    "cores": "cpu",
    "mem": "memory",
    "ram": "memory",
    "memroy": "memory",
    "memmory": "memory",
    "memery": "memory",
    "gpus": GPU,
}
_MOST = {"cpu": limits.MAX_CPU, GPU: limits.MAX_DEVICES_PER_NODE}
_SCALAR = {"type": ["number", "string"]}
_SIZE = {"type": ["integer", "string"], "description": "Bytes, or text with a unit such as 16g"}
_PROFILE_MAP = {
    "type": "object",
    "description": "An amount is an integer, a decimal string, or a float read as it prints",
    "properties": {"cpu": _SCALAR, GPU: _SCALAR} | dict.fromkeys(SIZE_FIELDS, _SIZE),
    "additionalProperties": _SCALAR,
}


def read_profile(value: object) -> ResourceProfile:
    """A profile as a service writes it."""
    return value if isinstance(value, ResourceProfile) else _profile(_cache_key(value))


def read_requested_profile(value: object) -> ResourceProfile:
    """A profile as a client may ask for it: within the limits, and no likely slip."""
    wire = value.to_wire() if isinstance(value, ResourceProfile) else value
    return _requested_profile(_cache_key(wire))


def check_node_amounts(profile: ResourceProfile) -> None:
    """The table takes no node that has more, so that sums over a fleet stay in range."""
    if len(profile.units) > limits.MAX_PROFILE_FIELDS:
        raise ResourceError(f"more than {limits.MAX_PROFILE_FIELDS} resources")
    for name, count in profile.units.items():
        is_size = name in SIZE_FIELDS
        most = limits.MAX_NODE_BYTES if is_size else _MOST.get(name, limits.MAX_AMOUNT)
        if count > (most if is_size else most * UNIT):
            raise ResourceError(f"{name}: the limit for one node is {most:,}")


def no_items() -> list[Any]:
    """For `default_factory`. pydantic would parse the signature of `list`, which takes 5 ms."""
    return []


def _cache_key(wire: object) -> bytes:
    # Packed bytes tell 1, 1.0 and True apart, which a tuple would not.
    try:
        return pack(wire)
    except (TypeError, OverflowError):
        return pack(ResourceProfile.from_wire(wire).to_wire())


@functools.lru_cache(maxsize=8192)
def _profile(packed: bytes) -> ResourceProfile:
    wire = msgpack.unpackb(packed, strict_map_key=False)
    if isinstance(wire, dict) and any(isinstance(v, dict | list) for v in wire.values()):
        name = next(name for name, value in wire.items() if isinstance(value, dict | list))
        raise ResourceError(f"{shown(name)} is not an amount; a profile is one flat map")
    if not isinstance(wire, dict | str):
        raise ResourceError(f"a profile is a map of amounts, not {type(wire).__name__}")
    profile = ResourceProfile.from_wire(_amounts_set(wire) if isinstance(wire, dict) else wire)
    if profile is ResourceProfile.ANY:
        raise ResourceError("ANY is no amount that a machine can have")
    if profile is not ResourceProfile.UNKNOWN:
        if len(profile.units) > limits.MAX_PROFILE_FIELDS:
            raise ResourceError(f"more than {limits.MAX_PROFILE_FIELDS} resources")
        if any(len(name) > limits.MAX_RESOURCE_NAME_LENGTH for name in profile.units):
            raise ResourceError(f"a name is over {limits.MAX_RESOURCE_NAME_LENGTH} characters")
    return profile


def _amounts_set(wire: dict[str, Any]) -> dict[str, Any]:
    return {
        name: as_integer(amount) if name in SIZE_FIELDS else amount
        for name, amount in wire.items()
        if not is_unset(amount)
    }


@functools.lru_cache(maxsize=8192)
def _requested_profile(packed: bytes) -> ResourceProfile:
    profile = _profile(packed)
    if profile is ResourceProfile.UNKNOWN:
        return profile
    for name, units in profile.units.items():
        _check_spelling(name)
        _check_plausible(name, units)
    gpu = profile.units.get(GPU, 0)
    if gpu > UNIT and gpu % UNIT:
        raise ResourceError(f"gpu: {profile.gpu} is neither whole cards nor a share of one")
    return profile


def _check_spelling(name: str) -> None:
    if name in ("gpu_memory", "count"):
        raise ResourceError(f"{name!r} is a field of the request, beside profile")
    folded = name.strip().lower()
    meant = folded if folded in ("cpu", GPU, *SIZE_FIELDS) else _MISSPELT.get(folded, name)
    if meant != name:
        raise ResourceError(f"unknown field {name!r} (did you mean {meant!r}?)")


def _check_plausible(name: str, units: int) -> None:
    most = _MOST.get(name, limits.MAX_AMOUNT)
    if name in SIZE_FIELDS:
        if units > limits.MAX_SIZE_BYTES:
            raise ResourceError(f"{name}: the limit is {limits.MAX_SIZE_BYTES:,} bytes")
    elif units > most * UNIT:
        raise ResourceError(f"{name}: the limit is {most:,}")


def _known_profile(value: object) -> ResourceProfile:
    profile = read_profile(value)
    if profile is ResourceProfile.UNKNOWN or profile is ResourceProfile.ANY:
        raise ResourceError(f"{profile} has no amounts")
    return profile


def _limit(value: object) -> dict[str, int | str]:
    """Like a profile on the wire, except that a zero is kept, since it forbids."""
    amounts = _known_profile(value).to_wire()
    if not isinstance(value, dict) or not isinstance(amounts, dict):
        raise ResourceError("a limit is a map of amounts")
    for name in value:
        _check_spelling(name)
    for name, amount in _known_profile(value).units.items():
        if name not in SIZE_FIELDS and amount > limits.MAX_AMOUNT * UNIT:
            raise ResourceError(f"{name}: the limit is {limits.MAX_AMOUNT:,}")
    return dict.fromkeys(_amounts_set(value), 0) | amounts


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        raise ResourceError("not a size: give whole bytes or text such as '16g'")
    size = parse_size(as_integer(value))
    if not 0 < size <= limits.MAX_SIZE_BYTES:
        raise ResourceError(f"must be from 1 to {limits.MAX_SIZE_BYTES:,} bytes")
    return size


def _wire_form(
    read: Callable[[Any], object],
    json_schema: dict[str, Any],
    write: Callable[[Any], object] | None = None,
) -> GetPydanticSchema:
    """Not PlainValidator and the like, which inspect their functions again for every field."""
    writing = write and core_schema.plain_serializer_function_ser_schema(write)
    return GetPydanticSchema(
        lambda *_: core_schema.no_info_plain_validator_function(read, serialization=writing),
        lambda *_: json_schema.copy(),
    )


def _share(value: Any) -> Decimal:
    return from_units(to_units(value))


def _share_to_wire(share: Decimal) -> int | str:
    return units_to_wire(to_units(share))


_PROFILE_OR_UNKNOWN = {"anyOf": [_PROFILE_MAP, {"const": "UNKNOWN"}]}

Profile = Annotated[
    ResourceProfile, _wire_form(_known_profile, _PROFILE_MAP, ResourceProfile.to_wire)
]
RequestedProfile = Annotated[
    ResourceProfile,
    _wire_form(read_requested_profile, _PROFILE_OR_UNKNOWN, ResourceProfile.to_wire),
]
Limit = Annotated[dict[str, int | str], _wire_form(_limit, _PROFILE_MAP)]
Size = Annotated[int, _wire_form(_size, _SIZE)]
Share = Annotated[Decimal, _wire_form(_share, _SCALAR, _share_to_wire)]

RequestId = Annotated[str, Field(min_length=1, max_length=limits.MAX_ID_LENGTH)]
Name = Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
ResourceName = Annotated[str, Field(min_length=1, max_length=limits.MAX_RESOURCE_NAME_LENGTH)]
DeviceId = Annotated[str, Field(min_length=1, max_length=limits.MAX_DEVICE_ID_LENGTH)]
Text = Annotated[str, Field(max_length=limits.MAX_TEXT_LENGTH)]
Secret = Annotated[str, Field(min_length=1, max_length=limits.MAX_TEXT_LENGTH)]
Nonce = Annotated[str, Field(max_length=limits.MAX_ID_LENGTH)] | int
Counter = Annotated[int, Field(ge=0, lt=2**63)]
Seconds = Annotated[float, Field(ge=0, le=limits.MAX_SECONDS, allow_inf_nan=False)]
PositiveSeconds = Annotated[float, Field(gt=0, le=limits.MAX_SECONDS, allow_inf_nan=False)]
Priority = Annotated[int, Field(ge=-limits.MAX_PRIORITY, le=limits.MAX_PRIORITY)]
Attributes = Annotated[dict[Name, Text], Field(max_length=limits.MAX_ATTRIBUTES)]
