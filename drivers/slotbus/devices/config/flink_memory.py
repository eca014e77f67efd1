"""A TaskManager's memory, divided as Flink divides it."""

import struct
from decimal import Decimal

from slotbus.devices.config.spec import Entries, ResourceEntry
from slotbus.resources import MAX_BYTES, format_size

_MIB = 2**20
_PREFIX = "taskmanager.memory."


class _Memory:
    def __init__(self, entries: Entries) -> None:
        self._entries = entries

    def size(self, key: str, default: int = 0) -> int:
        entry = self._entries.get(_PREFIX + key)
        return entry.size() if entry else default

    def fraction(self, part: str, default: float) -> Decimal:
        entry = self._entries.get(f"{_PREFIX}{part}.fraction")
        try:
            value = float(entry.text) if entry else default
        except ValueError:
            value = -1
        if entry and not 0 <= value < 1:
            raise entry.error(f"{entry.text!r} is not a fraction from 0 to below 1")
        # Flink keeps a fraction in single precision, which shows in the last bytes.
        return Decimal(repr(struct.unpack("f", struct.pack("f", value))[0]))

    def bounded(self, part: str, size: Decimal, least: int, most: int = MAX_BYTES) -> int:
        return max(self.size(f"{part}.min", least), min(int(size), self.size(f"{part}.max", most)))


def task_memory(entries: Entries) -> dict[str, tuple[int, ResourceEntry]]:
    """Each field of the profile that the file decides, with the key that decided it."""
    memory = _Memory(entries)
    keys = {"memory": "task.heap", "off_heap": "task.off-heap", "managed": "managed"}
    found = {name: entries.get(f"{_PREFIX}{key}.size") for name, key in keys.items()}
    given = {name: entry.size() for name, entry in found.items() if entry}
    framework = sum(memory.size(f"framework.{p}.size", 128 * _MIB) for p in ("heap", "off-heap"))
    total = _flink_total(entries, memory, is_decided={"memory", "managed"} <= given.keys())
    network_part = memory.fraction("network", 0.1)
    if total is None:
        if found["memory"] and "managed" in given:
            share = (framework + sum(given.values())) * network_part / (1 - network_part)
            given["network"] = memory.bounded("network", share, 64 * _MIB)
        elif fixed := entries.get(f"{_PREFIX}network.min"):
            given["network"] = fixed.size()
            found["network"] = fixed
        decided = ((name, found.get(name) or found["memory"]) for name in given)
        return {name: (given[name], entry) for name, entry in decided if entry}
    size, entry = total
    given.setdefault("managed", int(size * memory.fraction("managed", 0.4)))
    rest = "network" if "memory" in given else "memory"
    if rest == "memory":
        given["network"] = memory.bounded("network", size * network_part, 64 * _MIB)
    given[rest] = size - framework - sum(given.values())
    if given[rest] < 0:
        raise entry.error(f"its parts need {format_size(-given[rest])} more than that")
    return {name: (count, entry) for name, count in given.items()}


def _flink_total(
    entries: Entries, memory: _Memory, is_decided: bool
) -> tuple[int, ResourceEntry] | None:
    """Flink's own memory: the process's, less what the JVM takes."""
    if entry := entries.get(f"{_PREFIX}flink.size", "taskmanager.heap.size"):
        return entry.size(), entry
    entry = entries.get(f"{_PREFIX}process.size", "mesos.resourcemanager.tasks.mem")
    if entry is None or is_decided:
        return None
    process = entry.integer() * _MIB if entry.key.startswith("mesos") else entry.size()
    share = process * memory.fraction("jvm-overhead", 0.1)
    overhead = memory.bounded("jvm-overhead", share, 192 * _MIB, 1024 * _MIB)
    return process - overhead - memory.size("jvm-metaspace.size", 256 * _MIB), entry
