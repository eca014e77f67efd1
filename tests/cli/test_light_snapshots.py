"""Verbs on a pool that is mostly its past: they skip that, and still find what has ended."""

import asyncio
import time

import pytest

from slotbus.bus import Bus
from slotbus.ledger import Mirror, store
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
    refuse_many(pool, "refused")
    wait_for(lambda: "light_snapshot" in last_batch(pool), "a light snapshot")
    return pool


def refuse_many(pool, stem):
    request = {"v": 1, "type": "request", "profile": {"gpu": 1}, "wait_s": 0}
    pool.wire.send_many([request | {"request_id": f"{stem}-{n}"} for n in range(1500)])


def last_batch(pool):
    return unpack(pool.wire.raw_records("ledger")[-1].value)


@pytest.fixture
def whole_reads(monkeypatch):
    """Each load of everyone's part that did not begin at a light snapshot."""
    reads = []
    restore = store.restore

    def counted(bus, state, **how):
        reads.extend([] if how.get("sift") else [how])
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


def test_what_ended_before_it_is_found_when_it_is_asked_about(aged, slotbus, whole_reads):
    assert slotbus(aged, "jobs", 1, "--owner", "bo", "--json").json[0]["state"] == "failed"
    assert slotbus(aged, "jobs", 1, "--all", "--json").json[0]["state"] == "failed"
    assert slotbus(aged, "explain", 1, "--json").json["state"] == "failed"
    assert slotbus(aged, "explain", "refused-0", "--json").json["state"] == "rejected"
    for unknown in ("nothing", 99, 10**19 - 1):
        assert "no request has the id" in slotbus(aged, "explain", unknown, status=1).err
    assert whole_reads == []


def test_an_ended_request_comes_before_a_job_whose_number_is_its_id(pool, slotbus):
    """As on a young pool, and before there were jobs."""
    pool.start_core()
    pool.add_node("n1", gpu=1)
    for number in ("1", "2"):
        pool.wire.release(pool.wire.request({"gpu": 1}, request_id=number))
        pool.wire.ask(submission(f"job-{number}", time.time(), {"wait_s": 3600}))
    pool.wire.request({"gpu": 1}, ttl_s=3600)
    young = [slotbus(pool, "explain", number, "--json").json for number in (1, 2)]
    assert [view["state"] for view in young] == ["ended", "ended"]

    refuse_many(pool, "refused")
    wait_for(lambda: "light_snapshot" in last_batch(pool), "a light snapshot")
    slotbus(pool, "cancel", "--operator", 2)
    assert [slotbus(pool, "explain", number, "--json").json for number in (1, 2)] == young


@pytest.mark.parametrize("pointer", [0, 10**9, -1, "x"])
def test_a_verb_does_without_one_that_is_not_where_the_ledger_says(
    aged, slotbus, whole_reads, monkeypatch, pointer
):
    monkeypatch.setattr(store, "unpack", lambda raw: unpack(raw) | {"light_snapshot": pointer})
    assert [each["job"] for each in slotbus(aged, "queue", "--json").json] == [2]
    assert len(whole_reads) == 1


def test_a_verb_does_without_one_whose_slice_is_damaged(aged, slotbus, whole_reads, monkeypatch):
    decode = store.decode_manifest

    def with_other_digest(raw):
        manifest = decode(raw)
        return manifest | ({"sha256": "0"} if "last_ended" in manifest else {})

    monkeypatch.setattr(store, "decode_manifest", with_other_digest)
    assert [each["job"] for each in slotbus(aged, "queue", "--json").json] == [2]
    assert len(whole_reads) == 1


def test_a_ledger_that_has_lost_its_end_is_still_noticed(aged, slotbus, monkeypatch):
    async def ahead_of_the_ledger(_bus, _most):
        return [(0, {"ledger_offset": 10**9})]

    monkeypatch.setattr(store, "read_manifests", ahead_of_the_ledger)
    monkeypatch.setattr(store, "SECOND_LOOK_S", 0)
    assert "the ledger has lost data" in slotbus(aged, "leases", status=1).err


def test_a_job_that_ends_between_a_verbs_two_reads_is_listed(aged, slotbus, monkeypatch):
    aged.wire.ask(submission("ends-meanwhile", time.time(), {"wait_s": 3600}))
    restore_light = store.restore_light

    async def after_its_end(bus, state):
        aged.cli("cancel", "--operator", 3)
        older = last_batch(aged)["light_snapshot"]
        refuse_many(aged, "later")
        wait_for(lambda: last_batch(aged)["light_snapshot"] > older, "another light snapshot")
        return await restore_light(bus, state)

    monkeypatch.setattr(store, "restore_light", after_its_end)
    own = slotbus(aged, "jobs", "--owner", "alice", "--json").json
    assert {job["id"]: job["state"] for job in own} == {1: "failed", 2: "queued", 3: "cancelled"}


async def test_a_copy_follows_the_pruning_of_jobs_that_it_never_had(aged):
    pruned = asyncio.Event()

    def note(batch):
        if any(decision["op"] == "prune" for decision in batch["decisions"]):
            pruned.set()

    async with Bus(aged.settings) as bus:
        mirror = Mirror(bus, with_table=False, on_batch=note, needs_past=False)
        await mirror.load()
        assert 1 not in mirror.state.jobs.by_number
        following = asyncio.create_task(mirror.follow())
        aged.wire.command("configure", settings={"remembered_jobs": 0})
        waiting = asyncio.create_task(pruned.wait())
        await asyncio.wait([following, waiting], return_when=asyncio.FIRST_COMPLETED)
        assert not following.done()
        following.cancel()
    assert list(mirror.state.jobs.live) == [2]


def test_the_audit_and_the_next_allocator_pass_over_them(aged, slotbus):
    aged.allocator.kill()
    aged.start("allocator")
    assert aged.wire.request({"cpu": 1}, request_id="refused-0", wait_s=0)["type"] == "error"
    slotbus(aged, "audit")
