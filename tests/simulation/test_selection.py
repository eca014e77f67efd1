"""One owner's part of a ledger shows what the whole shows of them, through every kind of fault."""

import itertools
import zlib
from collections import Counter
from types import SimpleNamespace

import msgpack
import pytest

from slotbus.core.jobs import status
from slotbus.core.state.pool_state import PoolState
from slotbus.ledger import Follower, LedgerError, light, snapshot
from slotbus.ledger.chain import Chain, Tip
from slotbus.ledger.selection import Selection, SubjectSelection, owner_in_snapshot
from slotbus.ledger.views import lease_views
from slotbus.messages import pack, unpack
from tests.simulation.run import run_seed
from tests.simulation.truth import Truth

PEOPLE = ("ann", "bo")


def ledger_of(seed, monkeypatch):
    """The simulation's leases have no owner, so they are given one."""
    records = []
    on_ledger = Truth.on_ledger

    def keep(truth, record):
        records.append(record)
        on_ledger(truth, record)

    with monkeypatch.context() as patches:
        patches.setattr(Truth, "on_ledger", keep)
        run_seed(seed, has_jobs=True)
    for record in records:
        batch = unpack(record.value)
        for decision in batch["decisions"]:
            if decision["op"] in ("queue", "grant"):
                decision["terms"].setdefault("owner", PEOPLE[zlib.crc32(pack(decision["id"])) % 2])
        yield record.offset, record.timestamp, pack(batch)


def shown(state, owner):
    mirror = SimpleNamespace(state=state, wall=0.0)
    jobs = [job for job in state.jobs.by_number.values() if job.spec.account == owner]
    return {
        "leases": [view for view in lease_views(mirror, {}) if view["owner"] == owner],
        "waiting": [waiting.id for waiting in state.queue if waiting.terms.owner == owner],
        "jobs": {
            job.number: (
                status.summary(state.jobs, job) | {"detail": None},
                job.unblocked_at and status.summary(state.jobs, job)["detail"],
                status.listed(state, job, map(job.spec.index_at, range(job.spec.task_count))),
            )
            for job in jobs
        },
    }


def part_from_snapshot(whole, owner):
    taken = snapshot.Snapshot(whole.state, whole.chain.tip.id)
    list(taken.slices())
    by_owner = [place | {"raw": raw} for _, raw, place in taken.owner_slices()]
    selection, state = Selection(owner), PoolState()
    for place in snapshot.slices_of(owner, by_owner):
        snapshot.apply_slice(state, selection.of(place["raw"]))
    return selection, Follower(state, Chain(whole.chain.tip))


def test_an_owners_part_shows_their_leases_and_jobs_as_the_whole_does(monkeypatch):
    seen = Counter()
    for seed in range(4):
        records = list(ledger_of(seed, monkeypatch))
        with monkeypatch.context() as patches:
            patches.setattr(snapshot, "LEAST_BYTES_BY_OWNER", 0)
            patches.setattr(snapshot, "SLICE_BYTES", 1000)
            compare_parts(records, seen)
    assert {"leases", "waiting", "jobs", "free", "prune", "warn", "void"} <= set(+seen)


def then_pruned(records, whole):
    """No seed runs long enough to forget a job."""
    yield from records
    offset, time_ms, raw = records[-1]
    ended = list(whole.state.jobs.ended)
    prune = {"op": "prune", "seq": whole.state.seq + 1, "at": 0.0, "submissions": 1}
    decisions = [prune | {"jobs": ended[::2], "tasks_of": ended[1::2]}]
    batch = {"id": "pruning", "parent": whole.chain.tip.id, "decisions": decisions}
    yield offset + 1, time_ms, pack(unpack(raw) | batch)


