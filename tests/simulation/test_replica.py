"""Rare orders of events that the simulation found, played out on one Replica at a time."""

import itertools
import random
from collections import defaultdict

import msgpack
import pytest

from slotbus.allocator import drafts
from slotbus.allocator.replica import Replica, ReplicaConfig
from slotbus.ledger import Follower
from slotbus.messages import pack, topics
from tests.simulation.log import EPOCH_S, Record


class Ledger:
    """Its clock is EPOCH_S ahead of the replicas'."""

    def __init__(self):
        self.records, ids = [], map(str, itertools.count())
        self._config = ReplicaConfig("a", defaultdict(lambda: 1), ids.__next__, random.uniform)

    def take_over(self, bid_at, appended_at=None, heard_at=None):
        replica = Replica(Follower(), self._config, bid_at)
        for offset, (time_ms, raw) in enumerate(self.records):
            replica.on_ledger(offset, time_ms, raw, bid_at)
        self.append(replica, replica.bid(bid_at, (0, "")), appended_at or bid_at, heard_at)
        return replica

    def append(self, replica, raw, at, heard_at=None):
        self.records.append((time_ms := round((EPOCH_S + at) * 1000), raw))
        assert replica.on_ack(len(self.records) - 1, time_ms, heard_at or at)

    def run(self, replica, at):
        replica.work(at)
        self.append(replica, replica.next_write(at), at)


def ask(replica, *request_ids):
    body = {"v": 1, "type": "request", "profile": {"gpu": 1}, "wait_s": 1}
    raws = (pack(body | {"request_id": request_id}) for request_id in request_ids)
    records = [Record(offset, 0, None, raw, 0) for offset, raw in enumerate(raws)]
    replica.leader.on_inputs(topics.REQUESTS, records)


def announce(replica):
    envelopes = replica.on_announced().draft.envelopes
    answers = (msgpack.unpackb(raw) for topic, _, _, raw in envelopes if topic == topics.MATCHES)
    return {(answer["request_id"], answer["type"]) for answer in answers}


@pytest.mark.parametrize("appended_at", [1, 300], ids=["the ack is late", "the write is late"])
def test_a_bid_that_takes_minutes_does_not_move_the_leaders_clock(appended_at):
    ledger = Ledger()
    replica = ledger.take_over(bid_at=1, appended_at=appended_at, heard_at=300)
    ask(replica, "job")
    for at in (300.4, 300.8):
        ledger.run(replica, at)
    assert replica.state.line.get("job").at - EPOCH_S == pytest.approx(300.5, abs=0.5)


@pytest.mark.parametrize("batches_announced", [1, 2])
def test_answers_that_spill_into_a_later_batch_survive_a_crash(monkeypatch, batches_announced):
    monkeypatch.setattr(drafts, "BATCH_BYTES", 1)
    ledger, names = Ledger(), ("a", "b", "c")
    replica = ledger.take_over(bid_at=1)
    ask(replica, *names)
    for _ in names:
        ledger.run(replica, 1)
    while replica.announcements:
        announce(replica)

    for _ in names:  # all three give up in one turn, and each decision fills a batch
        ledger.run(replica, 3)
    told = set().union(*(announce(replica) for _ in range(batches_announced)))
    ledger.run(replica, 3.4)

    told |= announce(ledger.take_over(bid_at=6))
    assert told == {(name, "rejected") for name in names}
