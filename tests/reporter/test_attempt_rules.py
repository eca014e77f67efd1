"""The races of submitted jobs in the offer book and the slot book, as events in and actions out."""

from dataclasses import replace

import pytest

from slotbus.messages import Attachment, Attachments
from slotbus.messages.attachments import AttemptStart, Offer, Payload
from slotbus.reporter import offers
from slotbus.reporter.offers import Declined, OfferBook, Ready
from slotbus.reporter.orders import order_for
from slotbus.reporter.sealed_jobs import open_job, why_not_as_submitted
from slotbus.reporter.slot_events import (
    Asked,
    Emptied,
    Join,
    Launched,
    Listed,
    MainEnded,
    Restarted,
    Settle,
    Signal,
    SlotKey,
    StartAttempt,
    Tell,
    TimePassed,
    Warn,
)
from slotbus.reporter.slots import SlotBook, SlotTimeouts
from slotbus.reporter.warning import WarningTerms
from slotbus.runtime.accounts import Account
from slotbus.sealing import JobKey
from tests.support.jobs import sealed_job

KEY = SlotKey(7, 0)
HELD = {"node": "n", "profile": {"gpu": 1}, "devices": [{"id": "GPU-0", "index": 0, "share": 1}]}
OFFER = Offer(request_id="@3.1", token=7, slot=0, held=HELD, job=3, task=0, attempt=1)
START = AttemptStart(incarnation="now", address="n", port=1)
ANN = Account("ann", 1000, 1000, (1000,), "/home/ann", "/bin/sh", is_system=False, lock=None)
ANNS_KEY = JobKey.generate().account_key("cluster", "pool", "ann", 1000, 0)
TIMEOUTS = SlotTimeouts(grace_s=10, leftover_s=2, stuck_s=5)


def started(version, **changes):
    fields = {"request_id": "@3.1", "token": 7, "slot": 0, "reporter": "me", "owner": "ann"}
    slot = Attachment(**fields | {"held": HELD, "start": START} | changes)
    return Attachments(node="n", version=version, slots=[slot])


def offered(*slots):
    return Attachments(node="n", version=1, offers=list(slots))


def payloads(**fields):
    _, raw, sealed = sealed_job(ANNS_KEY, ["true"], "/", **fields)
    return [Payload(node="n", job=3, spec=raw, part=n, sealed=s) for n, s in enumerate(sealed)]


def opened(check):
    return open_job(check.offer, check.spec, check.sealed, ANNS_KEY, ANN)


def ending(book):
    (report,) = book.reports()
    return report.state, report.exit_status, report.cause, report.stopped_for


def running(terms=None, **changes):
    book = SlotBook("me", TIMEOUTS, incarnation="now")
    listed = Listed(started(8, **changes), ready={KEY: terms or WarningTerms()})
    assert book.handle(listed, 0) == [StartAttempt(KEY)]
    assert book.handle(listed, 0) == book.handle(Launched(KEY), 0) == []
    return book


def ready_book(offer=OFFER, **fields):
    book = OfferBook()
    book.on_listed(offered(offer), 0)
    (check,) = (check for payload in payloads(**fields) for check in book.on_payload(payload, 0))
    book.on_checked(check, Ready(opened(check)), 0)
    return book


def test_a_warning_that_came_during_a_slow_launch_is_put_in_the_log_after_it():
    book = SlotBook("me", TIMEOUTS, incarnation="now")
    book.handle(Listed(started(8), ready={KEY: WarningTerms()}), 0)
    cautions = [{"seq": 9, "reason": "idle", "detail": "it is idle"}]
    assert book.handle(Listed(started(9, cautions=cautions, notice="it is idle")), 600) == []
    assert book.handle(Launched(KEY), 601) == [Tell(KEY, "it is idle", is_for_log=True)]


def test_an_offer_is_checked_once_whichever_of_it_and_its_payloads_comes_first():
    assert [report.state for report in ready_book().reports()] == ["ready"]
    book = OfferBook()
    assert [book.on_payload(payload, 0) for payload in payloads()] == [[], []]
    (check,) = book.on_listed(offered(OFFER), 59)
    assert book.on_listed(offered(OFFER), 60) == book.reports() == []
    book.on_checked(check, Declined("refused", "no such account"), 0)
    assert [report.state for report in book.reports()] == ["refused"]
    assert book.take_started(started(2)) == {}


