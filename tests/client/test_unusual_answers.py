"""Answers that a small pool of today's release does not give, from an allocator played by hand."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from slotbus.cli.asking import describe_answer
from slotbus.client import Client
from tests.support import new_id, wait_for

GRANT = {"seq": 2, "token": 2, "slots": [{"node": "n1", "devices": [], "env": {}}]}


@pytest.fixture(scope="module")
def topics(module_pool):
    module_pool.create_topics()
    return module_pool


def answer(pool, asked, kind, **fields):
    """Answer the first message that has all the fields of `asked`. None means absent."""

    def find():
        bodies = pool.wire.records("requests")
        return next((b for b in bodies if all(b.get(k) == v for k, v in asked.items())), None)

    message = wait_for(find, f"a message with {asked}")
    reply = {"v": 1, "type": kind, "request_id": message["request_id"], "nonce": message["nonce"]}
    address = {"key": message["request_id"], "partition": message["reply_partition"]}
    pool.wire.send(reply | fields, "matches", **address)


def test_now_or_never_waits_for_the_end_of_a_long_search(topics):
    asked = {"request_id": new_id()}
    request = topics.start("request", "--detach", "--wait", 0, "--id", asked["request_id"])
    answer(topics, asked, "queued", seq=1, reason="searching", detail="")
    answer(topics, asked, "granted", **GRANT)
    assert request.wait() == 0
    assert json.loads(request.log())["type"] == "granted"


def test_an_unfinished_dry_run_is_not_called_a_refusal(topics):
    asked = {"request_id": new_id()}
    with Client(topics.kafka, topics.prefix) as client, ThreadPoolExecutor(1) as thread:
        explained = thread.submit(client.dry_run, **asked)
        answer(topics, asked, "explained", fits=False, reason="unfinished", detail="too large")
        (line,) = describe_answer(explained.result())
    assert line == "it is not known whether it would start now (unfinished): too large"


def test_an_allocator_that_knows_no_lapses_is_asked_without_one(topics):
    asked = {"request_id": new_id()}
    with Client(topics.kafka, topics.prefix) as client, ThreadPoolExecutor(1) as thread:
        granted = thread.submit(client.request, **asked)
        refusal = {"reason": "invalid", "detail": "unknown field 'lapse_s'"}
        answer(topics, asked | {"lapse_s": 12}, "error", **refusal)
        answer(topics, asked | {"lapse_s": None}, "granted", **GRANT)
        assert granted.result().token == 2
