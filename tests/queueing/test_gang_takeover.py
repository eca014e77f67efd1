"""A gang is granted whole or not at all, also across a takeover."""

GANGS = ("first", "second")


def test_one_gang_has_everything_and_the_other_nothing_when_the_allocator_dies(pool):
    _, allocator = pool.start_core()
    wire = pool.wire
    for number in range(4):
        pool.add_node(f"n{number}", gpu=8)
    blocker = wire.request({"gpu": 8}, count=4, ttl_s=600)
    for gang in GANGS:
        assert wire.request({"gpu": 8}, gang, count=3, ttl_s=600)["type"] == "queued"

    # The kill races the grant that this release brings about.
    wire.send({"v": 1, "type": "release"} | {key: blocker[key] for key in ("request_id", "token")})
    allocator.kill()
    allocator.restart()
    grant = wire.wait_answer("first", "granted")

    assert len({slot["node"] for slot in grant["slots"]}) == 3
    assert len({device["id"] for slot in grant["slots"] for device in slot["devices"]}) == 24
    assert wire.request({"gpu": 8}, "second", count=3, ttl_s=600)["type"] == "queued"
    held = [(lease["request_id"], lease["token"]) for lease in pool.json("leases")]
    assert held == [("first", grant["token"])]
    heard = (answer for gang in GANGS for answer in wire.answers(gang))
    assert {answer["token"] for answer in heard if answer["type"] == "granted"} == {grant["token"]}
    wire.release(grant)
    assert len(wire.wait_answer("second", "granted")["slots"]) == 3