def test_a_late_verdict_does_not_answer_another_offer_of_the_slot():
    book = ready_book()
    book.on_listed(offered(), 0)
    (first,) = book.on_listed(offered(OFFER), 0)
    book.on_listed(offered(OFFER.model_copy(update={"task": 1})), 0)
    book.on_checked(first, Ready(opened(first)), 0)
    assert book.reports() == []


def test_payloads_are_kept_by_use_and_within_a_size(monkeypatch):
    book = ready_book()
    later = [OFFER.model_copy(update={"token": token}) for token in (8, 9, 10)]
    for offer, now, is_kept in zip(later, (60, 120, 200), (True, True, False), strict=True):
        book.on_time_passed(now)
        assert bool(book.on_listed(offered(offer), now)) == is_kept
    monkeypatch.setattr(offers, "MOST_PAYLOAD_BYTES", 10)
    assert [book.on_payload(payload, 200) for payload in payloads()] == [[], []]


def test_a_start_takes_its_job_once_and_only_as_it_was_offered():
    book = ready_book()
    assert list(book.take_started(started(2))) == [KEY]
    assert book.take_started(started(2)) == {}
    assert ready_book().take_started(started(2, held=HELD | {"profile": {"gpu": 2}})) == {}
    withdrawn = started(2).model_copy(update={"generations": {"ann": 1}})
    assert ready_book().take_started(withdrawn) == {}


def book_of_an_array():
    return ready_book(OFFER.model_copy(update={"request_id": "@3_0.1"}), indexes=[[0, 5, 1]])


def test_an_answer_for_an_array_lets_its_other_tasks_start_once_and_for_a_while():
    assert ready_book().ready_for(0) == []
    book = book_of_an_array()
    assert [array.job for array in book.ready_for(1)] == [3]
    assert book.ready_for(offers.READY_FOR_ARRAY_S) == []
    listing = started(10, request_id="@3_4.1", token=9)
    (job,) = book.take_started(listing).values()
    assert order_for(job, START, {}, {}, [])["env"][b"SLOTBUS_TASK"] == b"4"
    assert book.take_started(listing) == {}
    book.on_time_passed(60)
    assert book.take_started(started(12, request_id="@3_5.1", token=11)) == {}


@pytest.mark.parametrize(
    "changes",
    [
        {"request_id": "@3_6.1"},
        {"request_id": "@4_1.1"},
        {"request_id": "plain"},
        {"count": 2},
        {"held": HELD | {"profile": {"gpu": 2}}},
    ],
)
def test_a_start_with_no_offer_is_checked_against_what_was_submitted(changes):
    listing = started(10, **{"request_id": "@3_1.1", "token": 9} | changes)
    assert book_of_an_array().take_started(listing) == {}


@pytest.mark.parametrize(
    ("terms", "changes", "cause"),
    [
        ({}, {}, None),
        ({"profile": "UNKNOWN", "node": "former"}, {}, None),
        ({"profile": {}, "gpu_memory": "8g"}, {}, None),
        ({}, {"request_id": "@3.2"}, "not for this attempt"),
        ({}, {"slot": 1, "count": 2}, "offered to a job of 1"),
        ({"node": "other"}, {}, "the job is for other"),
        ({"profile": {"gpu": 1, "cpu": 2}}, {}, "the job asked for"),
        ({"profile": {}}, {}, "the job asked for"),
    ],
)
def test_an_offer_must_fit_the_sealed_terms(terms, changes, cause):
    spec, _, _ = sealed_job(ANNS_KEY, ["true"], "/", terms={"profile": {"gpu": 1}} | terms)
    found = why_not_as_submitted(OFFER.model_copy(update=changes), spec, ["n", "former"])
    assert cause in found if cause else found is None


@pytest.mark.parametrize(
    ("pattern", "truncates"), [(b"%j.%t", True), (b"%j", False), (b"%A.%t", False)]
)
def test_a_log_that_tasks_or_ranks_share_is_never_truncated(pattern, truncates):
    _, raw, sealed = sealed_job(ANNS_KEY, ["true"], "/", indexes=[[0, 9, 1]])
    offer = OFFER.model_copy(update={"count": 2})
    job = open_job(offer, raw, dict(enumerate(sealed)), ANNS_KEY, ANN)
    job = replace(job, paths=job.paths.model_copy(update={"output": pattern}))
    assert order_for(job, START, {}, {}, [])["output"]["truncates"] == truncates


