"""Under a quota, a tenant's small requests do not starve its own large one."""

import pytest

from tests.queueing.virtual import VirtualPool, gpu_nodes


def draining():
    """The tenant holds 6 of its 8 GPUs, and `large` has waited long enough for 4."""
    pool = VirtualPool(gpu_nodes(4))
    pool.command("quota", tenant="t", limit={"gpu": 8})
    pool.fill("held", 8, tenant="t")
    pool.request("large", 4, tenant="t")
    pool.advance(10)
    pool.release("held0", "held1")
    return pool


@pytest.mark.parametrize("order", ["fair", "fifo"])
def test_a_large_request_starts_though_small_ones_keep_its_tenant_at_the_limit(order):
    life_s = 12
    pool = VirtualPool(gpu_nodes(4), queue_order=order)
    pool.command("quota", tenant="t", limit={"gpu": 8})
    for second in range(10 + 3 * life_s):
        pool.request(f"small{second}", 1, tenant="t", max_runtime_s=life_s)
        if second == 10:
            assert pool.request("large", 8, tenant="t")["reason"] == "over_quota"
        pool.advance(1)
        assert pool.gpus_of("t") <= 8
    assert pool.holds("large")


def test_what_is_held_back_is_told_why_and_starts_when_the_large_one_goes():
    pool = draining()
    told = pool.request("small", 1, tenant="t")
    assert told["reason"] == "over_quota" and "kept for large" in told["detail"]
    pool.request("other", 2, tenant="t")
    pool.fail_over()
    assert not pool.holds("small")
    pool.release("large")
    assert pool.holds("small")


def test_what_needs_none_of_the_kept_quota_or_has_a_higher_priority_starts():
    pool = draining()
    assert pool.request("cpu", profile={"cpu": 1}, tenant="t")["type"] == "granted"
    assert pool.request("stranger", 1)["type"] == "granted"
    assert pool.request("urgent", 1, tenant="t", priority=1)["type"] == "granted"


def test_nothing_is_kept_for_a_request_that_is_larger_than_the_limit():
    pool = VirtualPool(gpu_nodes(1))
    pool.command("quota", tenant="t", limit={"gpu": 4})
    pool.request("large", 8, tenant="t")
    pool.request("first", 1, tenant="t")
    pool.advance(10)
    pool.release("first")
    assert pool.request("second", 1, tenant="t")["type"] == "granted"


@pytest.mark.parametrize("limit", [0, 4, 8])
def test_a_borrowers_large_request_starts_among_its_small_ones(limit):
    life_s = 12
    pool = VirtualPool(gpu_nodes(2 if limit == 4 else 1))
    pool.command("quota", tenant="t", limit={"gpu": limit}, borrow=True)
    for second in range(10 + 3 * life_s):
        pool.fill(f"small{second}-", 2, tenant="t", max_runtime_s=life_s + second % 3 / 4)
        if second == 10:
            assert pool.request("large", 8, tenant="t")["type"] == "queued"
        pool.advance(1)
    assert pool.holds("large")


def test_under_fifo_what_needs_none_of_the_kept_quota_keeps_its_place():
    pool = draining()
    pool.request("small", 1, tenant="t")
    pool.command("configure", settings={"queue_order": "fifo"})
    pool.request("all", 8, count=4)
    pool.request("cpu", profile={"cpu": 1}, tenant="t")
    pool.release("all")
    assert pool.holds("cpu") and not pool.holds("small")


def test_a_request_that_preempted_for_all_its_quota_takes_room_that_appears_elsewhere():
    pool = VirtualPool(gpu_nodes(2))
    pool.command("quota", tenant="t", limit={"gpu": 8})
    pool.request("protected", 8)
    pool.request("victim", 8, preemptible=True)
    pool.request("urgent", 8, tenant="t", priority=1)
    assert pool.warned() == ["victim"]
    pool.release("protected")
    assert pool.holds("urgent")


def test_a_borrowers_reservation_does_not_bind_a_request_within_its_quota():
    pool = VirtualPool(gpu_nodes(1))
    pool.command("quota", tenant="t", limit={"gpu": 0}, borrow=True)
    pool.fill("held", 8, tenant="t")
    pool.request("large", 8, tenant="t")
    pool.request("small", 1, tenant="t")
    pool.request("entitled", 2)
    pool.advance(10)
    pool.release("held0", "held1", "held2")
    assert pool.holds("entitled") and not pool.holds("small")
    assert pool.request("newcomer", 1)["type"] == "granted"
