"""A read-only copy of a pool, for verbs that look and for the gateway."""

import asyncio
import contextlib
from collections.abc import Callable

from slotbus.bus import Bus, OffsetGoneError, Record, persistently
from slotbus.core.queueing.scheduler import Scheduler
from slotbus.core.state.pool_state import PoolState
from slotbus.ledger import store
from slotbus.ledger.follower import Follower
from slotbus.ledger.table_feed import ROWS, TableEvent, TableFeed
from slotbus.messages import Progress, topics
from slotbus.messages.ledger import Batch


class Mirror:
    """Call `load`, then `follow` to stay current. `state` is replaced if it falls far behind."""

    def __init__(
        self,
        bus: Bus,
        *,
        with_table: bool = True,
        on_table: Callable[[TableEvent], None] | None = None,
        on_batch: Callable[[Batch], None] | None = None,
    ) -> None:
        self._bus, self._with_table = bus, with_table
        self._on_table, self._on_batch = on_table, on_batch
        self._follower = Follower()
        self._table = TableFeed(bus, self._observe)
        self._scheduler: Scheduler | None = None

    @property
    def state(self) -> PoolState:
        return self._follower.state

    @property
    def wall(self) -> float:
        """The broker's time at the newest batch; a leader writes several a second."""
        return self._follower.chain.tip.at

    @property
    def next_offset(self) -> int:
        return self._follower.chain.next_offset

    @property
    def leader(self) -> str | None:
        tip = self._follower.chain.tip
        return None if tip.resigns else tip.leader

    @property
    def scheduler(self) -> Scheduler:
        """The allocator's own matcher over this copy, to explain with."""
        self.state.fleet.set_time(self.wall)
        if self._scheduler is None:
            self._scheduler = Scheduler(self.state)
        return self._scheduler

    async def load(self) -> None:
        table = [topics.SLOT_TABLE] if self._with_table else []
        await self._bus.find_topics(topics.LEDGER, topics.SNAPSHOTS, *table)
        while True:
            with contextlib.suppress(OffsetGoneError):
                await self._load_once()
                return

    async def follow(self) -> None:
        while True:
            table = asyncio.create_task(self._table.follow()) if self._with_table else None
            try:
                await self._follow_ledger()
            finally:
                if table is not None:
                    table.cancel()
                    await asyncio.wait([table])
            await persistently(self.load)

    async def _load_once(self) -> None:
        await self._table.close()
        follower = await store.restore(self._bus, PoolState())
        async for record in store.records_to_end(self._bus, follower.chain.next_offset):
            follower.feed(record.offset, record.timestamp, record.value)
        self._follower, self._scheduler = follower, None
        if self._with_table:
            await self._table.catch_up()
        self.state.fleet.set_time(self.wall)

    async def _follow_ledger(self) -> None:
        """Returns when the ledger was trimmed past this copy."""
        reader = self._bus.reader({store.LEDGER: self._follower.chain.next_offset})
        try:
            while True:
                for record in (await persistently(reader.poll)).get(store.LEDGER, ()):
                    self._feed(record)
                self.state.fleet.set_time(self.wall)
        except OffsetGoneError:
            return
        finally:
            await self._bus.discard(reader)

    def _feed(self, record: Record) -> None:
        batch = self._follower.feed(record.offset, record.timestamp, record.value)
        if batch is not None and self._on_batch:
            self._on_batch(batch)

    def _observe(self, event: TableEvent) -> None:
        observe(self.state, event)
        if self._on_table:
            self._on_table(event)


def observe(state: PoolState, event: TableEvent) -> None:
    if isinstance(event, ROWS):
        state.fleet.observe(event)
    elif isinstance(event, Progress):
        state.fleet.observe_progress(event)
    else:
        state.fleet.observe_removal(event)
