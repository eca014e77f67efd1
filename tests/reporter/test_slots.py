"""The slot book's races, as events in and actions out."""

import pytest

from slotbus.messages import Attachment, Attachments
from slotbus.messages.attachments import RefusedStart
from slotbus.reporter.slot_events import (
    Asked,
    Emptied,
    Join,
    Launch,
    Launched,
    Listed,
    MainEnded,
    RefuseAsk,
    Restarted,
    Settle,
    Signal,
    SlotKey,
    Tell,
    TimePassed,
    Withdrawn,
)
from slotbus.reporter.slots import SlotBook, SlotTimeouts

KEY = SlotKey(7, 0)
HELD = {"node": "n", "profile": {"gpu": 1}, "devices": [{"id": "GPU-0", "index": 0, "share": 1}]}


def listing(version, **changes):
    fields = {"request_id": "job", "token": 7, "slot": 0, "reporter": "me", "owner": "ann"}
    slot = Attachment(held=HELD, **fields | changes)
    return Listed(Attachments(node="n", version=version, slots=[slot]))


def nothing_listed(version, refused=()):
    return Listed(Attachments(node="n", version=version, refused=list(refused)))


def ask(name, user="ann", uid=1000, **fields):
    return Asked(name, "job", user, uid, **fields)


def states(book):
    return [report.state for report in book.reports()]


@pytest.fixture
def book():
    return SlotBook("me", SlotTimeouts(grace_s=10, leftover_s=2, stuck_s=5, unclaimed_s=20))


@pytest.fixture
def running(book):
    assert book.handle(ask("a"), 0) == []
    assert states(book) == ["starting"]
    assert book.handle(listing(8), 0) == [Launch("a", KEY)]
    assert book.handle(Launched(KEY), 0) == []
    return book


def test_an_exit_is_reported_only_once_empty_and_until_it_is_no_longer_listed(running):
    assert running.handle(MainEnded(KEY, 3), 1) == [Signal(KEY, "SIGTERM")]
    assert running.handle(TimePassed(), 2.9) == []
    assert running.handle(TimePassed(), 3) == [Signal(KEY, "SIGKILL")]
    assert states(running) == ["running"]
    assert running.handle(Emptied(KEY), 4) == [Settle(KEY)]
    assert running.handle(listing(9, ended="exited"), 5) == []
    assert [(report.state, report.exit_status) for report in running.reports()] == [("exited", 3)]
    assert isinstance(running.handle(ask("b"), 6)[0], RefuseAsk)
    assert running.handle(nothing_listed(10), 7) == []
    assert (running.applied, running.reports()) == (10, [])


def test_an_old_listing_disowns_nothing(running):
    assert running.handle(nothing_listed(7), 1) == running.handle(nothing_listed(8), 1) == []
    assert (running.applied, states(running)) == (8, ["running"])


def test_a_slot_that_a_newer_listing_omits_is_stopped_and_its_card_withheld(running):
    told, signal = running.handle(nothing_listed(9), 1)
    assert told.ended and signal == Signal(KEY, "SIGTERM")
    assert list(running.quarantined()) == ["GPU-0"]
    assert running.handle(Emptied(KEY), 2) == [Settle(KEY)]
    assert (running.reports(), running.quarantined()) == ([], {})


def test_the_grace_period_is_not_cut_short_when_a_wrapper_script_dies_first(running):
    running.handle(listing(9, ended="revoked"), 100)
    assert running.handle(MainEnded(KEY, 143), 100) == running.handle(TimePassed(), 109) == []
    assert running.handle(TimePassed(), 110) == [Signal(KEY, "SIGKILL")]
    assert running.handle(TimePassed(), 115) == [Signal(KEY, "SIGKILL"), Settle(KEY)]
    assert states(running) == ["stuck"]
    assert running.handle(Restarted(has_rebooted=False), 0) == [Signal(KEY, "SIGKILL")]
    assert running.handle(Restarted(has_rebooted=True), 0) == []
    assert (states(running), running.quarantined()) == (["rebooted"], {})


def test_a_notice_is_told_once(running):
    assert running.handle(listing(9, notice="drain"), 1) == [Tell(KEY, "drain")]
    assert running.handle(listing(10, notice="drain"), 2) == []


def test_a_slot_attached_while_its_caller_was_away_is_kept_for_it(book):
    book.handle(ask("a"), 0)
    book.handle(Withdrawn("a"), 0)
    assert book.handle(listing(8), 1) == []
    assert (book.applied, states(book)) == (8, ["running"])
    assert book.handle(ask("a"), 15) == [Launch("a", KEY)]
    assert book.handle(TimePassed(), 99) == []


def test_a_slot_that_nobody_comes_back_to_ends(book):
    book.handle(listing(8), 1)
    assert book.handle(TimePassed(), 21) == [Settle(KEY)]
    assert states(book) == ["exited"]


def test_of_two_callers_the_second_joins_once_the_first_is_confined(book):
    book.handle(ask("a"), 0)
    book.handle(ask("b"), 0)
    assert book.handle(listing(8), 1) == [Launch("a", KEY)]
    assert book.handle(Launched(KEY), 1) == [Join("b", KEY)]


def test_nothing_starts_in_a_lease_that_ended_before_its_listing_came(book):
    book.handle(ask("a"), 0)
    settled, refused = book.handle(listing(9, ended="revoked"), 1)
    assert settled == Settle(KEY) and "revoked" in refused.detail


def test_a_stranger_cannot_ride_on_the_owners_attachment(book):
    book.handle(ask("theirs", "bob", 1001), 0)
    book.handle(ask("own"), 0)
    refused, launched = book.handle(listing(8), 1)
    assert (refused.ask, launched) == ("theirs", Launch("own", KEY))


@pytest.mark.parametrize("other", [{"reporter": "twin"}, {"token": 5}, {"slot": 1}])
def test_a_listing_of_another_slot_starts_nothing(book, other):
    book.handle(ask("a", token=7, slot=0), 0)
    assert book.handle(listing(8, **other), 1) == []
    refusal = RefusedStart(ask="a", detail="no")
    assert book.handle(nothing_listed(3, [refusal]), 2) == [RefuseAsk("a", "no")]
    assert "starting" not in states(book)


def test_an_owner_may_be_named_by_uid_as_the_allocator_allows(book):
    book.handle(ask("a"), 0)
    assert [type(action) for action in book.handle(listing(5, owner="1000"), 0)] == [Launch]
