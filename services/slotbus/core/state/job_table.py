"""Every job that the pool knows. Each `apply_` method takes the ledger decision of its name.

An array costs one record until its tasks are taken up. A task's attempt is also a request in the
pool's state, which says through the `on_` methods what becomes of it.
"""

import hashlib
import math
import sys
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from slotbus.core.state.jobs import Attempt, Halt, Job, Outcome, Result, Start, Submission, Task
from slotbus.messages import job_decisions as ledger
from slotbus.messages import pack
from slotbus.messages.jobs import PATHS_PART, Cause, FinalState, JobSpec

OUTCOMES_KEPT = 10

_NO_TALLIES = Task().tallies


class TaskKey(NamedTuple):
    job: int
    task: int


@dataclass(slots=True)
class Activity:
    """An index over the tasks of a job that has not ended."""

    tasks: dict[int, None] = field(default_factory=dict)  # they have a record, and have not ended
    queued: dict[str, None] = field(default_factory=dict)  # its attempts in the queue
    running: int = 0


@dataclass
class JobChanges:
    """What the leader has yet to look at."""

    jobs: OrderedDict[int, None] = field(default_factory=OrderedDict)
    tasks: OrderedDict[tuple[int, int], None] = field(default_factory=OrderedDict)
    granted: dict[int, None] = field(default_factory=dict)  # jobs with room in their window


