"""Opens a job's sealed parts, and checks an offer against what was sealed. There is no I/O here.

The seals cover the spec, so an offer that fits the spec fits what the account submitted.
"""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from slotbus.messages.attachments import Offer
from slotbus.messages.jobs import FIRST_LINES_PART, PATHS_PART, PROGRAM_PART, JobSpec, attempt_id
from slotbus.messages.requests import Request, request_of
from slotbus.messages.sealed_parts import Lines, Paths, Program
from slotbus.reporter.warning import WarningTerms
from slotbus.resources import ResourceProfile
from slotbus.runtime.accounts import Account
from slotbus.sealing import AccountKey, BadSealError

# An array's tasks share their parts, which can take longer to open than a short task takes to run.
_JOBS_CACHED = 8


@dataclass(frozen=True)
class OpenedJob:
    """One slot of an attempt, with all that was sealed for it."""

    offer: Offer
    spec: JobSpec
    account: Account
    paths: Paths = field(repr=False)
    program: Program = field(repr=False)
    lines: Mapping[int, list[bytes]] | None = field(repr=False)
    """Of a sweep: by task, the arguments in the part that has this one's."""

    @property
    def argv(self) -> list[bytes]:
        return [*self.program.argv, *(self.lines[self.offer.task] if self.lines else ())]

    def for_task(self, offer: Offer) -> "OpenedJob | None":
        """The same for another task of the array, if what was opened allows that one too."""
        if self.lines is not None and offer.task not in self.lines:
            return None
        sibling = replace(self, offer=offer)
        return sibling if sibling.argv and not _why_not_its_slot(offer, self.spec) else None

    @property
    def is_of_sweep(self) -> bool:
        return len(self.argv) > len(self.program.argv)

    @property
    def warning(self) -> WarningTerms:
        return WarningTerms.of(self.spec.signal, self.spec.signal_before_s)


@functools.lru_cache(_JOBS_CACHED)
def read_spec(raw: bytes) -> JobSpec:
    return JobSpec.decode(raw)


def open_job(
    offer: Offer, spec: bytes, sealed: Mapping[int, bytes], key: AccountKey, account: Account
) -> OpenedJob:
    """Raises BadSealError."""
    paths, program = _open_program(key, spec, sealed[PATHS_PART], sealed[PROGRAM_PART])
    lines = None
    if (part := max(sealed)) >= FIRST_LINES_PART:
        lines = _open_lines(key, spec, part, sealed[part])
        if offer.task not in lines:
            raise BadSealError(f"sealed part {part} has no line for task {offer.task}")
    job = OpenedJob(offer, read_spec(spec), account, paths, program, lines)
    if not job.argv:
        raise BadSealError("the job has no command")
    return job


def why_not_as_submitted(offer: Offer, spec: JobSpec, node_names: Collection[str]) -> str | None:
    """Raises MessageError if the job's terms are not valid."""
    if (node := request_of(spec).node) not in (None, *node_names):
        return f"the job is for {node}"
    return _why_not_its_slot(offer, spec)


def _why_not_its_slot(offer: Offer, spec: JobSpec) -> str | None:
    request = request_of(spec)
    index = offer.task if spec.is_array else None
    if not spec.has_task(offer.task):
        return f"the job has no task {offer.task}"
    if offer.request_id != attempt_id(offer.job, index, offer.attempt):
        return f"lease {offer.request_id} is not for this attempt"
    if offer.count != request.count or offer.slot >= request.count:
        return f"slot {offer.slot} of {offer.count} was offered to a job of {request.count}"
    held = ResourceProfile.from_wire(offer.held["profile"])
    if not _is_what_was_asked(held, request):
        return f"the slot has {held}, and the job asked for {request.profile}"
    return None


def _is_what_was_asked(held: ResourceProfile, request: Request) -> bool:
    """A slot may hold more: a share is rounded up to its memory, and a device may draw CPUs."""
    asked = request.profile
    if asked is ResourceProfile.UNKNOWN:
        return True
    cards = max(math.ceil(asked.gpu), 1 if request.gpu_memory else 0)
    return held.covers(asked) and held.gpu <= cards


@functools.lru_cache(_JOBS_CACHED)
def _open_program(
    key: AccountKey, spec: bytes, paths: bytes, program: bytes
) -> tuple[Paths, Program]:
    return (
        key.unseal(spec, PATHS_PART, paths, Paths),
        key.unseal(spec, PROGRAM_PART, program, Program),
    )


@functools.lru_cache(_JOBS_CACHED)
def _open_lines(key: AccountKey, spec: bytes, part: int, sealed: bytes) -> dict[int, list[bytes]]:
    lines = key.unseal(spec, part, sealed, Lines)
    return dict(zip(lines.indexes, lines.arguments, strict=False))