def compare_parts(records, seen):
    decisions = [each for *_, raw in records for each in unpack(raw)["decisions"]]
    owners = {each["terms"]["owner"] for each in decisions if each["op"] == "queue"}
    whole = Follower()
    parts = [(Selection(owner), Follower()) for owner in sorted(owners)]
    for offset, time_ms, raw in then_pruned(records, whole):
        batch = whole.feed(offset, time_ms, raw)
        seen.update([each["op"] for each in batch["decisions"]] if batch else ["void"])
        for selection, part in parts:
            part.feed(offset, time_ms, selection.of(raw, part.chain.tip.id))
            if batch and batch["decisions"] and (offset % 5 == 0 or batch["id"] == "pruning"):
                expected = shown(whole.state, selection.owner)
                assert shown(part.state, selection.owner) == expected
                assert all(t.terms.owner == selection.owner for t in part.state.leases.values())
                seen.update({name: len(found) for name, found in expected.items()})
        if batch and offset % 40 == 39:
            parts[len(owners) :] = [part_from_snapshot(whole, owner) for owner in sorted(owners)]


def test_from_a_light_snapshot_all_that_is_live_is_as_in_the_whole(monkeypatch):
    left_out = 0
    for seed in range(3):
        records = list(ledger_of(seed, monkeypatch))
        whole, part = Follower(), Follower()
        for offset, time_ms, raw in then_pruned(records, whole):
            batch = whole.feed(offset, time_ms, raw)
            part.feed(offset, time_ms, light.fitted_to(part.state.jobs, raw))
            if batch and offset % 40 == 39 and offset <= records[-1][0]:
                part = Follower(PoolState(), Chain(whole.chain.tip))
                for _, piece in snapshot.Snapshot(whole.state, "id", is_light=True).slices():
                    snapshot.apply_slice(part.state, piece)
                assert not (part.state.jobs.ended or part.state.closed)
                left_out += len(whole.state.jobs.ended)
            if batch and batch["decisions"] and (offset % 5 == 0 or batch["id"] == "pruning"):
                assert live_part(part.state) == live_part(whole.state)
        part.state.jobs.add_ended_from(whole.state.jobs)
        for account in {job.spec.account for job in whole.state.jobs.by_number.values()}:
            assert shown(part.state, account) == shown(whole.state, account)
    assert left_out


@pytest.mark.parametrize(
    ("snapshot_kib", "written_kib", "seconds", "is_due"),
    [(1, 191, 99, False), (1, 999, 2, False), (1, 192, 3, True), (900, 899, 99, False)],
)
def test_a_light_snapshot_is_due_once_it_spares_more_than_it_takes(
    snapshot_kib, written_kib, seconds, is_due
):
    newest = {"ledger_bytes": 100, "at": 50.0, "slice_bytes": 1024 * snapshot_kib}
    chain = Chain(Tip(at=50.0 + seconds), 100 + 1024 * written_kib)
    assert light.is_due(chain, newest) is is_due


