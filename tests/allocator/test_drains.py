"""`uncordon` takes a drain back."""

import pytest

from tests.queueing.virtual import VirtualPool, gpu_nodes


@pytest.mark.parametrize("fails_over", [False, True])
def test_the_leases_of_an_uncordoned_node_outlive_the_drains_deadline(fails_over):
    pool = VirtualPool(gpu_nodes(1))
    pool.request("job", 1)
    pool.command("drain", node="n0", grace_s=1800)
    if fails_over:
        pool.fail_over()

    pool.command("uncordon", node="n0")

    assert pool.answers["job"][-1]["reason"] == "reprieved"
    pool.advance(3600)
    assert pool.holds("job") and not pool.warned()


@pytest.mark.parametrize("revoke_s", [100, 300])
@pytest.mark.parametrize("order", [1, -1])
def test_a_revocation_outlasts_a_drain_that_is_taken_back(revoke_s, order):
    pool = VirtualPool(gpu_nodes(1))
    pool.request("job", 1)
    commands = [("drain", {"node": "n0", "grace_s": 200})]
    commands.append(("revoke", {"target": "job", "grace_s": revoke_s}))
    for kind, fields in commands[::order]:
        pool.command(kind, **fields)
    pool.fail_over()
    pool.command("uncordon", node="n0")

    pool.advance(revoke_s - 1)
    assert pool.holds("job")
    pool.advance(1)
    assert pool.answers["job"][-1]["reason"] == "revoked"


def test_a_gang_must_still_leave_while_another_of_its_nodes_is_drained():
    pool = VirtualPool(gpu_nodes(2))
    pool.request("gang", 8, count=2)
    for node in pool.rows:
        pool.command("drain", node=node, grace_s=60)

    pool.command("uncordon", node="n0")

    pool.advance(60)
    assert pool.answers["gang"][-1]["reason"] == "drained"
