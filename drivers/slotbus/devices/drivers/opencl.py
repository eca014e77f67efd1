"""OpenCL devices, sold by compute units and memory."""

import importlib.util
import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from slotbus.devices.drivers.tools import Params, run_tool
from slotbus.devices.framework import DriverError, ExternalResourceDriverFactory
from slotbus.devices.readings import Reading, SurveyingDriver, known, pci_address, present
from slotbus.runtime.errors import ConfigError

_CPU = 2
_GPU = 4
_VENDORS = {"nvidia": "NVIDIA", "amd": "AMD", "advanced micro": "AMD", "intel": "Intel"}


class OpenCLDriver(SurveyingDriver):
    interval_s = 600.0
    timeout_s = 30.0

    def __init__(self) -> None:
        self._memory: dict[str, int | None] = {}

    def survey(self, resource: str, amount: int | None) -> list[Reading]:
        output = run_tool([sys.executable, "-P", "-m", f"{__package__}.opencl_listing"])
        lines = [line for line in output.text.splitlines() if line.startswith(("[{", "[]"))]
        if not lines:
            raise DriverError(f"listing OpenCL devices failed: {output.complaint}")
        listed = [facts for facts in json.loads(lines[-1]) if facts["max_compute_units"]]
        return [self._reading(index, facts) for index, facts in enumerate(listed)]

    def _reading(self, index: int, facts: Mapping[str, Any]) -> Reading:
        place = f"{facts['platform_index']}:{facts['device_index']}"
        platform = re.sub(r"\W+", "-", facts["platform"] or "").strip("-").lower()[:64]
        pci = pci_address(facts["pci"])
        bits = facts["type"] or 0
        name = f"opencl-{platform}-{pci or facts['device_index']}"
        model = known(facts["name"])
        vendor = known(facts["vendor"]) or ""
        version = re.search(r"OpenCL (\d+\.\d+)", facts["version"] or "")
        is_available = facts["available"] != 0
        return Reading(
            id=name,
            index=index,
            model=model,
            # A CPU runtime may report the free memory, but the amount offered must stay fixed.
            memory=self._memory.setdefault(name, facts["memory"] or None),
            pci=pci,
            api="opencl",
            selector=place,
            state="ok" if is_available else "unhealthy",
            reason="" if is_available else "its runtime says that it is not available",
            attributes=present(
                vendor=next(
                    (v for k, v in _VENDORS.items() if k in vendor.lower()), vendor or None
                ),
                model=model,
                type="cpu" if bits & _CPU else "gpu" if bits & _GPU else "accelerator",
                platform=known(facts["platform"]),
                driver_version=known(facts["driver_version"]),
                api="OpenCL",
                api_version=version[1] if version else None,
            ),
            properties=present(
                platform_index=facts["platform_index"], device_index=facts["device_index"]
            ),
            compute_units=facts["max_compute_units"],
            is_cpu=bool(bits & _CPU),
        )


class OpenCLDriverFactory(ExternalResourceDriverFactory):
    def create_external_resource_driver(self, config: Mapping[str, str]) -> OpenCLDriver:
        Params(config)
        if importlib.util.find_spec("pyopencl") is None:
            raise ConfigError("the opencl driver needs pyopencl: pip install 'slotbus[opencl]'")
        return OpenCLDriver()
