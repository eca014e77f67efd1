"""What each earlier version stored opens whole in this one."""

import itertools
from pathlib import Path

import msgpack
import pytest
from pydantic import TypeAdapter

from slotbus.messages.schema import MESSAGES
from tests.support import wait_for

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]*"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


def records(folder, topic):
    return msgpack.unpackb((folder / f"{topic}.msgpack").read_bytes())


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
        now = pool.wire.ask(request | {"nonce": "again"})
        assert {field: now[field] for field in then.keys() - {"nonce"}} == {
            field: value for field, value in then.items() if field != "nonce"
        }
    leases = {lease["request_id"]: lease for lease in pool.json("leases")}
    assert (leases["gang"]["state"], leases["ending"]["state"]) == ("attached", "ending")
    assert leases["share"]["notice"]["reason"] == "revoked"
    assert pool.wire.release(truth["whole"])["reason"] == "wrong_secret"
    assert pool.wire.command("quota", tenant="vision")["result"]["limit"] == {"gpu": 6}
    assert pool.wire.command("configure", settings={})["result"]["preemption_grace_s"] == 45


@each_version
def test_a_table_recovers_its_rows_from_the_changelog(pool, folder):
    restore(pool, folder, "table-changelog")
    pool.start("table").wait_ready()
    (row,) = wait_for(lambda: pool.json("nodes"), "the row")
    assert (row["node"], row["total"]["gpu"], row["leases"]) == ("n1", 8, 5)
    assert row["cordons"] == [{"device": "GPU-n1-7", "reason": "hot"}]
