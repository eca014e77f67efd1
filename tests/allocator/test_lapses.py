"""A request that asks to lapse does not outlive its sender."""

from slotbus.messages import Renew
from tests.queueing.virtual import VirtualPool, gpu_nodes


def waiting_pool():
    pool = VirtualPool(gpu_nodes(1, gpu=1))
    pool.request("held", 1)
    pool.request("waiting", 1, lapse_s=10)
    pool.request("next", 1)
    return pool


def outcome(pool):
    answer = pool.answers["waiting"][-1]
    return answer["type"], answer.get("reason")


def test_it_waits_for_as_long_as_it_is_sent_again():
    pool = waiting_pool()
    for _ in range(5):
        pool.advance(9)
        assert pool.request("waiting", 1, lapse_s=10)["type"] == "queued"

    pool.advance(10)
    assert outcome(pool) == ("rejected", "lapsed")


def test_a_grant_to_a_dead_sender_comes_back_when_the_request_would_have_lapsed():
    pool = waiting_pool()
    pool.advance(4)
    pool.release("held")
    assert pool.holds("waiting")

    pool.advance(6)
    assert outcome(pool) == ("ended", "lapsed") and pool.holds("next")


def test_the_first_renewal_gives_the_lease_its_whole_ttl():
    pool = waiting_pool()
    pool.release("held")
    pool.core.on_message(Renew(request_id="waiting", token=pool.state.leases["waiting"].token))

    pool.advance(1000)
    assert pool.holds("waiting")


def test_a_request_that_never_waited_does_not_lapse():
    pool = VirtualPool(gpu_nodes(1))
    pool.request("job", 1, lapse_s=10)

    pool.advance(1000)
    assert pool.holds("job")


def test_a_takeover_restarts_the_lapse():
    pool = waiting_pool()
    pool.advance(9)
    pool.fail_over()

    pool.advance(9)
    assert outcome(pool) == ("queued", "busy")
    pool.advance(1)
    assert outcome(pool) == ("rejected", "lapsed")
