"""Faults that the simulation found, as a user would have met them."""


def test_what_is_sent_again_after_a_restart_changes_nothing(pool):
    _, allocator = pool.start_core()
    wire = pool.wire
    fields = {"ttl_s": 600, "priority": 2, "count": 2, "tenant": "red"}
    pool.add_node("n1", gpu=4)
    grant = wire.request({"gpu": 1}, "job", **fields)
    cordon = {"type": "cordon", "request_id": "order", "node": "n1", "nonce": 1}
    done = wire.ask(cordon, "commands")
    wire.command("uncordon", node="n1")
    allocator.restart()

    assert wire.request({"gpu": 1}, "job", **fields)["token"] == grant["token"]
    wire.send({"v": 1} | cordon, "commands")
    wire.command("configure", settings={})
    assert wire.answers("order")[-2:] == [done, done]
    assert wire.request({"gpu": 1}, wait_s=0)["type"] == "granted"
    wire.ask(cordon | {"nonce": 2}, "commands")
    assert wire.request({"gpu": 1}, wait_s=0)["type"] == "rejected"
