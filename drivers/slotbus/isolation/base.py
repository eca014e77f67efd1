"""What every kind of isolation offers."""

from collections.abc import Collection
from decimal import Decimal
from typing import NamedTuple, Protocol

from slotbus.isolation.processes import ProcessId
from slotbus.runtime.errors import SlotbusError

DeviceNumber = tuple[int, int]
"""A character device's major and minor."""


class IsolationError(SlotbusError):
    """The kernel refused to confine a process."""


class Limits(NamedTuple):
    """Zero means no limit."""

    cpu: Decimal = Decimal(0)
    memory: int = 0


class Sandbox(Protocol):
    """One slot's processes. It outlives the reporter, which reopens it from its `places`."""

    @property
    def places(self) -> dict[str, str]:
        """Its cgroup folders by purpose. Empty if it has none."""

    def create(self, denied: Collection[DeviceNumber], limits: Limits) -> None: ...

    def deny(self, denied: Collection[DeviceNumber]) -> None:
        """Add to what is denied."""

    def add(self, process: ProcessId) -> None: ...

    def follow(self, process: ProcessId, adopter: ProcessId | None) -> None:
        """Note a process that was added, now or before a restart, and who adopts its orphans."""

    def let_out(self, process: ProcessId, origin: str) -> None:
        """Move a process back to where `origin`, its /proc/PID/cgroup from before, had it."""

    def pids(self) -> set[int]: ...

    def holds(self, pid: int) -> bool:
        """May be called from any thread."""

    def signal(self, number: int) -> None: ...

    def ran_out_of_memory(self) -> bool: ...

    def remove(self) -> None: ...


class Isolator(Protocol):
    @property
    def mode(self) -> str:
        """cgroup2, cgroup1 or environment."""

    @property
    def caveat(self) -> str:
        """What it cannot enforce and why, if anything."""

    def sandbox(self, name: str) -> Sandbox:
        """The sandbox of that name, whether it exists or not."""
