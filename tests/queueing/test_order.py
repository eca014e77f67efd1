"""Priority, fair shares, quotas and borrowing."""

import pytest

from tests.queueing.virtual import VirtualPool, gpu_nodes
from tests.support import inventory


def grant_order(pool, first):
    """Release whatever holds the only GPU until nothing waits."""
    order, holder = [], first
    while pool.state.queue:
        pool.release(holder)
        (holder,) = pool.state.leases
        order.append(holder)
    return order


def test_higher_priority_goes_first_and_then_arrival():
    pool = VirtualPool(gpu_nodes(1, gpu=1))
    pool.request("first", 1)
    for name, priority, cpu in (("a", 0, 1), ("b", 5, 2), ("c", -1, 1), ("d", 5, 1), ("e", 0, 2)):
        pool.request(name, profile={"gpu": 1, "cpu": cpu}, priority=priority)
    assert grant_order(pool, "first") == ["b", "d", "a", "e", "c"]


def test_dominant_shares_are_equalised_as_in_the_paper():
    pool = VirtualPool({"n": inventory(cpu=9, memory="18g")})
    pool.request("all", profile={"cpu": 9})
    pool.fill("a", 9, profile={"cpu": 1, "memory": "4g"}, tenant="a")
    pool.fill("b", 9, profile={"cpu": 3, "memory": "1g"}, tenant="b")
    pool.release("all")
    assert sorted(pool.state.leases) == ["a0", "a1", "a2", "b0", "b1"]


@pytest.mark.parametrize("size_of_a", [1, 2])
def test_weights_hold_under_an_old_backlog(size_of_a):
    pool = VirtualPool(gpu_nodes(2))
    pool.command("quota", tenant="b", weight=3)
    pool.fill("a", 200, size_of_a, tenant="a")
    pool.fill("b", 200, tenant="b")
    held = []
    for _ in range(80):
        pool.advance(20)
        pool.release(next(iter(pool.state.leases)))
        held.append(pool.gpus_of("b"))
    assert 11 <= min(held[30:]) <= max(held[30:]) <= 14


def test_a_quota_holds_a_tenant_back_until_it_releases_or_is_raised():
    pool = VirtualPool(gpu_nodes(2))
    pool.command("quota", tenant="t", limit={"gpu": 2})
    pool.fill("t", 5, tenant="t")
    assert pool.gpus_of("t") == 2
    assert pool.request("cpu", profile={"cpu": 8}, tenant="t")["type"] == "granted"
    assert pool.request("other", 8)["type"] == "granted"
    pool.release("t0")
    assert pool.holds("t2") and not pool.holds("t3")
    pool.command("quota", tenant="t", limit={"gpu": 3})
    assert pool.gpus_of("t") == 3
    pool.command("quota", tenant="t", remove=True)
    assert pool.gpus_of("t") == 4


@pytest.mark.parametrize(
    "asked",
    [{"gpu": 0.1}, {"profile": {"cpu": 1}, "gpu_memory": "1g"}, {"profile": "UNKNOWN"}],
)
def test_a_limit_of_zero_forbids_however_the_gpu_is_asked_for(asked):
    pool = VirtualPool(gpu_nodes(1, card_memory=16 << 30))
    pool.command("quota", tenant="t", limit={"gpu": 0})
    assert pool.request("r", tenant="t", **asked)["reason"] == "over_quota"


def test_a_quota_counts_what_the_slot_takes_and_finds_a_node_where_that_is_less():
    small = inventory("small", gpu=1, card_memory=16 << 30)
    pool = VirtualPool({"small": small, "large": inventory("large", gpu=1, card_memory=80 << 30)})
    pool.command("quota", tenant="t", limit={"gpu": 0.25})
    ids = pool.fill("r", 3, profile={"cpu": 1}, gpu_memory="8g", tenant="t")
    assert [pool.node_of(each) for each in ids[:2]] == ["large", "large"]
    assert pool.answers["r2"][-1]["reason"] == "over_quota"
    pool.release("r0")
    assert pool.holds("r2")


def test_a_gang_counts_in_full():
    pool = VirtualPool(gpu_nodes(2))
    pool.command("quota", tenant="t", limit={"gpu": 5})
    assert pool.request("gang", 2, count=3, tenant="t")["reason"] == "over_quota"


def test_a_borrower_gets_only_what_nobody_within_quota_can_use():
    pool = VirtualPool(gpu_nodes(1, gpu=4))
    pool.command("quota", tenant="b", limit={"gpu": 1}, borrow=True)
    pool.fill("b", 6, tenant="b", priority=9)
    assert pool.gpus_of("b") == 4
    assert "nothing idle to borrow" in pool.answers["b5"][-1]["detail"]
    pool.request("within", 1, tenant="w")
    pool.release("b0")
    assert pool.holds("within") and pool.gpus_of("b") == 3
    pool.release("within")
    assert pool.holds("b4")


def test_under_fifo_nothing_passes_the_oldest_that_could_run():
    pool = VirtualPool(gpu_nodes(1, gpu=4), queue_order="fifo")
    pool.request("held", 2)
    pool.request("never", 5)
    pool.request("large", 3)
    answer = pool.request("small", 1)
    assert answer["reason"] == "reserved" and "large is ahead" in answer["detail"]
    pool.release("held")
    assert pool.holds("large") and pool.holds("small")


def test_one_among_thousands_of_shapes_is_found_when_room_appears():
    pool = VirtualPool(gpu_nodes(2, gpu=2))
    pool.fill("held", 4)
    for n in range(1500):
        asked = {"gpu": 1, "memory": (n + 1) << 20}
        pool.request(f"w{n}", profile=asked, constraints=["rack=none"] if n != 1234 else None)
    pool.release("held0")
    assert pool.holds("w1234") and len(pool.state.queue) == 1499
