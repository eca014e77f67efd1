"""`slotbus jobs`, which reads the ledger and needs no allocator, and `slotbus wait`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from slotbus.cli import options
from slotbus.cli.job_names import Target, as_target, parse_target
from slotbus.cli.output import print_error, print_json
from slotbus.cli.request_options import duration_option
from slotbus.runtime.errors import SlotbusError

if TYPE_CHECKING:
    from slotbus.client import AsyncClient
    from slotbus.ledger import Mirror

app = typer.Typer()

_EXIT_TIMED_OUT = 124  # as with timeout(1)
_ENDED_JOBS_SHOWN = 50
_TASKS_SHOWN = 200


@app.command(rich_help_panel=options.JOBS)
def jobs(
    job: Annotated[
        str | None,
        typer.Argument(metavar="[JOB]", help="A number or a task, in detail; or a name."),
    ] = None,
    everyone: Annotated[
        bool, typer.Option("--all", "-a", help="Everyone's, not only yours.")
    ] = False,
    owner: Annotated[str | None, typer.Option(metavar="USER", help="Only this user's.")] = None,
    states: Annotated[
        list[str] | None,
        typer.Option(
            "--state",
            metavar="STATE",
            help="blocked, queued, running, succeeded, failed or cancelled; may be repeated.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="The most ended jobs (default 50) or tasks (200). JSON has all.",
        ),
    ] = None,
    as_json: options.Json = False,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """List your submitted jobs, or show one with its tasks and attempts."""
    from slotbus.cli.looking import load_to_explain
    from slotbus.ledger.job_views import job_views
    from slotbus.ledger.waiting_views import with_outlooks

    wanted = _states(states or [])
    if not (everyone or owner):
        from slotbus.client.account_key import own_account

        owner = own_account(options.bus_settings(kafka, prefix).prefix)
    target = None if job is None else as_target(job)
    mirror = load_to_explain(kafka, prefix, owner, target.job if target else None, of_jobs=True)
    if target:
        _show_one(mirror, target, wanted, limit, as_json)
        return
    found = [
        view
        for view in job_views(mirror, owner)
        if job in (None, view["name"]) and (not wanted or view["state"] in wanted)
    ]
    if job is not None and not found and not wanted:
        raise SlotbusError(f"{owner or 'the pool'} has no job named {job!r}")
    _show_many(with_outlooks(mirror, found), mirror.wall, owner, limit, as_json)


def _states(given: list[str]) -> set[str]:
    from typing import get_args

    from slotbus.messages.jobs import JobState

    states = {state.strip().lower() for text in given for state in text.split(",")}
    for state in states.difference(get_args(JobState)):
        problem = f"{state!r} is not one of {', '.join(get_args(JobState))}"
        raise typer.BadParameter(problem, param_hint="--state")
    return states


def _show_many(
    found: list[dict[str, Any]], now: float, owner: str | None, limit: int | None, as_json: bool
) -> None:
    from slotbus.cli.job_views import print_jobs

    if limit is None:
        limit = len(found) if as_json else _ENDED_JOBS_SHOWN
    ended = [view["id"] for view in found if view["ended_at"] is not None]
    left_out = set(ended[: max(0, len(ended) - limit)])
    shown = [view for view in found if view["id"] not in left_out]
    if as_json:
        print_json(shown)
    elif not found:
        print_error(f"no such jobs of {owner}; --all shows everyone's" if owner else "no such jobs")
    else:
        print_jobs(shown, now)
        if left_out:
            print_error(f"{len(left_out):,} that ended earlier are left out; --limit shows more")


def _show_one(
    mirror: "Mirror", target: Target, states: set[str], limit: int | None, as_json: bool
) -> None:
    from slotbus.cli.job_views import print_job
    from slotbus.ledger.job_views import job_view
    from slotbus.ledger.waiting_views import with_outlooks
    from slotbus.messages.jobs import task_name

    if limit is None and not as_json:
        limit = _TASKS_SHOWN
    is_filtered = bool(states) or target.task is not None
    view = job_view(mirror, target.job, limit=None if is_filtered else limit)
    if view is None:
        raise SlotbusError(f"there is no job {target.job}, or it ended too long ago")
    (view,) = with_outlooks(mirror, [view])
    tasks = view["listed"] or []
    if target.task is not None and view["listed"] is not None:
        tasks = [task for task in tasks if (task["index"] or 0) == target.task]
        if not tasks:
            raise SlotbusError(f"job {target.job} has no task {target.task}")
    tasks = [task for task in tasks if not states or task["state"] in states]
    shown = tasks[:limit]
    if view["listed"] is not None:
        view["listed"] = shown
    if as_json:
        print_json([view])
        return
    print_job(view, mirror.wall)
    count = len(tasks) if is_filtered else sum(view["tasks"].values())
    if view["listed"] is not None and (more := count - len(shown)):
        print_error(f"{more:,} more tasks are left out; see --state and --limit")
    ran = (task for task in shown if task["attempts"] and task["cause"] != "could_not_start")
    if failed := [task for task in ran if task["state"] == "failed"]:
        name = task_name(target.job, failed[0]["index"])
        print_error(f"`slotbus logs {name}` shows what {name} printed before it failed")


@app.command(rich_help_panel=options.JOBS)
def wait(
    names: Annotated[
        list[str], typer.Argument(metavar="JOB...", help="Numbers, or tasks such as 42_7.")
    ],
    timeout_s: Annotated[
        float | None, duration_option("--timeout", "Exit 124 after this long. The jobs go on.")
    ] = None,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """Wait until jobs have ended, through any outage. Exit 0 only if all succeeded."""
    import asyncio

    from slotbus.cli.asking import saying_if_unanswered
    from slotbus.client import AsyncClient
    from slotbus.jobs.ranks import all_or_none

    targets = list(dict.fromkeys(map(parse_target, names)))
    waiting = set(targets)

    async def wait_for_all() -> list[bool]:
        async with asyncio.timeout(timeout_s), AsyncClient(kafka, prefix, timeout_s=None) as client:
            with saying_if_unanswered("still trying"):  # also refuses a wrong number at once
                await all_or_none(client.job(target.job) for target in targets)
            return await all_or_none(_wait_for(client, target, waiting) for target in targets)

    try:
        successes = asyncio.run(wait_for_all())
    except TimeoutError:
        print_error(
            f"not ended within {timeout_s:g} s: {', '.join(map(str, sorted(waiting, key=str)))}"
        )
        raise typer.Exit(_EXIT_TIMED_OUT) from None
    if not all(successes):
        raise typer.Exit(options.EXIT_ERROR)


async def _wait_for(client: "AsyncClient", target: Target, waiting: set[Target]) -> bool:
    from slotbus.jobs.outcomes import describe_job, describe_task

    job = await client.job(target.job)
    if target.task is None:
        status = await job.wait()
        state, outcome = status.state, describe_job(status)
        if state == "failed" and job.is_array:
            outcome += f"; `slotbus jobs {job.id}` shows which"
    else:
        task = await job.wait_task(target.task)
        state, outcome = task.state, describe_task(task)
    waiting.discard(target)
    print_error(f"{target} {outcome}")
    return state == "succeeded"
