"""Leases over the wire, with one pool for the module and a node for each test."""

import random

import pytest

from slotbus.resources import ResourceProfile
from tests.support import new_id, wait_for

MIB = 1024 * 1024


@pytest.fixture(scope="module")
def pool(module_pool):
    module_pool.start_core()
    return module_pool


@pytest.fixture
def wire(pool):
    return pool.wire


def add_node(pool, **machine):
    return pool.add_node(new_id("node"), **machine).name


def renew(wire, grant, **fields):
    lease = {"request_id": grant["request_id"], "token": grant["token"]}
    return wire.ask({"type": "renew"} | lease | fields)


def test_a_grant_names_devices_and_the_variables_that_select_them(pool, wire):
    node = add_node(pool, gpu=4)
    grant = wire.request({"cpu": 4, "memory": "16g", "gpu": 2}, node=node)
    (slot,) = grant["slots"]
    ids = [device["id"] for device in slot["devices"]]
    assert (grant["type"], slot["node"], len(set(ids))) == ("granted", node, 2)
    assert [device["share"] for device in slot["devices"]] == [1, 1]
    assert slot["env"]["CUDA_VISIBLE_DEVICES"] == ",".join(ids)
    assert slot["docker_gpus"] == f'"device={",".join(ids)}"'


def test_a_machine_without_gpus_works_like_any_other(pool, wire):
    node = add_node(pool, cpu=4)
    first, second = (wire.request({"cpu": 3}, node=node) for _ in range(2))
    assert (first["slots"][0]["devices"], second["type"]) == ([], "queued")
    assert first["slots"][0]["env"]["CUDA_VISIBLE_DEVICES"] == ""
    wire.release(first)
    assert wire.wait_answer(second["request_id"], "granted")["token"] > first["token"]


def test_a_dead_holders_gpus_return_after_the_ttl(pool, wire):
    node = add_node(pool, gpu=1)
    dead = wire.request({"gpu": 1}, node=node, ttl_s=1)
    heir = wire.request({"gpu": 1}, node=node)
    ended = wire.wait_answer(dead["request_id"], "ended")
    grant = wire.wait_answer(heir["request_id"], "granted")
    assert ended["reason"] == "expired"
    assert grant["seq"] > ended["seq"]
    assert grant["slots"][0]["devices"] == dead["slots"][0]["devices"]
    assert renew(wire, dead)["reason"] == "expired"


def test_renewing_keeps_a_lease_past_its_ttl(pool, wire):
    node = add_node(pool, gpu=2)
    kept = wire.request({"gpu": 1}, node=node, ttl_s=2)
    clock = wire.request({"gpu": 1}, node=node, ttl_s=3)

    def outlived():
        assert renew(wire, kept)["type"] == "renewed"
        return wire.answers(clock["request_id"])[-1]["type"] == "ended"

    wait_for(outlived, "the longer lease to expire", interval=0.1)
    assert renew(wire, kept)["type"] == "renewed"


@pytest.mark.parametrize("kind", ["renew", "release"])
def test_an_old_token_changes_nothing_and_the_sender_is_told(pool, wire, kind):
    node = add_node(pool, gpu=1)
    old = wire.request({"gpu": 1}, node=node)
    wire.release(old)
    new = wire.request({"gpu": 1}, node=node)
    stale = wire.ask({"type": kind, "request_id": new["request_id"], "token": old["token"]})
    assert (stale["type"], stale["reason"]) == ("error", "stale_token")
    late = wire.ask({"type": kind, "request_id": old["request_id"], "token": old["token"]})
    assert (late["type"], late["reason"]) == ("ended", "released")
    assert renew(wire, new)["type"] == "renewed"
    assert wire.request({"gpu": 1}, node=node, wait_s=0)["type"] == "rejected"


def test_the_same_id_with_another_body_is_an_error(pool, wire):
    node = add_node(pool, gpu=2)
    grant = wire.request({"gpu": 1, "memory": "1g"}, node=node)
    same = wire.request({"memory": 1024 * MIB, "gpu": 1.0}, grant["request_id"], node=node, count=1)
    other = wire.request({"gpu": 2}, grant["request_id"], node=node)
    assert (same["token"], same["slots"]) == (grant["token"], grant["slots"])
    assert (other["type"], other["reason"]) == ("error", "conflict")


