"""How a job learns what it was given: one variable that the reporter sets."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import TypeVar, overload

from slotbus.devices.framework import ExternalResourceInfo
from slotbus.runtime.errors import SlotbusError

VARIABLE = "SLOTBUS_RESOURCE_INFOS"

InfoT = TypeVar("InfoT", bound=ExternalResourceInfo)


def encode_infos(infos: Mapping[str, Iterable[ExternalResourceInfo]]) -> dict[str, str]:
    """Set even when empty, so that a nested job does not inherit its parent's devices."""
    plain = {name: [info.properties for info in found] for name, found in infos.items()}
    return {VARIABLE: json.dumps(plain, separators=(",", ":"))}


@overload
def get_external_resource_infos(name: str) -> list[ExternalResourceInfo]: ...
@overload
def get_external_resource_infos(name: str, info_type: type[InfoT]) -> list[InfoT]: ...
def get_external_resource_infos(
    name: str, info_type: type[ExternalResourceInfo] = ExternalResourceInfo
) -> Iterable[ExternalResourceInfo]:
    """This job's devices of resource `name`. Empty if it has none, or outside a job."""
    try:
        found = json.loads(os.environ.get(VARIABLE) or "{}").get(name, [])
    except (ValueError, AttributeError):
        raise SlotbusError(f"{VARIABLE} is not as `slotbus run` wrote it") from None
    return [info_type.from_properties(properties) for properties in found]
