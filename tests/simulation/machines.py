"""Machines with simulated jobs, each watched by the reporter's real SlotBook."""

import dataclasses
from dataclasses import dataclass

from slotbus.bus import partition_for
from slotbus.messages import Attachments, Heartbeat, Inventory, topics
from slotbus.messages.nodes import HEARTBEAT_INTERVAL_S
from slotbus.reporter import slot_events as ev
from slotbus.reporter.slots import Patience, SlotBook
from tests.simulation.world import Process, Signal
from tests.support.nodes import inventory

_PATIENCE = Patience(grace_s=2.0, leftover_s=1.0, stuck_s=2.0, unclaimed_s=3.0)
_WATCH_S = 0.4


@dataclass
class Job:
    """The truth about one slot's processes, whatever anyone believes."""

    request_id: str
    key: ev.SlotKey
    devices: list
    ends_at: float
    exit_status: int | None
    dies_after_s: dict  # by signal


class Machine:
    def __init__(self, pool, name, gpus):
        self._pool, self.name, self.gpus = pool, name, gpus
        self.inventory = Inventory.model_validate(inventory(name, gpu=gpus, cpu=8))
        self.jobs, self.disk, self.boots = {}, None, 0
        self.reporter = Reporter(self, pool)

    def running(self):
        return [job for job in self.jobs.values() if job.ends_at > self._pool.world.now]

    def start_reporter(self):
        self.reporter.is_alive = False
        self.reporter = Reporter(self, self._pool)

    def lose_power(self):
        self.reporter.is_alive = False
        self.jobs.clear()
        self.boots += 1


class Reporter(Process):
    def __init__(self, machine, pool):
        super().__init__(pool.world, machine.name)
        self._machine, self._log, self._truth = machine, pool.log, pool.truth
        self._incarnation, self._seq = self.world.new_id(), 0
        self._changed, self._busy = Signal(self.world), Signal(self.world)
        self._is_due, self._plans, self._watched = True, {}, {}
        self._key = machine.name.encode()
        self._partition = partition_for(self._key, pool.log.partition_counts[topics.HEARTBEATS])
        boots, applied, slots = machine.disk or (machine.boots, 0, [])
        self.book = SlotBook(f"reporter-{machine.name}", _PATIENCE, applied, _copies(slots))
        self._handle(ev.Restarted(has_rebooted=boots != machine.boots))
        self.spawn(self._run())

    def ask(self, request_id, token, slot, plan):
        """`plan` gives the job's runtime, exit status and how it takes signals."""
        self._plans[ask := self.world.new_id()] = plan
        self._handle(ev.Asked(ask, request_id, "user", 1000, token, slot))
        return ask

    def withdraw(self, ask):
        self._handle(ev.Withdrawn(ask))

    def say_farewell(self):
        self.world.itself.spawn(self._log.send(self, [self._heartbeat(leaving=True)]))

    def _run(self):
        attachments = self._log.partitions[topics.ATTACHMENTS, self._partition]
        yield from self._log.reach(self, attachments)
        self.spawn(self._log.follow(self, attachments, attachments.end, self._on_attachments))
        self.spawn(self._watch())
        self.spawn(self._beat())
        while True:
            yield HEARTBEAT_INTERVAL_S
            self._is_due = True
            self._changed.notify()

    def _beat(self):
        while True:
            while self._is_due:
                self._is_due = False
                self._is_due |= not (yield from self._log.send(self, [self._heartbeat()]))
            yield self._changed

    def _heartbeat(self, leaving=False):
        self._seq += 1
        found = self._machine.inventory
        if held := self.book.quarantined():
            devices = [
                device.model_copy(update={"state": "quarantined"}) if device.id in held else device
                for device in found.devices
            ]
            found = found.model_copy(update={"devices": devices})
        heartbeat = Heartbeat(
            node=self.name,
            reporter=self.book.reporter,
            incarnation=self._incarnation,
            seq=self._seq,
            applied=self.book.applied,
            leaving=leaving,
            inventory=found,
            slots=self.book.reports(),
        )
        return topics.HEARTBEATS, self._partition, self._key, heartbeat.encode()

    def _on_attachments(self, records):
        for record in records:
            if record.key == self._key:
                attachments = Attachments.decode(record.value)
                running = {job.key for job in self._machine.running()}
                survivors = running.intersection(self.book.strangers(attachments))
                self._handle(ev.Listed(attachments, frozenset(survivors)))

    def _watch(self):
        while True:
            yield _WATCH_S if self.book.has_processes() else self._busy
            for key, slot in list(self.book.slots.items()):
                job = self._machine.jobs.get(key)
                if slot.phase == "unclaimed" or (job and job.ends_at > self.world.now):
                    continue
                if slot.phase == "running":
                    self._handle(ev.MainEnded(key, job and job.exit_status))
                if not slot.is_final:
                    self._handle(ev.Emptied(key))
            if any(
                s.deadline is not None and s.deadline <= self.now for s in self.book.slots.values()
            ):
                self._handle(ev.TimePassed())

    def _handle(self, event):
        events, machine = [event], self._machine
        while events:
            for action in self.book.handle(events.pop(0), self.now):
                self.say(action)
                if isinstance(action, ev.Launch):
                    self._launch(action)
                    events.append(ev.Launched(action.key))
                elif isinstance(action, ev.Signal):
                    self._signal(action)
        machine.disk = (machine.boots, self.book.applied, _copies(self.book.slots.values()))
        self._is_due = True
        self._changed.notify()
        self._busy.notify()

    def _launch(self, launch):
        runtime_s, exit_status, dies_after_s = self._plans.pop(launch.ask)
        attachment, ends_at = self.book.slots[launch.key].attachment, self.world.now + runtime_s
        devices = attachment.held["devices"]
        job = Job(attachment.request_id, launch.key, devices, ends_at, exit_status, dies_after_s)
        self._truth.check_launch(self._machine, job)
        self._machine.jobs[launch.key] = job

    def _signal(self, signal):
        job = self._machine.jobs.get(signal.key)
        if job and job.ends_at > self.world.now:
            self._truth.check_kill(job)
            job.ends_at = min(job.ends_at, self.world.now + job.dies_after_s[signal.name])


def _copies(slots):
    return [dataclasses.replace(slot, deadline=None) for slot in slots]
