"""A submitted job: its clear part, and the names of its attempts.

The clear part travels as the bytes that were submitted, because every seal covers those bytes.
"""

import bisect
import functools
import itertools
import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from slotbus.messages import limits
from slotbus.messages.codec import Message
from slotbus.messages.fields import Counter, Name, PositiveSeconds, RequestId

JobState = Literal["blocked", "queued", "running", "succeeded", "failed", "cancelled"]
FinalState = Literal["succeeded", "failed", "cancelled"]
FINAL_STATES: tuple[FinalState, ...] = ("succeeded", "failed", "cancelled")

Cause = Literal[
    "exit",
    "out_of_memory",
    "over_memory",  # it held more of a card's memory than its share
    "idle",
    "time_limit",
    "preempted",
    "drained",
    "rebooted",
    "card_failed",
    "lost",
    "could_not_start",
    "cancelled",
    "not_ready",  # its machines did not say in time that they were ready
    "queue_timeout",
    "dependency",
    "bad_seal",
    "key_withdrawn",
    "held",  # it was restored from a backup
]

SignalName = Literal["HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU", "WINCH"]

# A job's sealed parts by number. `Lines` take this one and all after it.
PATHS_PART = 0
PROGRAM_PART = 1
FIRST_LINES_PART = 2

ANY_ACCOUNT = "*"

# The fields of a `Request` that a job may have. Its owner is its account.
JOB_TERMS = frozenset(
    {
        *("profile", "count", "gpu_memory", "node", "constraints", "pack_by", "spread_by", "role"),
        *("gpu_resources", "wait_s", "max_runtime_s", "priority", "tenant", "preemptible"),
    }
)

JobNumber = Annotated[int, Field(ge=1, lt=2**63)]
TaskIndex = Annotated[int, Field(ge=0, le=limits.MAX_TASK_INDEX)]
IndexRange = Annotated[list[TaskIndex], Field(min_length=3, max_length=3)]
Dependencies = Annotated[list[JobNumber], Field(max_length=limits.MAX_DEPENDENCIES)]
Repeats = Annotated[int, Field(ge=0, le=limits.MAX_RETRIES)]

_ATTEMPT_ID = re.compile(r"@(\d{1,19})(?:_(\d{1,10}))?\.(\d{1,19})", re.ASCII)


class JobSpec(Message):
    """What the allocator must know of a job, and any viewer may read."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["job_spec"] = "job_spec"
    id: RequestId = Field(description="The submission's. Sent again, it is the same job")
    time: float = Field(allow_inf_nan=False, description="Within an hour of the broker's clock")
    account: Name
    uid: Counter
    generation: Counter = Field(0, description="Of the account's key")
    key_id: Name = Field(description="Of the job key that the account's key comes from")
    secret_hash: str = Field(pattern="^[0-9a-f]{32}$", description="Of the secret that cancels it")
    name: Name
    terms: dict[str, Any] = Field(description="Fields of a request. With no wait_s it waits on")
    indexes: list[IndexRange] = Field(
        [],
        max_length=limits.MAX_INDEX_RANGES,
        description="An array's tasks, as rising ranges of [first, last, step]. Empty: one task",
    )
    at_once: int | None = Field(None, ge=1, description="The most tasks that may run together")
    line_parts: list[TaskIndex] = Field(
        [], max_length=limits.MAX_LINE_PARTS, description="The first index in each part of lines"
    )
    after_ok: Dependencies = []
    after_any: Dependencies = []
    retries: Repeats = Field(0, description="After a failure of its own")
    time_limit_retries: Repeats = Field(0, description="More, that only a time limit uses")
    requeue: bool = Field(True, description="After preemption, a drain, a reboot or a failed card")
    keep_running: bool = Field(False, description="Start it again whenever it ends")
    signal: SignalName | None = Field(None, description="For a notice with a deadline; None: TERM")
    signal_before_s: PositiveSeconds | None = Field(
        None, description="Also send it this long before the time limit"
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if unknown := self.terms.keys() - JOB_TERMS:
            raise ValueError(f"terms: a job cannot have {min(unknown)[:64]!r}")
        previous = -1
        for first, last, step in self.indexes:
            if not previous < first <= last or not step:
                raise ValueError("indexes: ranges must rise and not overlap, by steps of 1 or more")
            previous = last
        if self.task_count > limits.MAX_TASKS:
            raise ValueError(f"{self.task_count:,} tasks; the limit is {limits.MAX_TASKS:,}")
        starts = self.line_parts
        if starts and (starts != sorted(set(starts)) or starts[0] > self.index_at(0)):
            raise ValueError("line_parts must rise, from the first task's index")
        return self

    @property
    def is_array(self) -> bool:
        return bool(self.indexes)

    @property
    def task_count(self) -> int:
        return self._tasks_before[-1] if self.indexes else 1

    @property
    def part_count(self) -> int:
        return FIRST_LINES_PART + len(self.line_parts)

    def index_at(self, position: int) -> int:
        """The index of the task at this place in the array. A lone task has index 0."""
        if not self.indexes:
            return 0
        number = bisect.bisect_right(self._tasks_before, position) - 1
        first, _, step = self.indexes[number]
        return first + step * (position - self._tasks_before[number])

    def has_task(self, index: int) -> bool:
        if not self.indexes:
            return index == 0
        number = bisect.bisect_right(self.indexes, index, key=lambda each: each[0]) - 1
        first, last, step = self.indexes[number]
        return index in range(first, last + 1, step)

    def parts_for(self, index: int) -> list[int]:
        """The sealed parts that a machine needs to start this task."""
        lines = bisect.bisect_right(self.line_parts, index)
        return [PATHS_PART, PROGRAM_PART, *([FIRST_LINES_PART + lines - 1] if lines else [])]

    @functools.cached_property
    def _tasks_before(self) -> list[int]:
        sizes = ((last - first) // step + 1 for first, last, step in self.indexes)
        return [0, *itertools.accumulate(sizes)]


def task_name(job: int, index: int | None) -> str:
    """`42`, or `42_7` for a task of an array."""
    return str(job) if index is None else f"{job}_{index}"


def attempt_id(job: int, index: int | None, attempt: int) -> str:
    """The request id of an attempt's lease, such as `@42_7.1`. No client may use this form."""
    return f"@{task_name(job, index)}.{attempt}"


def parse_attempt_id(request_id: str) -> tuple[int, int | None, int] | None:
    """The job, the index and the attempt's number, if the id has that form."""
    match = _ATTEMPT_ID.fullmatch(request_id)
    if match is None:
        return None
    job, index, attempt = match.groups()
    return int(job), None if index is None else int(index), int(attempt)
