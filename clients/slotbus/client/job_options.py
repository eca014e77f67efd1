"""Turns the keywords of `submit` into a `Draft`, or raises `InvalidError` with the cause."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Protocol, cast

from slotbus.client import surroundings
from slotbus.client.arrays import as_ranges, checked_indexes, parse_array
from slotbus.client.drafts import Draft
from slotbus.client.errors import InvalidError
from slotbus.client.shell_lines import in_foreground
from slotbus.client.stop_signals import stop_signal
from slotbus.client.terms import SlotTerms, Terms, build, missing_unit, request_fields
from slotbus.messages import Request, limits
from slotbus.messages.jobs import JOB_TERMS
from slotbus.messages.sealed_parts import Paths, Program
from slotbus.resources.errors import shown

Word = str | bytes | os.PathLike[str]

# Linux starts no program with a longer argument or variable.
MAX_WORD_BYTES = 128 * 1024 - 1
SHELL = ("sh", "-c", "--")

_DEFAULT_OUTPUT = "slotbus-%j.out"
_DEFAULT_GANG_OUTPUT = "slotbus-%j.%t.out"
_AS_IN_SPEC = ("at_once", "retries", "time_limit_retries", "requeue", "keep_running")
_AS_IN_PROGRAM = ("umask", "index_mode", "image")
_MEANT = {"wait_s": "queue_timeout_s", "request_id": "submission_id", "cwd": "chdir"}


class _Numbered(Protocol):
    id: int


Dependencies = int | _Numbered | Iterable[int | _Numbered]


class JobOptions(SlotTerms, total=False):
    """What each task asks for, and how the job runs. None is the same as leaving one out."""

    name: str | None
    submission_id: str | None
    queue_timeout_s: float | None
    script: str | bytes | None
    array: str | Iterable[int] | None
    each: Iterable[Word | Sequence[Word]] | None
    at_once: int | None
    after_ok: Dependencies | None
    after_any: Dependencies | None
    retries: int | None
    time_limit_retries: int | None
    requeue: bool | None
    keep_running: bool | None
    signal: str | int | None
    signal_before_s: float | None
    output: Word | None
    error: Word | None
    chdir: Word | None
    env: Mapping[str, Word] | None
    env_aliases: Mapping[str, str] | None
    clean_env: bool | None
    umask: int | None
    index_mode: bool | None
    image: str | None


def draft_job(argv: Sequence[Word], options: JobOptions, tenant: str | None = None) -> Draft:
    """`tenant` is the client's own, for a job that names none."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if tenant:
        given.setdefault("tenant", tenant)
    _refuse_unknown(given)
    submission_id = given.get("submission_id", "any")
    if not (isinstance(submission_id, str) and submission_id.isprintable()):
        raise InvalidError("a submission's id must be printable text")
    if isinstance(argv, str | bytes | os.PathLike):
        raise InvalidError("argv is a list of words; for a shell's line, give ['sh', '-c', LINE]")
    command = [_encoded(word, "an argument") for word in argv]
    if not (command and command[0]) and ("script" in given or "each" not in given):
        raise InvalidError("there is no command: argv must begin with a program's name")
    lines = _lines(given["each"], has_command=bool(command)) if "each" in given else {}
    command = command or list(map(os.fsencode, SHELL))
    terms = _terms(given)
    fields: dict[str, Any] = {
        "name": _name(given.get("name"), command[0]),
        "terms": terms,
        **_tasks(given, lines),
        **_signal(given),
        **{name: job_numbers(given[name]) for name in ("after_ok", "after_any") if name in given},
        **{name: given[name] for name in _AS_IN_SPEC if name in given},
    }
    return Draft(fields, _paths(given, terms.get("count", 1)), _program(command, given), lines)


def job_numbers(given: Dependencies) -> list[int]:
    jobs = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    numbers: list[Any] = [getattr(job, "id", job) for job in jobs]
    for number in numbers:
        if type(number) is not int:
            raise InvalidError(f"a dependency is a Job or its number, not {shown(number)}")
    numbers = sorted(set(numbers))
    if len(numbers) > limits.MAX_DEPENDENCIES:
        raise InvalidError(
            f"it would wait for {len(numbers):,} jobs; the limit is {limits.MAX_DEPENDENCIES}"
        )
    return numbers