def test_one_jobs_or_requests_part_shows_how_it_ended_as_the_whole_does(monkeypatch):
    monkeypatch.setattr(snapshot, "SLICE_BYTES", 1000)
    records = list(ledger_of(1, monkeypatch))
    whole = Follower()
    for record in records[: len(records) // 3]:
        whole.feed(*record)
    tip = whole.chain.tip
    slices = [raw for _, raw in snapshot.Snapshot(whole.state, tip.id).slices()]
    for record in records[whole.chain.next_offset :]:
        whole.feed(*record)
    subjects = list(itertools.zip_longest(whole.state.jobs.ended, whole.state.closed))
    for number, request_id in subjects:
        selection, part = SubjectSelection(number, request_id), Follower(PoolState(), Chain(tip))
        for raw in slices:
            snapshot.apply_slice(part.state, selection.of(raw))
        for offset, time_ms, raw in records[tip.offset + 1 :]:
            part.feed(offset, time_ms, selection.of(raw, part.chain.tip.id))
        assert part.state.closed[request_id] == whole.state.closed[request_id]
        assert part.state.jobs.by_number.get(number) == whole.state.jobs.by_number.get(number)
        assert part.state.jobs.tasks.get(number) == whole.state.jobs.tasks.get(number)
    assert subjects[2][0]


def live_part(state):
    jobs = state.jobs
    return (
        list(lease_views(SimpleNamespace(state=state, wall=0.0), {})),
        [waiting.id for waiting in state.queue],
        {number: status.summary(jobs, jobs.by_number[number]) for number in jobs.live},
    )


def test_a_decision_of_a_newer_format_is_refused_though_it_may_be_anothers():
    head = {"v": 1, "type": "batch", "number": 1, "id": "a", "parent": None, "leader": "l"}
    offsets = {"offsets": {}, "announced": 0, "announced_offsets": {}}
    raw = pack(head | offsets | {"decisions": [{"op": "lend", "seq": 1, "id": "theirs"}]})
    with pytest.raises(LedgerError, match="newer Slotbus"):
        Follower().feed(0, 0, Selection("ann").of(raw))


@pytest.mark.parametrize(
    ("snapshot_kib", "written_kib", "seconds", "is_due"),
    [
        (1, 191, 9999, False),
        (1, 192, 14, False),
        (1, 192, 15, True),
        (1000, 499, 9999, False),
        (1000, 500, 15, True),
        (1000, 8192, 1, True),
    ],
)
def test_a_small_pool_soon_gets_a_snapshot_if_that_shortens_a_replay(
    snapshot_kib, written_kib, seconds, is_due
):
    newest = {"ledger_bytes": 100, "at": 50.0, "slice_bytes": 1024 * snapshot_kib}
    chain = Chain(Tip(at=50.0 + seconds), 100 + 1024 * written_kib)
    assert snapshot.is_due(chain, newest, least_bytes=1024 * 8192) is is_due


def test_an_id_that_another_uses_later_is_not_followed():
    def ops_kept(*decisions):
        return [
            d["op"]
            for d in unpack(selection.of(pack({"v": 1, "decisions": decisions})))["decisions"]
        ]

    def grant(owner):
        return {"op": "grant", "seq": 1, "id": "x", "terms": {"owner": owner}}

    selection, end = Selection("ann"), {"op": "end", "id": "x"}
    assert ops_kept(grant("ann"), end) == ["grant", "end"]
    assert ops_kept(grant("bo"), end, grant("anna"), end) == []


@pytest.mark.parametrize("op", ["attach", "warn", "caution"])
def test_what_a_snapshot_adds_about_a_lease_goes_with_its_owner(op):
    assert owner_in_snapshot({"op": op, "id": "x"}, "ann") == "ann"
    assert owner_in_snapshot({"op": "close", "id": "y"}, "ann") is None


@pytest.mark.parametrize(("per_batch", "look_ahead"), [(1, 8192), (50, 8192), (50, 700)])
def test_a_batch_that_is_searched_loses_none_of_the_owners_decisions(
    monkeypatch, per_batch, look_ahead
):
    """A record that is no batch is decoded whole."""
    monkeypatch.setattr("slotbus.ledger.selection._MOST_WATCHED", 10_000)
    monkeypatch.setattr("slotbus.ledger.selection._LOOK_AHEAD_BYTES", look_ahead)
    kept = 0
    for seed in range(2):
        records = ledger_of(seed, monkeypatch)
        whole = Follower()
        batches = filter(None, (whole.feed(*record) for record in records))
        decisions = [each for batch in batches for each in batch["decisions"]]
        for owner in {each["terms"]["owner"] for each in decisions if each["op"] == "queue"}:
            quick, thorough = Selection(owner), Selection(owner)
            for first in range(0, len(decisions), per_batch):
                record = {"decisions": decisions[first : first + per_batch]}
                expected = unpack_list(thorough.of(pack(record)))
                assert unpack_list(quick.of(pack({"type": "batch"} | record))) == expected
                kept += len(expected)
    assert kept > 100


def unpack_list(raw):
    return msgpack.unpackb(raw)["decisions"]
