"""CPU and memory of each process over a stretch of time."""

import time
from collections.abc import Mapping
from typing import TypedDict

import psutil

_MIB = 1024 * 1024


class Cost(TypedDict):
    cpu_s: float
    cores: float
    memory_mib: int


class Meter:
    def __init__(self, pids: Mapping[str, int]) -> None:
        self._processes = {name: psutil.Process(pid) for name, pid in pids.items()}
        self._began = time.perf_counter()
        self._used = self._cpu_seconds()

    def read(self) -> dict[str, Cost]:
        """The CPU used since it was made, and the resident memory now."""
        seconds = time.perf_counter() - self._began
        used = self._cpu_seconds()
        return {
            name: Cost(
                cpu_s=round(used[name] - self._used[name], 2),
                cores=round((used[name] - self._used[name]) / seconds, 4),
                memory_mib=process.memory_info().rss // _MIB,
            )
            for name, process in self._processes.items()
        }

    def _cpu_seconds(self) -> dict[str, float]:
        return {name: sum(process.cpu_times()[:2]) for name, process in self._processes.items()}
