"""`slotbus leases`, `queue` and `explain`. They read the ledger, and need no allocator."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slotbus.cli import options
from slotbus.cli.job_names import Target, as_target
from slotbus.cli.output import print_json, print_sentence, printable
from slotbus.runtime.errors import SlotbusError

if TYPE_CHECKING:
    from slotbus.ledger import Mirror

app = typer.Typer()

Tenant = Annotated[str | None, typer.Option(help="Only this tenant's.")]
Owner = Annotated[str | None, typer.Option(help="Only this user's.")]
Node = Annotated[str | None, typer.Option(help="Only those on this node.")]


@app.command(rich_help_panel=options.LOOK)
def leases(
    tenant: Tenant = None,
    owner: Owner = None,
    node: Node = None,
    as_json: options.Json = False,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """List who holds what now, and for how long its cards have been idle."""
    from slotbus.cli.looking import asked_for, duration, load_mirror, places, print_named_table
    from slotbus.ledger.views import lease_views

    views = [
        view
        for view in lease_views(*load_mirror(kafka, prefix, owner=owner))
        if _is_of(view, tenant, owner) and any(node in (None, s["node"]) for s in view["slots"])
    ]
    if as_json:
        print_json(views)
        return
    rows = [
        [
            view["request_id"],
            view["name"] or "-",
            view["state"],
            view["token"],
            view["owner"] or "-",
            view["tenant"] or "-",
            places(view["slots"]),
            asked_for(view),
            duration(view["age_s"]),
            duration(view["idle_s"]),
            "; ".join(view["problems"] + ([view["notice"]["detail"]] if view["notice"] else [])),
        ]
        for view in views
    ]
    headers = ["LEASE", "NAME", "STATE", "TOKEN", "OWNER", "TENANT", "WHERE", "HOLDS", "AGE"]
    print_named_table([*headers, "IDLE", "NOTICE"], rows)


@app.command(rich_help_panel=options.LOOK)
def queue(
    tenant: Tenant = None,
    owner: Owner = None,
    as_json: options.Json = False,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """List the requests that wait, next first, each with its reason and when it should start."""
    from slotbus.cli.looking import asked_for, drop_unused_names, duration, load_to_explain
    from slotbus.cli.outlook_text import in_the_way, starts_in
    from slotbus.cli.wide_table import print_wide_table
    from slotbus.ledger.job_views import unqueued_tasks
    from slotbus.ledger.views import by_priority_and_arrival, waiting_view
    from slotbus.ledger.waiting_views import forecast_now, in_line, outlook_view

    mirror = load_to_explain(kafka, prefix, owner)
    forecast = forecast_now(mirror) if mirror.state.queue else {}
    views = [
        waiting_view(mirror, waiting) | outlook_view(forecast, waiting.id)
        for waiting in (by_priority_and_arrival(mirror) if as_json else in_line(mirror, forecast))
        if tenant in (None, waiting.terms.tenant) and owner in (None, waiting.terms.owner)
    ]
    unqueued = unqueued_tasks(mirror)
    if as_json:
        print_json([view | {"unqueued_tasks": unqueued.get(view["job"], 0)} for view in views])
        return
    rows = [
        [
            view["request_id"],
            view["name"] or "-",
            view["position"],
            view["priority"],
            view["owner"] or "-",
            view["tenant"] or "-",
            asked_for(view),
            duration(view["waited_s"]),
            starts_in(view, mirror.wall),
            in_the_way(view, most=2) or "-",
            view["reason"],
            view["detail"],
        ]
        for view in views
    ]
    headers = ["REQUEST", "NAME", "PLACE", "PRIORITY", "OWNER", "TENANT", "ASKS", "WAITED"]
    headers += ["STARTS", "BEHIND", "REASON", "WHY"]
    drop_unused_names(headers, rows)
    movable = ("WHY", "BEHIND", "PRIORITY", "TENANT", "ASKS", "WAITED", "REASON", "NAME", "OWNER")
    print_wide_table(headers, rows, movable)
    for number, count in unqueued.items():
        spec = mirror.state.jobs.by_number[number].spec
        if _is_of({"tenant": spec.terms.get("tenant"), "owner": spec.account}, tenant, owner):
            print(printable(f"Job {number} ({spec.name}) has {count:,} more tasks waiting."))


@app.command(rich_help_panel=options.LOOK)
def explain(
    request_id: Annotated[str, typer.Argument(metavar="ID", help="A request, job or task.")],
    as_json: options.Json = False,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """Say why a request or job waits, when it should start, and what would help."""
    from slotbus.cli.asking import print_answer
    from slotbus.cli.looking import duration, load_mirror
    from slotbus.ledger.views import explain_view
    from slotbus.ledger.waiting_views import forecast_now, outlook_view
    from slotbus.messages import decode_answer, pack

    target = as_target(request_id)
    mirror, _ = load_mirror(
        kafka, prefix, job=target.job if target else None, request_id=request_id
    )
    view = explain_view(mirror, request_id)
    if view is None and target:
        if attempt := _queued_attempt(mirror, target):
            view = explain_view(mirror, attempt)
        elif _explain_job(mirror, target, as_json):
            return
    if view is None:
        raise SlotbusError(
            f"no request has the id {request_id!r}, or it ended long ago; see `slotbus history`"
        )
    is_queued = view["state"] == "queued"
    outlook = outlook_view(forecast_now(mirror), view["request_id"]) if is_queued else {}
    if as_json:
        print_json(view | outlook)
        return
    if is_queued:
        print(printable(f"{view['request_id']} has waited {duration(view['waited_s'])}"))
        _print_outlook(outlook, mirror.wall)
    print_answer(decode_answer(pack(view)), as_json=False)
    for problem in view.get("problems", ()):
        print(printable(problem))


def _queued_attempt(mirror: "Mirror", target: Target) -> str | None:
    jobs = mirror.state.jobs
    queued = jobs.live[target.job].queued if target.job in jobs.live else {}
    return next((each for each in queued if target.task in (None, jobs.attempts[each].task)), None)


def _explain_job(mirror: "Mirror", target: Target, as_json: bool) -> bool:
    """For one that has nothing in the queue. False if there is no such job."""
    from slotbus.jobs.outcomes import describe_job
    from slotbus.ledger.job_views import job_view
    from slotbus.ledger.waiting_views import task_outlook_view
    from slotbus.messages import JobStatus

    if (view := job_view(mirror, target.job, limit=0)) is None:
        return False
    status = JobStatus.from_wire(view | {"request_id": "", "seq": 0})
    view |= task_outlook_view(mirror, target.job, target.task)
    if as_json:
        print_json(view)
    else:
        outcome = _task_outcome(mirror, target)
        said = f"{target} {outcome}" if outcome else f"job {target.job} {describe_job(status)}"
        print_sentence(said)
        _print_outlook(view, mirror.wall)
    return True


def _task_outcome(mirror: "Mirror", target: Target) -> str | None:
    """None unless the target is a task that has started or ended. The job says why others wait."""
    from slotbus.core.jobs.status import listed
    from slotbus.jobs.outcomes import describe_task
    from slotbus.messages.answers import TaskStatus

    job = mirror.state.jobs.by_number[target.job]
    if target.task is None:
        return None
    if not job.spec.has_task(target.task):
        raise SlotbusError(f"job {target.job} has no task {target.task}")
    tasks = map(TaskStatus.model_validate, listed(mirror.state, job, [target.task]) or ())
    return next((describe_task(t) for t in tasks if t.state not in ("blocked", "queued")), None)


def _print_outlook(view: Mapping[str, Any], now: float) -> None:
    from slotbus.cli.outlook_text import outlook_facts

    for label, text in outlook_facts(view, now):
        print_sentence(f"{label}: {text}")


def _is_of(view: Mapping[str, Any], tenant: str | None, owner: str | None) -> bool:
    return tenant in (None, view["tenant"]) and owner in (None, view["owner"])
