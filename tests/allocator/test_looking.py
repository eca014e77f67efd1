"""The verbs that read the ledger: leases, queue, explain and history."""

import pytest

from tests.support import inventory, wait_for

HOSTILE = "[bold]x\x1b[2J"


@pytest.fixture(scope="module")
def pool(module_pool):
    module_pool.start_core()
    module_pool.add_node("n1", gpu=4, model="A10")
    wire = module_pool.wire
    wire.release(wire.request({"gpu": 4}, "done", tenant="vision", owner="u1"))
    wire.request({"gpu": 3}, "held", tenant="speech", owner=HOSTILE, ttl_s=3600)
    wire.request({"gpu": 2}, "waits", tenant="vision", wait_s=3600)
    return module_pool


def test_leases_lists_who_holds_what(pool):
    (lease,) = pool.json("leases", "--node", "n1")
    assert (lease["request_id"], lease["state"], lease["owner"]) == ("held", "granted", HOSTILE)
    assert lease["slots"][0]["devices"] == pool.wire.answers("held")[-1]["slots"][0]["devices"]
    assert pool.json("leases", "--tenant", "vision") == []
    text = pool.cli("leases").stdout
    assert "n1[0,1,2]" in text
    assert "[bold]x\\x1b[2J" in text


def test_queue_and_explain_give_the_reason_that_a_dry_run_gives(pool):
    dry_run = pool.wire.request({"gpu": 2}, tenant="vision", dry_run=True, node="n1")
    (waiting,) = pool.json("queue")
    explained = pool.json("explain", "waits")
    assert waiting["request_id"] == "waits"
    assert waiting["reason"] == explained["reason"] == dry_run["reason"] == "busy"
    assert "n1" in explained["nearest"]
    assert "nearest miss" in pool.cli("explain", "waits").stdout


def test_explain_knows_every_state_and_names_an_unknown_id(pool):
    assert pool.json("explain", "held")["state"] == "granted"
    assert "released" in pool.cli("explain", "done").stdout
    unknown = pool.cli("explain", "nobody", check=False)
    assert (unknown.returncode, "'nobody'" in unknown.stderr) == (1, True)


def test_history_has_each_lease_and_gpu_hours_by_tenant(pool):
    history = pool.json("history", "--node", "n1")
    done, held = history["leases"]
    assert (done["request_id"], done["reason"], held["ended_at"]) == ("done", "released", None)
    seconds = {tenant["tenant"]: tenant["gpu_hours"] * 3600 for tenant in history["tenants"]}
    assert seconds["vision"] == pytest.approx(4 * (done["ended_at"] - done["granted_at"]), abs=0.01)
    assert seconds["speech"] == pytest.approx(3 * (history["until"] - held["granted_at"]), abs=0.01)
    assert pool.json("history", "--until", "2020-01-01")["leases"] == []
    assert "GPU-HOURS" in pool.cli("history", "--since", "1h", "--owner", "u1").stdout
    assert pool.cli("history", "--since", "yesterday", check=False).returncode == 2


def test_a_renewed_lease_shows_its_owner_and_idle_time_and_unknown_is_not_idle(pool):
    usage = {"GPU-n2-0": {"utilization": 0, "idle_s": 900}, "GPU-n2-1": {"memory_used": 0}}
    pool.wire.release({"request_id": "waits"})  # or it would take the new node
    pool.add_node("n2", inventory("n2", gpu=2, model="T4"), usage=usage, wait=False)
    pool.wait_grantable("n2")
    for index in (0, 1):
        where = {"node": "n2", "constraints": [f"gpu.index={index}"]}
        pool.wire.request({"gpu": 0.5}, f"card-{index}", owner="u2", **where)

    def idle_times():
        found = {
            lease["request_id"]: lease["idle_s"] for lease in pool.json("leases", "--owner", "u2")
        }
        return found if found["card-0"] else None

    idle = wait_for(idle_times, "the lease to have been idle for a second")
    # The card was idle before the grant too, which is not the holder's doing.
    assert idle["card-0"] < 900
    assert idle["card-1"] is None
