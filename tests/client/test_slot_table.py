"""Reading slot-table, whose records these tests write themselves."""

import time

import pytest

from slotbus.client import Client
from slotbus.messages import Inventory, NodeRow, Progress
from slotbus.messages.nodes import progress_key
from slotbus.resources import ResourceProfile
from tests.support import wait_for


def now_ms():
    return int(time.time() * 1000)


def write_row(pool, name, version=1, partition=0, cpu=1):
    total = ResourceProfile(cpu=cpu)
    row = NodeRow(
        node=name,
        version=version,
        partition=partition,
        state="alive",
        since_ms=0,
        total=total,
        allocated=ResourceProfile.ZERO,
        free=total,
        reporter="r",
        incarnation="i",
        inventory=Inventory(total=total),
    )
    pool.wire.send(row.encode(), "slot-table", key=name)


def write_progress(pool, partition, read_to_ms):
    progress = Progress(partition=partition, read_to_ms=read_to_ms)
    pool.wire.send(progress.encode(), "slot-table", key=progress_key(partition))


@pytest.fixture
def reader(pool):
    pool.create_topics()
    with Client(pool.kafka, pool.prefix) as client:
        yield client


def test_the_highest_version_wins_a_null_removes_and_junk_is_passed_over(pool, reader):
    write_progress(pool, 0, now_ms())
    write_row(pool, "kept", version=7, cpu=7)
    write_row(pool, "kept", version=3, cpu=3)
    write_row(pool, "gone")
    pool.wire.send(None, "slot-table", key="gone")
    pool.wire.send(b"\xc1", "slot-table", key="kept")
    assert [(node.node, node.total.cpu) for node in reader.nodes()] == [("kept", 7)]


def test_staleness_goes_by_the_brokers_clock(pool, reader, monkeypatch):
    write_progress(pool, 0, now_ms())
    write_progress(pool, 1, now_ms() - 31_000)
    write_row(pool, "fresh", partition=0)
    write_row(pool, "old", partition=1)
    true_time = time.time
    for skew_s in (0, 3600, -3600):
        monkeypatch.setattr(time, "time", lambda skew_s=skew_s: true_time() + skew_s)
        assert [node.state for node in reader.nodes()] == ["alive", "stale"]
    assert reader.totals().nodes == 1


def test_a_table_that_has_stopped_altogether_goes_stale(pool, reader):
    write_row(pool, "n1")
    write_progress(pool, 0, now_ms() - 27_000)
    wait_for(lambda: reader.nodes()[0].state == "stale", "staleness", timeout=20, interval=0.5)
