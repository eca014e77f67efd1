"""The leader's loops. They overlap, so the next batch is decided while one is in flight."""

import asyncio
import math
import time

from slotbus.allocator.appender import Appender
from slotbus.allocator.leader_state import INPUTS, LeaderState
from slotbus.allocator.metrics import Metrics
from slotbus.allocator.open_transactions import OpenTransactions
from slotbus.allocator.replica import Announcement, Replica
from slotbus.allocator.settings import AllocatorSettings
from slotbus.allocator.snapshots import Snapshots
from slotbus.bus import Bus, BusError, OffsetGoneError, Reader, RecordTooLargeError, persistently
from slotbus.bus.leader_epochs import start_of_present_epoch
from slotbus.ledger import LedgerError, store
from slotbus.messages import topics
from slotbus.messages.ledger import Offsets
from slotbus.runtime.logs import get_logger
from slotbus.runtime.tasks import task_group
from slotbus.runtime.vitals import Vitals

_TICK_S = 0.1
_CHECK_ENDS_EVERY_S = 0.25
_MOST_WAITING_INPUTS = 5000
# A Kafka call takes about this many passes of the event loop, and would wait out a turn in each.
_PASSES_BETWEEN_TURNS = 16
_PROGRESS_WITHIN_S = 15.0
_LOG_DROPS_EVERY_S = 10.0
_PARTITIONS = [(topic, 0) for topic in INPUTS]

log = get_logger()


