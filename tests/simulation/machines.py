"""Machines with simulated jobs, each watched by the reporter's real SlotBook and identity rules."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from slotbus.bus import partition_for
from slotbus.messages import Attachment, Attachments, Heartbeat, Inventory, topics, unpack
from slotbus.messages.inventory import is_hardware_id
from slotbus.messages.nodes import HEARTBEAT_INTERVAL_S, NODE_TIMEOUT_S
from slotbus.reporter import identity as rules
from slotbus.reporter import slot_events as ev
from slotbus.reporter.identity import ReporterIdentity, Site
from slotbus.reporter.recovery import cards_of
from slotbus.reporter.slots import SlotBook, SlotTimeouts
from tests.simulation.world import SimulatedProcess, Wakeup

_TIMEOUTS = SlotTimeouts(grace_s=2.0, leftover_s=1.0, stuck_s=2.0, unclaimed_s=3.0)
_WATCH_S = 0.4
_FOLDER = "/var/lib/slotbus"
_CARD_MEMORY = {"T4": 16 << 30, "A10": 24 << 30}


class Hardware(NamedTuple):
    gpus: int
    cpus: int
    model: str
    ids: str
    """`hardware` ids, `positions` such as gpu-0, or `none` for only a count of logical GPUs."""

    def inventory(self, serial):
        stem = f"GPU-{serial}" if self.ids == "hardware" else "gpu"
        card = {"model": self.model, "memory": _CARD_MEMORY[self.model]}
        devices = [{"id": f"{stem}-{n}", "index": n} | card for n in range(self.gpus)]
        total = {"cpu": self.cpus, "gpu": self.gpus}
        return Inventory(total=total, devices=[] if self.ids == "none" else devices)


class StateOnDisk(NamedTuple):
    identity: ReporterIdentity
    applied: int = 0
    slots: tuple = ()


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


class SimulatedMachine:
    """`serial` tells physical machines apart. `host` and the disk are what a clone copies."""

    def __init__(self, pool, name, hardware, serial=None):
        self._pool = pool
        self.hardware = hardware
        self.name = name
        self.names = [name]  # every one that it has had
        self.doubtful_names = set()
        """Those under which the pool cannot know that slots are its own. They need a `forget`."""
        self.host = name
        self.serial = serial or name
        self.inventory = hardware.inventory(self.serial)
        self.boot = pool.world.new_id()
        self.jobs = {}
        self.disk = None
        self.reporter = None

    def running(self):
        return [job for job in self.jobs.values() if job.ends_at > self._pool.world.now]

    def card(self, device_id):
        """The physical card that this id means on this machine."""
        return device_id if is_hardware_id(device_id) else f"{device_id} of {self.serial}"

    def start_reporter(self):
        if self.reporter:
            self.reporter.is_alive = False
        self.reporter = SimulatedReporter(self, self._pool)

    def lose_power(self):
        self.reporter.is_alive = False
        self.jobs.clear()
        self.boot = self._pool.world.new_id()

    def rename(self, name):
        self.name = name
        if name not in self.names:
            self.names.append(name)

    def clone(self, *, is_perfect):
        """A perfect clone has nothing, not even a card's id, to tell it that it is a copy."""
        is_perfect = is_perfect and self.hardware.ids != "hardware"
        serial = self.serial if is_perfect else f"clone{self._pool.world.new_id()}"
        clone = SimulatedMachine(self._pool, self.name, self.hardware, serial)
        clone.host = self.host
        clone.disk = self.disk
        # With no state to compare, other hardware goes unnoticed unless its cards have ids.
        if is_perfect or (self.disk is None and self.hardware.ids != "hardware"):
            clone.reporter = _ReporterOfPerfectClone(clone, self._pool, self.reporter)
        else:
            self.doubtful_names.add(self.name)
            clone.start_reporter()
        return clone

    def recover_state(self):
        """What `slotbus.reporter.recovery` does, for a machine with one state folder."""
        here = ReporterIdentity(
            reporter=rules.derived_id(self.host, self.host, _FOLDER),
            node=self.name,
            prefix="pool",
            boot_id=self.boot,
            site=Site(folder=_FOLDER, board_id=self.serial, cards=cards_of(self.inventory)),
        )
        state = self.disk or StateOnDisk(self._identity_from_jobs(here) or here)
        if rules.why_a_copy(
            state.identity, here, is_running_elsewhere=False, is_kept_elsewhere=False
        ):
            fresh = {"reporter": self._pool.world.new_id(), "clone_of": state.identity.reporter}
            state = StateOnDisk(here.model_copy(update=fresh))
        former_names = state.identity.names_before(self.name)
        if self.disk is None:
            self.doubtful_names |= set(self.names) - {self.name, *former_names}
        moved = {"node": self.name, "former_names": former_names, "site": here.site}
        return state._replace(identity=state.identity.model_copy(update=moved))

    def _identity_from_jobs(self, here):
        labels = (job.label for job in self.running())
        return next(
            (one for one in labels if rules.succeeds(here, one, has_jobs=True, is_alone=True)), None
        )


