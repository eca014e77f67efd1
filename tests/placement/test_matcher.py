"""What one node grants, and what it says when it does not."""

import random

import pytest

from slotbus.messages.limits import MAX_SLOTS_PER_NODE
from slotbus.resources import UNIT, ResourceProfile
from tests.placement.fleets import GIB, Fleet, indexes, machine, plain

MIB = 1024**2
BIG = {"memory": 80 * GIB}


def one(node, **settings):
    return Fleet({"n": node}, **settings)


def test_a_share_lies_on_one_card():
    fleet = one(plain(2))
    assert [indexes(fleet.take({"gpu": 0.6})) for _ in range(2)] == [[0], [1]]

    assert fleet.take({"gpu": 0.8}) is None
    miss = fleet.fit("n", {"gpu": 0.8})
    assert (miss.cause, miss.detail) == ("fragmented", "needs gpu 0.8, has 0.4 on one card free")


def test_eighty_shares_fill_sixteen_cards():
    fleet = Fleet({"a": plain(8), "b": plain(8)})

    granted = [fleet.take({"gpu": 0.18}) is not None for _ in range(81)]

    assert granted == [True] * 80 + [False]


def test_memory_is_counted_exactly_through_any_order_of_releases():
    fleet = one(machine({"memory": 46_068 * MIB}))
    leases = [fleet.take({}, gpu_memory="2000m") for _ in range(24)]
    assert leases.pop() is None
    assert {lease.slots[0].devices[0].memory for lease in leases} == {2000 * MIB}

    random.Random(0).shuffle(leases)
    for lease in leases:
        fleet.release(lease)

    node = fleet.state.fleet.nodes["n"]
    assert (node.used, node.device_use, node.slot_count) == ({}, {}, 0)


def test_thirds_of_a_cards_memory_fill_it():
    fleet = one(machine({"memory": 3 * GIB}))

    assert all(fleet.take({}, gpu_memory="1g") for _ in range(3))
    assert fleet.take({}, gpu_memory=1) is None


