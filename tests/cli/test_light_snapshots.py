"""Verbs on a pool that is mostly its past: they skip that, and still find what has ended."""

import time

import pytest

from slotbus.ledger import store
from slotbus.messages import unpack
from tests.queueing.virtual_jobs import submission
from tests.support import wait_for


@pytest.fixture(scope="module")
def aged(module_pool):
    """Job 1 and 1,500 requests ended before its light snapshot. Job 2 waits, and a lease holds."""
    pool = module_pool
    pool.start_core()
    pool.add_node("n1", gpu=4, cpu=64)
    pool.wire.ask(submission("ends", time.time(), {"wait_s": 0}))  # no node starts jobs
    pool.wire.ask(submission("waits", time.time(), {"wait_s": 3600}))
    pool.held = pool.wire.request({"gpu": 4}, owner="bo", ttl_s=3600)
    request = {"v": 1, "type": "request", "profile": {"gpu": 1}, "wait_s": 0}
    pool.wire.send_many([request | {"request_id": f"refused-{n}"} for n in range(1500)])
    wait_for(lambda: "light_snapshot" in last_batch(pool), "a light snapshot")
    return pool


def last_batch(pool):
    return unpack(pool.wire.raw_records("ledger")[-1].value)


@pytest.fixture
def whole_reads(monkeypatch):
    """Each load of everyone's part that did not begin at a light snapshot."""
    reads = []
    restore = store.restore

    def counted(bus, state, **how):
        reads.extend([] if how.get("owner") else [how])
        return restore(bus, state, **how)

    monkeypatch.setattr(store, "restore", counted)
    return reads


def test_what_holds_and_waits_is_listed_without_the_past(aged, slotbus, whole_reads):
    assert [each["token"] for each in slotbus(aged, "leases", "--json").json] == [
        aged.held["token"]
    ]
    assert [each["job"] for each in slotbus(aged, "queue", "--json").json] == [2]
    assert slotbus(aged, "explain", 2, "--json").json["state"] == "queued"
    assert len(slotbus(aged, "top", "--json").json["devices"]) == 4
    assert whole_reads == []


def test_a_person_whose_job_waits_sees_their_ended_ones_too(aged, slotbus, whole_reads):
    own = slotbus(aged, "jobs", "--owner", "alice", "--json").json
    assert whole_reads == []
    assert {job["id"]: job["state"] for job in own} == {1: "failed", 2: "queued"}
    assert own == slotbus(aged, "jobs", "--all", "--json").json


def test_what_ended_before_it_is_found_when_it_is_asked_about(aged, slotbus):
    assert slotbus(aged, "jobs", 1, "--owner", "bo", "--json").json[0]["state"] == "failed"
    assert slotbus(aged, "jobs", 1, "--all", "--json").json[0]["state"] == "failed"
    assert slotbus(aged, "explain", 1, "--json").json["state"] == "failed"
    assert slotbus(aged, "explain", "refused-0", "--json").json["state"] == "rejected"


@pytest.mark.parametrize("pointer", [0, 10**9, -1, "x"])
def test_a_verb_does_without_one_that_is_not_where_the_ledger_says(
    aged, slotbus, whole_reads, monkeypatch, pointer
):
    monkeypatch.setattr(store, "unpack", lambda raw: unpack(raw) | {"light_snapshot": pointer})
    assert [each["job"] for each in slotbus(aged, "queue", "--json").json] == [2]
    assert len(whole_reads) == 1


def test_the_audit_and_the_next_allocator_pass_over_them(aged, slotbus):
    aged.allocator.kill()
    aged.start("allocator")
    assert aged.wire.request({"cpu": 1}, request_id="refused-0", wait_s=0)["type"] == "error"
    slotbus(aged, "audit")