class SimulatedReporter(SimulatedProcess):
    """Drives the slot book as `slotbus.reporter.supervisor` and `service` do."""

    def __init__(self, machine, pool):
        super().__init__(pool.world, machine.name)
        self._machine = machine
        self._log = pool.log
        self._truth = pool.truth
        self.incarnation = self.world.new_id()
        self._seq = 0
        self._changed = Wakeup(self.world)
        self._busy = Wakeup(self.world)
        self._is_due = True
        self._plans = {}
        self._key = machine.name.encode()
        self._partition = partition_for(self._key, pool.log.partition_counts[topics.HEARTBEATS])

        stored, applied, slots = machine.recover_state()
        self._identity = stored.model_copy(update={"boot_id": machine.boot})
        self._inventory = machine.inventory.model_copy(update={"former_names": stored.former_names})
        self.book = SlotBook(stored.reporter, _TIMEOUTS, applied, _copies(slots))
        recovered = []
        for job in machine.running():
            job.label = self._identity
            if job.key not in self.book.slots:
                recovered.append(self._stand_in(job))
        self._truth.seen["job found with no record"] += len(recovered)
        self._handle(ev.Restarted(stored.boot_id != machine.boot, tuple(recovered)))
        self.spawn(self._run())

    def ask(self, request_id, token, slot, secret_hash, plan):
        """`plan` gives the job's runtime, exit status and how it takes signals."""
        self._plans[ask := self.world.new_id()] = plan
        self._handle(ev.Asked(ask, request_id, "user", 1000, token, slot, secret_hash))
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
        return Heartbeat(
            node=self.name,
            reporter=self.book.reporter,
            incarnation=self.incarnation,
            boot=self._identity.boot_id,
            clone_of=self._identity.clone_of,
            seq=self._seq,
            applied=self.book.applied,
            leaving=leaving,
            inventory=inventory,
            slots=self.book.reports(),
        ).encode()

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
            deadlines = (slot.deadline for slot in self.book.slots.values())
            if any(deadline is not None and deadline <= self.now for deadline in deadlines):
                self._handle(ev.TimePassed())

    def _handle(self, event):
        events = [event]
        while events:
            for action in self.book.handle(events.pop(0), self.now):
                self.say(action)
                if isinstance(action, ev.Launch):
                    self._launch(action)
                    events.append(ev.Launched(action.key))
                elif isinstance(action, ev.Signal):
                    self._signal(action)
        slots = _copies(self.book.slots.values())
        self._machine.disk = StateOnDisk(self._identity, self.book.applied, slots)
        self._is_due = True
        self._changed.notify()
        self._busy.notify()

    def _launch(self, launch):
        runtime_s, exit_status, dies_after_s = self._plans.pop(launch.ask)
        attachment = self.book.slots[launch.key].attachment
        job = SimulatedJob(
            request_id=attachment.request_id,
            key=launch.key,
            devices=attachment.held["devices"],
            label=self._identity,
            ends_at=self.world.now + runtime_s,
            exit_status=exit_status,
            dies_after_s=dies_after_s,
        )
        self._truth.check_launch(self._machine, job)
        self._machine.jobs[launch.key] = job

    def _signal(self, signal):
        job = self._machine.jobs.get(signal.key)
        if job and job.ends_at > self.world.now:
            self._truth.check_kill(job)
            job.ends_at = min(job.ends_at, self.world.now + job.dies_after_s[signal.name])


class _ReporterOfPerfectClone(SimulatedReporter):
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
    return tuple(dataclasses.replace(slot, deadline=None) for slot in slots)
