"""Who is preempted, and who gets the room."""

import itertools
import random

import pytest

from tests.queueing.virtual import VirtualPool, gpu_nodes


@pytest.mark.parametrize("asked", [{"gpu": 8}, {"gpu": 2, "count": 5}, {"gpu": 3}])
def test_nobody_is_evicted_in_vain(asked):
    pool = VirtualPool(gpu_nodes(4))
    for node in pool.rows:
        pool.request(f"protected-{node}", 6, node=node)
        pool.fill(f"spot-{node}", 2, node=node, preemptible=True)
    pool.request("large", priority=9, **asked)
    pool.advance(600)
    assert len(pool.state.leases) == 12 and not pool.warned()


@pytest.mark.parametrize(
    "asked",
    [{"priority": 0}, {"priority": -1}, {"wait_s": 0}, {"wait_s": 30}, {"tenant": "t"}],
)
def test_these_evict_nobody(asked):
    pool = VirtualPool(gpu_nodes(1))
    pool.command("quota", tenant="t", limit={"gpu": 1}, borrow=True)
    pool.request("spot", 8, preemptible=True)
    pool.request("r", 2, **{"priority": 1} | asked)
    pool.advance(5)
    assert not pool.warned()


def test_the_victim_has_notice_and_its_grace():
    pool = VirtualPool(gpu_nodes(1))
    pool.request("spot", 8, preemptible=True)
    assert "1 preemptible lease" in pool.dry_run(1, priority=1)["advice"][0]
    assert not pool.warned()
    pool.request("urgent", 1, priority=1)
    notice = pool.answers["spot"][-1]
    assert (notice["reason"], notice["grace_s"]) == ("preempting", 30)
    pool.advance(29)
    assert pool.holds("spot")
    pool.advance(1)
    assert pool.answers["spot"][-1]["reason"] == "preempted" and pool.holds("urgent")


@pytest.mark.parametrize("seed", range(40))
def test_the_victims_are_as_few_as_any_that_would_do(seed):
    chance = random.Random(seed)
    pool = VirtualPool(gpu_nodes(3))
    for n in range(12):
        profile = {"gpu": chance.choice([0, 1, 1, 2, 3, 4]), "cpu": chance.randint(1, 7)}
        pool.request(f"r{n}", profile=profile, preemptible=chance.random() < 0.8, wait_s=0)
    gpu, cpu, count = chance.randint(3, 8), chance.randint(4, 14), chance.choice([1, 1, 2])
    leases = list(pool.state.leases.values())

    def fits_without(victims):
        slots = 0
        for node in pool.rows:
            kept = [
                x.slots[0].profile for x in leases if x not in victims and x.slots[0].node == node
            ]
            slots += min(
                (8 - sum(p.gpu for p in kept)) // gpu, (16 - sum(p.cpu for p in kept)) // cpu
            )
        return slots >= count

    spot = [lease for lease in leases if lease.terms.preemptible]
    sets = (s for size in range(len(spot) + 1) for s in itertools.combinations(spot, size))
    fewest = next(filter(fits_without, sets), None)
    pool.request("urgent", profile={"gpu": gpu, "cpu": cpu}, count=count, priority=1)
    assert len(pool.warned()) == len(fewest or ())
    pool.advance(30)
    assert pool.holds("urgent") == (fewest is not None)


def test_of_equals_the_lowest_priority_and_then_the_youngest_goes():
    pool = VirtualPool(gpu_nodes(1, gpu=3))
    for name, priority in (("old", 0), ("young", 0), ("higher", 1)):
        pool.request(name, 1, priority=priority, preemptible=True)
    pool.request("urgent", 1, priority=2)
    assert pool.warned() == ["young"]


@pytest.mark.parametrize("fails_over", [False, True])
def test_the_room_is_kept_while_victims_leave_one_by_one(fails_over):
    pool = VirtualPool(gpu_nodes(2, gpu=2))
    victims = pool.fill("spot", 4, preemptible=True)
    pool.request("gang", 2, count=2, priority=1)
    pool.request("thief", 1, priority=9, wait_s=20)
    for victim in victims:
        assert not pool.holds("thief")
        pool.release(victim, settle=False)
        pool.fail_over() if fails_over else pool.settle()
    assert pool.holds("gang")


def test_the_room_is_kept_until_the_victims_processes_are_gone():
    pool = VirtualPool(gpu_nodes(1, gpu=2))
    pool.request("attached", 1, preemptible=True)
    pool.run_process("attached", "starting")
    pool.run_process("attached", "running")
    pool.request("urgent", 2, priority=1)
    pool.advance(60)
    pool.fail_over()
    assert pool.state.vacating and not pool.holds("urgent")
    assert pool.request("thief", 1, priority=9)["reason"] == "reserved"
    pool.run_process("attached", "exited")
    assert pool.holds("urgent")


def test_each_request_gets_its_own_victims_and_no_more_than_its_quota_allows():
    pool = VirtualPool(gpu_nodes(2, gpu=4))
    pool.command("quota", tenant="t", limit={"gpu": 5})
    pool.fill("spot", 4, 2, preemptible=True)
    pool.fill("urgent", 8, priority=1, tenant="t")
    assert len(pool.warned()) == 3
    pool.fail_over()
    assert len(pool.warned()) == 3
    pool.advance(100)
    assert pool.gpus_of("t") == 5 and pool.gpus_of(None) == 2


def test_a_lease_that_is_leaving_anyway_spares_another():
    pool = VirtualPool(gpu_nodes(2, gpu=1))
    pool.fill("spot", 2, preemptible=True)
    pool.request("fickle", 1, priority=1)
    pool.release("fickle")
    pool.request("urgent", 1, priority=1)
    assert len(pool.warned()) == 1
    pool.advance(30)
    assert pool.holds("urgent")


def test_other_victims_are_found_when_the_node_is_lost():
    pool = VirtualPool(gpu_nodes(2, gpu=1))
    pool.fill("spot", 2, preemptible=True)
    pool.request("urgent", 1, priority=1)
    pool.report(pool.node_of(pool.warned()[0]), state="silent")
    pool.advance(31)
    assert pool.holds("urgent")


def test_preemption_happens_once_it_can_help():
    pool = VirtualPool(gpu_nodes(1))
    pool.request("protected", 6)
    pool.request("spot", 2, preemptible=True)
    pool.request("large", 8, priority=1)
    pool.release("protected")
    pool.advance(1)
    assert pool.warned() == ["spot"]


def test_only_what_was_borrowed_is_reclaimed():
    pool = VirtualPool(gpu_nodes(1))
    pool.command("quota", tenant="b", limit={"gpu": 5}, borrow=True)
    pool.command("quota", tenant="w", limit={"gpu": 8})
    pool.fill("b", 10, tenant="b", preemptible=True, priority=5)
    pool.request("too-much", 4, tenant="w", wait_s=40)
    assert not pool.warned()
    pool.fill("w", 5, tenant="w")
    assert len(pool.warned()) == 3
    pool.advance(100)
    assert (pool.gpus_of("b"), pool.gpus_of("w")) == (5, 3)


def test_room_that_nobody_was_preempted_for_goes_to_the_highest_priority():
    pool = VirtualPool(gpu_nodes(1))
    pool.request("victim", 8, preemptible=True, priority=-1)
    pool.request("preemptor", 1)
    pool.request("low", 7)
    pool.advance(2)
    pool.request("high", 7, priority=9)

    pool.advance(40)

    assert sorted(pool.state.leases) == ["high", "preemptor"]
