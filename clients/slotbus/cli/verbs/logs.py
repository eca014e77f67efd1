"""logs, and the agent that `run` and `logs` start on a slot's machine."""

from pathlib import Path
from typing import Annotated

import typer

from slotbus.cli import options
from slotbus.cli.output import print_error

app = typer.Typer()


@app.command(rich_help_panel=options.USE)
def logs(
    request_id: Annotated[str, typer.Argument(metavar="ID", help="As `run --detach` printed it.")],
    follow: Annotated[
        bool, typer.Option("--follow/--no-follow", "-f", help="Go on until the job ends.")
    ] = True,
    state_dir: Annotated[
        Path | None,
        typer.Option("--state-dir", help="This machine's reporter's folder (SLOTBUS_STATE_DIR)."),
    ] = None,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """Print a detached job's output from its start, wherever it runs."""
    import asyncio

    from slotbus.jobs.following import copy_logs
    from slotbus.jobs.machines import Machines

    bus = options.bus_settings(kafka, prefix)
    machines = Machines(bus.prefix, state_dir, print_error, may_ask=True)
    asyncio.run(copy_logs(bus, machines, request_id, print_error, follow=follow))


@app.command(hidden=True)
def agent() -> None:
    """Serve one order from standard input. `run` and `logs` start this themselves."""
    from slotbus.jobs.agent import serve

    serve(print_error)