class JobTable:
    def __init__(self) -> None:
        self.by_number: dict[int, Job] = {}
        self.tasks: dict[int, dict[int, Task]] = {}  # by job, then by index
        self.submissions: OrderedDict[bytes, Submission] = OrderedDict()
        self.generations: dict[str, int] = {}  # of accounts' keys
        self.generations_seq = 0
        self.last_number = 0
        self.held_through = 0
        self.forgotten_through = -math.inf  # a submission up to this time might be a replay
        self.changes: JobChanges | None = None  # only a leader has them noted
        self._unshared: set[int] = set()  # jobs whose tasks no snapshot is reading
        # Indexes:
        self.live: dict[int, Activity] = {}
        self.live_bytes = 0
        self.attempts: dict[str, TaskKey] = {}  # by request id, until they have an outcome
        self._dependents: dict[int, dict[int, None]] = {}
        # Of the jobs that have ended, oldest first:
        self.ended: OrderedDict[int, None] = OrderedDict()
        self.ended_with_tasks: OrderedDict[int, None] = OrderedDict()
        self.ended_with_programs: OrderedDict[int, None] = OrderedDict()
        self.ended_bytes = 0
        self.ended_tasks = 0

    def attempt_of(self, request_id: str) -> Attempt | None:
        key = self.attempts.get(request_id)
        return key and self.tasks[key.job][key.task].attempt

    def has_tasks_to_start(self, number: int) -> bool:
        job = self.by_number[number]
        activity = self.live.get(number)
        return bool(activity and activity.running + sum(job.ended.values()) < job.spec.task_count)

    def is_held(self, job: Job) -> bool:
        return job.number <= self.held_through and job.state is None

    def is_withdrawn(self, spec: JobSpec) -> bool:
        """Whether the key that sealed it has been withdrawn."""
        return spec.generation < self.generations.get(spec.account, 0)

    def share_tasks(self) -> Mapping[int, Mapping[int, Task]]:
        """All tasks as they are now. A job's are copied when one of them next changes."""
        self._unshared.clear()
        return self.tasks.copy()

    # What becomes of an attempt's request

    def on_queued(self, request_id: str) -> None:
        self.live[self.attempts[request_id].job].queued[request_id] = None

    def on_granted(self, request_id: str) -> None:
        number = self.attempts[request_id].job
        self.live[number].queued.pop(request_id, None)
        if self.changes:
            self.changes.granted[number] = None
        self.on_changed(request_id)

    def on_ended(self, request_id: str, reason: str, detail: str) -> None:
        self.live[self.attempts[request_id].job].queued.pop(request_id, None)
        self._change_attempt(request_id, ended=(reason, detail))

    def on_changed(self, request_id: str) -> None:
        if self.changes:
            self.changes.tasks[self.attempts[request_id]] = None

    # Decisions

    def apply_submit(self, d: ledger.Submitted) -> None:
        job = Job(d["job"], JobSpec.decode(d["spec"]), d["spec"], d["at"], d["reply"])
        self.last_number = job.number
        self.submissions[submission_digest(job.spec)] = Submission(
            job.number, job.spec.time, job.at
        )
        self._add(job, has_tasks=True)

    def apply_part(self, d: ledger.PartStored) -> None:
        job = self.by_number[d["job"]]
        self._put(job._replace(parts={**job.parts, d["part"]: d["sealed"]}))
        if job.state is None:
            self.live_bytes += len(d["sealed"])
        else:
            self.ended_bytes += len(d["sealed"])
            if d["part"] != PATHS_PART:
                self.ended_with_programs[job.number] = None

    def apply_unblock(self, d: ledger.Unblocked) -> None:
        job = self.by_number[d["job"]]
        self._stop_depending(job)
        self._put(job._replace(unblocked_at=d["at"]))

    def apply_halt(self, d: ledger.Halted) -> None:
        halt = Halt(d["state"], d["cause"], d["detail"], d["spares_running"])
        self._put(self.by_number[d["job"]]._replace(halt=halt))
        self._note_tasks(d["job"])

    def apply_cancel_task(self, d: ledger.TaskCancelled) -> None:
        key = TaskKey(d["job"], d["task"])
        self._put_task(key, self._take_up(key)._replace(is_cancelled=True))

    def apply_attempt(self, d: ledger.AttemptBegun) -> None:
        key = TaskKey(d["job"], d["task"])
        task = self._take_up(key)
        self.attempts[d["id"]] = key
        self._put_task(
            key, task._replace(number=d["number"], not_before=0.0, attempt=Attempt(d["id"]))
        )

    def apply_start(self, d: ledger.AttemptStarted) -> None:
        job = self.by_number[self.attempts[d["id"]].job]
        if job.started_at is None:
            self._put(job._replace(started_at=d["at"]))
        self.live[job.number].running += 1
        self._change_attempt(d["id"], start=_start_of(d))

    def apply_result(self, d: ledger.SlotEnded) -> None:
        attempt = self._attempt(d["id"])
        result = _result_of(d)
        if attempt.result and attempt.result.weight >= result.weight:
            result = attempt.result
        self._change_attempt(d["id"], reported=attempt.reported | 1 << d["slot"], result=result)

    def apply_outcome(self, d: ledger.AttemptConcluded) -> None:
        was_started = self._attempt(d["id"]).start is not None
        key = self.attempts.pop(d["id"])
        outcome = _outcome_of(d)
        task = self.tasks[key.job][key.task]
        task = task._replace(outcomes=(*task.outcomes, outcome)[-OUTCOMES_KEPT:], attempt=None)
        self.live[key.job].running -= was_started
        if d.get("passes_over"):
            job = self.by_number[key.job]
            self._put(job._replace(passed_over=(*job.passed_over, _result_of(d))))
            self._note_tasks(key.job)
        if d["then"] != "requeue":
            self._end_task(key, task, d["then"], outcome.cause)
            return
        tallies = {**task.tallies, outcome.cause: task.tallies.get(outcome.cause, 0) + 1}
        self._put_task(key, task._replace(tallies=tallies, not_before=d.get("not_before", 0.0)))

    def apply_drop_task(self, d: ledger.TaskDropped) -> None:
        key = TaskKey(d["job"], d["task"])
        self._end_task(key, self.tasks[key.job][key.task], d["state"], d["cause"])

    def apply_finish(self, d: ledger.Finished) -> None:
        job = self.by_number[d["job"]]
        del self.live[job.number]
        self._unshared.discard(job.number)
        self.live_bytes -= job.size
        self._stop_depending(job)
        job = job._replace(state=d["state"], ended_at=d["at"])
        if job.state == "succeeded":
            job = job.without_program()
        self._put(job)
        self._index_ended(job)
        if self.changes:
            self.changes.jobs.update(self._dependents.get(job.number, {}))

    def apply_prune(self, d: ledger.Pruned) -> None:
        numbers = d.get("jobs", [])
        for number in (*d.get("programs_of", ()), *numbers):
            job = self.by_number[number]
            self.by_number[number] = job.without_program()
            self.ended_bytes -= job.size - self.by_number[number].size
            self.ended_with_programs.pop(number, None)
        for number in (*d.get("tasks_of", ()), *numbers):
            self.ended_tasks -= len(self.tasks.pop(number, ()))
            self.ended_with_tasks.pop(number, None)
        for number in numbers:
            self.ended_bytes -= self.by_number.pop(number).size
            del self.ended[number]
        for _ in range(d.get("submissions", 0)):
            digest, known = self.submissions.popitem(last=False)
            if known.job in self.live:
                self.submissions[digest] = known._replace(at=d["at"])
            else:
                self.forgotten_through = max(self.forgotten_through, known.time)

    def apply_generation(self, d: ledger.GenerationRaised) -> None:
        self.generations[d["account"]] = d["generation"]
        self.generations_seq = d["seq"]
        self.note_all()

    def apply_hold(self, d: ledger.JobsHeld) -> None:
        self.held_through = self.last_number = d["last_job"]
        # The lost decisions' submissions may still be in `requests`, and may have run.
        self.forgotten_through = max(self.forgotten_through, d["at"])
        self.note_all()

    # Records of snapshots

    def apply_job_counters(self, d: ledger.JobCounters) -> None:
        self.last_number = d["last_job"]
        self.held_through = d["held_through"]
        self.forgotten_through = d["forgotten_through"]
        self.generations_seq = d["generations_seq"]

    def apply_submission(self, d: ledger.SubmissionKnown) -> None:
        self.submissions[d["digest"]] = Submission(d["job"], d["time"], d["at"])

    def apply_job(self, d: ledger.JobKept) -> None:
        job = Job(
            number=d["job"],
            spec=JobSpec.decode(d["spec"]),
            raw=d["spec"],
            at=d["at"],
            reply=d["reply"],
            unblocked_at=d["unblocked_at"],
            started_at=d["started_at"],
            ended_at=d["ended_at"],
            state=d["state"],
            halt=Halt(**d["halt"]) if d["halt"] else None,
            begun=d["begun"],
            ended=d["ended"],
            passed_over=tuple(map(_result_of, d["passed_over"])),
            outcome=_outcome_of(d["outcome"]) if d["outcome"] else None,
        )
        self._add(job, has_tasks=d["has_tasks"])

    def apply_task(self, d: ledger.TaskKept) -> None:
        key = TaskKey(d["job"], d["task"])
        task = self.tasks[key.job][key.task] = Task(
            number=d["number"],
            outcomes=tuple(map(_outcome_of, d["outcomes"])),
            state=d.get("state"),
            cause=d.get("cause"),
            tallies=d.get("tallies", _NO_TALLIES),
            not_before=d.get("not_before", 0.0),
            is_cancelled=d.get("is_cancelled", False),
            attempt=_attempt_of(d["attempt"]) if "attempt" in d else None,
        )
        if key.job in self.ended:
            self.ended_tasks += 1
        elif task.state is None:
            self.live[key.job].tasks[key.task] = None
        if task.attempt:
            self.attempts[task.attempt.id] = key
            self.live[key.job].running += task.attempt.start is not None

    def add_ended_from(self, other: "JobTable") -> None:
        """For a copy that began without them, and is only looked at."""
        for number in other.ended.keys() - self.by_number.keys():
            self.by_number[number] = other.by_number[number]
            if number in other.tasks:
                self.tasks[number] = other.tasks[number]
            self._index_ended(self.by_number[number])

    def note_all(self) -> None:
        if self.changes:
            self.changes.jobs.update(dict.fromkeys(self.live))

    def _add(self, job: Job, *, has_tasks: bool) -> None:
        self._put(job)
        if has_tasks:
            self.tasks[job.number] = {}
        if job.state:
            self._index_ended(job)
            return
        self.live[job.number] = Activity()
        self.live_bytes += job.size
        if job.unblocked_at is None:
            for other in (*job.spec.after_ok, *job.spec.after_any):
                self._dependents.setdefault(other, {})[job.number] = None

    def _index_ended(self, job: Job) -> None:
        self.ended[job.number] = None
        self.ended_bytes += job.size
        if job.number in self.tasks:
            self.ended_with_tasks[job.number] = None
            self.ended_tasks += len(self.tasks[job.number])
        if job.parts.keys() - {PATHS_PART}:
            self.ended_with_programs[job.number] = None

    def _stop_depending(self, job: Job) -> None:
        for other in {*job.spec.after_ok, *job.spec.after_any} if job.unblocked_at is None else ():
            del self._dependents[other][job.number]
            if not self._dependents[other]:
                del self._dependents[other]

    def _take_up(self, key: TaskKey) -> Task:
        """The task, which gets a record if it has none."""
        tasks = self._tasks_to_change(key.job)
        if key.task not in tasks:
            tasks[key.task] = Task()
            self.live[key.job].tasks[key.task] = None
            job = self.by_number[key.job]
            begun = job.begun
            while begun < job.spec.task_count and job.spec.index_at(begun) in tasks:
                begun += 1
            self.by_number[key.job] = job._replace(begun=begun)
        return tasks[key.task]

    def _end_task(self, key: TaskKey, task: Task, state: FinalState, cause: Cause) -> None:
        self._tasks_to_change(key.job)[key.task] = Task(task.number, task.outcomes, state, cause)
        del self.live[key.job].tasks[key.task]
        job = self.by_number[key.job]
        outcome = job.outcome
        if task.outcomes and task.outcomes[-1].cause == cause and _stands_for(job, state):
            outcome = task.outcomes[-1]
        ended = {**job.ended, state: job.ended.get(state, 0) + 1}
        self._put(job._replace(ended=ended, outcome=outcome))

    def _attempt(self, request_id: str) -> Attempt:
        if (attempt := self.attempt_of(request_id)) is None:
            raise KeyError(request_id)
        return attempt

    def _change_attempt(self, request_id: str, **fields: object) -> None:
        attempt = self._attempt(request_id)._replace(**fields)  # type: ignore[arg-type]
        key = self.attempts[request_id]
        self._put_task(key, self.tasks[key.job][key.task]._replace(attempt=attempt))

    def _put(self, job: Job) -> None:
        self.by_number[job.number] = job
        if self.changes:
            self.changes.jobs[job.number] = None

    def _put_task(self, key: TaskKey, task: Task) -> None:
        self._tasks_to_change(key.job)[key.task] = task
        if self.changes:
            self.changes.tasks[key] = None

    def _tasks_to_change(self, number: int) -> dict[int, Task]:
        if number not in self._unshared:
            self._unshared.add(number)
            self.tasks[number] = self.tasks[number].copy()
        return self.tasks[number]

    def _note_tasks(self, number: int) -> None:
        if self.changes:
            self.changes.tasks.update({(number, index): None for index in self.live[number].tasks})


