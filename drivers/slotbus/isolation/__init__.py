"""Confining a slot's processes to its devices, and finding them again."""

from slotbus.isolation.base import DeviceNumber, IsolationError, Isolator, Limits, Sandbox
from slotbus.isolation.choice import Mode, choose_isolator, reopen
from slotbus.isolation.processes import ProcessId
from slotbus.isolation.tracking import MARKER_VARIABLE

__all__ = [
    "MARKER_VARIABLE",
    "DeviceNumber",
    "IsolationError",
    "Isolator",
    "Limits",
    "Mode",
    "ProcessId",
    "Sandbox",
    "choose_isolator",
    "reopen",
]
