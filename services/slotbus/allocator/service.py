"""The allocator process: load the ledger, stand by, lead, and begin again if deposed."""

import asyncio
import dataclasses
import gc
import os
import random
import secrets
import socket
import time

from slotbus.allocator import garbage
from slotbus.allocator.appender import Appender
from slotbus.allocator.leader_loops import LeaderLoops
from slotbus.allocator.leader_state import LeaderState
from slotbus.allocator.metrics import Metrics
from slotbus.allocator.replica import DeposedError, Replica, ReplicaConfig
from slotbus.allocator.settings import AllocatorSettings
from slotbus.bus import (
    Bus,
    BusSettings,
    OffsetGoneError,
    Reader,
    Record,
    RecordTooLargeError,
    once_reachable,
    persistently,
)
from slotbus.bus.keeper import TopicKeeper
from slotbus.bus.topic_specs import SPECS
from slotbus.core import applier
from slotbus.core.faults import TornStateError
from slotbus.core.state.pool_state import PoolState
from slotbus.ledger import store
from slotbus.ledger.mirror import report
from slotbus.ledger.rows import RowDecoder
from slotbus.ledger.table_feed import TableEvent, TableFeed
from slotbus.messages import MessageError, topics
from slotbus.messages.limits import LEAST_RECORD_BYTES
from slotbus.runtime.failures import Failures
from slotbus.runtime.logs import get_logger
from slotbus.runtime.service import first_cause
from slotbus.runtime.tasks import task_group
from slotbus.runtime.vitals import Vitals

# Rights that were given for the first release leave out `payloads`, which only jobs need.
_NOT_NEEDED = (topics.HEARTBEATS, topics.TABLE_CHANGELOG, topics.PAYLOADS, topics.DEAD_LETTERS)
_NEEDED = [name for name in SPECS if name not in _NOT_NEEDED]
_PROGRESS_WITHIN_S = 15.0
_REPORT_FAULTS_EVERY_S = 0.25
_LOOK_FOR_GARBAGE_EVERY_S = 0.1
_IS_COMPILED = applier.__file__.endswith(".so")

log = get_logger()


async def serve(bus_settings: BusSettings, settings: AllocatorSettings, vitals: Vitals) -> None:
    metrics = Metrics(vitals.registry)
    failures = Failures(vitals)
    keeper = TopicKeeper(vitals.registry)
    async with Bus(bus_settings) as bus:
        await once_reachable(lambda: bus.ensure_topics(*_NEEDED))
        partition_counts = bus.partition_counts
    config = ReplicaConfig(
        name=f"{socket.gethostname()}:{os.getpid()}",
        partition_counts=partition_counts,
        new_id=lambda: secrets.token_hex(8),
        uniform=random.uniform,
        pool_settings=settings.pool_settings(),
        accept_data_loss=settings.accept_data_loss,
        record_bytes=bus.record_bytes or LEAST_RECORD_BYTES,
    )
    while True:
        try:
            async with Bus(bus_settings) as bus, keeper.keeping(bus):
                bus.partition_counts = partition_counts
                await _Life(bus, config, settings, vitals, metrics).run()
        except Exception as error:
            cause = first_cause(error)
            if isinstance(cause, DeposedError):
                log.warning("deposed", by=str(cause))
            elif isinstance(cause, OffsetGoneError):
                log.warning("the ledger moved on; loading it again", cause=str(cause))
            elif isinstance(cause, TornStateError):
                # Stopping would only hand the same bug to the next leader.
                log.warning("loading the ledger again after a bug", cause=str(cause))
            elif (
                isinstance(cause, RecordTooLargeError) and config.record_bytes > LEAST_RECORD_BYTES
            ):
                # A topic's limit was lowered. As after a crash, the ledger says what was committed.
                log.warning("loading the ledger again, to write smaller records", cause=str(cause))
                config = dataclasses.replace(config, record_bytes=LEAST_RECORD_BYTES)
            else:
                raise
        finally:
            report(config.faults, failures)
            vitals.ready = False
            metrics.leader.set(0)
        gc.collect()


