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
from tests.simulation.log import EPOCH_S, LogRecord


class Ledger:
    """Its clock is EPOCH_S ahead of the replicas'."""

    def __init__(self):
        self.records = []
        ids = map(str, itertools.count())
        self._config = ReplicaConfig("a", defaultdict(lambda: 1), ids.__next__, random.uniform)

    def standby(self):
        replica = Replica(Follower(), self._config, 0)
        for offset, (time_ms, raw) in enumerate(self.records):
            replica.on_ledger(offset, time_ms, raw, 0)
        return replica

    def campaign(self, replica, sent_at, appended_at, heard_at):
        self.append(replica, replica.campaign(sent_at, (0, "")), appended_at, heard_at)

    def take_over(self, at):
        self.campaign(replica := self.standby(), at, at, at)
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
    records = [LogRecord(offset, 0, None, raw, 0) for offset, raw in enumerate(raws)]
    replica.leader.on_inputs(topics.REQUESTS, records)


def announce(replica):
    envelopes = replica.on_announced().draft.envelopes
    answers = (msgpack.unpackb(raw) for topic, _, _, raw in envelopes if topic == topics.MATCHES)
    return {(answer["request_id"], answer["type"]) for answer in answers}


@pytest.mark.parametrize(
    "slow_campaigns",
    [[(1, 1, 300)], [(1, 300, 300)], [(1, 1, 200), (200, 200, 300)]],
    ids=["the ack is late", "the write is late", "twice"],
)
def test_a_campaign_that_takes_minutes_does_not_move_the_leaders_clock(slow_campaigns):
    ledger = Ledger()
    replica = ledger.standby()
    for times in [*slow_campaigns, (300, 300.1, 300.2)]:
        assert replica.leader is None and replica.is_impatient(times[0])
        ledger.campaign(replica, *times)
    ask(replica, "job")
    ledger.run(replica, 300.5)
    assert replica.state.queue.get("job").at - EPOCH_S == pytest.approx(300.5, abs=0.1)


def test_a_broker_that_is_always_slow_still_gets_a_leader():
    ledger = Ledger()
    replica = ledger.standby()
    for sent_at in (0, 2, 4, 6):
        ledger.campaign(replica, sent_at, sent_at + 1.9, sent_at + 2)
    assert replica.leader is not None
    assert replica.clock(8).wall - EPOCH_S == pytest.approx(8, abs=0.2)


def test_nothing_lapses_while_an_input_ends_before_what_was_read():
    """As after a power cut: what is sent then lands behind the reader, until that goes back."""
    ledger = Ledger()
    replica = ledger.take_over(at=1)
    leader = replica.leader
    request = {"v": 1, "type": "request", "request_id": "job", "profile": {"gpu": 1}}
    raw = pack(request | {"wait_s": 3600, "lapse_s": 5})
    leader.on_inputs(topics.REQUESTS, [LogRecord(9, 0, None, raw, 0)])

    def is_waiting_after(seconds, end):
        for now in seconds:
            replica.work(now)
            leader.on_input_ends({topics.REQUESTS: end, topics.COMMANDS: 0}, now)
            ledger.run(replica, now)
            announce(replica)
        return replica.state.queue.get("job") is not None

    assert is_waiting_after(range(2, 4), end=10)
    assert is_waiting_after(range(4, 20), end=3)
    leader.on_inputs_lost(topics.REQUESTS, 10, 3)
    assert is_waiting_after(range(20, 23), end=3)
    assert not is_waiting_after(range(23, 30), end=3)


def test_a_leader_that_follows_one_who_went_back_begins_where_that_one_had_read_to():
    ledger = Ledger()
    replica = ledger.take_over(at=1)
    ask(replica, "a", "b", "c")
    for now in (1.1, 1.5):
        ledger.run(replica, now)
        while replica.announcements:
            announce(replica)
    replica.leader.on_inputs_lost(topics.REQUESTS, 3, 1)
    ledger.run(replica, 1.9)
    assert replica.chain.tip.announced_offsets[topics.REQUESTS] == 3
    assert ledger.take_over(at=4).leader.handled[topics.REQUESTS] == 1


@pytest.mark.parametrize("batches_announced", [1, 2])
def test_answers_that_spill_into_a_later_batch_survive_a_crash(monkeypatch, batches_announced):
    monkeypatch.setattr(drafts, "BATCH_BYTES", 1)
    ledger = Ledger()
    names = ("a", "b", "c")
    replica = ledger.take_over(at=1)
    ask(replica, *names)
    for _ in names:
        ledger.run(replica, 1)
    while replica.announcements:
        announce(replica)

    for _ in names:  # all three give up in one turn, and each decision fills a batch
        ledger.run(replica, 3)
    told = set().union(*(announce(replica) for _ in range(batches_announced)))
    ledger.run(replica, 3.4)

    told |= announce(ledger.take_over(at=6))
    assert told == {(name, "rejected") for name in names}
