"""The table as a process: starts the Faust app, and replaces it if it crashes or stalls."""

import asyncio
import tempfile
from pathlib import Path
from typing import cast

import faust

from slotbus.bus import Bus, BusSettings, persistently
from slotbus.messages import topics
from slotbus.runtime.logs import get_logger
from slotbus.runtime.vitals import Vitals
from slotbus.table.app import build_app
from slotbus.table.settings import TableSettings
from slotbus.table.transport import Consumer
from slotbus.table.worker import Worker

_TOPICS = (
    topics.HEARTBEATS,
    topics.ASSIGNMENTS,
    topics.TABLE_CHANGELOG,
    topics.SLOT_TABLE,
    topics.DEAD_LETTERS,
)
_STOP_S = 4.0
_CHECK_S = 0.25

log = get_logger()


async def serve(bus_settings: BusSettings, settings: TableSettings, vitals: Vitals) -> None:
    async with Bus(bus_settings) as bus:
        await bus.ensure_topics(*_TOPICS)
        worker = Worker(bus, settings, vitals)
        # No task group: the worker must outlive a SIGTERM for long enough to send its last rows.
        working = asyncio.ensure_future(worker.run())
        try:
            while True:
                with tempfile.TemporaryDirectory(prefix="slotbus-table-") as folder:
                    app = build_app(bus_settings, settings, worker, Path(folder))
                    cause = await _run_app(app, worker, working)
                log.warning("restarting the stream processor", cause=cause)
                worker.metrics.restarts.inc()
                await asyncio.sleep(1)
                await persistently(lambda: bus.end_offsets(bus.partitions(topics.HEARTBEATS)))
        finally:
            working.cancel()
            await asyncio.wait([working], timeout=1)


async def _run_app(app: faust.App, worker: Worker, working: asyncio.Future[None]) -> str:
    """Returns why the app had to be stopped."""
    starting = asyncio.ensure_future(app.start())
    worker.note_delivery()
    try:
        while True:
            await asyncio.sleep(_CHECK_S)
            if working.done():
                working.result()
            if app.crashed:
                return repr(app.crash_reason)
            if starting.done() and (error := starting.exception()):
                return repr(error)
            if worker.is_stalled:
                return "it has stopped reading"
    finally:
        stopping = [asyncio.ensure_future(step) for step in (app.stop(), worker.flush())]
        await asyncio.wait(stopping, timeout=_STOP_S)
        for task in (starting, *stopping):
            task.cancel()
        cast(Consumer, app.consumer).abandon()
        worker.release()
