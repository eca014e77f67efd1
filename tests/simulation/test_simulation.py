"""A quick set of seeds, and proof that the simulation notices when the protocol is broken."""

import dataclasses
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from slotbus.allocator.replica import Replica
from slotbus.core.applier import Applier
from slotbus.core.pool import Core
from slotbus.core.reconcile import Reconciler
from slotbus.core.state import records
from slotbus.ledger import LedgerError, snapshot
from slotbus.reporter.slots import SlotBook
from slotbus.table.partition import PartitionTable
from tests.simulation.faults import FAULTS
from tests.simulation.run import run_seed
from tests.simulation.world import BrokenError

MUST_HAPPEN = {
    *(fault.__name__ for fault in FAULTS),
    *("lost write", "lost ack", "late write", "repeated write", "void batch", "deposed"),
    *("start from a snapshot", "gang", "signal to a job", "refuse"),
    *("released", "expired", "exited", "preempted", "revoked", "max_runtime", "forgotten"),
}


def test_the_quick_seeds_break_no_guarantee_and_meet_every_fault():
    seen = Counter()
    for seed in range(100):
        try:
            seen += run_seed(seed).seen
        except Exception as error:
            error.add_note(f"Replay it with: python -m tests.simulation --seed {seed} --trace")
            raise
    assert MUST_HAPPEN - seen.keys() == set()


def test_a_seed_replays_exactly_in_another_process_with_other_hashes():
    command = [sys.executable, "-m", "tests.simulation", "--seed", "7"]
    env = os.environ | {"PYTHONHASHSEED": "12345"}
    elsewhere = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env, text=True)
    assert run_seed(8).digest != run_seed(7).digest == elsewhere.strip()


def around(monkeypatch, owner, name, wrapper):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: wrapper(real, *args, **named))


def believe_any_acknowledgement(monkeypatch):
    def on_ack(real, replica, offset, time_ms, now):
        replica.chain.next_offset = offset
        return real(replica, offset, time_ms, now)

    around(monkeypatch, Replica, "on_ack", on_ack)


def repeat_no_answers_after_a_takeover(monkeypatch):
    monkeypatch.setattr(Core, "announce_again", lambda *_: None)


def expire_without_reading_renewals(monkeypatch):
    around(monkeypatch, Core, "expire", lambda real, core, _: real(core, core.applier.clock.now))


def keep_the_ttl_of_a_running_job(monkeypatch):
    def restart_ttl(applier, lease):
        applier.ttls.set(lease.id, applier.clock.now + lease.terms.ttl_s)

    monkeypatch.setattr(Applier, "_time_ttl", restart_ttl)


def believe_a_heartbeat_from_before_the_attachment(monkeypatch):
    def check(real, reconciler, node, *more):
        node.status = node.status._replace(applied=reconciler._state.seq)
        real(reconciler, node, *more)

    around(monkeypatch, Reconciler, "_check_attached", check)


def leave_held_slots_out_of_snapshots(monkeypatch):
    def capture(state):
        return [decision for decision in records.capture(state) if decision["op"] != "held"]

    monkeypatch.setattr(snapshot, "capture", capture)


def obey_old_attachments(monkeypatch):
    def on_listed(real, book, event, now):
        book.applied = min(book.applied, event.attachments.version - 1)
        return real(book, event, now)

    around(monkeypatch, SlotBook, "_on_listed", on_listed)


def report_a_job_gone_at_sigterm(monkeypatch):
    def reports(real, book):
        slots = book.slots
        book.slots = {
            key: dataclasses.replace(slot, phase="exited") if slot.phase == "stopping" else slot
            for key, slot in slots.items()
        }
        found, book.slots = real(book), slots
        return found

    around(monkeypatch, SlotBook, "reports", reports)


def ignore_assignments_that_free_a_slot(monkeypatch):
    def on_assignment(real, table, key, value, time_ms):
        if key not in table.nodes or table.nodes[key].booking.leases < 2:
            real(table, key, value, time_ms)

    around(monkeypatch, PartitionTable, "on_assignment", on_assignment)


@pytest.mark.parametrize(
    ("mutate", "symptom"),
    [
        (believe_any_acknowledgement, "."),
        (repeat_no_answers_after_a_takeover, "in vain|unanswered|unannounced"),
        (expire_without_reading_renewals, "early_expiry"),
        (keep_the_ttl_of_a_running_job, "signalled, for expired|attached_expired"),
        (believe_a_heartbeat_from_before_the_attachment, "audit found|jobs run"),
        (leave_held_slots_out_of_snapshots, "restored snapshot"),
        (obey_old_attachments, "was signalled|still runs|unattached_process"),
        (report_a_job_gone_at_sigterm, "still runs|jobs run"),
        (ignore_assignments_that_free_a_slot, "table to agree"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_protocol_is_caught(monkeypatch, mutate, symptom):
    mutate(monkeypatch)
    with pytest.raises((BrokenError, LedgerError), match=symptom):
        for seed in range(300):
            run_seed(seed)
