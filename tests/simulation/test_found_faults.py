"""Faults that the simulation found, as a user would have met them."""

from tests.audit.histories import attach
from tests.support import wait_for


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


def test_a_machine_that_takes_a_dead_nodes_name_waits_for_the_leases_on_its_cards(pool):
    pool.start_core()
    wire = pool.wire
    machine = {"total": {"cpu": 8, "gpu": 1}}
    dead = pool.add_node("wanted", machine)
    old = pool.add_node("old", machine)
    left_behind = wire.request({"gpu": 1}, node="wanted", ttl_s=600)
    job = attach(pool, old, wire.request({"gpu": 1}, "job", node="old"))
    dead.stop(leaving=True)
    old.stop(leaving=True)
    identity = {"reporter": old.heartbeat.reporter, "applied": old.heartbeat.applied}
    renamed = machine | {"former_names": ["old"]}
    pool.add_node("wanted", renamed, wait=False, slots=[job | {"state": "running"}], **identity)

    def why_withheld():
        rows = [row for row in wire.records("slot-table") if row.get("node") == "wanted"]
        return "".join(note["reason"] for note in rows[-1].get("withheld", ()))

    wait_for(lambda: "gpu-0 is booked under both" in why_withheld(), "the row to say why", 20)
    wire.release(left_behind)
    wait_for(
        lambda: wire.request({"gpu": 1}, "job", node="old")["slots"][0]["node"] == "wanted",
        "the rename",
    )
    assert pool.json("audit")["checked"]["renames"] == 1