class LeaderLoops:
    def __init__(
        self,
        bus: Bus,
        replica: Replica,
        leader: LeaderState,
        settings: AllocatorSettings,
        vitals: Vitals,
        metrics: Metrics,
    ) -> None:
        self._bus = bus
        self._replica = replica
        self._leader = leader
        self._settings = settings
        self._vitals = vitals
        self._metrics = metrics
        self._snapshots = Snapshots(bus.settings, replica, settings, metrics, vitals)
        self.may_decide = asyncio.Event()
        self._may_write = asyncio.Event()
        self._may_announce = asyncio.Event()
        self._has_decided = asyncio.Event()
        self._drop_logged_at = -math.inf

    async def run(self, appender: Appender) -> None:
        async with task_group() as tasks:
            tasks.create_task(self._read_inputs())
            tasks.create_task(self._check_input_ends())
            tasks.create_task(self._decide())
            tasks.create_task(self._write(appender))
            tasks.create_task(self._announce())
            tasks.create_task(self._snapshots.run())
            tasks.create_task(self._tick())

    async def _read_inputs(self) -> None:
        leader = self._leader
        reader = self._bus.reader({(topic, 0): leader.handled[topic] for topic in INPUTS})
        # Reading resumes at or before what was decided, so it alone could miss a recreated topic.
        ends = await persistently(lambda: self._bus.end_offsets(_PARTITIONS))
        for (topic, _), end in ends.items():
            if end < leader.decided[topic]:
                await self._skip_lost(reader, OffsetGoneError(topic, 0, leader.decided[topic]))
        while True:
            try:
                polled = await persistently(lambda: reader.poll(1.0, max_records=2000))
            except OffsetGoneError as gone:
                await self._until_inputs_below(1)
                await self._skip_lost(reader, gone)
                continue
            for (topic, _), records in polled.items():
                leader.on_inputs(topic, records)
            for (topic, _), position in reader.positions.items():
                leader.on_read_to(topic, position)
            self.may_decide.set()
            await self._until_inputs_below(_MOST_WAITING_INPUTS)

    async def _until_inputs_below(self, count: int) -> None:
        while len(self._leader.inputs) >= count:
            self._has_decided.clear()
            await self._has_decided.wait()

    async def _skip_lost(self, reader: Reader, gone: OffsetGoneError) -> None:
        partition = (gone.topic, 0)
        name = self._bus.settings.topic(gone.topic)
        start = (await persistently(lambda: self._bus.start_offsets([partition])))[partition]
        end = await persistently(lambda: store.end_of(self._bus, partition, gone.offset))
        if start <= gone.offset <= end:
            return  # a broker that had just become the partition's leader was behind
        resume = await self._where_to_resume(gone, start, end) if gone.offset > end else start
        if (lost := resume - max(gone.offset, self._leader.decided[gone.topic])) > 0:
            log.error("inputs were deleted before they were read", topic=name, count=lost)
            self._metrics.lost_inputs.inc(lost)
        self._leader.on_inputs_lost(gone.topic, gone.offset, resume)
        await reader.seek({partition: resume})

    async def _where_to_resume(self, gone: OffsetGoneError, start: int, end: int) -> int:
        """For an input that ends before where the ledger has read to."""
        settings = self._bus.settings
        name = settings.topic(gone.topic)
        restarted_at = await persistently(lambda: start_of_present_epoch(settings, (gone.topic, 0)))
        if restarted_at is not None:
            # Inputs are not flushed as the ledger is, which has what came of the lost ones.
            log.warning(
                "an input has lost its end", topic=name, kept=restarted_at, read=gone.offset
            )
            return max(start, restarted_at)
        if not self._settings.accept_data_loss:
            raise LedgerError(
                f"{name} was recreated or lost data: it ends at offset {end}, and the ledger has "
                f"read to {gone.offset}. No lease is lost. To read it again from its start, start "
                "once with --accept-data-loss"
            )
        log.warning("reading an input from its start", topic=name)
        return start

    async def _check_input_ends(self) -> None:
        transactions = OpenTransactions(self._bus.settings, self._metrics)
        ends: Offsets = {}
        while True:
            is_keeping_up = self._leader.has_handled(ends)
            asked_at = time.monotonic()
            found = await persistently(lambda: self._bus.end_offsets(_PARTITIONS))
            ends = {topic: end for (topic, _), end in found.items()}
            self._leader.on_input_ends(ends, asked_at)
            for topic, end in ends.items():
                self._metrics.lag.labels(topic).set(max(0, end - self._leader.handled[topic]))
            self.may_decide.set()
            readable = ends if is_keeping_up else await self._readable_ends()
            transactions.note(ends, readable, time.monotonic())
            await asyncio.sleep(_CHECK_ENDS_EVERY_S)

    async def _readable_ends(self) -> Offsets:
        found = await persistently(lambda: self._bus.readable_ends(_PARTITIONS))
        readable = {topic: end for (topic, _), end in found.items()}
        self._leader.on_readable_ends(readable, time.monotonic())
        return readable

    async def _decide(self) -> None:
        while True:
            await self.may_decide.wait()
            self.may_decide.clear()
            if has_more := self._replica.work(time.monotonic()):
                self.may_decide.set()
            self._may_write.set()
            self._has_decided.set()
            for _ in range(_PASSES_BETWEEN_TURNS if has_more else 1):
                await asyncio.sleep(0)

    async def _write(self, appender: Appender) -> None:
        while True:
            while raw := self._replica.next_write(time.monotonic()):
                if self._leader.inputs:
                    self.may_decide.set()  # it may have stopped for want of room
                await appender.append(raw)
                self._may_announce.set()
            self._may_write.clear()
            await self._may_write.wait()

    async def _announce(self) -> None:
        replica = self._replica
        writer = self._bus.prompt_writer(self._on_dropped)
        while True:
            while due := list(replica.announcements):
                if envelopes := [e for announcement in due for e in announcement.draft.envelopes]:
                    await persistently(lambda: writer.send_many(envelopes), RecordTooLargeError)
                for _ in due:
                    self._note_announced(replica.on_announced())
                self._may_write.set()
            self._may_announce.clear()
            await self._may_announce.wait()

    def _on_dropped(self, cause: BusError) -> None:
        self._metrics.dropped.inc()
        if (now := time.monotonic()) > self._drop_logged_at + _LOG_DROPS_EVERY_S:
            self._drop_logged_at = now
            log.warning("going on without a topic", cause=str(cause))

    def _note_announced(self, announcement: Announcement) -> None:
        draft = announcement.draft
        metrics = self._metrics
        self._snapshots.on_announced(announcement)
        self._vitals.progress("on the ledger", _PROGRESS_WITHIN_S)
        metrics.batches.inc()
        if draft.grants:
            metrics.grants.inc(draft.grants)
        if draft.grants and draft.first_input_ms is not None:
            wall = self._replica.clock(time.monotonic()).wall
            metrics.grant_latency.observe(max(0.0, wall - draft.first_input_ms / 1000))

    async def _tick(self) -> None:
        was_stalled = None
        while True:
            await asyncio.sleep(_TICK_S)
            self.may_decide.set()
            if (stalled := self._replica.stalled(time.monotonic())) != was_stalled and stalled:
                log.warning("stalled, so not writing the ledger", activity=stalled)
            was_stalled = stalled
            if count := self._leader.dead_letters:
                self._leader.dead_letters = 0
                self._metrics.dead_letters.inc(count)
                topic = self._bus.settings.topic(topics.DEAD_LETTERS)
                log.warning("records could not be read", count=count, see=topic)
