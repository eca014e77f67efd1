"""Exact resource amounts and Flink's algebra over them."""

from slotbus.resources.amounts import UNIT, Amount, from_units, to_units, units_to_wire
from slotbus.resources.errors import ResourceError
from slotbus.resources.profile import SIZE_FIELDS, ResourceProfile, WireProfile
from slotbus.resources.resource import GPU, GPUResource, Resource
from slotbus.resources.sizes import MAX_BYTES, format_size, parse_size

__all__ = [
    "GPU",
    "MAX_BYTES",
    "SIZE_FIELDS",
    "UNIT",
    "Amount",
    "GPUResource",
    "Resource",
    "ResourceError",
    "ResourceProfile",
    "WireProfile",
    "format_size",
    "from_units",
    "parse_size",
    "to_units",
    "units_to_wire",
]
