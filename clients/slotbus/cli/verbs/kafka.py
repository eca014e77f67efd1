"""`slotbus kafka`: runs a local broker until a signal."""

from pathlib import Path
from typing import Annotated

import typer

from slotbus.cli import options

app = typer.Typer()

DEFAULT_PORT = 9092
Port = Annotated[
    int | None,
    typer.Option(
        min=1, max=65535, help=f"The local Kafka's port, on loopback (default {DEFAULT_PORT})."
    ),
]
DataDir = Annotated[
    Path | None,
    typer.Option(help="The local Kafka's data (default ~/.local/share/slotbus/kafka)."),
]


@app.command(rich_help_panel=options.START)
def kafka(
    port: Port = None,
    data_dir: DataDir = None,
    heap: Annotated[str, typer.Option(metavar="SIZE", help="Java's largest heap.")] = "1g",
) -> None:
    """Run a local Apache Kafka in the foreground."""
    from slotbus.launch.kafka import default_data_dir, run_kafka
    from slotbus.local_kafka import single_broker

    folder = data_dir or default_data_dir()
    run_kafka(single_broker(folder, port or DEFAULT_PORT, heap_bytes=_heap_bytes(heap)))


def _heap_bytes(text: str) -> int:
    from slotbus.resources import ResourceError, parse_size

    try:
        size = parse_size(text, require_unit=True)
    except ResourceError as error:
        raise typer.BadParameter(str(error), param_hint="--heap") from None
    if size < parse_size("128m"):
        raise typer.BadParameter("give at least 128m", param_hint="--heap")
    return size
