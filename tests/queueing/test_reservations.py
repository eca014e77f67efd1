"""Reservations and backfill."""

import pytest

from tests.queueing.virtual import VirtualPool, gpu_nodes


def stream(pool, until, life_s, *, limit_s=3000, prefix="s", **fields):
    """Keep two 1-GPU requests waiting, each to run for `life_s`. Returns when `until` holds."""
    sent = 0
    while not pool.holds(until) and pool.wall < limit_s:
        for lease in list(pool.state.leases.values()):
            if lease.id.startswith(prefix) and lease.at + life_s <= pool.wall:
                pool.release(lease.id)
        if sum(waiting.id.startswith(prefix) for waiting in pool.state.queue) < 2:
            pool.request(f"{prefix}{pool.wall}-{(sent := sent + 1)}", 1, **fields)
        pool.advance(1)
    return pool.wall


def streamed_pool(life_s, nodes=2, **settings):
    pool = VirtualPool(gpu_nodes(nodes), **settings)
    return pool, stream(pool, "none", life_s, limit_s=3 * life_s)


@pytest.mark.parametrize("life_s", [20, 45, 170])
@pytest.mark.parametrize("count", [1, 2])
def test_a_large_request_starts_within_the_bound(life_s, count):
    pool, asked_at = streamed_pool(life_s)
    pool.request("large", 8, count=count)
    assert stream(pool, "large", life_s) - asked_at <= 3 * life_s + 1


def test_without_reservations_it_starves():
    pool, _ = streamed_pool(45, queue_order="greedy")
    pool.request("large", 8)
    stream(pool, "large", 45, limit_s=1000)
    assert not pool.holds("large")


def test_a_tenant_that_holds_more_than_the_stream_does_not_starve():
    pool = VirtualPool(gpu_nodes(3))
    pool.request("base", 8, count=2, tenant="rich")
    asked_at = stream(pool, "none", 30, limit_s=60, tenant="poor")
    pool.request("large", 8, tenant="rich")
    assert stream(pool, "large", 30, tenant="poor") - asked_at <= 91


def test_the_bound_holds_when_leaders_keep_changing():
    pool, asked_at = streamed_pool(45)
    pool.request("large", 8)
    while not pool.holds("large") and pool.wall < 1000:
        stream(pool, "large", 45, limit_s=pool.wall + 7)
        pool.fail_over()
    assert pool.wall - asked_at <= 136


def test_a_lease_that_never_ends_does_not_pin_the_reservation():
    pool, _ = streamed_pool(45)
    on_first = [x.id for x in pool.state.leases.values() if x.slots[0].node == "n0"]
    pool.release(*[waiting.id for waiting in pool.state.queue], *on_first)
    pool.request("endless", 1, node="n0")
    asked_at = pool.wall
    pool.request("large", 8)
    assert stream(pool, "large", 45) - asked_at <= 136
    assert pool.node_of("large") == "n1"


def reserved_pool(**of_blocker):
    """`large` has reserved six GPUs of n0, and waits for `blocker`, which holds three."""
    pool = VirtualPool(gpu_nodes(1))
    pool.request("blocker", 3, **of_blocker)
    pool.request("gone", 1)
    pool.request("large", profile={"gpu": 6, "cpu": 4})
    pool.release("gone")
    pool.advance(10)
    return pool


def test_what_the_reserved_request_will_not_need_is_granted():
    pool = reserved_pool()
    assert pool.request("cpu", profile={"cpu": 12})["type"] == "granted"
    assert pool.request("more-cpu", profile={"cpu": 1})["reason"] == "reserved"
    pool.fill("small", 3)
    assert [pool.holds(f"small{n}") for n in range(3)] == [True, True, False]
    pool.release("blocker")
    assert pool.holds("large")


def test_work_that_ends_in_time_is_backfilled():
    pool = reserved_pool(max_runtime_s=100)
    assert pool.request("too-long", 4, max_runtime_s=91)["reason"] == "reserved"
    assert pool.request("short", 4, max_runtime_s=40)["type"] == "granted"
    pool.request("behind-too-long", 4, max_runtime_s=50)
    pool.advance(40)
    assert pool.holds("behind-too-long") and not pool.holds("too-long")
    pool.advance(50)
    assert pool.holds("large")


def test_a_higher_priority_passes_a_reservation_and_a_borrower_does_not():
    pool = reserved_pool()
    pool.command("quota", tenant="b", limit={"gpu": 1}, borrow=True)
    assert pool.request("borrower", 4, tenant="b", priority=2)["reason"] == "reserved"
    assert pool.request("urgent", 4, priority=1)["type"] == "granted"


def test_what_was_held_back_starts_when_the_reservation_is_given_up():
    pool = reserved_pool()
    for n in range(20):
        pool.request(f"held{n}", profile={"gpu": 4, "memory": (n + 1) << 20})
    pool.release("large")
    assert pool.holds("held0")


def test_no_room_is_kept_before_reserve_after_s():
    pool = VirtualPool(gpu_nodes(1), reserve_after_s=60)
    pool.fill("old", 2)
    pool.request("large", 8)
    pool.release("old0")
    pool.advance(59)
    assert pool.dry_run(1)["fits"]
    pool.advance(1)
    assert pool.dry_run(1)["reason"] == "reserved"


def test_no_room_is_kept_while_nothing_ends():
    pool = VirtualPool(gpu_nodes(1))
    pool.fill("old", 2)
    pool.release("old0")
    pool.request("large", 8)
    pool.request("withdrawn", 8)
    pool.release("withdrawn")
    pool.advance(10_000)
    pool.fail_over()
    assert all(map(pool.holds, pool.fill("small", 7)))


@pytest.mark.parametrize("large", [{"gpu": 9}, {"gpu": 8, "count": 2}, {"gpu": 8, "tenant": "t"}])
def test_no_room_is_kept_for_what_cannot_start(large):
    pool = VirtualPool(gpu_nodes(1))
    pool.command("quota", tenant="t", limit={"gpu": 4})
    pool.fill("old", 2)
    pool.request("large", **large)
    pool.release("old0")
    pool.advance(100)
    assert pool.dry_run(1)["fits"]