def submission_digest(spec: JobSpec) -> bytes:
    """Each account has ids of its own."""
    return hashlib.blake2b(pack([spec.account, spec.uid, spec.id]), digest_size=12).digest()


def _stands_for(job: Job, state: FinalState) -> bool:
    """Whether a task that ends so says more of the job than those that ended before it."""
    if "failed" in job.ended:
        return False
    return state == "failed" or "cancelled" not in job.ended


def _result_of(d: ledger.ResultRecord) -> Result:
    node = d["node"] and sys.intern(d["node"])
    return Result(d["cause"], d["exit_status"], d["signal"], sys.intern(d["detail"]), node)


def _outcome_of(d: ledger.OutcomeRecord) -> Outcome:
    return Outcome(d["number"], d["started_at"], d["at"], *_result_of(d))


def _start_of(d: ledger.StartRecord) -> Start:
    return Start(d["at"], d["incarnations"], d["address"], d["port"])


def _attempt_of(d: ledger.AttemptRecord) -> Attempt:
    return Attempt(
        id=d["id"],
        start=_start_of(d["start"]) if d["start"] else None,
        reported=sum(1 << slot for slot in d["reported"]),
        result=_result_of(d["result"]) if d["result"] else None,
        ended=(d["ended"][0], d["ended"][1]) if d["ended"] else None,
    )