class _Life:
    """One state, from loading it to dropping it."""

    def __init__(
        self,
        bus: Bus,
        config: ReplicaConfig,
        settings: AllocatorSettings,
        vitals: Vitals,
        metrics: Metrics,
    ) -> None:
        self._bus = bus
        self._config = config
        self._settings = settings
        self._vitals = vitals
        self._metrics = metrics
        self._loops: LeaderLoops | None = None

    async def run(self) -> None:
        self._vitals.progress("on the ledger", within_s=120)
        garbage.collect_as_a_loader()
        follower = await persistently(lambda: store.restore(self._bus, PoolState()))
        replica = Replica(follower, self._config, time.monotonic())
        table = TableFeed(
            self._bus,
            lambda event: self._on_table(replica, event),
            lambda record, error: _on_unreadable_row(replica, record, error),
            RowDecoder(replica.state.fleet, replica.meter.on_row).decode,
        )
        ledger = self._bus.reader({store.LEDGER: replica.chain.next_offset})
        appender = Appender(self._bus, replica)
        await persistently(lambda: self._catch_up(replica, ledger))
        await persistently(table.catch_up)
        await persistently(appender.connect)
        garbage.collect_as_a_leader()
        self._vitals.ready = True
        leases = len(replica.state.leases)
        log.info("ready", name=self._config.name, leases=leases, compiled=_IS_COMPILED)
        try:
            async with task_group() as tasks:
                tasks.create_task(self._follow(table))
                tasks.create_task(self._report_faults())
                tasks.create_task(_collect_young_objects(replica.state))
                leader = await self._stand_by(replica, ledger, appender)
                await self._lead(replica, leader, appender)
        except asyncio.CancelledError:
            await appender.resign()
            raise

    async def _follow(self, table: TableFeed) -> None:
        activity = "reading the slot table"
        try:
            await table.follow(lambda: self._vitals.progress(activity))
        finally:
            self._vitals.unwatch(activity)

    async def _report_faults(self) -> None:
        failures = Failures(self._vitals)
        while True:
            report(self._config.faults, failures)
            await asyncio.sleep(_REPORT_FAULTS_EVERY_S)

    async def _stand_by(self, replica: Replica, ledger: Reader, appender: Appender) -> LeaderState:
        while replica.leader is None:
            if replica.is_impatient(time.monotonic()):
                heard_of = replica.newest_heard_of()
                tip = replica.chain.tip
                await persistently(lambda: self._catch_up(replica, ledger))
                if replica.chain.tip is tip and heard_of[0] > replica.state.seq:
                    await asyncio.sleep(store.SECOND_LOOK_S)
                    await persistently(lambda: self._catch_up(replica, ledger))
                if replica.chain.tip is tip:
                    await appender.append(replica.campaign(time.monotonic(), heard_of))
                    await ledger.seek({store.LEDGER: replica.chain.next_offset})
                    continue
            polled = await persistently(lambda: ledger.poll(0.05))
            self._feed(replica, polled.get(store.LEDGER, []))
        await self._bus.discard(ledger)
        return replica.leader

    async def _lead(self, replica: Replica, leader: LeaderState, appender: Appender) -> None:
        metrics = self._metrics
        metrics.leader.set(1)
        metrics.takeovers.inc()
        log.info("leading", name=self._config.name, batch=replica.chain.tip.number)
        self._loops = LeaderLoops(self._bus, replica, leader, self._settings, self._vitals, metrics)
        await self._loops.run(appender)

    async def _catch_up(self, replica: Replica, ledger: Reader) -> None:
        bus = self._bus
        position = replica.chain.next_offset
        # Fetched first: whatever these hold was announced after a batch was committed.
        announced = await bus.end_offsets(bus.partitions(topics.MATCHES)) if not position else {}
        ends = {store.LEDGER: await store.end_of(bus, store.LEDGER, position)}
        if ends[store.LEDGER] < position:
            raise store.lost_ledger(f"it ends at offset {ends[store.LEDGER]}, and had {position}")
        if any(announced.values()) and not ends[store.LEDGER]:
            self._refuse_empty_ledger()
        async for polled in ledger.until(ends):
            self._feed(replica, polled[store.LEDGER])

    def _refuse_empty_ledger(self) -> None:
        if not self._settings.accept_data_loss:
            raise store.lost_ledger(
                "it is empty, yet this pool has answered requests before. To go on without the "
                "lost leases, whose jobs are then stopped, start once with --accept-data-loss"
            )

    def _feed(self, replica: Replica, records: list[Record]) -> None:
        for record in records:
            replica.on_ledger(record.offset, record.timestamp, record.value, time.monotonic())
            self._vitals.progress("on the ledger", _PROGRESS_WITHIN_S)

    def _on_table(self, replica: Replica, event: TableEvent) -> None:
        replica.on_table(event)
        if self._loops is not None:
            self._loops.may_decide.set()


async def _collect_young_objects(state: PoolState) -> None:
    young = garbage.YoungObjects(state.seq)
    while True:
        await asyncio.sleep(_LOOK_FOR_GARBAGE_EVERY_S)
        young.collect_if_due(state.seq)


def _on_unreadable_row(replica: Replica, record: Record, error: MessageError) -> None:
    if replica.leader is not None:
        replica.leader.on_unreadable(topics.SLOT_TABLE, record, error)
