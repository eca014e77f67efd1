"""A job before it is sealed, and the `submit` messages that it makes. There is no I/O here.

Every limit on a submission's size is checked here, before anything is sent.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slotbus.client.errors import InvalidError
from slotbus.client.terms import build
from slotbus.messages import MessageError, Submit, limits
from slotbus.messages.codec import Message
from slotbus.messages.credentials import hash_secret
from slotbus.messages.jobs import PATHS_PART, PROGRAM_PART, JobSpec
from slotbus.messages.sealed_parts import Lines, Paths, Program
from slotbus.sealing import AccountKey

# A machine opens a whole part to start one task, so parts are as small as their number allows.
_LINES_PART_BYTES = 32 * 1024
_WORD_OVERHEAD_BYTES = 3
_PART_OVERHEAD_BYTES = 5
# For a message's ids, secrets and field names.
_ENVELOPE_BYTES = 8 * 1024


@dataclass(frozen=True)
class Draft:
    fields: Mapping[str, Any]  # of its spec, but for those that say who submits it and when
    paths: Paths
    program: Program
    lines: Mapping[int, list[bytes]]  # more arguments, by rising index


def submissions(
    draft: Draft, key: AccountKey, submission_id: str, time: float, tenant_key: str | None
) -> list[Submit]:
    """As few messages as hold it. Each carries the same spec."""
    lines = _split(draft.lines)
    secret = key.secret_for(submission_id)
    own = {
        "id": submission_id,
        "time": time,
        "account": key.account,
        "uid": key.uid,
        "generation": key.generation,
        "key_id": key.key_id,
        "secret_hash": hash_secret(submission_id, secret).hex(),
        "line_parts": [part.indexes[0] for part in lines],
    }
    spec = build(JobSpec, {**draft.fields, **own}).encode()
    if len(spec) > limits.MAX_SPEC_BYTES:
        raise InvalidError(
            f"the job's terms and indexes take {len(spec):,} bytes; "
            f"the limit is {limits.MAX_SPEC_BYTES:,}"
        )
    room = limits.MAX_SUBMISSION_BYTES - _ENVELOPE_BYTES - len(spec)
    contents = [draft.paths, draft.program, *lines]
    sealed = [_seal(key, spec, part, content, room) for part, content in enumerate(contents)]
    common = {"request_id": submission_id, "spec": spec, "secret": secret, "tenant_key": tenant_key}
    return [
        build(Submit, common | {"first_part": first, "sealed": parts})
        for first, parts in _pack(sealed, room).items()
    ]


def _split(lines: Mapping[int, list[bytes]]) -> list[Lines]:
    """Into parts of about one size."""
    sizes = [
        sum(map(len, words), _WORD_OVERHEAD_BYTES * (len(words) + 1)) for words in lines.values()
    ]
    part_bytes = max(_LINES_PART_BYTES, math.ceil(sum(sizes) / limits.MAX_LINE_PARTS))
    offsets = itertools.accumulate(sizes, initial=0)
    parts: dict[int, list[int]] = {}
    for index, offset in zip(lines, offsets, strict=False):
        parts.setdefault(offset // part_bytes, []).append(index)
    return [
        Lines(indexes=indexes, arguments=[lines[index] for index in indexes])
        for indexes in parts.values()
    ]


def _seal(key: AccountKey, spec: bytes, part: int, content: Message, room: int) -> bytes:
    if part == PATHS_PART:
        trouble = "the names of the folder and the logs are too long"
        room = limits.MAX_PATHS_BYTES
    elif part == PROGRAM_PART:
        trouble = "the command, script and environment are too large; keep data in files"
    else:
        trouble = (
            f"the lines are too large for a job's {limits.MAX_LINE_PARTS} parts; submit several"
        )
    try:
        sealed = key.seal(spec, part, content)
    except MessageError as error:
        raise InvalidError(f"{trouble}. Before it is compressed, {error}") from None
    if len(sealed) > room:
        raise InvalidError(
            f"{trouble}. Compressed, it has {len(sealed):,} bytes; the limit is {room:,}"
        )
    return sealed


def _pack(sealed: Sequence[bytes], room: int) -> dict[int, list[bytes]]:
    """Runs of parts that fit in one message, by the number of the first."""
    runs: dict[int, list[bytes]] = {}
    first = 0
    used = 0
    for number, part in enumerate(sealed):
        if used and used + len(part) > room:
            first = number
            used = 0
        runs.setdefault(first, []).append(part)
        used += len(part) + _PART_OVERHEAD_BYTES
    return runs
