"""Finding a machine's devices: the interface for drivers, and what a job reads back.

Jobs and plug-ins import this module, so it loads no driver and no third-party library.
"""

from slotbus.devices.framework import (
    DriverError,
    ExternalResourceDriver,
    ExternalResourceDriverFactory,
    ExternalResourceInfo,
    GPUInfo,
    OpenCLInfo,
)
from slotbus.devices.job_info import get_external_resource_infos

__all__ = [
    "DriverError",
    "ExternalResourceDriver",
    "ExternalResourceDriverFactory",
    "ExternalResourceInfo",
    "GPUInfo",
    "OpenCLInfo",
    "get_external_resource_infos",
]
