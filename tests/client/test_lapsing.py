"""A waiting request goes when its sender does, and stays while its sender does."""

import asyncio
import json
import re
import signal

import pytest

from slotbus.client import AsyncClient
from tests.isolation.machine import machine_in
from tests.support import new_id, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def machine(live):
    with machine_in(live, "environment") as made:
        yield made


def waiting_id(process):
    return process.wait_log(re.compile(r"(\S+) is waiting"))[1]


def sendings(pool, request_id):
    bodies = pool.wire.records("requests")
    return [body["type"] for body in bodies if body["request_id"] == request_id]


def test_a_killed_run_and_sweep_leave_the_queue_to_the_next_in_line(live, machine, tmp_path):
    def start(tenant, *args):
        return live.start("run", "--gpu", 4, "--tenant", tenant, *args, env=machine.env)

    def queue():
        return {item["request_id"]: item["tenant"] for item in live.json("queue")}

    blocker = machine.request({"gpu": 4}, ttl_s=3600)
    (lines := tmp_path / "lines").write_text("echo 1\necho 2\necho 3\n")
    patient = start("patient", "--", "echo", "ran")
    doomed = [
        start("doomed", "--priority", 1, "--ttl", "1h", "--", "true"),
        start("doomed", "--priority", 1, "--ttl", "1h", "--each", lines),
    ]
    patient_id = waiting_id(patient)
    queued = wait_for(lambda: len(found := queue()) == 5 and found, "all five to wait")
    for process in doomed:
        process.kill()

    for request_id in queued.keys() - {patient_id}:
        live.wire.wait_answer(request_id, "rejected", reason="lapsed")
    assert queue() == {patient_id: "patient"}
    live.wire.release(blocker)
    assert patient.wait() == 0
    assert "ran\n" in patient.log()
    assert "renew" in sendings(live, patient_id)


def test_a_suspended_run_gives_up_its_grant_and_asks_again_when_it_resumes(live, machine):
    blocker = machine.request({"gpu": 4}, ttl_s=3600)
    options = ("--gpu", 4, "--ttl", "1h", "--lapse", 4)
    run = live.start("run", *options, "--", "echo", "ran", env=machine.env)
    first_id = waiting_id(run)
    run.pause()
    next_in_line = machine.request({"gpu": 4}, ttl_s=3600)
    live.wire.release(blocker)
    grant = live.wire.wait_answer(next_in_line["request_id"], "granted")
    assert live.wire.latest_answers()[first_id]["reason"] == "lapsed"

    run.resume()
    run.wait_log(re.compile(r"asking again\n.* is waiting"))
    live.wire.release(grant)
    assert run.wait() == 0
    assert "ran\n" in run.log()


def test_a_lapsed_id_of_the_callers_own_is_not_replaced(live, node):
    request_id = new_id()
    request = live.start("request", "--gpu", 3, "--node", node, "--id", request_id, "--lapse", 2)
    waiting_id(request)
    request.send_signal(signal.SIGSTOP)
    live.wire.wait_answer(request_id, "rejected", reason="lapsed")
    request.resume()
    assert request.wait() == 3
    assert '"lapsed"' in request.log()


def test_a_lease_that_request_waited_for_outlives_the_command(live, client, node):
    blocker = live.wire.request({"gpu": 2}, node=node)
    request = live.start("request", "--gpu", 1, "--node", node, "--lapse", 3)
    request_id = waiting_id(request)
    live.wire.release(blocker)
    assert request.wait() == 0
    later = live.wire.request({"gpu": 3}, node=node, lapse_s=3)
    live.wire.wait_answer(later["request_id"], "rejected", reason="lapsed")
    assert live.wire.latest_answers()[request_id]["type"] == "granted"


def test_a_request_that_is_meant_to_outlive_its_sender_does_not_ask_to_lapse(live, client, node):
    detached = live.cli("request", "--gpu", 3, "--node", node, "--detach", check=False)
    answers = [
        json.loads(detached.stdout),
        client.request(gpu=3, node=node, wait=False).to_wire(),
        client.request(gpu=3, node=node, wait_s=0.1, lapse_s=0).to_wire(),
    ]
    ids = {answer["request_id"] for answer in answers}
    sent = [body for body in live.wire.records("requests") if body["request_id"] in ids]
    assert [answer["type"] for answer in answers] == ["queued", "queued", "rejected"]
    assert [body.get("lapse_s") for body in sent] == [None] * len(sent)


async def test_the_more_requests_of_a_client_wait_the_less_often_they_are_sent(live, node):
    queued = asyncio.Queue()
    async with AsyncClient(live.kafka, live.prefix) as client:
        asking = (
            client.acquire(gpu=3, node=node, on_queued=queued.put_nowait) for _ in range(1500)
        )
        tasks = [asyncio.create_task(acquire) for acquire in asking]
        ids = {(await queued.get()).request_id for _ in tasks}
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    bodies = [body for body in live.wire.records("requests") if body["request_id"] in ids]
    lapses = [body["lapse_s"] for body in bodies if body["type"] == "request"]
    assert (min(lapses), round(max(lapses))) == (12, 15)
