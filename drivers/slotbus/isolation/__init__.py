"""Confining a slot's processes to its devices, and finding them again."""

from slotbus.isolation.base import DeviceNumber, Enclosure, IsolationError, Isolator, Limits
from slotbus.isolation.choice import Mode, choose_isolator, reopen
from slotbus.isolation.processes import Process
from slotbus.isolation.tracking import MARKER_VARIABLE

__all__ = [
    "MARKER_VARIABLE",
    "DeviceNumber",
    "Enclosure",
    "IsolationError",
    "Isolator",
    "Limits",
    "Mode",
    "Process",
    "choose_isolator",
    "reopen",
]
