"""The largest valid requests must not hold the leader up. Work is counted, not timed."""

import cProfile

from slotbus.core.placement.matcher import match
from slotbus.core.queueing.admission import Admission
from slotbus.core.queueing.outlook import Outlook
from tests.queueing.virtual import VirtualPool, gpu_nodes


def calls_of(function, action):
    profiler = cProfile.Profile(builtins=False, subcalls=False)
    profiler.runcall(action)
    return sum(each.callcount for each in profiler.getstats() if each.code is function.__code__)


def test_victims_for_a_large_gang_are_found_without_placing_it_once_for_each():
    pool = VirtualPool(gpu_nodes(32))
    pool.fill("low", 256, preemptible=True)
    assert calls_of(match, lambda: pool.request("gang", 1, count=250, priority=1)) < 40 * 250
    assert len(pool.warned()) == 250


def test_room_is_reserved_for_a_large_gang_without_placing_it_once_for_each_lease():
    pool = VirtualPool(gpu_nodes(1, gpu=0, cpu=256))
    pool.fill("held", 256, profile={"cpu": 1})
    pool.request("gang", profile={"cpu": 1}, count=250)
    pool.request("small", profile={"cpu": 1})
    pool.advance(20)
    assert calls_of(match, lambda: pool.release("held0")) < 20 * 250
    assert not pool.holds("small")


def test_a_packed_gang_is_not_tried_in_groups_that_are_too_small():
    pool = VirtualPool(gpu_nodes(20, cpu=96))
    asked = {"profile": {"cpu": 0.1}, "count": 1024, "pack_by": "node"}
    assert calls_of(match, lambda: pool.dry_run(**asked)) < 100
    assert pool.answers["dry"][-1]["reason"] == "impossible"


def test_a_new_leader_does_not_try_each_waiting_shape_in_a_full_pool():
    pool = VirtualPool(gpu_nodes(1))
    pool.request("held", 8)
    for number in range(300):
        pool.request(f"w{number}", profile={"gpu": 1, "memory": 1000 + number})
    assert calls_of(Admission.admit, pool.fail_over) < 10
    pool.release("held")
    assert len(pool.state.leases) == 8


def test_shapes_that_wait_for_one_absent_model_are_not_each_judged_when_a_node_changes():
    pool = VirtualPool(gpu_nodes(2))
    for number in range(100):
        pool.request(f"w{number}", profile={"memory": 1 + number}, constraints=["gpu.model=H100"])
    pool.request("first", 1)
    pool.advance(10)
    pool.release("first")
    pool.command("cordon", node="n1")
    assert calls_of(Outlook.__init__, lambda: pool.request("second", 1)) < 5
    assert pool.holds("second")


def test_many_preemptions_are_spread_over_several_turns():
    pool = VirtualPool(gpu_nodes(4), queue_order="fifo")
    pool.fill("low", 32, preemptible=True)
    pool.fill("high", 32, priority=1)
    pool.core.operations.change_settings({"queue_order": "fair"})
    assert not pool.core.settle() and 0 < len(pool.warned()) < 32
    pool.settle()
    assert len(pool.warned()) == 32
