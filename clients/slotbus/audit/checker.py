"""The audit itself: evidence in, a report out."""

import contextlib
from collections.abc import Iterator

from slotbus.audit.books import Books
from slotbus.audit.causes import Causes
from slotbus.audit.conversations import Conversations, check_answer
from slotbus.audit.evidence import Evidence, UnreadableError
from slotbus.audit.machines import Heartbeats, check_attachments
from slotbus.audit.report import Report
from slotbus.audit.standing import read_ledger
from slotbus.messages import topics


def check(evidence: Evidence) -> Report:
    """Only the ledger has to be readable. For any other topic the report says what is missed."""
    report = Report()
    books = Books(report, evidence.slack)
    if (announced := read_ledger(evidence, books, report)) is None:
        return report
    conversations = Conversations(books, announced, report)
    causes = Causes(books, evidence.slack, report)
    for topic, what, check_endings in (
        (topics.REQUESTS, "answers to clients, releases and renewals", causes.check_releases),
        (topics.COMMANDS, "answers to operators, and their orders", causes.check_orders),
    ):
        with _unless_unreadable(report, what):
            scan = evidence.scan(topic)
            for entry in scan.entries():
                for reader in (conversations, causes):
                    reader.on_input(topic, entry.offset, entry.timestamp / 1000, entry.value)
            if start := scan.spans[0].start:
                report.skip("messages", f"they have aged out of {topic}", start)
            check_endings(start)
    causes.check_expiries()
    with _unless_unreadable(report, "answers"):
        conversations.read_answers(evidence.scan(topics.MATCHES), evidence.slack.clocks_s)
    with _unless_unreadable(report, "capacities, exits and frees against the machines' word"):
        Heartbeats(books, report).read(evidence.scan(topics.HEARTBEATS))
    with _unless_unreadable(report, "what reporters were told"):
        check_attachments(evidence.scan(topics.ATTACHMENTS), books, report)
    for where, answer in evidence.observed:
        report.checked["observations"] += 1
        check_answer(where, answer, books, report)
    return report


@contextlib.contextmanager
def _unless_unreadable(report: Report, what: str) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        report.skip(what, str(error), 0)
