"""`slotbus leases`, `queue` and `explain`. They read the ledger, and need no allocator."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from slotbus.cli import options
from slotbus.cli.output import print_json, print_table, printable
from slotbus.runtime.errors import SlotbusError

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
    from slotbus.cli.looking import asked_for, duration, load_mirror, places
    from slotbus.ledger.views import lease_views

    views = [
        view
        for view in lease_views(*load_mirror(kafka, prefix))
        if _is_of(view, tenant, owner) and any(node in (None, s["node"]) for s in view["slots"])
    ]
    if as_json:
        print_json(views)
        return
    rows = [
        [
            view["request_id"],
            view["state"],
            view["token"],
            view["owner"] or "-",
            view["tenant"] or "-",
            places(view["slots"]),
            asked_for(view),
            duration(view["age_s"]),
            duration(view["idle_s"]),
            view["notice"]["detail"] if view["notice"] else "",
        ]
        for view in views
    ]
    headers = ["LEASE", "STATE", "TOKEN", "OWNER", "TENANT", "WHERE", "HOLDS", "AGE", "IDLE"]
    print_table([*headers, "NOTICE"], rows)


@app.command(rich_help_panel=options.LOOK)
def queue(
    tenant: Tenant = None,
    owner: Owner = None,
    as_json: options.Json = False,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """List the requests that wait, each with its present reason."""
    from slotbus.cli.looking import asked_for, duration, load_mirror
    from slotbus.ledger.views import in_queue_order, waiting_view

    mirror, _ = load_mirror(kafka, prefix)
    views = [
        waiting_view(mirror, waiting)
        for waiting in in_queue_order(mirror)
        if tenant in (None, waiting.terms.tenant) and owner in (None, waiting.terms.owner)
    ]
    if as_json:
        print_json(views)
        return
    rows = [
        [
            view["request_id"],
            view["priority"],
            view["owner"] or "-",
            view["tenant"] or "-",
            asked_for(view),
            duration(view["waited_s"]),
            view["reason"],
            view["detail"],
        ]
        for view in views
    ]
    print_table(["REQUEST", "PRIORITY", "OWNER", "TENANT", "ASKS", "WAITED", "REASON", "WHY"], rows)


@app.command(rich_help_panel=options.LOOK)
def explain(
    request_id: Annotated[str, typer.Argument(metavar="ID")],
    as_json: options.Json = False,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """Say why a request waits: the nodes that fail for each cause, and what would help."""
    from slotbus.cli.asking import print_answer
    from slotbus.cli.looking import duration, load_mirror
    from slotbus.ledger.views import explain_view
    from slotbus.messages import decode_answer, pack

    view = explain_view(load_mirror(kafka, prefix)[0], request_id)
    if view is None:
        raise SlotbusError(
            f"no request has the id {request_id!r}, or it ended long ago; see `slotbus history`"
        )
    if as_json:
        print_json(view)
        return
    if view["state"] == "queued":
        print(printable(f"{request_id} has waited {duration(view['waited_s'])}"))
    print_answer(decode_answer(pack(view)), as_json=False)


def _is_of(view: Mapping[str, Any], tenant: str | None, owner: str | None) -> bool:
    return tenant in (None, view["tenant"]) and owner in (None, view["owner"])