@pytest.mark.parametrize(
    ("gpu", "memory", "share", "booked"),
    [(0.5, "8g", UNIT // 2, 40 * GIB), (0.1, "40g", UNIT // 2, 40 * GIB), (1, "8g", UNIT, 0)],
)
def test_a_share_with_memory_books_the_larger(gpu, memory, share, booked):
    [slot] = one(machine(BIG)).take({"gpu": gpu}, gpu_memory=memory).slots

    assert (slot.devices[0].share, slot.devices[0].memory) == (share, booked)
    assert slot.profile.units == {"gpu": share}


def test_unknown_memory_serves_shares_but_no_request_for_memory():
    fleet = one(plain(1))

    assert fleet.fit("n", {}, gpu_memory="1m").cause == "too_small"
    assert fleet.take({"gpu": 0.5})


def test_slices_and_the_plain_card_are_granted_but_no_parent():
    piece = {"kind": "mig", "attributes": {"gpu.mig": "1g.5gb"}}
    parent = {"state": "unavailable"}
    fleet = one(machine(parent, piece, piece, parent, {}))

    assert fleet.fit("n", {"gpu": 2}).cause == "too_small"
    slices = fleet.take({"gpu": 2}, constraints=["gpu.mig=1g.5gb"])
    assert indexes(slices) == [1, 2]
    fleet.release(slices)
    assert [indexes(fleet.take({"gpu": 1})) for _ in range(3)] == [[4], [1], [2]]
    assert fleet.take({"gpu": 0.1}) is None


def test_outsiders_keep_whole_cards_and_large_shares_away():
    fleet = one(machine(BIG | {"outside_memory": 40 * GIB}, BIG | {"outside_memory": 22 * MIB}))
    assert indexes(fleet.take({"gpu": 1})) == [1]

    for miss in (fleet.fit("n", {"gpu": 1}), fleet.fit("n", {}, gpu_memory="60g")):
        assert miss.cause == "unhealthy"
        assert "c0 is used outside any lease" in miss.detail
    assert fleet.take({"gpu": 0.51}) is None
    assert indexes(fleet.take({}, gpu_memory="40g")) == [0]


OPENCL = {
    "resource": "gcompute_units",
    "capacity": {"gcompute_units": 8, "gmemory": "4g"},
    "draws": {"cpu": 4},
}


def test_an_opencl_device_is_sold_by_amounts_and_draws_cpu():
    fleet = one(machine(OPENCL, OPENCL, cpu=8, total={"gcompute_units": 16, "gmemory": "8g"}))

    [slot] = fleet.take({"gcompute_units": 6, "gmemory": "1g", "cpu": 1}).slots
    assert slot.profile.cpu == 4
    assert slot.devices[0].share == UNIT * 3 // 4
    assert slot.devices[0].amounts == ResourceProfile(
        extended={"gcompute_units": 6, "gmemory": "1g"}
    )
    assert indexes(fleet.take({"gmemory": "3g"})) == [0]
    assert indexes(fleet.take({"gcompute_units": 6})) == [1]
    assert fleet.fit("n", {"gcompute_units": 3}).cause == "fragmented"
    assert fleet.fit("n", {"gcompute_units": 9}).cause == "too_small"
    assert fleet.take({"cpu": 1})
    assert fleet.fit("n", {"gcompute_units": 1})[:2] == ("busy", "cpu")


def test_a_gpu_that_is_sold_by_amounts_is_not_taken_twice_for_gpu_memory():
    fleet = one(machine({"capacity": {"gpu": 1}, "memory": GIB}, total={"gpu": 1}))

    assert fleet.take({"gpu": 0.75}, gpu_memory="1m") is None
    assert indexes(fleet.take({"gpu": 0.75})) == [0]


def test_any_resource_with_cards_is_granted_card_by_card():
    fleet = one(machine({}, {"resource": "fpga"}, {"resource": "fpga"}, total={"fpga": 2}))

    [slot] = fleet.take({"gpu": 1, "fpga": 1}).slots

    assert [(device.id, device.resource) for device in slot.devices] == [
        ("c0", "gpu"),
        ("c1", "fpga"),
    ]
    assert fleet.take({"fpga": 2}) is None


def test_ports_are_named_and_a_role_takes_its_own_first():
    pools = [
        {"resource": "ports", "ranges": [[8000, 8001]]},
        {"resource": "ports", "role": "web", "ranges": [[80, 80]]},
    ]
    fleet = one(plain(0, total={"ports": 3}, reserved={"web": {"ports": 1}}, pools=pools))

    assert fleet.fit("n", {"ports": 3}).cause == "reserved"
    assert fleet.take({"ports": 2}, role="web").slots[0].items == (("ports", (80, 8000)),)
    assert fleet.take({"ports": 1}).slots[0].items == (("ports", (8001,)),)
    assert fleet.take({"ports": 1}) is None


def test_a_lease_names_a_limited_number_of_items():
    pools = [{"resource": "ports", "ranges": [[1, 60_000]]}]
    fleet = one(plain(0, total={"ports": 60_000}, pools=pools))

    assert fleet.take({"ports": 5000}, count=2) is None
    assert "the limit is 8,192" in fleet.fit("n", {"ports": 5000}, count=2).detail
    assert fleet.take({"ports": 5000})


def test_a_node_holds_a_limited_number_of_slots():
    fleet = one(plain(0))

    assert all(fleet.take({}, count=MAX_SLOTS_PER_NODE // 2) for _ in range(2))
    assert fleet.take({}) is None
    assert "2,000 slots" in fleet.fit("n", {}).detail


def test_unknown_gets_the_default_slot():
    fleet = one(plain(2, default_slot={"cpu": 32, "gpu": 1}))

    lease = fleet.take("UNKNOWN", count=2)

    assert indexes(lease) == [0, 1]
    assert lease.slots[0].profile == ResourceProfile(cpu=32, extended={"gpu": 1})


@pytest.mark.parametrize(
    ("constraint", "cards"),
    [
        ("gpu.model=A10", [1]),
        ("gpu.model=Tesla", [0]),
        ("gpu.model!=T4", [1]),
        ("gpu.memory>=20g", [1]),
        ("gpu.id=c1", [1]),
        ("gpu.capability>=8.0", [1]),
        ("cuda>=12.9", [0]),
        ("cuda>12.10", None),
        ("rack=r1|r2", [0]),
        ("!rack", None),
        ("ssd", None),
    ],
)
def test_constraints_filter_cards_or_else_the_node(constraint, cards):
    t4 = {"model": "T4", "memory": 16 * GIB, "attributes": {"gpu.model": "Tesla"}}
    a10 = {"model": "A10", "memory": 24 * GIB, "attributes": {"gpu.capability": "8.6"}}
    fleet = one(machine(t4, a10, attributes={"rack": "r2", "cuda": "12.10"}))

    lease = fleet.take({"gpu": 1}, constraints=[constraint])

    assert (lease and indexes(lease)) == cards


def test_each_cause_is_told_apart():
    node = machine({}, {}, {}, {"state": "lost"}, cpu=8, reserved={"ml": {"cpu": 2}})
    fleet = one(node, filter_gpu_resources=True)
    fleet.take({"gpu": 1, "cpu": 4})

    def cause(profile, **fields):
        return fleet.fit("n", profile, **fields)[:2]

    assert cause({"gpu": 1}, constraints=["rack=r9"]) == ("constraint", "rack=r9")
    assert cause({"cpu": 1}) == ("filtered", "gpu")
    assert cause({"gpu": 1, "cpu": 9}) == ("too_small", "cpu")
    assert cause({"gpu": 1, "cpu": 5}) == ("busy", "cpu")
    assert cause({"gpu": 1, "cpu": 3}) == ("reserved", "cpu")
    assert cause({"gpu": 3}) == ("unhealthy", "gpu")
    nearer, further, never = (fleet.fit("n", {"gpu": 1, "cpu": cpu}).short for cpu in (5, 8, 9))
    assert nearer < further < 1 < never


def linked(count, link):
    """`link(a, b)` is the link between two cards."""
    return machine(
        *({"links": {f"c{b}": link(a, b) for b in range(count) if b != a}} for a in range(count))
    )


def test_nvlink_comes_before_a_pcie_switch_and_that_before_a_host_bridge():
    pairs = {(2, 5): "NV2", (1, 4): "PIX", (0, 6): "PHB"}
    fleet = one(linked(8, lambda a, b: pairs.get((min(a, b), max(a, b)), "SYS")))

    assert [indexes(fleet.take({"gpu": 2})) for _ in range(3)] == [[2, 5], [1, 4], [0, 6]]


def test_numa_decides_where_there_are_no_links():
    fleet = one(machine(*({"numa": index % 2} for index in range(6))))

    assert indexes(fleet.take({"gpu": 3})) == [0, 2, 4]


def test_one_card_is_taken_from_outside_a_linked_pair():
    fleet = one(linked(3, lambda a, b: "NV4" if a + b == 1 else "SYS"))

    assert indexes(fleet.take({"gpu": 1})) == [2]


def test_a_large_node_still_gets_linked_cards():
    fleet = one(linked(72, lambda a, b: "NV18" if a % 4 == b % 4 else "SYS"))

    assert len({index % 4 for index in indexes(fleet.take({"gpu": 16}))}) == 1
