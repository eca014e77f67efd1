"""One workload on one pool: each measurement with its preparation, cost and table lag."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import Any

from slotbus.bench import phases
from slotbus.bench.costs import Meter
from slotbus.bench.driver import Driver
from slotbus.bench.pool import BenchPool
from slotbus.bench.table_lag import TableWatch
from slotbus.bench.workload import Workload
from slotbus.runtime.errors import SlotbusError

Figures = dict[str, Any]

_ASK_AGAIN_S = 0.25
_JOIN_DEADLINE_S = 120


class Session:
    def __init__(self, pool: BenchPool, driver: Driver, workload: Workload) -> None:
        self.pool = pool
        self.driver = driver
        self.workload = workload
        self.bodies = itertools.cycle(workload.bodies)
        self._table = TableWatch(pool.bus)

    @classmethod
    async def start(
        cls, pool: BenchPool, workload: Workload, allocator_arguments: Sequence[str] = ()
    ) -> "Session":
        fleet = [str(workload.node_list.resolve())]
        await pool.start({"table": (), "allocator": allocator_arguments, "fleet": fleet})
        return await cls.join(pool, workload)

    @classmethod
    async def join(cls, pool: BenchPool, workload: Workload) -> "Session":
        """Returns once the allocator would grant on every node."""
        driver = Driver(pool.bus, pool.check)
        missing = list(workload.nodes)
        give_up_at = time.monotonic() + _JOIN_DEADLINE_S
        # A refusal is explained over the whole fleet, so ask about many only after a few fit.
        count = 1
        while missing:
            answers = await driver.exchange(driver.dry_runs(missing[-count:]))
            missing[-count:] = absent = [a["request_id"] for a in answers if not a["fits"]]
            count = 1 if absent else 2 * count
            if absent:
                if time.monotonic() > give_up_at:
                    raise SlotbusError(f"{absent[0]} did not join the pool")
                await asyncio.sleep(_ASK_AGAIN_S)
        return cls(pool, driver, workload)

    async def warm_up(self, seconds: float, rate: float) -> None:
        """The broker's JIT compiles a path only after some thousand small requests."""
        await self.driver.hold(self.bodies, self.workload.fill // 2)
        await phases.steady(self.driver, self.bodies, seconds * 0.15)
        await phases.paced(self.driver, self.bodies, rate, seconds * 0.15)
        await phases.idle(self.driver, self.bodies, seconds * 0.7)
        if not self.driver.granted:
            raise SlotbusError("no request fits any node, so there is nothing to measure")

    async def burst(self, rounds: int) -> Figures:
        """Into an empty pool until it is full. The median round is reported."""
        found = []
        for _ in range(rounds):
            async with self._measuring(held=0) as figures:
                bodies = itertools.cycle(self.workload.bodies)
                figures |= await phases.burst(self.driver, bodies, self.workload.fill)
            found.append(figures)
        rates = [figures["per_s"] for figures in found]
        return sorted(found, key=lambda f: f["per_s"])[(rounds - 1) // 2] | {"rounds_per_s": rates}

    async def steady(self, seconds: float) -> Figures:
        async with self._measuring(held=self.workload.fill // 2) as figures:
            figures |= await phases.steady(self.driver, self.bodies, seconds)
        return figures

    async def idle(self, seconds: float) -> Figures:
        return await self._latency(phases.idle(self.driver, self.bodies, seconds))

    async def paced(self, rate: float, seconds: float) -> Figures:
        waits = phases.paced(self.driver, self.bodies, rate, seconds)
        return {"requests_per_s": rate} | await self._latency(waits)

    async def let_table_catch_up(self) -> list[float]:
        changes = self.driver.changes
        self.driver.changes = []
        return await self._table.lags(changes)

    async def _latency(self, waits: Awaitable[list[float]]) -> Figures:
        async with self._measuring(held=self.workload.fill // 2) as figures:
            rejected = self.driver.rejected
            figures |= phases.latency_of(await waits)
            figures["rejected"] = self.driver.rejected - rejected
        return figures

    @contextlib.asynccontextmanager
    async def _measuring(self, held: int) -> AsyncIterator[Figures]:
        """Each begins with this many leases, and with no work left over from the last."""
        await self.driver.hold(self.bodies, held)
        await self.let_table_catch_up()
        figures: Figures = {}
        meter = Meter(self.pool.pids)
        yield figures
        self.pool.check()
        figures["costs"] = meter.read()
        figures["table_lag"] = phases.latency_of(await self.let_table_catch_up())
