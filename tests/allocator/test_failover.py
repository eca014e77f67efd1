"""What the ledger keeps through restarts and takeovers."""

from tests.support import wait_for


def cards(grant):
    return {device["id"] for device in grant["slots"][0]["devices"]}


def test_after_a_restart_exactly_the_freed_pair_is_granted(pool):
    _, allocator = pool.start_core()
    pool.add_node("n1", gpu=8)
    grants = [pool.wire.request({"gpu": 2}) for _ in range(4)]
    pool.wire.release(grants[2])
    allocator.kill()
    allocator.restart()
    again = pool.wire.request({"gpu": 2})
    assert cards(again) == cards(grants[2])
    assert again["token"] > grants[3]["token"]
    assert pool.wire.request({"gpu": 1}, wait_s=0)["type"] == "rejected"


def test_one_id_gets_one_lease_however_often_it_is_sent(pool):
    _, leader = pool.start_core()
    standby, wire = pool.start("allocator"), pool.wire
    pool.add_node("n1", gpu=1)
    blocker = wire.request({"gpu": 1})

    def send():
        return wire.request({"gpu": 1}, "job")

    assert [send()["type"] for _ in range(2)] == ["queued", "queued"]
    wire.release(blocker)
    grant = wire.wait_answer("job", "granted")
    assert (send()["token"], send()["slots"]) == (grant["token"], grant["slots"])
    wire.release(grant)
    standby.wait_ready()
    leader.kill()
    assert (send()["type"], send()["reason"]) == ("ended", "released")
    tokens = {answer["token"] for answer in wire.answers("job") if answer["type"] == "granted"}
    assert tokens == {grant["token"]}


def test_a_paused_leader_is_deposed_grants_nothing_twice_and_can_lead_again(pool):
    _, first = pool.start_core()
    second, wire = pool.start("allocator").wait_ready(), pool.wire
    pool.add_node("n1", gpu=2)
    first.pause()
    grants = [wire.request({"gpu": 1}) for _ in range(2)]
    waiting = wire.request({"gpu": 1})
    first.resume()
    first.wait_event("deposed")
    wait_for(lambda: first.log().count("event=ready") == 2, "the old leader to stand by")
    assert second.terminate() == 0
    wire.release(grants[0])
    assert cards(wire.wait_answer(waiting["request_id"], "granted")) == cards(grants[0])
    for grant in grants:
        seen = [a for a in wire.answers(grant["request_id"]) if a["type"] == "granted"]
        assert {(a["token"], *cards(a)) for a in seen} == {(grant["token"], *cards(grant))}
