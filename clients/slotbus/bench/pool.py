"""A pool that exists only to be measured. It has a prefix of its own, and leaves no topic."""

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from slotbus.bus import Bus, BusSettings, admin, persistently
from slotbus.bus.topic_specs import SPECS
from slotbus.launch.parts import Verbs, service_parts
from slotbus.launch.supervisor import READY_DEADLINE_S, Component
from slotbus.runtime.errors import SlotbusError
from slotbus.runtime.service import ServiceSettings
from slotbus.runtime.tether import TetheredProcess

_TICK_S = 0.1
_STOP_GRACE_S = 3


class BenchPool:
    """Unlike `up` it restarts nothing: a service that ends has spoiled the measurement."""

    def __init__(self, bus: Bus, log_dir: Path, kafka_pid: int | None) -> None:
        self.bus = bus
        self._log_dir = log_dir
        self._others = {"client": os.getpid()} | ({"kafka": kafka_pid} if kafka_pid else {})
        self._running: dict[str, tuple[Component, TetheredProcess]] = {}

    @property
    def pids(self) -> dict[str, int]:
        return {name: process.pid for name, (_, process) in self._running.items()} | self._others

    def launch(self, verbs: Verbs) -> Sequence[Component]:
        parts = service_parts(verbs, self.bus.settings, ServiceSettings(), self._log_dir)
        self._running |= {part.name: (part, part.launch()) for part in parts}
        return parts

    async def start(self, verbs: Verbs) -> None:
        give_up_at = time.monotonic() + READY_DEADLINE_S
        for part in self.launch(verbs):
            while not part.is_ready():
                self.check()
                if time.monotonic() > give_up_at:
                    raise SlotbusError(f"{part.name}: not ready in {READY_DEADLINE_S:.0f} s")
                await asyncio.sleep(_TICK_S)

    def check(self) -> None:
        for name, (part, process) in self._running.items():
            if (status := process.poll()) is not None:
                raise SlotbusError(f"{name} ended with status {status}: {part.why_ended()}")

    def kill(self, name: str) -> None:
        self._running.pop(name)[1].kill()

    def stop(self) -> None:
        for _, process in self._running.values():
            process.ask_to_stop()
        for _, process in self._running.values():
            process.wait_or_kill(_STOP_GRACE_S)


@contextlib.asynccontextmanager
async def bench_pool(
    brokers: BusSettings, log_dir: Path, kafka_pid: int | None = None
) -> AsyncIterator[BenchPool]:
    """Its topics exist, and no service runs yet."""
    settings = brokers.model_copy(update={"prefix": f"slotbus-bench-{secrets.token_hex(6)}"})
    async with contextlib.AsyncExitStack() as stack:
        bus = await stack.enter_async_context(Bus(settings))
        await bus.ensure_topics(*SPECS)
        stack.push_async_callback(_delete_topics, bus)
        # A new partition takes no call until its broker has made its files.
        await persistently(lambda: bus.end_offsets([p for n in SPECS for p in bus.partitions(n)]))
        pool = BenchPool(bus, log_dir, kafka_pid)
        stack.callback(pool.stop)
        yield pool


async def _delete_topics(bus: Bus) -> None:
    await bus.close()
    doing = f"deleting the topics {bus.settings.topic('*')}"
    async with admin.admin_client(bus.settings, doing, admin.SLOW_DEADLINE_S) as client:
        await client.delete_topics([bus.settings.topic(name) for name in SPECS])