@pytest.mark.parametrize(
    ("incarnation", "changes", "cause"),
    [
        ("now", {"ended": "cancelled"}, "not_started"),
        ("now", {"warned": "drained"}, "not_started"),
        ("before", {}, "not_started"),
        ("unknown", {}, "lost"),
    ],
)
def test_only_the_named_incarnation_starts_it_and_only_while_it_is_wanted(
    incarnation, changes, cause
):
    book = SlotBook("me", TIMEOUTS, incarnation="now", recorded=["before"])
    start = START.model_copy(update={"incarnation": incarnation})
    listed = Listed(started(8, start=start, **changes), ready={KEY: WarningTerms()})
    assert book.handle(listed, 0) == [Settle(KEY)]
    assert ending(book) == ("exited", None, cause, None)


def test_a_caller_can_only_join_an_attempt():
    book = SlotBook("me", TIMEOUTS, incarnation="now")
    book.handle(Asked("a", "@3.1", "ann", 1000), 0)
    assert book.handle(Listed(started(8), ready={KEY: WarningTerms()}), 0) == [StartAttempt(KEY)]
    assert book.handle(Launched(KEY), 0) == [Join("a", KEY)]


@pytest.mark.parametrize(("ended_at", "stopped_for"), [(4.9, None), (5.1, "cancelled")])
def test_a_signal_counts_only_if_it_came_before_the_exit(ended_at, stopped_for):
    book = running()
    assert Signal(KEY, "SIGTERM") in book.handle(Listed(started(9, ended="cancelled")), 5)
    book.handle(MainEnded(KEY, 0, at=ended_at), 6)
    book.handle(Emptied(KEY), 6)
    assert ending(book) == ("exited", 0, None, stopped_for)


def test_each_notice_with_a_deadline_signals_once():
    book = running(WarningTerms("USR1"))
    warnings = [None, "drained", "drained", None, "preempted"]
    actions = [book.handle(Listed(started(9 + n, warned=w)), n) for n, w in enumerate(warnings)]
    assert actions == [[], [Warn(KEY, "SIGUSR1")], [], [], [Warn(KEY, "SIGUSR1")]]


def test_the_signal_before_the_limit_is_neither_put_off_nor_repeated_nor_lost_in_a_restart():
    book = running(WarningTerms("USR2", 60), limit_in_s=100)
    assert book.handle(Listed(started(9, limit_in_s=95)), 20) == []  # it was 15 s on its way
    book = SlotBook("me", TIMEOUTS, book.applied, book.slots.values(), incarnation="next")
    assert book.handle(Restarted(has_rebooted=False), 30) == []
    assert (book.is_due(39), book.is_due(40)) == (False, True)
    assert book.handle(TimePassed(), 40) == [Warn(KEY, "SIGUSR2")]
    assert not book.is_due(1000)


@pytest.mark.parametrize("changes", [{"ended": "preempted"}, {}])
def test_what_outlives_a_warned_command_has_until_the_notice_runs_out_or_is_withdrawn(changes):
    book = running()
    book.handle(Listed(started(9, warned="preempted")), 1)
    assert book.handle(MainEnded(KEY, 143, at=2), 2) == book.handle(TimePassed(), 500) == []
    assert Signal(KEY, "SIGTERM") in book.handle(Listed(started(10, **changes)), 600)
    assert book.handle(TimePassed(), 609) == []
    assert book.handle(TimePassed(), 610) == [Signal(KEY, "SIGKILL")]


def test_a_signalled_command_cannot_pass_for_a_success_when_what_it_left_is_stuck():
    book = running()
    book.handle(Listed(started(9, warned="drained")), 1)
    book.handle(MainEnded(KEY, 0, at=2), 2)
    book.handle(Listed(started(10)), 3)
    for now in (13, 18):
        book.handle(TimePassed(), now)
    assert ending(book) == ("stuck", 0, None, "drained")


def test_an_attempt_with_no_record_that_was_due_a_signal_cannot_pass_for_a_success():
    book = SlotBook("me", TIMEOUTS, incarnation="next")
    book.handle(Listed(started(9, warned="preempted"), survivors=frozenset([KEY])), 50)
    book.handle(MainEnded(KEY, 0, at=40), 50)
    book.handle(Emptied(KEY), 50)
    assert ending(book) == ("exited", 0, None, "preempted")


def test_a_status_waits_for_the_pool_to_move_its_slot_to_the_nodes_new_name():
    book = running()
    book.handle(MainEnded(KEY, 7), 1)
    book.handle(Emptied(KEY), 1)
    book.handle(Listed(Attachments(node="renamed", version=9)), 2)
    assert ending(book) == ("exited", 7, None, None)
    book.handle(Listed(Attachments(node="renamed", version=10)), 1000)
    assert book.reports() == []
