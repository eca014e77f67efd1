"""A machine's reporter: the real slot book and offer book, driven as its service drives them."""

import copy
import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

from slotbus.bus import partition_for
from slotbus.messages import Attachment, Attachments, Heartbeat, topics, unpack
from slotbus.messages.attachments import Payload
from slotbus.messages.nodes import HEARTBEAT_INTERVAL_S, NODE_TIMEOUT_S
from slotbus.reporter import slot_events as ev
from slotbus.reporter.attempt import ending_before_reboot
from slotbus.reporter.identity import ReporterIdentity
from slotbus.reporter.offers import OfferBook
from slotbus.reporter.orders import order_for
from slotbus.reporter.slots import SlotBook, SlotTimeouts
from tests.simulation.commands import Behaviour, SimulatedCommand, UnusedStatusFile, WatchedAttempt
from tests.simulation.enforcement import CardWatcher
from tests.simulation.keys import MachineKeys, OfferJudge
from tests.simulation.world import SimulatedProcess, Wakeup

_TIMEOUTS = SlotTimeouts(grace_s=2.0, leftover_s=1.0, stuck_s=2.0, unclaimed_s=3.0)
_WATCH_S = 0.4


class StateOnDisk(NamedTuple):
    identity: ReporterIdentity
    applied: int = 0
    slots: tuple = ()
    incarnations: tuple = ()


@dataclass
class SimulatedJob:
    """The truth about one slot's processes, whatever anyone believes."""

    request_id: str
    key: ev.SlotKey
    devices: list
    label: ReporterIdentity  # on its sandbox
    ends_at: float
    exit_status: int | None
    dies_after_s: dict  # by signal
    world: object

    def is_alive(self):
        return self.ends_at > self.world.now

    def take_signal(self, name):
        self.ends_at = min(self.ends_at, self.world.now + self.dies_after_s[name])

    def lose_power(self):
        self.ends_at = self.world.now


