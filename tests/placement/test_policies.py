"""Which of the places that fit is chosen."""

import math
import os
import random

import numpy as np
import pytest

from slotbus.core.budget import Budget, SearchTask
from slotbus.core.faults import Faults
from slotbus.core.placement import policies
from slotbus.core.placement.policies import policy_names, register_policy
from slotbus.core.placement.policy import Policy
from slotbus.core.placement.waste_model import StrandedCapacity
from slotbus.core.queueing.context import SchedulingContext
from slotbus.core.state.changes import NodeChange
from slotbus.resources import UNIT
from tests.placement.fleets import Fleet, indexes, machine, nodes_of, plain, shape
from tests.support import run_slotbus


def teach(fleet, profile, times=64, **fields):
    for _ in range(times):
        fleet.release(fleet.take(profile, **fields))


@pytest.mark.parametrize(
    ("policy", "node"), [("first-fit", "four"), ("best-fit", "two"), ("spread", "eight")]
)
def test_the_plain_policies_follow_the_pools_setting(policy, node):
    fleet = Fleet({"four": plain(4), "two": plain(2), "eight": plain(8)})
    teach(fleet, {"gpu": 1}, times=2)

    fleet.configure(policy=policy)

    assert nodes_of(fleet.take({"gpu": 1})) == [node]


@pytest.mark.parametrize("policy", policy_names())
@pytest.mark.parametrize("gang", [{}, {"count": 2}, {"count": 2, "pack_by": "node"}])
def test_work_without_gpus_prefers_machines_without_them(policy, gang):
    fleet = Fleet({"a": plain(1, cpu=8), "b": plain(0, cpu=16), "c": plain(8)}, policy=policy)

    assert set(nodes_of(fleet.take({"cpu": 4}, **gang))) == {"b"}
    assert nodes_of(fleet.take({"cpu": 20})) == ["c"]


def test_the_filter_keeps_other_work_off_gpu_machines_unless_it_asks():
    fleet = Fleet({"gpus": plain(1)}, filter_gpu_resources=True)

    assert fleet.take({"cpu": 1}) is None
    assert fleet.take({"cpu": 1}, gpu_resources=True)
    fleet.configure(filter_gpu_resources=False)
    assert fleet.take({"cpu": 1})


def test_a_role_uses_its_reservation_before_what_is_open_to_all():
    fleet = Fleet({"open": plain(1), "kept": plain(8, reserved={"ml": {"gpu": 8}})})

    assert nodes_of(fleet.take({"gpu": 1}, role="ml")) == ["kept"]


def test_least_waste_leaves_holes_that_the_mix_can_fill():
    fleet = Fleet({"n": plain(2)})
    fleet.take({"gpu": 0.6}, constraints=["gpu.index=0"])
    fleet.take({"gpu": 0.3}, constraints=["gpu.index=1"])
    for _ in range(256):
        fleet.release(fleet.take({"gpu": 0.4}))

    assert indexes(fleet.take({"gpu": 0.3})) == [1]  # the tightest card would be left with 0.1


def test_least_waste_does_not_strand_gpus_without_cpu():
    fleet = Fleet({"lean": plain(2, cpu=16), "rich": plain(2, cpu=64)})
    teach(fleet, {"gpu": 1, "cpu": 8})

    assert nodes_of(fleet.take({"cpu": 14})) == ["rich"]


def test_least_waste_keeps_the_model_that_others_insist_on():
    fleet = Fleet({"wanted": machine({"model": "A"}), "other": machine({"model": "B"})})
    teach(fleet, {"gpu": 1}, constraints=["gpu.model=A"])

    assert nodes_of(fleet.take({"gpu": 1})) == ["other"]


def test_least_waste_keeps_the_only_machine_that_holds_the_largest_requests():
    fleet = Fleet({"large": plain(16, cpu=256)} | {f"n{n}": plain(16, cpu=128) for n in range(4)})
    teach(fleet, {"gpu": 16, "cpu": 250}, times=4)

    assert all(fleet.take({"gpu": 1, "cpu": 8}) for _ in range(64))
    assert fleet.take({"gpu": 16, "cpu": 250})


def test_fgd_avoids_the_fragment_that_best_fit_leaves():
    def card_chosen(policy):
        fleet = Fleet({"n": plain(2)}, policy=policy)
        fleet.take({"gpu": 0.5})
        teach(fleet, {"gpu": 0.5})
        return indexes(fleet.take({"gpu": 0.4}))

    assert (card_chosen("best-fit"), card_chosen("first-fit")) == ([0], [0])
    assert card_chosen("fgd") == [1]


