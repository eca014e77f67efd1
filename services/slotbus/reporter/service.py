"""The reporter as a process: heartbeats, attachments, the socket and the watch over jobs."""

import asyncio
import contextlib
import resource
import secrets

from slotbus.bus import Bus, BusSettings
from slotbus.devices.monitor import MachineMonitor
from slotbus.isolation import choose_isolator
from slotbus.messages import Heartbeat, Inventory
from slotbus.messages.inventory import REFUSAL_PREFIX
from slotbus.messages.limits import MAX_TEXT_LENGTH
from slotbus.messages.nodes import HEARTBEAT_INTERVAL_S
from slotbus.reporter.metrics import ReporterMetrics
from slotbus.reporter.settings import ReporterSettings
from slotbus.reporter.slots import Patience
from slotbus.reporter.socket_server import SocketServer
from slotbus.reporter.state_folder import StateFolder
from slotbus.reporter.supervisor import Supervisor
from slotbus.reporter.uplink import Uplink
from slotbus.runtime.logs import get_logger
from slotbus.runtime.state_folders import default_folder
from slotbus.runtime.vitals import Vitals

_LEAST_BETWEEN_HEARTBEATS_S = 0.02
_WATCH_STOPPING_S, _WATCH_RUNNING_S, _WATCH_IDLE_S = 0.1, 0.5, 2.5

log = get_logger()


async def serve(settings: ReporterSettings, bus_settings: BusSettings, vitals: Vitals) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    async with Bus(bus_settings) as bus:
        await Reporter(settings, bus, vitals).run()


class Reporter:
    """Stopping it, in any way, leaves every job running and confined."""

    def __init__(self, settings: ReporterSettings, bus: Bus, vitals: Vitals) -> None:
        node, prefix = settings.node, bus.settings.prefix
        self._node, self._vitals = node, vitals
        self._incarnation, self._seq = secrets.token_hex(6), 0
        self._beat_now, self._watch_now = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._folder = StateFolder(settings.state_dir or default_folder(prefix, node))
        self._isolator = choose_isolator(settings.isolation, settings.cgroup_parent)
        patience = Patience(grace_s=settings.kill_grace_s, stuck_s=settings.stuck_after_s)
        self._supervisor = supervisor = Supervisor(
            node, prefix, self._folder, self._isolator, patience, self._on_change
        )
        self._monitor = MachineMonitor(
            settings, is_leased=supervisor.is_leased, on_change=self._on_monitor_change
        )
        self._server = SocketServer(self._folder.path, supervisor.on_call, supervisor.on_hang_up)
        self._uplink = Uplink(bus, [node], vitals, supervisor.on_cluster)
        self._metrics = ReporterMetrics(supervisor.outcomes)
        vitals.registry.register(self._metrics)

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._monitor.stop)
            await asyncio.to_thread(self._monitor.start)
            self._on_devices()
            stack.callback(self._server.close)
            await self._server.listen()
            await self._uplink.open()
            stack.push_async_callback(self._say_farewell)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch())
                tasks.create_task(self._follow())
                await self._beat()

    async def _beat(self) -> None:
        await self._send()
        self._announce()
        while True:
            await asyncio.sleep(_LEAST_BETWEEN_HEARTBEATS_S)
            await _wait(self._beat_now, HEARTBEAT_INTERVAL_S - _LEAST_BETWEEN_HEARTBEATS_S)
            await self._send()

    async def _send(self) -> None:
        await self._uplink.send(self._heartbeat)
        self._metrics.note_sent()

    async def _say_farewell(self) -> None:
        await self._uplink.say_farewell(self._heartbeat(leaving=True))

    async def _follow(self) -> None:
        async for attachments in self._uplink.attachments():
            self._supervisor.on_attachments(attachments)

    async def _watch(self) -> None:
        while True:
            self._supervisor.poll()
            await self._server.listen()
            self._vitals.progress("watching jobs")
            slots = self._supervisor.book.slots.values()
            if any(slot.phase == "stopping" for slot in slots):
                await _wait(self._watch_now, _WATCH_STOPPING_S)
            else:
                await _wait(self._watch_now, _WATCH_RUNNING_S if slots else _WATCH_IDLE_S)

    def _announce(self) -> None:
        inventory = self._inventory()
        for problem in inventory.problems:
            log.warning("problem", detail=problem)
        if self._isolator.caveat:
            log.warning("isolation is partial", mode=inventory.isolation, why=self._isolator.caveat)
        self._vitals.ready = True
        log.info(
            "ready",
            node=self._node,
            total=str(inventory.total),
            isolation=inventory.isolation,
            state_dir=str(self._folder.path),
        )

    def _on_change(self) -> None:
        self._beat_now.set()
        self._watch_now.set()

    def _on_monitor_change(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_devices)

    def _on_devices(self) -> None:
        self._supervisor.on_devices(self._monitor.snapshot())
        self._beat_now.set()

    def _heartbeat(self, *, leaving: bool = False) -> dict[str, bytes]:
        self._seq += 1
        self._beat_now.clear()
        book = self._supervisor.book
        self._metrics.is_taking_jobs = not self._refusals()
        self._metrics.latest = heartbeat = Heartbeat(
            node=self._node,
            reporter=book.reporter,
            incarnation=self._incarnation,
            seq=self._seq,
            applied=book.applied,
            leaving=leaving,
            inventory=self._inventory(),
            slots=book.reports(),
            usage=self._monitor.snapshot().usage,
        )
        return {self._node: heartbeat.encode()}

    def _refusals(self) -> list[str]:
        return [cause for cause in (self._supervisor.refusal, self._server.problem) if cause]

    def _inventory(self) -> Inventory:
        found, quarantined = self._monitor.snapshot().inventory, self._supervisor.book.quarantined()
        devices = [
            device.model_copy(update={"state": "quarantined", "reason": quarantined[device.id]})
            if device.id in quarantined
            else device
            for device in found.devices
        ]
        refusals = self._refusals()
        # Readers of the first release know a refusal only as a problem.
        problems = [f"{REFUSAL_PREFIX}{cause}"[:MAX_TEXT_LENGTH] for cause in refusals]
        return found.model_copy(
            update={
                "devices": devices,
                "isolation": self._isolator.mode,
                "problems": [*found.problems, *problems],
                "refusal": "; ".join(refusals)[:MAX_TEXT_LENGTH] or None,
            }
        )


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    event.clear()
