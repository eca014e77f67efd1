"""Guarantees 8 and 11: jobs in the ledger are those that were submitted, acknowledged and sent on.

The audit has no key. So it shows that a job's bytes stayed the same from its submitter to its
machine, and not that their seal was good.
"""

from collections.abc import Mapping
from typing import Any

from slotbus.audit.evidence import Scan
from slotbus.audit.job_records import JobHistory, fingerprint
from slotbus.audit.job_replay import JobReplay
from slotbus.audit.records import LedgerPosition
from slotbus.audit.replay import LedgerReplay
from slotbus.audit.report import AuditReport
from slotbus.messages import ClientMessage, Command, MessageError, Submit, topics
from slotbus.messages.attachments import Payload
from slotbus.messages.jobs import FINAL_STATES

_LOSS_ACCEPTED = "an operator accepted the loss of their decisions"


class SubmissionCheck:
    """Each job and each of its parts came in a message with the job's secret."""

    def __init__(self, jobs: JobReplay, report: AuditReport) -> None:
        self._jobs = jobs
        self._report = report
        self._by_spec = {job.fingerprint: job for job in jobs.by_number.values()}
        self._sent: dict[int, set[tuple[int, bytes]]] = {}  # by job: parts and their fingerprints

    def on_message(self, message: ClientMessage | Command) -> None:
        if isinstance(message, Submit):
            job = self._by_spec.get(fingerprint(message.spec))
            if job and job.admits(message.secret):
                parts = enumerate(map(fingerprint, message.sealed), message.first_part)
                self._sent.setdefault(job.number, set()).update(parts)

    def check(self, start: int) -> None:
        """`start` is the oldest offset that `requests` still has."""
        for job in self._jobs.by_number.values():
            sent = self._sent.get(job.number)
            if sent is None:
                what = f"no message with its secret submitted job {job.number}"
                self._lacks("never_submitted", what, job.submitted, start)
                continue
            for number, part in job.parts.items():
                if (number, part.fingerprint) not in sent:
                    what = f"part {number} of job {job.number} is not one that was submitted"
                    self._lacks("altered_job", what, part.position, start)

    def _lacks(self, rule: str, what: str, position: LedgerPosition | None, start: int) -> None:
        read = position.read.get(topics.REQUESTS, 0) if position else 0
        if read < start:
            self._report.skip("submissions", f"they may have aged out of {topics.REQUESTS}")
        else:
            where = f"batch {position.batch}" if position else "the oldest snapshot"
            self._report.violate(11, rule, f"{where}: {what}")


def check_job_answer(
    where: str, answer: Mapping[str, Any], replay: LedgerReplay, report: AuditReport
) -> None:
    """Guarantee 8: a job that was acknowledged is in the ledger, with the outcome that was told."""
    number, seq = answer.get("id"), answer.get("seq")
    if type(number) is not int or type(seq) is not int:
        return
    jobs = replay.jobs
    job = jobs.by_number.get(number)
    if job is None and number <= jobs.restored_through and seq <= replay.first_seq:
        report.skip("answers", "their decisions were trimmed from the ledger")
    elif fault := _disagreement(answer, job):
        if number <= jobs.held_through:
            report.skip("answers", _LOSS_ACCEPTED)
        else:
            rule, what = fault
            report.violate(8, rule, f"{where} says of job {number} {what}")


def _disagreement(answer: Mapping[str, Any], job: JobHistory | None) -> tuple[str, str] | None:
    whose = (answer.get("submission_id"), answer.get("owner"))
    if job is None or whose != (job.spec.id, job.spec.account):
        return "lost_job", "that the pool has it, and no committed batch does"
    ending = job.ending
    state = answer.get("state")
    if state in FINAL_STATES:
        if ending is None or ending.state != state:
            return "changed_outcome", f"that it {state}, and no committed batch does"
    elif ending and ending.position is None:
        return None  # a snapshot does not show when it ended, and may lack its program
    elif ending and ending.seq <= answer["seq"]:
        return "changed_outcome", f"that it is {state}, after it had ended"
    elif not answer.get("missing_parts") and len(job.parts) < job.spec.part_count:
        return "lost_job", "that it is whole, and the ledger lacks a part"
    return None


def check_payloads(scan: Scan, jobs: JobReplay, report: AuditReport) -> None:
    """Guarantee 11: what machines were sent is what the ledger has."""
    for record in scan.records():
        try:
            sent = Payload.decode(record.value)
        except MessageError:
            continue
        job = jobs.by_number.get(sent.job)
        part = job.parts.get(sent.part) if job else None
        what = f"{sent.node} was sent part {sent.part} of job {sent.job}"
        if job and part:
            report.checked["payloads"] += 1
            found = (fingerprint(sent.spec), fingerprint(sent.sealed))
            if found != (job.fingerprint, part.fingerprint):
                report.violate(11, "altered_job", f"{what}, and not as it was submitted")
        elif sent.job <= jobs.restored_through:
            report.skip("payloads", "their decisions were trimmed from the ledger")
        elif sent.job <= jobs.held_through:
            report.skip("payloads", _LOSS_ACCEPTED)
        else:
            report.violate(11, "never_submitted", f"{what}, which the ledger does not have")
