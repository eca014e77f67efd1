"""Works out what `cancel`'s words mean, and cancels it. If one is ambiguous, nothing is."""

import asyncio
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from slotbus.bus import AccessDeniedError, Bus, BusSettings
from slotbus.cli.asking import PATIENT_TIMEOUT_S, saying_if_unanswered
from slotbus.cli.job_names import Target, as_target
from slotbus.cli.output import print_error, print_json, printable
from slotbus.client import AsyncClient, InvalidError, NotYoursError
from slotbus.client.account_key import own_account
from slotbus.jobs.outcomes import describe_job, describe_task
from slotbus.ledger import Mirror
from slotbus.messages.jobs import FINAL_STATES, parse_attempt_id
from slotbus.runtime.errors import SlotbusError

_MOST_LISTED = 10

Meaning = Target | str
"""A job or a task, or else the id of a lease."""

Step = Callable[[], Awaitable[str]]
"""Cancels one of them, and says what came of it."""


@dataclass(frozen=True)
class Selection:
    words: list[str]  # each may be any of the next three
    targets: list[Target]
    names: list[str]
    leases: list[str]
    mine: bool


@dataclass
class _Live:
    """What has not ended. Empty for a user who may not read the ledger."""

    jobs: set[int] = field(default_factory=set)
    own_jobs: dict[str, list[int]] = field(default_factory=dict)  # by name
    tokens: dict[str, int | None] = field(default_factory=dict)  # by id; None while it is queued


def cancel_all(bus: BusSettings, selection: Selection, *, as_operator: bool, as_json: bool) -> bool:
    """Goes on past one that fails, and says whether none did."""

    async def run() -> list[dict[str, Any]]:
        live = await _read_live(bus, selection)
        meanings = _meanings(selection, live)
        async with AsyncClient(settings=bus, timeout_s=PATIENT_TIMEOUT_S) as client:
            with saying_if_unanswered():
                # All are looked up first, so that the cancellations go out in their order.
                plans = (_plan(client, each, live, as_operator) for each in meanings)
                steps = await asyncio.gather(*plans, return_exceptions=True)
                return await asyncio.gather(*map(_carry_out, meanings, steps))

    results = asyncio.run(run())
    for result in results:
        if not result["ok"]:
            print_error(result["detail"])
        elif not as_json:
            print(printable(result["detail"]))
    if as_json:
        print_json(results)
    elif not results:
        print_error("you have no job that has not ended")
    return all(result["ok"] for result in results)


async def _read_live(settings: BusSettings, selection: Selection) -> _Live:
    live = _Live()
    if not (selection.words or selection.names or selection.leases or selection.mine):
        return live
    try:
        async with Bus(settings) as bus:
            mirror = Mirror(bus, with_table=False, needs_past=False)
            await mirror.load()
    except AccessDeniedError:
        if selection.names or selection.leases or selection.mine:
            raise
        return live
    state = mirror.state
    account = own_account(settings.prefix)
    live.jobs = set(state.jobs.live)
    for number in sorted(live.jobs):
        if (spec := state.jobs.by_number[number].spec).account == account:
            live.own_jobs.setdefault(spec.name, []).append(number)
    for word in (*selection.words, *selection.leases):
        if lease := state.leases.get(word):
            live.tokens[word] = lease.token
        elif state.queue.get(word):
            live.tokens[word] = None
    return live


def _meanings(selection: Selection, live: _Live) -> list[Meaning]:
    meanings: list[Meaning] = [_meaning(word, live) for word in selection.words]
    meanings += selection.targets
    meanings += (_as_attempt(lease) or lease for lease in selection.leases)
    for name in selection.names:
        if name not in live.own_jobs:
            raise SlotbusError(f"you have no job named {name!r} that has not ended")
    for name in live.own_jobs if selection.mine else selection.names:
        meanings += map(Target, live.own_jobs[name])
    # Later ones first, so that none starts because a job that it waits for has been cancelled.
    unique = list(dict.fromkeys(meanings))
    return sorted(unique, key=lambda meaning: -meaning.job if isinstance(meaning, Target) else 0)


def _meaning(word: str, live: _Live) -> Meaning:
    if attempt := _as_attempt(word):
        return attempt
    target = as_target(word)
    named = live.own_jobs.get(word, [])
    found: dict[str, Meaning] = {}
    if target and target.job in live.jobs:
        found["--job"] = target
    if named and (Target(named[0]) != target or len(named) > 1):
        found["--name"] = Target(named[0])
    if word in live.tokens:
        found["--lease"] = word
    quoted = shlex.quote(word)
    if len(found) > 1:
        choices = " or ".join(f"{flag} {quoted}" for flag in found)
        raise SlotbusError(f"{word!r} is ambiguous; give {choices}")
    if len(named) > 1:
        numbers = ", ".join(map(str, named[:_MOST_LISTED]))
        raise SlotbusError(
            f"{len(named):,} of your jobs are named {word!r}, such as {numbers}; "
            f"give their numbers, or --name {quoted} for all"
        )
    if meaning := next(iter(found.values()), target):
        return meaning
    raise SlotbusError(f"no job of yours, lease or request is called {word!r}, or it has ended")


def _as_attempt(lease: str) -> Target | None:
    attempt = parse_attempt_id(lease)
    return attempt and Target(attempt[0], attempt[1])


async def _plan(client: AsyncClient, meaning: Meaning, live: _Live, as_operator: bool) -> Step:
    if isinstance(meaning, str):
        return lambda: _end_lease(client, meaning, live.tokens.get(meaning), as_operator)
    job = await client.job(meaning.job)
    if meaning.task is None:
        before = await job.status()
        state, outcome = before.state, describe_job(before)
    else:
        task = await job.task(meaning.task)
        state, outcome = task.state, describe_task(task)

    async def cancel() -> str:
        if state in FINAL_STATES:
            return f"{meaning} had ended already: it {outcome}"
        await (client.cancel_job(*meaning) if as_operator else job.cancel(meaning.task))
        return f"{meaning} is cancelled" + (", and is being stopped" if state == "running" else "")

    return cancel


async def _carry_out(meaning: Meaning, step: Step | BaseException) -> dict[str, Any]:
    subject = meaning._asdict() if isinstance(meaning, Target) else {"lease": meaning}
    try:
        if isinstance(step, BaseException):
            raise step
        return subject | {"ok": True, "detail": await step()}
    except NotYoursError as error:
        return subject | {"ok": False, "detail": f"{error}. An operator can add --operator"}
    except SlotbusError as error:
        return subject | {"ok": False, "detail": str(error)}


async def _end_lease(client: AsyncClient, lease: str, token: int | None, as_operator: bool) -> str:
    if as_operator:
        return (await client.revoke(lease, reason="cancelled")).detail
    try:
        answer = await client.release(lease, token)
    except InvalidError as error:
        if error.reason != "token_required":
            raise
        raise SlotbusError(f"{lease} was granted just now; cancel it again") from None
    return f"lease {lease} is over ({answer.reason})"
