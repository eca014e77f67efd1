"""Works out who is on a device outside any lease, and for how long the device has been idle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from slotbus.devices.readings import ProcessReading, Reading
from slotbus.messages import DeviceUsage, OutsideProcess, limits
from slotbus.messages.inventory import OUTSIDE_MEMORY_FLOOR

_STEP = 2**30
# A driver keeps up to about 1 GiB for itself. More than this, with no process to show for it,
# belongs to one that we cannot see, such as in another container.
_UNEXPLAINED_FLOOR = 2 * 2**30
_MAX_NAMED = 8


@dataclass(frozen=True)
class Use:
    usage: DeviceUsage
    outside_memory: int
    outside_unmeasured: bool


class UsageTracker:
    def __init__(self, is_leased: Callable[[int], bool]) -> None:
        self._is_leased = is_leased
        self._leased: set[int] = set()
        self._worked_at: dict[str, float] = {}

    def observe(self, readings: Sequence[Reading], now: float) -> dict[str, Use]:
        pids = {process.pid for reading in readings for process in reading.processes or ()}
        # A driver lists a process for a moment after its end; that does not make it an outsider.
        self._leased = {pid for pid in pids if pid in self._leased or self._is_leased(pid)}
        self._worked_at = {
            reading.id: now if reading.utilization else self._worked_at.get(reading.id, now)
            for reading in readings
            if reading.utilization is not None
        }
        return {reading.id: self._use(reading, now) for reading in readings}

    def _use(self, reading: Reading, now: float) -> Use:
        own = [one for one in reading.processes or () if one.pid in self._leased]
        outsiders = [one for one in reading.processes or () if one.pid not in self._leased]
        outsiders.sort(key=lambda process: -(process.memory or 0))
        held, is_unmeasured = _held_outside(reading, own, outsiders)
        rounded = -(-held // _STEP) * _STEP if held >= OUTSIDE_MEMORY_FLOOR else 0
        worked_at = self._worked_at.get(reading.id)
        usage = DeviceUsage(
            utilization=None if reading.utilization is None else min(reading.utilization, 100),
            memory_used=reading.memory_used,
            temperature=reading.temperature,
            idle_s=None if worked_at is None else int(now - worked_at),
            outsiders=[_named(process) for process in outsiders[:_MAX_NAMED]],
            events=list(reading.events),
        )
        return Use(usage, min(rounded, reading.memory or rounded), is_unmeasured)


def _held_outside(
    reading: Reading, own: list[ProcessReading], outsiders: list[ProcessReading]
) -> tuple[int, bool]:
    listed = sum(process.memory or 0 for process in outsiders)
    used = reading.memory_used
    if any(process.memory is None for process in outsiders):
        if used is None or any(process.memory is None for process in own):
            return listed, True
        return max(listed, used - sum(process.memory or 0 for process in own)), False
    is_hidden = used is not None and used - listed >= _UNEXPLAINED_FLOOR
    if is_hidden and not own and reading.processes is not None and reading.counts:
        return used or 0, False
    return listed, False


def _named(process: ProcessReading) -> OutsideProcess:
    try:
        found = psutil.Process(process.pid).as_dict(["name", "username"])
    except (psutil.Error, ValueError, OverflowError):
        found = {}
    return OutsideProcess(
        pid=process.pid,
        name=(process.name or found.get("name") or "")[: limits.MAX_NAME_LENGTH],
        user=found.get("username") or "",
        memory=process.memory,
    )
