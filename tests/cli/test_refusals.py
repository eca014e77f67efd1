"""Bad usage, and pools that are not there."""

import pytest

from slotbus.local_kafka import free_port


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("request --memory 32", "needs a unit"),
        ("request --resource managed=32", "needs a unit"),
        ("request --gpu 1.5", "neither whole cards nor a share"),
        ("request --cpu many", "'many' is not a number"),
        ("request --resource fpga", "is not NAME=AMOUNT"),
        ("request --gpu 1 --resource gpu=2", "gpu is given twice"),
        ("request --gpu 1 --default-slot", "cannot go with amounts"),
        ("request --gpu 1 --wait soon", "is not a time"),
        ("request --gpu 1 --constraint rack=", "needs a value"),
        ("allocator --history 100", "needs a unit"),
        ("renew job", "give the token"),
        ("release job 1 --token 2", "two different tokens"),
        ("pool polcy=spread", "did you mean 'policy'"),
        ("quota set vision --gpu 1 --no-limit", "cannot go with"),
    ],
)
def test_bad_usage_exits_2_and_names_the_cause(slotbus, pool, words, cause):
    assert cause in slotbus(pool, *words.split(), status=2).err


@pytest.mark.parametrize("words", ["request --gpu 1", "nodes", "drain n1", "quota list"])
def test_with_no_kafka_a_verb_names_the_address(slotbus, pool, words):
    address = f"127.0.0.1:{free_port()}"
    err = slotbus(pool, *words.split(), "--kafka", address, status=1).err
    assert address in err and "slotbus up" in err


def test_with_no_allocator_a_request_says_so_and_is_withdrawn(slotbus, pool):
    pool.create_topics()
    err = slotbus(pool, "request", "--gpu", 1, status=1).err
    assert pool.kafka in err and "slotbus allocator" in err
    assert pool.wire.records("requests")[-1]["type"] == "release"
    assert slotbus(pool, "nodes", "--json").json == []