class SimulatedReporter(SimulatedProcess):
    def __init__(self, machine, pool):
        super().__init__(pool.world, machine.name)
        if machine.reporter and machine.reporter.identity.boot_id == machine.boot:
            self.keep_clock_of(machine.reporter)
        self._machine = machine
        self._has_jobs = pool.has_jobs
        self._longest_command_s = 10 if pool.is_enforced else 4  # time to be warned and ended
        self._log = pool.log
        self._truth = pool.truth
        self._bookings = pool.bookings
        self.incarnation = self.world.new_id()
        self._seq = 0
        self._changed = Wakeup(self.world)
        self._busy = Wakeup(self.world)
        self._is_due = True
        self._plans = {}
        self._cards = pool.is_enforced and CardWatcher(pool.bookings, machine)
        self._key = machine.name.encode()
        self._partition = partition_for(self._key, pool.log.partition_counts[topics.HEARTBEATS])

        stored, applied, slots, earlier = machine.recover_state()
        self.identity = stored.model_copy(update={"boot_id": machine.boot})
        keys = self._keys = MachineKeys(machine.accounts, machine.generations)
        more = {"former_names": stored.former_names}
        if pool.has_jobs:
            more["jobs_for"] = keys.jobs_for
        self._inventory = machine.inventory.model_copy(update=more)
        self._judge = OfferJudge(keys, self.name, self._inventory)
        self._offers = OfferBook()
        self._incarnations = (*earlier, self.incarnation)
        incarnations = {"incarnation": self.incarnation, "recorded": earlier}
        self.book = SlotBook(stored.reporter, _TIMEOUTS, applied, _copies(slots), **incarnations)
        recovered = []
        for job in machine.running():
            job.label = self.identity
            if job.key not in self.book.slots:
                recovered.append(self._stand_in(job))
        self._truth.seen["job found with no record"] += len(recovered)
        has_rebooted = stored.boot_id != machine.boot
        ended = (ending_before_reboot(key, machine.status_of(key)) for key in self.book.slots)
        endings = tuple(filter(None, ended)) if has_rebooted else ()
        self._handle(ev.Restarted(has_rebooted, tuple(recovered), endings))
        self.spawn(self._run())

    def ask(self, request_id, user, token, slot, secret_hash, plan):
        """`plan` gives the job's runtime, exit status and how it takes signals."""
        self._plans[ask := self.world.new_id()] = plan
        self._handle(ev.Asked(ask, request_id, user, 1000, token, slot, secret_hash))
        return ask

    def withdraw(self, ask):
        self._handle(ev.Withdrawn(ask))

    def say_farewell(self):
        self.world.itself.spawn(self._send(self._heartbeat(leaving=True)))

    def _stand_in(self, job):
        cards = self._inventory.with_logical_gpus().devices
        devices = [{"id": card.id, "index": card.index, "share": 1} for card in cards]
        return Attachment(
            request_id=job.request_id,
            token=job.key.token,
            slot=job.key.slot,
            reporter=self.book.reporter,
            held={"node": self.name, "profile": {}, "devices": devices},
        )

    def _run(self):
        attachments = self._log.partitions[topics.ATTACHMENTS, self._partition]
        yield from self._log.reach(self, attachments)
        self.spawn(self._log.follow(self, attachments, attachments.end, self._on_attachments))
        if self._has_jobs:
            payloads = self._log.partitions[topics.PAYLOADS, self._partition]
            self.spawn(self._log.follow(self, payloads, payloads.end, self._on_payloads))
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
                self._is_due |= not (yield from self._send(self._heartbeat()))
            yield self._changed

    def _send(self, heartbeat):
        return self._log.send(self, [(topics.HEARTBEATS, self._partition, self._key, heartbeat)])

    def _heartbeat(self, leaving=False):
        self._seq += 1
        inventory = self._inventory
        if held := self.book.quarantined():
            devices = [
                device.model_copy(update={"state": "quarantined"}) if device.id in held else device
                for device in inventory.with_logical_gpus().devices
            ]
            inventory = inventory.model_copy(update={"devices": devices})
        usage = self._cards.look(self.book.slots, self.now) if self._cards else {}
        slots = self.book.reports()
        return Heartbeat(
            node=self.name,
            reporter=self.book.reporter,
            incarnation=self.incarnation,
            boot=self.identity.boot_id,
            clone_of=self.identity.clone_of,
            seq=self._seq,
            applied=self.book.applied,
            leaving=leaving,
            inventory=inventory,
            slots=self._cards.meter.added_to(slots) if self._cards else slots,
            usage=usage,
            offers=self._offers.reports(),
            ready_for=self._offers.ready_for(self.now),
        ).encode()

    def _on_attachments(self, records):
        for record in records:
            if record.key == self._key:
                self._on_listing(Attachments.decode(record.value))

    def _on_listing(self, attachments):
        machine = self._machine
        is_current = attachments.version >= self.book.applied
        opened = {}
        self._keys.on_generations(attachments.generations)
        if is_current:
            answered = {(report.token, report.slot) for report in self._offers.reports()}
            opened = self._offers.take_started(attachments)
            self._truth.seen["start with no offer"] += len(opened.keys() - answered)
            self._begin(self._offers.on_listed(attachments, self.now))
        traces = {job.key for job in machine.running()} | machine.status_files.keys()
        survivors = traces.intersection(self.book.strangers(attachments))
        ready = {key: job.warning for key, job in opened.items()}
        self._handle(ev.Listed(attachments, frozenset(survivors), ready), opened)
        if is_current:
            machine.keep_status_files(self.book.slots)

    def _on_payloads(self, records):
        for record in records:
            if record.key == self._key:
                self._begin(self._offers.on_payload(Payload.decode(record.value), self.now))

    def _begin(self, checks):
        for check in checks:
            self.spawn(self._answer(check))

    def _answer(self, check):
        """Looking up an account takes time, and now and then long."""
        yield self._log.hop()
        verdict = self._judge.verdict_on(check)
        self.say("answers", check.offer.request_id, type(verdict).__name__)
        self._offers.on_checked(check, verdict, self.now)
        self._note_change()

    def _watch(self):
        while True:
            yield _WATCH_S if self.book.has_processes() else self._busy
            for key, slot in list(self.book.slots.items()):
                if key in self._machine.status_files:
                    self._watch_attempt(key, slot)
                elif slot.phase != "unclaimed":
                    self._watch_sandbox(key, slot)
            if self.book.is_due(self.now):
                self._handle(ev.TimePassed())

    def _watch_attempt(self, key, slot):
        attempt = WatchedAttempt(key, self._machine)
        while not slot.is_final and (event := attempt.observe(slot, self.now)):
            self._handle(event)

    def _watch_sandbox(self, key, slot):
        job = self._machine.jobs.get(key)
        if job and job.ends_at > self.world.now:
            return
        if slot.phase == "running":
            # Only `slotbus run` can tell the status, which a submitted job has none of.
            status = job.exit_status if isinstance(job, SimulatedJob) else None
            self._handle(ev.MainEnded(key, status))
        if not slot.is_final:
            self._handle(ev.Emptied(key))

    def _handle(self, event, opened=None):
        events = [event]
        while events:
            for action in self.book.handle(events.pop(0), self.now):
                self.say(action)
                if isinstance(action, ev.Launch):
                    self._launch(action)
                    events.append(ev.Launched(action.key))
                elif isinstance(action, ev.Signal):
                    self._signal(action)
                elif isinstance(action, ev.StartAttempt):
                    self._start_attempt(action.key, opened[action.key])
                elif isinstance(action, ev.Warn):
                    self._warn(action)
                elif isinstance(action, ev.Tell):
                    self._bookings.note_told(action.key, action.text)
        slots = _copies(self.book.slots.values())
        self._machine.disk = StateOnDisk(
            self.identity, self.book.applied, slots, self._incarnations
        )
        self._note_change()
        self._busy.notify()

    def _note_change(self):
        self._is_due = True
        self._changed.notify()

    def _launch(self, launch):
        runtime_s, exit_status, dies_after_s = self._plans.pop(launch.ask)
        attachment = self.book.slots[launch.key].attachment
        job = SimulatedJob(
            request_id=attachment.request_id,
            key=launch.key,
            devices=attachment.held["devices"],
            label=self.identity,
            ends_at=self.world.now + runtime_s,
            exit_status=exit_status,
            dies_after_s=dies_after_s,
            world=self.world,
        )
        self._truth.check_launch(self._machine, job)
        self._bookings.note_told(launch.key, attachment.notice)  # as its caller is, at the start
        self._machine.jobs[launch.key] = job

    def _signal(self, signal):
        job = self._machine.jobs.get(signal.key)
        if job and job.ends_at > self.world.now:
            # What a command has left behind is cleared up with no order.
            if job.is_alive():
                self._truth.check_kill(job)
            job.take_signal(signal.name)

    def _start_attempt(self, key, job):
        machine = self._machine
        slot = self.book.slots[key]
        slot.user = job.account.name
        slot.uid = job.account.uid
        if self.world.chance(self._log.write_fault_rate):
            self._truth.seen["shepherd that never started"] += 1
            machine.status_files[key] = UnusedStatusFile(machine.boot)
            return
        order = order_for(job, slot.attachment.start, {}, {}, [])
        behaviour = Behaviour.choose(self.world.random, order["argv"], self._longest_command_s)
        self.say("runs", slot.attachment.request_id, behaviour)
        command = SimulatedCommand(machine, self, slot.attachment, key, behaviour)
        self._truth.jobs.check_launch(command, order)
        self._truth.check_launch(machine, command)
        machine.jobs[key] = machine.status_files[key] = command

    def _warn(self, warning):
        command = self._machine.jobs.get(warning.key)
        if command and command.is_alive():
            limit_at = self.book.slots[warning.key].warning.limit_at
            self._truth.jobs.check_warning(command, (limit_at or math.inf) - self.now)
            command.take_signal(warning.name)


