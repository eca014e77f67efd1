"""Feeds records and ticks to the partitions that this process owns, and sends their output.

An error about one record makes it a dead letter, and one about a node is counted. Neither stops
the worker.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Collection, MutableMapping, Sequence

from slotbus.bus import Bus, BusError, Record, RecordTooLargeError, partition_for, persistently
from slotbus.messages import MessageError, dead_letter, topics
from slotbus.messages.limits import LEAST_RECORD_BYTES, MAX_RECORD_BYTES
from slotbus.messages.nodes import progress_key
from slotbus.messages.table import TICK_KEY
from slotbus.runtime.failures import Failures
from slotbus.runtime.logs import get_logger
from slotbus.runtime.tasks import task_group
from slotbus.runtime.vitals import Vitals
from slotbus.table.metrics import TableMetrics
from slotbus.table.mirror import RowMirror
from slotbus.table.outbox import Outbox
from slotbus.table.partition import TICK_INTERVAL_S, KeyValue, MisplacedError, PartitionTable
from slotbus.table.settings import TableSettings

Saved = MutableMapping[bytes, bytes]

_MAX_DEAD_LETTERS_WAITING = 10_000
_STALL_S = 15.0
_JOINING_S = 25.0
_READING = "reading heartbeats"

log = get_logger()


class Worker:
    def __init__(self, bus: Bus, settings: TableSettings, vitals: Vitals) -> None:
        self._bus = bus
        self._settings = settings
        self._vitals = vitals
        self._failures = Failures(vitals)
        self._partitions = bus.partition_counts[topics.HEARTBEATS]
        self._tables: dict[int, PartitionTable] = {}
        self.metrics = TableMetrics(vitals.registry, self._tables)
        self._mirror = RowMirror(bus, self._on_published, self._start_over)
        # The table's role may not read the topics' settings. Then Kafka's first refusal tells it.
        self._record_bytes = bus.record_bytes or MAX_RECORD_BYTES
        self._rows = Outbox(bus.prompt_writer(), self._on_too_large)
        self._misplaced = Outbox(bus.writer())
        self._dead_letters = Outbox(bus.writer())
        self._tick_writer = bus.writer()
        self._tick_now = asyncio.Event()
        self._loading: asyncio.Task[None] | None = None
        self._owned: tuple[Collection[int], Saved] | None = None
        self._awake_at = time.monotonic()
        self._undelivered_s = 0.0
        self._is_ready = False

    async def run(self) -> None:
        try:
            async with task_group() as tasks:
                for job in (
                    self._mirror.follow,
                    self._rows.run,
                    self._misplaced.run,
                    self._dead_letters.run,
                    self._tick,
                ):
                    tasks.create_task(job())
        finally:
            self.release()

    async def flush(self) -> None:
        await self._rows.emptied()
        await self._dead_letters.emptied()

    def take(self, partitions: Collection[int], saved: Saved) -> None:
        """Faust has recovered `saved` for these partitions."""
        self.release()
        self._owned = (partitions, saved)
        self._loading = asyncio.create_task(self._load(partitions, saved))

    def release(self) -> None:
        if self._loading:
            self._loading.cancel()
        self._loading = None
        self._owned = None
        self._tables.clear()
        self._is_ready = False
        self._vitals.ready = False

    async def loaded(self) -> None:
        while self._loading and not self._loading.done():
            await asyncio.wait([self._loading])

    def note_delivery(self) -> None:
        self._undelivered_s = 0.0

    @property
    def is_stalled(self) -> bool:
        """Whether Faust has long delivered nothing, though Kafka answers."""
        joining_s = 0 if self._tables else self._settings.session_timeout_s + _JOINING_S
        return self._undelivered_s > _STALL_S + joining_s

    def process(self, topic: str, partition: int, records: Sequence[Record]) -> list[KeyValue]:
        """Apply heartbeats and ticks, or assignments, and give the changes to the Faust table."""
        if (table := self._tables.get(partition)) is None:
            return []
        self._notice_pause()
        handle = table.on_heartbeat if topic == topics.HEARTBEATS else table.on_assignment
        for record in records:
            try:
                handle(record.key, record.value, record.timestamp)
            except MisplacedError as error:
                if topic == topics.HEARTBEATS:
                    self._pass_on(table, record, error.home)
                else:
                    self._reject(topic, record, error)
            except Exception as error:
                self._reject(topic, record, error)
        self.metrics.records.labels(topic).inc(len(records))
        self._report_health()
        return self._send_output(table)

    async def _load(self, partitions: Collection[int], saved: Saved) -> None:
        await self._mirror.wait_current()
        entries: dict[int, list[KeyValue]] = {partition: [] for partition in partitions}
        for key, value in saved.items():
            # Faust's store may still hold the keys of partitions that were lost.
            if key and (home := partition_for(key, self._partitions)) in entries:
                entries[home].append((key, value))
        timeout_ms = round(self._settings.node_timeout_s * 1000)
        for partition in partitions:
            table = PartitionTable(
                partition, self._partitions, uuid.uuid4().hex, timeout_ms, self._record_bytes
            )
            table.restore(entries[partition], self._mirror.rows[partition])
            self._tables[partition] = table
            await asyncio.sleep(0)
        log.info("took partitions", partitions=",".join(map(str, partitions)) or "none")
        self._tick_now.set()
        self._report_health()

    def _pass_on(self, table: PartitionTable, heartbeat: Record, home: int) -> None:
        """The copy gets a new append time, so one from a backlog would revive a dead node."""
        if table.is_current:
            envelope = (topics.HEARTBEATS, home, heartbeat.key, heartbeat.value)
            self._misplaced.put((heartbeat.key, table.partition), envelope)
            self.metrics.passed_on.inc()

    def _on_too_large(self, error: RecordTooLargeError) -> None:
        """Each node goes back to the last of its rows that Kafka took."""
        if self._record_bytes > LEAST_RECORD_BYTES:
            log.warning("writing smaller rows from now on", cause=str(error))
            self._record_bytes = LEAST_RECORD_BYTES
            if self._owned:
                self.take(*self._owned)

    def _start_over(self) -> None:
        log.warning("slot-table was cut short; checking every row")
        if self._owned:
            self.take(*self._owned)

    def _on_published(self, record: Record) -> None:
        if table := self._tables.get(record.partition):
            try:
                table.on_published(record.key, record.value)
            except Exception as error:
                self._reject(topics.SLOT_TABLE, record, error)

    def _send_output(self, table: PartitionTable) -> list[KeyValue]:
        output = table.take_output()
        partition = table.partition
        for key, value in output.published:
            envelope = (topics.SLOT_TABLE, partition, key, value)
            self._rows.put(key, envelope, last=key == progress_key(partition))
        self.metrics.published.inc(len(output.published))
        for event, node, detail in output.notes:
            if detail:
                log.warning(event, node=node, detail=detail)
            else:
                log.info(event, node=node)
        for node, error in output.failures:
            self._failures.note("updating a row", error, node=node)
        if output.repaired:
            log.warning("repaired rows", partition=partition, rows=output.repaired)
            self.metrics.repairs.inc(output.repaired)
        return output.saved

    def _reject(self, topic: str, record: Record, error: Exception) -> None:
        where = (self._bus.settings.topic(topic), record.partition, record.offset)
        if isinstance(error, MessageError):
            cause = str(error)
        else:
            cause = f"the table failed on it ({type(error).__name__}); its log has the details"
            self._failures.note("reading a record", error, topic=topic)
        log.warning("bad record", record="{}/{}@{}".format(*where), cause=cause)
        self.metrics.dead_letters.inc()
        if len(self._dead_letters) < _MAX_DEAD_LETTERS_WAITING:
            letter = dead_letter(topic, record.partition, record.offset, record.value, cause)
            self._dead_letters.put(where, (topics.DEAD_LETTERS, 0, None, letter.encode()))

    def _report_health(self) -> None:
        self._vitals.progress(_READING)
        if self._is_ready or self._owned is None or len(self._tables) < len(self._owned[0]):
            return
        if all(table.progress_ms is not None for table in self._tables.values()):
            self._is_ready = True
            self._vitals.ready = True
            log.info("ready", partitions=len(self._tables))

    def _notice_pause(self) -> None:
        """After a pause another worker may own the partitions, and Faust does not yet know."""
        before = self._awake_at
        self._awake_at = time.monotonic()
        if self._awake_at - before > self._settings.session_timeout_s / 2 + TICK_INTERVAL_S:
            for table in self._tables.values():
                table.fall_behind()

    async def _tick(self) -> None:
        await persistently(self._tick_writer.connect)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TICK_INTERVAL_S):
                    await self._tick_now.wait()
            self._tick_now.clear()
            await persistently(self._send_ticks)

    async def _send_ticks(self) -> None:
        self._notice_pause()
        ticks = [(topics.HEARTBEATS, p, TICK_KEY, t.make_tick()) for p, t in self._tables.items()]
        try:
            if ticks:
                acks = await self._tick_writer.send_many(ticks)
                self.metrics.broker_time_ms = max(ack.time_ms for ack in acks)
            else:
                await self._bus.end_offsets([(topics.HEARTBEATS, 0)])
        except BusError:
            self._undelivered_s = 0.0
            raise
        if ticks or self._owned is None:
            self._undelivered_s += TICK_INTERVAL_S
        else:  # still loading, or one of more workers than partitions
            self._report_health()
