"""A ledger that cannot be trusted stops the allocator, which says what to do."""

import asyncio
import sys

import msgpack
import pytest

from slotbus.bus import admin
from tests.support import wait_for


@pytest.fixture
def stopped(pool):
    """An allocator that has decided something, and stopped. It needs no table for that."""
    allocator = pool.start("allocator").wait_event("leading")
    pool.wire.request({"gpu": 1}, "job", wait_s=3600)
    assert allocator.terminate() == 0
    return allocator


def refusal_of(allocator):
    allocator.restart()
    assert allocator.wait() == 1
    return allocator.log().splitlines()[-1]


def recreate(pool, topic):
    pool.wire.delete_topics(topic)
    wait_for(lambda: topic not in pool.wire.topics(), f"{topic} to be gone")


def test_void_records_change_nothing(pool, stopped):
    batches = pool.wire.records("ledger")
    orphan = batches[-1] | {"id": "rival", "parent": "unknown"}
    pool.wire.send_many([*batches, orphan, b"not msgpack"], "ledger")
    stopped.restart()
    stopped.wait_event("leading")
    pool.wire.send_many([orphan, b"\xc1"], "ledger")
    assert pool.wire.release({"request_id": "job"})["reason"] == "withdrawn"
    assert "deposed" not in stopped.log()


def test_a_missing_batch_is_a_gap(pool, stopped):
    last = pool.wire.records("ledger")[-1]
    pool.wire.send(last | {"number": last["number"] + 2, "parent": "lost", "id": "x"}, "ledger")
    refusal = refusal_of(stopped)
    assert "gap" in refusal
    assert "backup" in refusal


def test_a_ledger_cut_at_its_start_is_a_gap(pool, stopped):
    asyncio.run(admin.delete_before(pool.settings, {("ledger", 0): 1}))
    assert "it begins at offset 1" in refusal_of(stopped)


@pytest.mark.parametrize("change", [{"v": 2}, {"decisions": [{"op": "teleport", "seq": 9}]}])
def test_a_newer_format_asks_for_an_upgrade(pool, stopped, change):
    last = pool.wire.records("ledger")[-1]
    newer = last | {"number": last["number"] + 1, "parent": last["id"], "id": "x"} | change
    pool.wire.send(msgpack.packb(newer), "ledger")
    assert "Upgrade" in refusal_of(stopped)


def test_a_recreated_ledger_never_starts_empty_by_itself(pool, stopped):
    recreate(pool, "ledger")
    assert "--accept-data-loss" in refusal_of(stopped)
    assert pool.wire.raw_records("ledger") == []


def test_a_recreated_requests_topic_stops_it_until_the_operator_agrees(pool, stopped):
    recreate(pool, "requests")
    assert "requests was recreated" in refusal_of(stopped)
    pool.start("allocator", "--accept-data-loss").wait_log("reading an input from its start")
    assert pool.wire.release({"request_id": "job"})["reason"] == "withdrawn"


def test_a_node_that_has_seen_beyond_the_ledgers_end_stops_the_leader(pool):
    _, allocator = pool.start_core()
    node = pool.add_node("n1", gpu=1)
    node.update(applied=5000)
    assert allocator.wait() == 1
    assert "node n1 has seen decision 5000" in allocator.log()
    assert "lost data" in refusal_of(allocator)
    pool.start("allocator", "--accept-data-loss")
    assert pool.wire.request({"gpu": 1})["token"] > 5000


WITH_A_BUG = """
from slotbus.cli.main import main
from slotbus.core.applier import Applier

enqueue = Applier.enqueue

def enqueue_then_fail(self, asked, *why):
    answer = enqueue(self, asked, *why)
    if asked.id == "cursed":
        raise ZeroDivisionError
    return answer

Applier.enqueue = enqueue_then_fail
main()
"""


def test_a_request_that_meets_a_bug_is_refused_and_leaves_no_trace(pool):
    allocator = pool.spawn([sys.executable, "-c", WITH_A_BUG, "allocator"]).wait_event("leading")
    earlier = pool.wire.request({"gpu": 1})
    error = pool.wire.request({"gpu": 1}, "cursed")
    assert error["type"] == "error" and "a bug" in error["detail"]
    assert pool.wire.release({"request_id": "cursed"})["reason"] == "unknown_request"
    assert pool.wire.release(earlier)["reason"] == "withdrawn"
    assert [letter["request_id"] for letter in pool.wire.records("dead-letters")] == ["cursed"]
    assert allocator.is_running and "ZeroDivisionError" in allocator.log()
