"""The options and help panels that verbs share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from slotbus.bus import BusSettings

START = "Start a pool"
USE = "Use slots"
LOOK = "Look"
OPERATE = "Operate"
CHECK = "Plan, measure and check"
PANELS = (START, USE, LOOK, OPERATE, CHECK)

EXIT_ERROR = 1
EXIT_USAGE = 2
EXIT_NOT_GRANTED = 3

_POOL = "Pool"


def _use_config(path: Path | None) -> Path | None:
    if path is not None:
        os.environ["SLOTBUS_CONFIG"] = str(path)
    return path


Kafka = Annotated[
    str | None,
    typer.Option(
        "--kafka",
        metavar="HOST:PORT",
        help="The brokers (SLOTBUS_KAFKA; default 127.0.0.1:9092).",
        rich_help_panel=_POOL,
    ),
]
Prefix = Annotated[
    str | None,
    typer.Option(
        "--prefix", help="The pool (SLOTBUS_PREFIX; default slotbus).", rich_help_panel=_POOL
    ),
]
Config = Annotated[
    Path | None,
    typer.Option(
        "--config",
        callback=_use_config,
        help="The settings file (SLOTBUS_CONFIG; default ~/.config/slotbus/config.toml).",
        rich_help_panel=_POOL,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
HealthPort = Annotated[
    int | None,
    typer.Option("--health-port", help="Serve health checks and /metrics (SLOTBUS_HEALTH_PORT)."),
]


def bus_settings(kafka: str | None, prefix: str | None) -> "BusSettings":
    from slotbus.bus import BusSettings

    return BusSettings.load(kafka=kafka, prefix=prefix)
