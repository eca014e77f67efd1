"""A read-only copy of a pool, for verbs that look and for the gateway."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from slotbus.bus import Bus, OffsetGoneError, Record, persistently
from slotbus.core.faults import Faults
from slotbus.core.state.leases import Waiting
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slots
from slotbus.ledger import light, store
from slotbus.ledger.follower import Follower
from slotbus.ledger.selection import Selection, SubjectSelection
from slotbus.ledger.table_feed import TableEvent, TableFeed
from slotbus.messages import Progress, topics
from slotbus.messages.ledger import Batch
from slotbus.runtime.failures import Failures

if TYPE_CHECKING:
    from slotbus.core.queueing.scheduler import Scheduler
    from slotbus.messages import Explanation

_MOST_WORK_TO_EXPLAIN = 1_000_000

_Sift = Callable[[bytes, Follower], bytes]
"""Gives the part of a record that applies to this follower's state."""


class Mirror:
    """Call `load`, then `follow` to stay current. `state` is replaced if it falls far behind."""

    def __init__(
        self,
        bus: Bus,
        *,
        with_table: bool = True,
        on_table: Callable[[TableEvent], None] | None = None,
        on_batch: Callable[[Batch], None] | None = None,
        failures: Failures | None = None,
        needs_past: bool = True,
    ) -> None:
        """Without `needs_past`, it may lack jobs and requests that have ended."""
        self._bus = bus
        self._with_table = with_table
        self.has_table = with_table
        self._on_table = on_table
        self._on_batch = on_batch
        self._failures = failures or Failures()
        self._needs_past = needs_past
        self.is_light = False  # it began at a light snapshot
        self._faults = Faults()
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

    def explain(self, waiting: Waiting, *, advises: bool = False) -> "Slots | Explanation | None":
        """What the allocator's own scheduler says of a request. None if that is a long search."""
        from slotbus.core.queueing.scheduler import Scheduler  # with numpy, so only when needed

        self.state.fleet.set_time(self.wall, self._faults)
        if self._scheduler is None:
            self._scheduler = Scheduler(self.state, faults=self._faults)
        self._scheduler.recover_nominations(self.wall)
        ask = self._scheduler.advise if advises else self._scheduler.explain
        return ask(waiting.terms, self.wall, waiting.id, _MOST_WORK_TO_EXPLAIN)

    def why_not(self, waiting: Waiting) -> "Explanation | None":
        """None also if the request fits, since its grant is then on its way."""
        outcome = self.explain(waiting)
        return None if isinstance(outcome, tuple) else outcome

    async def load(self, owner: str | None = None) -> None:
        """With `owner`, only their `Selection` and the nodes that they hold. Do not follow that."""
        table = [topics.SLOT_TABLE] if self._with_table else []
        await self._bus.find_topics(topics.LEDGER, topics.SNAPSHOTS, *table)
        while True:
            with contextlib.suppress(OffsetGoneError):
                await self._load_once(owner)
                return

    async def add_table(self, nodes: Iterable[str] | None = None) -> None:
        """For a copy that was loaded without the table, and proves to need it or some rows."""
        self.has_table = True
        await self._bus.find_topics(topics.SLOT_TABLE)
        await self._table.catch_up(nodes)
        self.state.fleet.set_time(self.wall, self._faults)

    async def add_past_of(self, job: int | None, request_id: str | None = None) -> None:
        """For a copy that proves to need a job or request that may have ended before it began."""
        while self.is_light:
            with contextlib.suppress(OffsetGoneError):
                past = (await _replay_part(self._bus, SubjectSelection(job, request_id))).state
                self.state.jobs.add_ended_from(past.jobs)
                self.state.closed |= past.closed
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

    async def _load_once(self, owner: str | None) -> None:
        await self._table.close()
        if owner:
            self._follower, self.is_light = await _replay_part(self._bus, Selection(owner)), False
        else:
            self._follower = await self._replay()
        self._scheduler = None
        held = [name for name, node in self.state.fleet.nodes.items() if node.slots]
        if self._with_table and (held or not owner):
            await self._table.catch_up(held if owner else None)
        self.state.fleet.set_time(self.wall, self._faults)

    async def _replay(self) -> Follower:
        bus = self._bus
        follower = None if self._needs_past else await store.restore_light(bus, PoolState())
        self.is_light = follower is not None
        follower = follower or await store.restore(bus, PoolState())
        return await _caught_up(bus, follower, self._fitted)

    async def _follow_ledger(self) -> None:
        """Returns when the ledger was trimmed past this copy."""
        reader = self._bus.reader({store.LEDGER: self._follower.chain.next_offset})
        try:
            while True:
                for record in (await persistently(reader.poll)).get(store.LEDGER, ()):
                    self._take(record)
                self.state.fleet.set_time(self.wall, self._faults)
        except OffsetGoneError:
            return
        finally:
            await self._bus.discard(reader)

    def _take(self, record: Record) -> None:
        batch = _feed(self._follower, record, self._fitted)
        if batch is not None and self._on_batch:
            self._on_batch(batch)

    def _fitted(self, raw: bytes, follower: Follower) -> bytes:
        return light.fitted_to(follower.state.jobs, raw) if self.is_light else raw

    def _observe(self, event: TableEvent) -> None:
        report(self._faults, self._failures)
        observe(self.state, event, self._faults)
        if self._faults.caught:
            report(self._faults, self._failures)
        elif self._on_table:
            with self._failures.contained("reading a row", node=getattr(event, "node", "")):
                self._on_table(event)


async def _replay_part(bus: Bus, selection: Selection) -> Follower:
    follower = await store.restore(bus, PoolState(), owner=selection.owner, sift=selection.of)
    return await _caught_up(bus, follower, lambda raw, at: selection.of(raw, at.chain.tip.id))


async def _caught_up(bus: Bus, follower: Follower, sift: _Sift) -> Follower:
    async for record in store.records_to_end(bus, follower.chain.next_offset):
        _feed(follower, record, sift)
    return follower


def _feed(follower: Follower, record: Record, sift: _Sift) -> Batch | None:
    raw = record.value and sift(record.value, follower)
    return follower.feed(record.offset, record.timestamp, raw)


def report(faults: Faults, failures: Failures) -> None:
    """Count and log the bugs that the core has caught."""
    while faults.caught:
        activity, subject, error = faults.caught.popleft()
        failures.note(activity, error, subject=subject)


def observe(state: PoolState, event: TableEvent, faults: Faults) -> str | None:
    """Give the fleet a record of the slot table. Returns the name of the node that it changed."""
    if isinstance(event, Progress):
        state.fleet.observe_progress(event)
        return None
    name, row = (event, None) if isinstance(event, str) else (event.node, event)
    try:
        if row is None:
            state.fleet.observe_removal(name)
        return name if row is None or state.fleet.observe(row) else None
    except Exception as error:
        faults.note("reading a row", name, error)
        state.fleet.observe_failure(name, row)
        return None