def test_stranded_capacity_is_the_mean_shortfall_beyond_what_is_ignored():
    chance = random.Random(0)
    appetites = [(chance.choice([0, 2, chance.uniform(1, 20)]), 0.05) for _ in range(20)]
    stranded = StrandedCapacity(appetites, ignored=0.1, weight=0.5)

    for cpu in range(50):
        shortfall = sum(part * max(0, 1 - cpu / 2 / need) for need, part in appetites if need)
        assert stranded.of(2 * UNIT, cpu * UNIT) == pytest.approx(max(0, shortfall - 0.1))


@pytest.mark.parametrize("policy", policy_names())
@pytest.mark.parametrize("gang", [{}, {"count": 2}, {"count": 2, "pack_by": "node"}])
def test_a_search_among_some_nodes_changes_only_that_answer(policy, gang):
    fleet = Fleet({name: plain(2) for name in "abc"}, policy=policy)
    context = SchedulingContext(fleet.state, Budget(), Faults())
    for node in fleet.state.fleet.nodes.values():
        context.nodes.update(node, NodeChange.RESHAPED)

    def first_node(among):
        mask = None if among is None else context.nodes.mask_of(among)
        search = SearchTask(context.placer.place(shape({"gpu": 1}, **gang), mask))
        assert search.advance(context.budget)
        return search.result and search.result[0].node

    assert [first_node(among) for among in ("bc", "", "c", None)] == ["b", None, "c", "a"]
    assert not fleet.state.fleet.nodes["a"].used


def test_the_one_place_that_fits_is_found_behind_many_that_only_seem_to():
    nodes = {f"n{n}": plain(1, cpu=n + 1) for n in range(200)}
    fleet = Fleet({"licensed": plain(8, total={"licence": 1})} | nodes)

    assert nodes_of(fleet.take({"gpu": 1, "licence": 1})) == ["licensed"]


def test_an_attribute_that_appears_later_is_seen():
    fleet = Fleet({"a": plain(1)})
    assert fleet.take({"gpu": 1}, constraints=["ssd"]) is None

    fleet.report("b", plain(1, attributes={"ssd": "yes"}))

    assert nodes_of(fleet.take({"gpu": 1}, constraints=["ssd"])) == ["b"]


def test_spreading_hands_a_value_over_when_a_node_has_several():
    both = machine({"model": "A"}, {"model": "B"}, cpu=4)
    fleet = Fleet({"both": both, "only": machine({"model": "A"})}, policy="first-fit")

    lease = fleet.take({"gpu": 1, "cpu": 4}, count=2, spread_by="gpu.model")

    assert sorted(zip(nodes_of(lease), indexes(lease), strict=True)) == [("both", 1), ("only", 0)]


class Failing(Policy):
    def cost(self, vacancy, ask):
        raise ZeroDivisionError


def test_a_registered_policy_that_fails_gives_way_to_best_fit(monkeypatch):
    monkeypatch.setattr(policies, "_registered", {})
    register_policy("failing", Failing)
    fleet = Fleet({"four": plain(4), "two": plain(2)})
    fleet.configure(policy="failing")

    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert nodes_of(fleet.take({"gpu": 1})) == ["two"]
    with pytest.raises(ValueError, match="already"):
        register_policy("fgd", Failing)


@pytest.mark.parametrize(
    "loosely",
    [
        {"work_per_score": 7.5},
        {"most_scored": math.inf},
        {"learn": lambda self, lesson: None},
        {"learn": lambda self, lesson: np.True_},
    ],
)
def test_a_plug_in_need_not_keep_to_the_annotated_types(monkeypatch, recwarn, loosely):
    """Compiled code would refuse these values."""
    monkeypatch.setattr(policies, "_registered", {})
    most_free = {"cost": lambda self, vacancy, ask: (-vacancy.gpu, 0)}
    register_policy("loose", type("Loose", (Policy,), most_free | loosely))
    fleet = Fleet({"two": plain(2), "four": plain(4)})
    fleet.configure(policy="loose")
    assert nodes_of(fleet.take({"gpu": 1})) == ["four"]
    assert not recwarn


def test_an_installed_package_adds_a_policy(tmp_path):
    (tmp_path / "most_memory.py").write_text(
        "from slotbus.core.placement.policy import Policy, tightest_room\n"
        "class MostMemory(Policy):\n"
        "    def cost(self, vacancy, ask):\n"
        "        return -vacancy.memory, tightest_room(vacancy, ask)\n"
    )
    (info := tmp_path / "most_memory-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: most-memory\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[slotbus.policies]\nmost-memory = most_memory:MostMemory"
    )
    (tmp_path / "n.csv").write_text("sn,cpu_milli,memory_mib,gpu\na,1,1,1\nb,1,9,1\nc,1,2,1\n")
    (tmp_path / "r.csv").write_text("name,cpu_milli,memory_mib,num_gpu\njob,1,1,1\n")

    arguments = "simulate --nodes n.csv --requests r.csv --placements o.csv --policy most-memory"
    run_slotbus(*arguments.split(), cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})

    assert (tmp_path / "o.csv").read_text().splitlines()[1] == "job,b,0"
