"""`slotbus table`: runs one worker of the slot table until a signal."""

from typing import Annotated

import typer

from slotbus.cli import options

app = typer.Typer()


@app.command(rich_help_panel=options.START)
def table(
    node_timeout_s: Annotated[
        float | None,
        typer.Option(
            "--node-timeout",
            metavar="SECONDS",
            help="A node is silent after this long unheard (SLOTBUS_NODE_TIMEOUT_S; default 8).",
        ),
    ] = None,
    health_port: options.HealthPort = None,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """Run a worker of the slot table, which joins heartbeats with what is granted."""
    from functools import partial

    from slotbus.runtime.service import run_service
    from slotbus.table.service import serve
    from slotbus.table.settings import TableSettings

    bus = options.bus_settings(kafka, prefix)
    settings = TableSettings.load(node_timeout_s=node_timeout_s, health_port=health_port)
    raise typer.Exit(run_service("table", settings, partial(serve, bus, settings)))
