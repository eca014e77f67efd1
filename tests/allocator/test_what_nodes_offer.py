"""Nodes that cannot start jobs or give only a count, and who may start a process in a lease."""

import pytest

from slotbus.messages import Inventory, SlotReport
from slotbus.messages.credentials import hash_secret
from tests.queueing.virtual import VirtualPool, gpu_nodes
from tests.support import inventory


@pytest.mark.parametrize(
    "refusal", [{"refusal": "the disk is full"}, {"problems": ["new jobs are refused: full"]}]
)
def test_a_node_that_cannot_start_jobs_gets_no_grants_until_it_can(refusal):
    pool = VirtualPool({"n": inventory(gpu=1, **refusal)})

    assert pool.dry_run(1)["nodes"] == {"refusing": 1}
    assert pool.request("job", 1)["reason"] == "unhealthy"
    pool.report("n", inventory=Inventory.model_validate(inventory(gpu=1)))
    assert pool.holds("job")


def test_a_count_of_gpus_with_no_devices_is_granted_as_distinct_cards():
    pool = VirtualPool({"n": {"total": {"gpu": 2}}})

    slots = [pool.request(name, 1)["slots"][0] for name in ("a", "b")]

    assert [slot["env"]["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["0", "1"]


@pytest.mark.parametrize(
    ("terms", "caller", "is_attached"),
    [
        ({"secret": "s3cret-s3cret-s3cret"}, {"uid": 1000}, False),
        ({"secret": "s3cret-s3cret-s3cret"}, {"uid": 1000, "gives": "a guess"}, False),
        ({"secret": "s3cret-s3cret-s3cret"}, {"uid": 1000, "gives": "s3cret-s3cret-s3cret"}, True),
        ({"secret": "s3cret-s3cret-s3cret"}, {"uid": 0}, True),
        ({"secret": "s3cret-s3cret-s3cret", "owner": "1000"}, {"uid": 1000}, True),
        ({}, {"uid": 1000}, True),
    ],
)
def test_a_lease_with_a_secret_and_no_owner_is_attached_only_with_it(terms, caller, is_attached):
    pool = VirtualPool(gpu_nodes(1))
    pool.request("job", 1, **terms)
    proof = hash_secret("job", caller["gives"]).hex() if "gives" in caller else None
    asking = SlotReport(request_id="job", state="starting", uid=caller["uid"], secret_hash=proof)

    pool.report("n0", slots=[asking])

    assert pool.state.leases["job"].is_attached == is_attached
