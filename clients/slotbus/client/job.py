"""A handle on a job that the pool keeps. The job needs neither the handle nor its client."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from slotbus.client.arrays import as_ranges
from slotbus.client.drafts import Draft
from slotbus.client.errors import InvalidError, NoAnswerError
from slotbus.client.job_calls import JobCalls
from slotbus.client.job_options import Dependencies, job_numbers
from slotbus.messages import Answer, JobStatus
from slotbus.messages.answers import TaskStatus
from slotbus.messages.codec import Message
from slotbus.messages.jobs import (
    FINAL_STATES,
    FIRST_LINES_PART,
    PATHS_PART,
    PROGRAM_PART,
    JobSpec,
    task_name,
)
from slotbus.messages.log_names import log_name
from slotbus.messages.sealed_parts import Lines, Paths, Program
from slotbus.runtime.errors import SlotbusError
from slotbus.sealing import AccountKey, BadSealError

M = TypeVar("M", bound=Message)

# A job's end is announced, so asking is only for an announcement that went astray.
_ASK_AGAIN_S = 20.0
# A task's end is not.
_FIRST_TASK_ASK_S = 0.1
_LONGEST_TASK_ASK_S = 2.0


class LogPaths(NamedTuple):
    output: Path
    error: Path | None  # None: it goes with the output


class BaseJob:
    """What `Job` and `AsyncJob` share. None of it blocks."""

    def __init__(self, status: JobStatus) -> None:
        self.id: int = status.id
        self.name: str = status.name
        self.owner: str = status.owner
        self.is_array: bool = status.is_array
        self.submission_id: str = status.submission_id
        self._first_status = status

    def __repr__(self) -> str:
        return f"<job {self.id} {self.name!r} of {self.owner}>"


class AsyncJob(BaseJob):
    def __init__(self, calls: JobCalls, status: JobStatus) -> None:
        super().__init__(status)
        self._calls = calls

    async def status(self, *, tasks_from: int | None = None) -> JobStatus:
        """How it stands now. With `tasks_from`, it lists a page of tasks from that position."""
        return await self._calls.inspect(self.id, tasks_from=tasks_from)

    async def tasks(self) -> list[TaskStatus]:
        """Every task with its last attempts, by rising index."""
        tasks: list[TaskStatus] = []
        position: int | None = 0
        while position is not None:
            page = await self._calls.inspect(self.id, tasks_from=position)
            tasks += self._listed(page)
            position = page.next_position
        return tasks

    async def task(self, index: int | None = None) -> TaskStatus:
        """One task of an array, or the only one of another job."""
        if index is None and self.is_array:
            raise InvalidError(f"job {self.id} is an array, so name one of its tasks")
        return self._listed(await self._calls.inspect(self.id, task=index or 0))[0]

    async def wait(self, timeout_s: float | None = None) -> JobStatus:
        """Wait for its end, through any outage. After `timeout_s`, raises TimeoutError."""
        channel = await self._calls.connect()
        ended: asyncio.Future[JobStatus] = channel.loop.create_future()

        def hear(answer: Answer) -> None:
            # Another account may use the same submission id.
            if not isinstance(answer, JobStatus) or answer.id != self.id:
                return
            if answer.state in FINAL_STATES and not ended.done():
                ended.set_result(answer)

        channel.watch(self.submission_id, hear)
        try:
            async with _giving_up(timeout_s, f"job {self.id}"):
                while not ended.done():
                    # Under this id, the answer comes where the announcement will.
                    with contextlib.suppress(NoAnswerError):
                        await self._calls.inspect(self.id, request_id=self.submission_id)
                    await asyncio.wait([ended], timeout=_ASK_AGAIN_S)
            return ended.result()
        finally:
            channel.unwatch(self.submission_id, hear)

    async def wait_task(self, index: int, timeout_s: float | None = None) -> TaskStatus:
        """Like `wait`, for one task of an array."""
        pause_s = _FIRST_TASK_ASK_S
        async with _giving_up(timeout_s, f"task {task_name(self.id, index)}"):
            while True:
                with contextlib.suppress(NoAnswerError):
                    if (task := await self.task(index)).state in FINAL_STATES:
                        return task
                await asyncio.sleep(pause_s)
                pause_s = min(pause_s * 1.5, _LONGEST_TASK_ASK_S)

    async def cancel(self, task: int | None = None) -> JobStatus:
        """Cancel it, or one task. What runs is stopped, and `wait` returns once that is done."""
        return await self._calls.cancel(self._first_status, task)

    async def log_paths(self, node: str, task: int | None = None, rank: int = 0) -> LogPaths:
        """Where a task that runs on `node` writes. Only its owner can ask."""
        spec, paths = await self._open(PATHS_PART, Paths)

        def path(pattern: bytes) -> Path:
            name = log_name(pattern, spec, self.id, task or 0, rank, node)
            return Path(os.fsdecode(paths.folder), os.fsdecode(name))

        return LogPaths(path(paths.output), path(paths.error) if paths.error else None)

    async def spec(self) -> JobSpec:
        """Its clear part, as it was submitted: terms, indexes, dependencies and retries."""
        return JobSpec.decode((await self._calls.inspect(self.id, part=PATHS_PART)).spec)

    async def contents(self) -> tuple[Paths, Program]:
        """Where it runs and what, for its owner to submit more like it."""
        await self._key_to_seal_anew()
        _, paths = await self._open(PATHS_PART, Paths)
        _, program = await self._open(PROGRAM_PART, Program)
        return paths, program

    async def line(self, index: int) -> list[str] | None:
        """The task's item of `each`, if the job was given one. Only its owner can ask."""
        part = (await self.spec()).parts_for(index)[-1]
        if part < FIRST_LINES_PART:
            return None
        _, lines = await self._open(part, Lines)
        words = dict(zip(lines.indexes, lines.arguments, strict=True)).get(index)
        return None if words is None else [os.fsdecode(word) for word in words]

    async def retry(
        self, *, after_ok: Dependencies | None = None, submission_id: str | None = None
    ) -> "AsyncJob":
        """Submit the tasks that did not succeed as a new job, with the same indexes.

        `after_ok` takes the place of dependencies that can no longer be met.
        """
        status = await self.status()
        is_held = status.cause == "held" and status.state not in FINAL_STATES
        if status.state == "succeeded":
            raise InvalidError(f"job {self.id} succeeded, so there is nothing to retry")
        if status.state not in FINAL_STATES and not is_held:
            raise InvalidError(f"job {self.id} is still {status.state}; wait for it, or cancel it")
        key = await self._key_to_seal_anew()
        spec, paths = await self._open(PATHS_PART, Paths)
        _, program = await self._open(PROGRAM_PART, Program)
        lines: dict[int, list[bytes]] = {}
        for part in range(FIRST_LINES_PART, spec.part_count):
            _, some = await self._open(part, Lines)
            lines.update(zip(some.indexes, some.arguments, strict=True))
        fields = spec.model_dump() | await self._dependencies_left(spec, status, after_ok)
        if is_held:
            await self.cancel()
            await self.wait()
        if spec.is_array:
            left = [task.index or 0 for task in await self.tasks() if task.state != "succeeded"]
            if not left:
                raise InvalidError(f"every task of job {self.id} succeeded")
            fields["indexes"] = as_ranges(left)
            lines = {index: lines[index] for index in left if lines}
        draft = Draft(fields, paths, program, lines)
        retried = await self._calls.submit_with(key, draft, submission_id, None)
        return AsyncJob(self._calls, retried)

    async def _key_to_seal_anew(self) -> AccountKey:
        key = await self._calls.own_key(self._first_status)
        # Else whoever stole the old key could have its owner seal a job of theirs anew. If this
        # machine has not heard of the withdrawal yet, the allocator refuses `key` as stale.
        if self._first_status.generation < key.generation:
            raise InvalidError(
                f"job {self.id} was sealed with a key that has since been withdrawn, so it may "
                "not be yours; submit it anew"
            )
        return key

    async def _dependencies_left(
        self, spec: JobSpec, status: JobStatus, replacing: Dependencies | None
    ) -> dict[str, list[int]]:
        """Those that a retry must still wait for. A job that has started had met them all."""
        left = {"after_ok": job_numbers([] if replacing is None else replacing), "after_any": []}
        if status.started_at is not None:
            return left
        for kind, numbers in (("after_ok", spec.after_ok), ("after_any", spec.after_any)):
            for number in numbers:
                state = await self._state_of(number)
                has_ended = state in (*FINAL_STATES, "forgotten")
                if state == "succeeded" or (has_ended and kind == "after_any"):
                    continue
                if not has_ended and state != "held":
                    left[kind].append(number)
                elif replacing is None:
                    raise InvalidError(
                        f"job {self.id} was to wait for job {number} (now {state}). Retry that "
                        "first, and give its new number with --after-ok"
                    )
        return left

    async def _state_of(self, number: int) -> str:
        try:
            status = await self._calls.inspect(number)
        except InvalidError as error:
            if error.reason != "unknown_job":
                raise
            return "forgotten"
        return "held" if (status.state, status.cause) == ("blocked", "held") else status.state

    async def _open(self, part: int, model: type[M]) -> tuple[JobSpec, M]:
        key = await self._calls.key_of(self._first_status)
        kept = await self._calls.inspect(self.id, part=part)
        if kept.spec is None or kept.sealed is None:
            raise SlotbusError(f"the pool no longer has all of job {self.id}; submit it anew")
        try:
            return JobSpec.decode(kept.spec), key.unseal(kept.spec, part, kept.sealed, model)
        except BadSealError as error:
            raise SlotbusError(f"cannot open job {self.id}: {error}") from None

    def _listed(self, status: JobStatus) -> list[TaskStatus]:
        if status.listed is None:
            raise SlotbusError(f"the pool still knows job {self.id}, but has forgotten its tasks")
        return status.listed


@contextlib.asynccontextmanager
async def _giving_up(timeout_s: float | None, what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError:
        raise TimeoutError(f"{what} has not ended within {timeout_s:g} s") from None