def test_a_secret_guards_every_later_message_and_is_not_stored(pool, wire):
    node = add_node(pool, gpu=1)
    grant = wire.request({"gpu": 1}, node=node, secret="open-sesame")
    for refused in (
        wire.release(grant),
        renew(wire, grant, secret="guess"),
        wire.request({"gpu": 1}, grant["request_id"], node=node),
    ):
        assert (refused["type"], refused["reason"]) == ("error", "wrong_secret")
    assert wire.release(grant, secret="open-sesame")["reason"] == "released"
    assert not any(b"open-sesame" in record.value for record in wire.raw_records("ledger"))


def test_a_release_without_a_token_withdraws_only_what_is_queued(pool, wire):
    node = add_node(pool, gpu=1)
    grant, queued = (wire.request({"gpu": 1}, node=node) for _ in range(2))
    assert wire.release(grant, token=None)["reason"] == "token_required"
    assert wire.release(queued)["reason"] == "withdrawn"
    wire.release(grant)
    assert wire.request({"gpu": 1}, node=node, wait_s=0)["type"] == "granted"


def test_waiting_and_running_have_their_limits(pool, wire):
    node = add_node(pool, gpu=1)
    wire.request({"gpu": 1}, node=node)
    waiting = wire.request({"gpu": 1}, node=node, wait_s=0.3)
    limited = wire.request({"cpu": 1}, node=node, max_runtime_s=0.3)
    assert wire.wait_answer(waiting["request_id"], "rejected")["reason"] == "busy"
    assert wire.wait_answer(limited["request_id"], "ended")["reason"] == "max_runtime"


def test_answers_go_to_the_partition_that_the_message_names(pool, wire):
    grant = wire.request({"cpu": 1}, node=add_node(pool), reply_partition=5)
    wire.release(grant, reply_partition=2)
    key = grant["request_id"].encode()
    partitions = [record.partition for record in wire.raw_records("matches") if record.key == key]
    assert sorted(partitions) == [2, 5, 5]
    assert "reply_partition" in wire.request({"cpu": 1}, reply_partition=999)["detail"]


def test_a_share_lies_on_one_card(pool, wire):
    node = add_node(pool, gpu=2)
    assert [wire.request({"gpu": 0.6}, node=node)["type"] for _ in range(2)] == ["granted"] * 2
    waiting = wire.request({"gpu": 0.8}, node=node)
    assert (waiting["type"], waiting["reason"]) == ("queued", "fragmented")


def test_eighty_requests_of_0_18_fit_on_sixteen_cards(pool, wire):
    node = add_node(pool, gpu=16)
    answers = [wire.request({"gpu": 0.18}, node=node, wait_s=0)["type"] for _ in range(81)]
    assert answers == ["granted"] * 80 + ["rejected"]


def test_card_memory_is_counted_exactly(pool, wire):
    node = add_node(pool, gpu=1, card_memory=46_068 * MIB)

    def row():
        return next(row for row in pool.json("nodes") if row["node"] == node)

    answers = [wire.request({}, node=node, gpu_memory="2000m", wait_s=0) for _ in range(24)]
    grants = [answer for answer in answers if answer["type"] == "granted"]
    assert len(grants) == 23
    wait_for(lambda: ResourceProfile.from_wire(row()["allocated"]).gpu > 0.99, "the table")
    random.Random(1).shuffle(grants)
    for grant in grants:
        wire.release(grant)
    wait_for(lambda: (seen := row())["free"] == seen["total"], "every unit to be free")
    assert wire.request({}, node=node, gpu_memory="46068m", wait_s=0)["type"] == "granted"


def test_a_silent_node_gets_no_grants_and_its_holders_are_told(pool, wire):
    node = add_node(pool, gpu=2)
    grant = wire.request({"gpu": 1}, node=node)
    pool.nodes[node].stop(leaving=True)
    wire.wait_answer(grant["request_id"], "notice", reason="node_silent")
    waiting = wire.request({"gpu": 1}, node=node)
    assert (waiting["type"], waiting["reason"]) == ("queued", "unhealthy")
    pool.nodes[node].start(incarnation="second")
    wire.wait_answer(grant["request_id"], "notice", reason="node_back")
    wire.wait_answer(waiting["request_id"], "granted")
    assert renew(wire, grant)["type"] == "renewed"
