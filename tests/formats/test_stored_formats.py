"""What each earlier version stored opens whole in this one."""

import copy
import itertools
import typing
from pathlib import Path

import msgpack
import pytest
from pydantic import TypeAdapter

from slotbus.messages.job_decisions import JobDecision
from slotbus.messages.jobs import PROGRAM_PART, JobSpec
from slotbus.messages.schema import MESSAGES
from slotbus.messages.sealed_parts import Program
from tests.formats.jobs import ARGV, KEY
from tests.support import wait_for

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]*"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
each_version_with_jobs = pytest.mark.parametrize("folder", VERSIONS[1:], ids=lambda f: f.name)


def records(folder, topic):
    path = folder / f"{topic}.msgpack"
    return msgpack.unpackb(path.read_bytes()) if path.exists() else []


def messages(folder, topic):
    return [msgpack.unpackb(value) for _, _, value in records(folder, topic) if value]


def restore(pool, folder, *topics):
    pool.create_topics()
    for topic in topics:
        for (partition, key), run in itertools.groupby(records(folder, topic), lambda r: r[:2]):
            pool.wire.send_many([value for *_, value in run], topic, key=key, partition=partition)


def test_every_kind_of_message_is_recorded_and_reads():
    for topic, models in MESSAGES.items():
        found = [m for folder in VERSIONS for m in messages(folder, topic)]
        found = [m for m in found if m.get("request_id") != "invalid" or topic != "requests"]
        assert {message["type"] for message in found} == models.keys()
        for message in found:
            TypeAdapter(models[message["type"]]).validate_python(message)


def test_the_newest_recording_has_renames_reprieves_and_lapses():
    decisions = [d for batch in messages(VERSIONS[-1], "ledger") for d in batch["decisions"]]
    assert {"rename", "reprieve"} <= {decision["op"] for decision in decisions}
    assert any("lapse_s" in decision for decision in decisions)


def test_the_newest_recording_has_every_decision_about_jobs():
    stored = [*messages(VERSIONS[-1], "ledger"), *messages(VERSIONS[-1], "snapshots")]
    found = {decision["op"] for record in stored for decision in record.get("decisions", ())}
    kinds = (typing.get_type_hints(kind)["op"] for kind in typing.get_args(JobDecision))
    assert {op for kind in kinds for op in typing.get_args(kind)} - found == set()


@each_version_with_jobs
def test_a_stored_seal_opens_with_a_key_that_is_derived_today(folder):
    sent = next(each for each in messages(folder, "payloads") if each["part"] == PROGRAM_PART)
    assert KEY.unseal(sent["spec"], PROGRAM_PART, sent["sealed"], Program).argv == ARGV
    first = next(each for each in messages(folder, "requests") if each["type"] == "submit")
    assert first["secret"] == KEY.secret_for(JobSpec.decode(first["spec"]).id)


@each_version
@pytest.mark.parametrize("snapshots", [["snapshots"], []], ids=["snapshot", "ledger alone"])
def test_an_allocator_gives_the_answers_that_were_given(pool, folder, snapshots):
    restore(pool, folder, "ledger", "requests", "commands", *snapshots)
    pool.start("allocator")
    states = ("granted", "queued", "rejected", "ended")
    answers = [answer for answer in messages(folder, "matches") if answer["type"] in states]
    truth = {answer["request_id"]: answer for answer in sorted(answers, key=lambda a: a["seq"])}
    asked = [m for m in messages(folder, "requests") if m["type"] == "request"]
    repeats = [request for request in asked if request["request_id"] in truth]
    assert len({request["request_id"] for request in repeats}) == 8
    for request in repeats:
        then = truth[request["request_id"]]
        now = copy.deepcopy(pool.wire.ask(request | {"nonce": "again"}))
        for slot in now.get("slots", ()):  # these masks came later
            assert slot["env"].pop("HIP_VISIBLE_DEVICES") == slot["env"].pop("GPU_DEVICE_ORDINAL")
        assert {field: now[field] for field in then.keys() - {"nonce"}} == {
            field: value for field, value in then.items() if field != "nonce"
        }
    leases = {lease["request_id"]: lease for lease in pool.json("leases")}
    assert (leases["gang"]["state"], leases["ending"]["state"]) == ("attached", "ending")
    assert leases["share"]["notice"]["reason"] == "revoked"
    assert pool.wire.release(truth["whole"])["reason"] == "wrong_secret"
    assert pool.wire.command("quota", tenant="vision")["result"]["limit"] == {"gpu": 6}
    assert pool.wire.command("configure", settings={})["result"]["preemption_grace_s"] == 45
    if folder != VERSIONS[0]:
        assert_jobs_stand_as_they_did(pool, folder)


def assert_jobs_stand_as_they_did(pool, folder):
    answers = {answer.get("nonce"): answer for answer in messages(folder, "matches")}
    asked = messages(folder, "requests")
    inspections = [message for message in asked if message["type"] == "inspect"]
    states = [answers[message["nonce"]]["state"] for message in inspections]
    assert states == ["succeeded", "cancelled", "running", "blocked"]
    for message in inspections:
        then = answers[message["nonce"]]
        now = pool.wire.ask(message | {"nonce": f"again {message['job']}"})
        assert all(now[field] == then[field] for field in then.keys() - {"nonce", "seq"}), now
    submitted = next(message for message in asked if message["request_id"] == "blocked")
    assert pool.wire.ask(submitted | {"nonce": "again"})["id"] == inspections[-1]["job"]
    assert pool.wire.command("withdraw_key", account="bob")["result"] == {"generation": 2}


@each_version
def test_a_table_recovers_its_rows_from_the_changelog(pool, folder):
    restore(pool, folder, "table-changelog")
    pool.start("table").wait_ready()
    (row,) = wait_for(lambda: [r for r in pool.json("nodes") if r["node"] == "n1"], "the row")
    assert (row["node"], row["total"]["gpu"], row["leases"]) == ("n1", 8, 5)
    assert row["cordons"] == [{"device": "GPU-n1-7", "reason": "hot"}]
