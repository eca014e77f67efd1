"""Prints the OpenCL devices as one line of JSON.

It runs as a process of its own: a runtime loads a whole compiler, and may crash or hang.
"""

import json
from collections.abc import Iterator
from typing import Any

import pyopencl


def _field(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (pyopencl.Error, AttributeError):
        return None


def _pci(device: Any) -> str | None:
    extensions = _field(device, "extensions") or ""
    if "cl_khr_pci_bus_info" in extensions and (at := _field(device, "pci_bus_info_khr")):
        return f"{at.pci_domain:04x}:{at.pci_bus:02x}:{at.pci_device:02x}.{at.pci_function}"
    if "cl_nv_device_attribute_query" in extensions:
        parts = [_field(device, f"pci_{part}_id_nv") for part in ("domain", "bus", "slot")]
        if None not in parts:
            return f"{parts[0]:04x}:{parts[1]:02x}:{parts[2] >> 3:02x}.{parts[2] & 7}"
    return None


def _devices() -> Iterator[dict[str, object]]:
    try:
        platforms = pyopencl.get_platforms()
    except pyopencl.LogicError:  # how the loader says that no runtime is installed
        return
    for platform_index, platform in enumerate(platforms):
        try:
            devices = platform.get_devices()
        except pyopencl.Error:
            continue
        for device_index, device in enumerate(devices):
            names = ("name", "vendor", "version", "driver_version", "type", "available")
            yield {
                **{one: _field(device, one) for one in (*names, "max_compute_units")},
                "memory": _field(device, "global_mem_size"),
                "pci": _pci(device),
                "platform": _field(platform, "name"),
                "platform_index": platform_index,
                "device_index": device_index,
            }


if __name__ == "__main__":
    print("\n" + json.dumps(list(_devices())), flush=True)