def _refuse_unknown(given: Mapping[str, Any]) -> None:
    known = JobOptions.__annotations__
    for name in given.keys() - known.keys():
        close = [_MEANT[name]] if name in _MEANT else difflib.get_close_matches(name, known, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise InvalidError(f"a job has no option {name!r}{hint}")


def _terms(given: Mapping[str, Any]) -> dict[str, Any]:
    asked = {name: given[name] for name in SlotTerms.__annotations__ if name in given}
    asked["wait_s"] = given.get("queue_timeout_s")
    if "node" in asked:  # its user has chosen the machine, so a job with no GPU may run there too
        asked.setdefault("gpu_resources", True)
    fields = request_fields(cast("Terms", asked))
    if problem := missing_unit(fields):
        raise InvalidError(problem)
    request = build(Request, fields | {"request_id": "any"})
    return {name: value for name, value in request.to_wire().items() if name in JOB_TERMS}


def _tasks(given: Mapping[str, Any], lines: Mapping[int, object]) -> dict[str, Any]:
    array = given.get("array")
    if array is None:
        if "at_once" in given and not lines:
            raise InvalidError("at_once needs an array or each")
        return {"indexes": as_ranges(list(lines))}
    if lines:
        raise InvalidError("give either array or each, not both")
    if not isinstance(array, str):
        return {"indexes": as_ranges(checked_indexes(array))}
    indexes, at_once = parse_array(array)
    return {"indexes": as_ranges(indexes), "at_once": at_once}


def _lines(each: Iterable[Word | Sequence[Word]], *, has_command: bool) -> dict[int, list[bytes]]:
    """One word alone is one more argument or, with no command, a shell's line."""
    if isinstance(each, str | bytes | os.PathLike):
        raise InvalidError("each is a list with one entry for each task, and not a file's name")
    lines = {}
    for index, line in enumerate(each):
        is_list = isinstance(line, (list, tuple))
        words = cast("Sequence[Word]", line if is_list else [line])
        if not has_command and len(words) != 1:
            raise InvalidError("with no command, each entry of each is one line for a shell")
        lines[index] = [_encoded(word, "an argument") for word in words]
        if not has_command and b"&" in lines[index][0]:
            lines[index] = [_in_foreground(lines[index][0], index)]
        if index == limits.MAX_TASKS:
            break
    checked_indexes(lines)
    return lines


def _in_foreground(line: bytes, index: int) -> bytes:
    try:
        return _encoded(in_foreground(os.fsdecode(line)), "an argument")
    except ValueError as error:
        raise InvalidError(f"entry {index} of each: {error}") from None


def _signal(given: Mapping[str, Any]) -> dict[str, Any]:
    if not given.keys() & {"signal", "signal_before_s"}:
        return {}
    name, before_s = stop_signal(
        given.get("signal", "TERM"), given.get("signal_before_s"), given.get("max_runtime_s")
    )
    return {"signal": name, "signal_before_s": before_s}


def _paths(given: Mapping[str, Any], slot_count: int) -> Paths:
    folder = PurePath(os.fsdecode(_encoded(given.get("chdir", "."), "chdir")))
    if not folder.is_absolute():
        folder = surroundings.current_folder() / folder
    fields = {"folder": os.fsencode(folder)}
    default = _DEFAULT_GANG_OUTPUT if slot_count > 1 else _DEFAULT_OUTPUT
    for name, pattern in (("output", given.get("output", default)), ("error", given.get("error"))):
        if pattern is not None:
            fields[name] = _encoded(pattern, name)
            if not fields[name] or fields[name].endswith(b"/"):
                raise InvalidError(f"{name} must name a file, such as logs/%j.out")
    if fields.get("error") == fields["output"]:
        del fields["error"]
    return build(Paths, fields)


def _program(command: list[bytes], given: Mapping[str, Any]) -> Program:
    inherited = {} if given.get("clean_env") else surroundings.travelling(os.environ)
    env = {}
    for name, value in (surroundings.UNBUFFERED | inherited | dict(given.get("env", {}))).items():
        key = _variable_name(name)
        env[key] = _encoded(value, f"the variable {name}", MAX_WORD_BYTES - len(key) - 1)
    aliases = dict(given.get("env_aliases", {}))
    for name in aliases:
        _variable_name(name)
    script = given.get("script")
    fields = {
        "argv": command,
        "script": os.fsencode(script) if isinstance(script, str) else script,
        "env": env,
        "aliases": aliases,
        "umask": surroundings.current_umask(),
    }
    return build(Program, fields | {name: given[name] for name in _AS_IN_PROGRAM if name in given})


def _variable_name(name: str) -> bytes:
    encoded = _encoded(name, "a variable's name")
    if not encoded or b"=" in encoded:
        raise InvalidError(f"{shown(name)} cannot be the name of a variable")
    return encoded


def _name(given: str | None, program: bytes) -> str:
    """Unlike an argument, it must be Unicode."""
    if given is not None:
        return _encoded(given, "name").decode(errors="replace")
    return PurePath(program.decode(errors="replace")).name[: limits.MAX_NAME_LENGTH] or "job"


def _encoded(word: Word, what: str, most_bytes: int = MAX_WORD_BYTES) -> bytes:
    try:
        raw = os.fsencode(word)
    except TypeError:
        raise InvalidError(f"{what} must be text or a path, not {type(word).__name__}") from None
    except UnicodeError:
        raw = str(word).encode(errors="replace")  # this locale has no such character
    if 0 in raw:
        raise InvalidError(f"{what} has a NUL character")
    if len(raw) > most_bytes:
        raise InvalidError(f"{what} has {len(raw):,} bytes; Linux allows {most_bytes:,}")
    return raw
