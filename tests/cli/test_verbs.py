"""The request, nodes and operator verbs against a running pool."""

import hashlib
import json
import signal
import sys

from tests.support import inventory, new_id, wait_for


def row_of(slotbus, pool, node, is_wanted):
    def wanted():
        (row,) = slotbus(pool, "nodes", node, "--json").json
        return is_wanted(row) and row

    return wait_for(wanted, f"the row of {node}")


def test_request_renew_and_release_as_separate_processes(live, node):
    grant = live.json("request", "--gpu", 2, "--cpu", 8, "--memory", "32g", "--node", node)
    assert grant == live.wire.wait_answer(grant["request_id"], "granted")
    assert grant["slots"][0]["profile"] == {"gpu": 2, "cpu": 8, "memory": 32 * 2**30}
    assert live.json("renew", grant["request_id"], grant["token"])["type"] == "renewed"
    ended = live.json("release", grant["request_id"], "--token", grant["token"])
    assert (ended["type"], ended["reason"]) == ("ended", "released")


def test_a_terminal_gets_words_and_no_control_codes(slotbus, live, node, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out = slotbus(live, "request", "--gpu", 0.5, "--node", node, "--id", "a\x1b[2J[b]").out
    assert out.startswith(r"granted a\x1b[2J[b], token ")
    assert f"{node}  0.5 of GPU-{node}-" in out
    out = slotbus(live, "request", "--gpu", 2, "--node", node, "--dry-run", status=3).out
    assert out.startswith("would not start now (")


def test_a_request_that_is_not_granted_exits_3_and_says_why(slotbus, live, node):
    ask = ["request", "--gpu", 2, "--node", node]
    assert slotbus(live, *ask, "--dry-run").json["fits"]
    grant = slotbus(live, *ask).json
    assert slotbus(live, *ask, "--dry-run", status=3).json["reason"] == "busy"
    waited = slotbus(live, *ask, "--wait", "0.3s", status=3)
    assert (waited.json["type"], waited.json["reason"]) == ("rejected", "busy")
    assert "is waiting (busy)" in waited.err
    slotbus(live, "release", grant["request_id"], grant["token"])
    assert (
        slotbus(live, "renew", grant["request_id"], grant["token"], status=3).json["type"]
        == "ended"
    )


def test_a_detached_request_stays_queued_and_is_picked_up_by_its_id(slotbus, live, node):
    ask = ["request", "--gpu", 2, "--node", node]
    grant = slotbus(live, *ask).json
    first = new_id()
    second = new_id()
    for request_id in (first, second):
        assert (
            slotbus(live, *ask, "--id", request_id, "--detach", status=3).json["type"] == "queued"
        )
    assert slotbus(live, "release", first).json["reason"] == "withdrawn"
    slotbus(live, "release", grant["request_id"], grant["token"])
    assert slotbus(live, *ask, "--id", second).json["type"] == "granted"


def test_ctrl_c_withdraws_a_waiting_request(live, node):
    live.wire.request({"gpu": 2}, node=node)
    request_id = new_id()
    waiting = live.start("request", "--gpu", 1, "--node", node, "--id", request_id)
    waiting.wait_log("is waiting")
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait() == 130
    assert live.wire.latest_answers()[request_id]["reason"] == "withdrawn"
    assert "Traceback" not in waiting.log()


def test_a_wrong_token_or_id_is_an_error(slotbus, live, node):
    grant = slotbus(live, "request", "--gpu", 1, "--node", node).json
    stale = slotbus(live, "release", grant["request_id"], grant["token"] - 1, status=1)
    assert stale.json["reason"] == "stale_token"
    assert "send its token" in slotbus(live, "release", grant["request_id"], status=1).err
    assert "no request has this id" in slotbus(live, "renew", "nothing", 1, status=1).err


def test_a_request_warns_if_no_later_command_could_release_it(slotbus, live, node, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null")
    assert "SLOTBUS_SECRET" in slotbus(live, "request", "--gpu", 1, "--node", node).err


def test_the_default_slot_and_named_resources(slotbus, live):
    total = {"cpu": 8, "memory": "8g", "licence": 3}
    default = {"cpu": 2, "memory": 1024}
    live.add_node("plain", {"total": total, "default_slot": default})
    for options, profile in [
        (["--default-slot"], default),
        (["--resource=licence=2"], {"licence": 2}),
    ]:
        grant = slotbus(live, "request", "--node", "plain", *options).json
        assert grant["slots"][0]["profile"] == profile
    row = row_of(slotbus, live, "plain", lambda row: row["leases"] == 2)
    assert row["allocated"] == {"cpu": 2, "memory": 1024, "gpu": 0, "licence": 2}
    assert row["free"] == {"cpu": 6, "memory": 8 * 2**30 - 1024, "gpu": 0, "licence": 1}
    assert row["state"] == "alive"


def test_nodes_shows_each_card_and_what_is_wrong(slotbus, live):
    machine = inventory("odd", gpu=3, isolation="cgroup2", attributes={"rack": "r1"})
    machine["problems"] = ["rocm-smi \x1b[31mfailed"]
    machine["devices"][1] |= {"state": "unhealthy", "reason": "Xid 79"}
    machine["devices"][2] |= {"kind": "logical"}
    outsider = {"pid": 42, "user": "someone", "name": "python", "memory": 2**30}
    live.add_node("odd", machine, usage={"GPU-odd-0": {"idle_s": 7200, "outsiders": [outsider]}})
    slotbus(live, "cordon", "odd", "--device", 0, "--reason", "fan")
    row = row_of(slotbus, live, "odd", lambda row: row["cordons"])
    assert [device["cordon"] for device in row["devices"]] == ["fan", None, None]
    assert (row["isolation"], row["attributes"], row["conflict"]) == (
        "cgroup2",
        {"rack": "r1"},
        None,
    )
    table = slotbus(live, "nodes").out
    page = slotbus(live, "nodes", "odd").out
    for text in ("1 x gpu (logical)", "cgroup2", r"\x1b[31mfailed", "Pool: "):
        assert text in table
    for text in ("Xid 79", "cordoned: fan", "someone python pid 42 1 GiB", " 2h "):
        assert text in page
    assert "no node 'even'" in slotbus(live, "nodes", "even", status=1).err


def test_cordon_and_uncordon(slotbus, live, node):
    dry_run = ["request", "--gpu", 1, "--node", node, "--dry-run"]
    slotbus(live, "cordon", node, "--device", f"GPU-{node}-0")
    assert slotbus(live, *dry_run).json["slots"][0]["devices"][0]["index"] == 1
    assert slotbus(live, "cordon", node, "--json").json["type"] == "done"
    slotbus(live, *dry_run, status=3)
    row_of(slotbus, live, node, lambda row: row["state"] == "cordoned")
    slotbus(live, "uncordon", node)
    slotbus(live, *dry_run, "--count", 2)
    assert "unknown_node" in slotbus(live, "cordon", "nowhere", status=1).err
    assert "unknown_device" in slotbus(live, "cordon", node, "--device", 9, status=1).err


def test_drain_waits_until_the_node_is_empty(slotbus, live, client, node):
    lease = client.acquire(gpu=1, node=node)
    slotbus(live, "drain", node, "--no-wait", "--reason", "new driver")
    assert "new driver" in wait_for(lambda: lease.notices, "the notice")[0].detail
    assert not lease.lost
    assert f"{node} is empty" in slotbus(live, "drain", node, "--grace", 1).out
    assert live.wire.latest_answers()[lease.request_id]["reason"] == "drained"


def test_revoke_and_forget(slotbus, live, client, node):
    revoked, forgotten = (client.acquire(gpu=1, node=node) for _ in range(2))
    slotbus(live, "revoke", revoked.request_id)
    assert revoked.wait_lost(60) and revoked.ending.reason == "revoked"
    assert "still sends heartbeats" in slotbus(live, "forget", node, status=1).err
    live.nodes[node].stop(leaving=True)
    wait_for(lambda: not client.dry_run(node=node, gpu=1).fits, "the allocator to see it stop")
    slotbus(live, "forget", node)
    assert forgotten.wait_lost(60) and forgotten.ending.reason == "forgotten"
    wait_for(lambda: node not in slotbus(live, "nodes").out, "the row to go")


def test_quota_set_list_and_remove(slotbus, live, node, monkeypatch):
    limits = ["--gpu", 1, "--memory", "8g", "--max-priority", 5]
    key = slotbus(live, "quota", "set", "vision", *limits, "--new-key", "--json").json["key"]
    commands = json.dumps(live.wire.records("commands"))
    assert key not in commands and hashlib.sha256(key.encode()).hexdigest() in commands
    ask = ["request", "--gpu", 1, "--node", node, "--tenant", "vision", "--wait", 0]
    assert slotbus(live, *ask, status=1).json["reason"] == "denied"
    monkeypatch.setenv("SLOTBUS_TENANT_KEY", key)
    assert "highest priority" in slotbus(live, *ask, "--priority", 6, status=1).err
    grant = slotbus(live, *ask).json
    assert slotbus(live, *ask, status=3).json["reason"] == "over_quota"
    slotbus(live, "quota", "set", "vision", "--weight", 2)
    assert slotbus(live, "quota", "list", "--json").json == [
        {
            "tenant": "vision",
            "limit": {"gpu": 1, "memory": 8 * 2**30},
            "used": {"gpu": 1},
            "queued": 0,
            "weight": 2,
            "borrow": False,
            "max_priority": 5,
            "has_key": True,
        }
    ]
    assert "gpu 1, memory 8 GiB" in slotbus(live, "quota").out
    cleared = slotbus(live, "quota", "set", "vision", "--no-limit", "--no-key", "--json").json
    assert (cleared["result"]["limit"], cleared["result"]["has_key"]) == (None, False)
    slotbus(live, "release", grant["request_id"], grant["token"])
    slotbus(live, "quota", "remove", "vision")
    assert slotbus(live, "quota", "--json").json == []


def test_pool_shows_and_changes_settings(slotbus, live):
    before = slotbus(live, "pool", "--json").json
    after = slotbus(live, "pool", "reserve-after-s=7", "max_queued=99", "--json").json
    assert after == before | {"reserve_after_s": 7, "max_queued": 99}
    assert "99" in slotbus(live, "pool").out
    assert "there is no policy" in slotbus(live, "pool", "policy=luck", status=1).err
