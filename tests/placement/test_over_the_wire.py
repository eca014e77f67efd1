"""Gangs, roles, links and the pool's placement settings, through a real allocator."""

import pytest

from tests.placement.fleets import machine, plain
from tests.support import inventory


@pytest.fixture(scope="module")
def wire(module_pool):
    pairs = {0: 3, 3: 0, 1: 2, 2: 1}
    links = [
        {f"c{b}": "NV2" if pairs[a] == b else "SYS" for b in pairs if b != a} for a in range(4)
    ]
    nodes = {"linked": machine(*({"links": each} for each in links))}
    nodes["kept"] = plain(4, reserved={"ml": {"gpu": 3}})
    for name, rack in (("a1", "a"), ("b1", "b"), ("b2", "b"), ("c1", "c")):
        nodes[name] = inventory(name, gpu=2, attributes={"rack": rack})
    for name, described in nodes.items():
        module_pool.add_node(name, described, wait=False)
    module_pool.start_core()
    for name in nodes:
        module_pool.wait_grantable(name)
    return module_pool.wire


def granted_nodes(wire, profile, **fields):
    """Where it is granted, or None. The lease is given back."""
    answer = wire.request(profile, wait_s=0, **fields)
    if answer["type"] == "rejected":
        return None
    wire.release(answer)
    return sorted(slot["node"] for slot in answer["slots"])


def test_a_gang_is_granted_whole_or_not_at_all(wire):
    racked = {"constraints": ["rack"]}

    assert granted_nodes(wire, {"gpu": 2}, count=5, **racked) is None
    assert granted_nodes(wire, {"gpu": 2}, count=4, **racked) == ["a1", "b1", "b2", "c1"]


def test_a_gang_is_packed_into_one_rack(wire):
    assert granted_nodes(wire, {"gpu": 1}, count=4, pack_by="rack") == ["b1", "b1", "b2", "b2"]
    assert granted_nodes(wire, {"gpu": 1}, count=5, pack_by="rack") is None
    assert granted_nodes(wire, {"gpu": 1}, count=2, pack_by="rack", spread_by="node") == [
        "b1",
        "b2",
    ]


def test_a_gang_is_spread_over_racks(wire):
    nodes = granted_nodes(wire, {"gpu": 1}, count=3, spread_by="rack")

    assert [node[0] for node in nodes] == ["a", "b", "c"]
    assert granted_nodes(wire, {"gpu": 1}, count=4, spread_by="rack") is None


def test_only_its_role_gets_what_is_reserved(wire):
    assert granted_nodes(wire, {"gpu": 1}, node="kept") == ["kept"]
    assert granted_nodes(wire, {"gpu": 2}, node="kept") is None
    assert granted_nodes(wire, {"gpu": 2}, node="kept", role="web") is None
    assert granted_nodes(wire, {"gpu": 4}, node="kept", role="ml") == ["kept"]


def test_cards_are_granted_in_linked_pairs(wire):
    grants = [wire.request({"gpu": 2}, node="linked") for _ in range(2)]

    cards = [[device["index"] for device in grant["slots"][0]["devices"]] for grant in grants]
    for grant in grants:
        wire.release(grant)
    assert sorted(cards) == [[0, 3], [1, 2]]


def test_the_filter_is_a_setting_of_the_pool(wire):
    wire.command("configure", settings={"filter_gpu_resources": True})
    assert granted_nodes(wire, {"cpu": 1}) is None
    assert granted_nodes(wire, {"cpu": 1}, gpu_resources=True)

    wire.command("configure", settings={"filter_gpu_resources": False})
    assert granted_nodes(wire, {"cpu": 1})