class ReporterOfPerfectClone(SimulatedReporter):
    """Its heartbeats arrive only while the original's do.

    Once the original is silent, no program could tell this clone from the original after a reboot.
    """

    def __init__(self, machine, pool, original):
        self._original = original
        super().__init__(machine, pool)

    def _send(self, heartbeat):
        yield self._log.hop()
        partition = self._log.partitions[topics.HEARTBEATS, self._partition]
        if not partition.outages and self._is_original_heard(partition):
            self._truth.seen["heartbeat of a perfect clone"] += 1
            self._log.append(partition, self._key, heartbeat)
        return True

    def _is_original_heard(self, partition):
        if self._original.name != self.name or not self._original.is_alive:
            return False
        # An original that has itself just rebooted is not yet the one that the row shows.
        beats = [(r.timestamp, unpack(r.value)) for r in partition.records if r.key == self._key]
        others = [(ms, beat) for ms, beat in beats if beat["incarnation"] != self.incarnation]
        if {beat["incarnation"] for _, beat in others} != {self._original.incarnation}:
            return False
        newest_ms, _ = max(others, key=lambda pair: (pair[1]["seq"], -pair[0]))
        now_ms = max(self._log.time_ms(partition), *(r.timestamp for r in partition.records))
        return now_ms - newest_ms < NODE_TIMEOUT_S * 1000 / 2


def _copies(slots):
    return tuple(
        dataclasses.replace(slot, deadline=None, warning=copy.copy(slot.warning)) for slot in slots
    )
