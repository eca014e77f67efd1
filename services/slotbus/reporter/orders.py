"""Works out the order that starts one slot of an attempt: words, variables and logs.

What a user chose is only data here. The shepherd's child acts on it, once it is that user.
"""

import codecs
import os
import sys
from collections.abc import Mapping

from slotbus.isolation import LABEL_VARIABLE, containers
from slotbus.isolation.launcher import Log, Order
from slotbus.messages.attachments import AttemptStart
from slotbus.messages.environment import card_count, job_environment
from slotbus.messages.launchers import Meeting, completed, rank_variables
from slotbus.messages.local import SlotBounds
from slotbus.messages.log_names import log_name
from slotbus.reporter.sealed_jobs import OpenedJob

_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_FS_CODEC = (sys.getfilesystemencoding(), sys.getfilesystemencodeerrors())
_DEFAULT_INTERPRETER = b"/bin/sh"
# A job that another job submitted must not take that one's slot or task for its own.
_ANOTHER_JOBS = ("SLOTBUS_TASK", LABEL_VARIABLE)


def order_for(
    job: OpenedJob,
    start: AttemptStart,
    pool_variables: Mapping[str, str],
    slot_variables: Mapping[str, str],
    entrances: list[str],
) -> Order:
    """The submitter's variables may replace the pool's, and not the slot's."""
    script = None if job.program.script is None else _as_saved_on_unix(job.program.script)
    interpreter = [] if script is None else _interpreter_of(script)
    output = _log(job, job.paths.output)
    error = _log(job, job.paths.error) if job.paths.error else output
    env = _environment(job, start, pool_variables, slot_variables)
    command = completed([os.fsdecode(word) for word in job.argv], env)
    return Order(
        entrances=entrances,
        uid=job.account.uid,
        gid=job.account.gid,
        groups=list(job.account.groups),
        umask=job.program.umask,
        folder=job.paths.folder,
        output=output,
        error=None if error["path"] == output["path"] else error,
        argv=[*interpreter, *(job.argv if interpreter else map(os.fsencode, command))],
        env=_encoded(env),
        script=script,
        script_at=len(interpreter),
    )


def in_container(order: Order, image: str, sandbox_name: str, bounds: SlotBounds) -> Order:
    """The order that runs the same command in an image."""
    words, env = containers.wrap(
        containers.ContainerJob(
            image=image,
            argv=[os.fsdecode(word) for word in order["argv"]],
            env=_decoded(order["env"]),
            folder=os.fsdecode(order["folder"]),
            container=containers.Container(sandbox_name, order["uid"]),
            gid=order["gid"],
            groups=order["groups"],
            bounds=bounds,
            umask=order["umask"],
            script_at=None if order["script"] is None else order["script_at"],
        )
    )
    argv = [os.fsencode(word) for word in words]
    return {**order, "argv": argv, "env": _encoded(env), "script_at": containers.SCRIPT_AT}


def _environment(
    job: OpenedJob, start: AttemptStart, defaults: Mapping[str, str], of_slot: Mapping[str, str]
) -> dict[str, str]:
    account = job.account
    basics = {
        "HOME": account.home,
        "USER": account.name,
        "LOGNAME": account.name,
        "SHELL": account.shell,
        "PATH": _DEFAULT_PATH,
        **defaults,
    }
    submitted = _decoded(job.program.env)
    inherited = {
        name: text for name, text in submitted.items() if not name.startswith(_ANOTHER_JOBS)
    }
    own = {**of_slot, **_job_variables(job), "PWD": os.fsdecode(job.paths.folder)}
    ranks = _ranks(job, start)
    given = own | ranks
    aliases = {alias: given[name] for alias, name in job.program.aliases.items() if name in given}
    return job_environment(basics | inherited | aliases, own, ranks)


def _job_variables(job: OpenedJob) -> dict[str, str]:
    variables = {"SLOTBUS_JOB_ID": str(job.offer.job), "SLOTBUS_ATTEMPT": str(job.offer.attempt)}
    if job.spec.is_array:
        variables["SLOTBUS_TASK"] = str(job.offer.task)
    return variables


def _ranks(job: OpenedJob, start: AttemptStart) -> dict[str, str]:
    offer = job.offer
    if offer.count == 1:
        return {}
    meeting = Meeting(start.address, start.port)
    return rank_variables(offer.slot, offer.count, card_count(offer.held), meeting)


def _encoded(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {name.encode(*_FS_CODEC): value.encode(*_FS_CODEC) for name, value in variables.items()}


def _decoded(variables: Mapping[bytes, bytes]) -> dict[str, str]:
    return {name.decode(*_FS_CODEC): value.decode(*_FS_CODEC) for name, value in variables.items()}


def _log(job: OpenedJob, pattern: bytes) -> Log:
    """A first attempt starts its file afresh, unless another task or rank writes there too."""
    offer = job.offer

    def name(index: int, rank: int) -> bytes:
        return log_name(pattern, job.spec, offer.job, index, rank, offer.held["node"])

    path = name(offer.task, offer.slot)
    is_shared_by_tasks = job.spec.task_count > 1 and path == name(offer.task + 1, offer.slot)
    is_shared_by_ranks = offer.count > 1 and path == name(offer.task, offer.slot + 1)
    is_shared = is_shared_by_tasks or is_shared_by_ranks
    return Log(path=path, truncates=offer.attempt <= 1 and not is_shared)


def _as_saved_on_unix(script: bytes) -> bytes:
    script = script.removeprefix(codecs.BOM_UTF8)
    has_windows_lines = script.partition(b"\n")[0].endswith(b"\r")
    return script.replace(b"\r\n", b"\n") if has_windows_lines else script


def _interpreter_of(script: bytes) -> list[bytes]:
    """As the kernel reads a #! line: a program, and at most one argument."""
    first_line = script.partition(b"\n")[0]
    words = first_line[2:].strip().split(maxsplit=1) if first_line.startswith(b"#!") else []
    return words or [_DEFAULT_INTERPRETER]
