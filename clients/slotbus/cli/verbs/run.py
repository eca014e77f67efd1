"""run and exec."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slotbus.cli import options
from slotbus.cli.asking import ANSWER_TIMEOUT_S, say_queued
from slotbus.cli.output import print_error
from slotbus.cli.request_options import with_request_options
from slotbus.runtime.errors import ConfigError

if TYPE_CHECKING:
    from slotbus.client import Terms
    from slotbus.jobs import Job

app = typer.Typer()

_JOB = "The job"

Arguments = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND...", help="Run as it is, with no shell.")
]
StateDir = Annotated[
    Path | None,
    typer.Option(
        "--state-dir",
        help="The reporter's folder, if it is not the default (SLOTBUS_STATE_DIR).",
        rich_help_panel=_JOB,
    ),
]
IndexMode = Annotated[
    bool,
    typer.Option(
        "--index-mode",
        envvar="SLOTBUS_INDEX_MODE",
        help="Put numbers, not UUIDs, in CUDA_VISIBLE_DEVICES.",
        rich_help_panel=_JOB,
    ),
]


@app.command(rich_help_panel=options.USE, context_settings={"allow_interspersed_args": False})
@with_request_options
def run(
    terms: "Terms",
    arguments: Arguments,
    index_mode: IndexMode = False,
    state_dir: StateDir = None,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """Wait for a slot on this machine, run a command in it, and exit with its status."""
    from slotbus.client import AsyncClient
    from slotbus.jobs import run_in_new_lease

    if terms.get("count", 1) != 1:
        raise typer.BadParameter("run starts one command in one slot", param_hint="--count")
    bus = options.bus_settings(kafka, prefix)

    def start(job: "Job") -> Awaitable[int]:
        if (theirs := job.reporter.welcome.prefix) != bus.prefix:
            raise ConfigError(
                f"the reporter is of pool {theirs!r}, not {bus.prefix!r}; see --prefix"
            )
        client = AsyncClient(settings=bus, timeout_s=ANSWER_TIMEOUT_S)
        return run_in_new_lease(job, client, terms, say_queued)

    _run_job(arguments, start, bus.prefix, terms.get("node"), state_dir, index_mode)


@app.command("exec", rich_help_panel=options.USE)
def exec_(
    request_id: Annotated[str, typer.Argument(metavar="ID", help="A lease on this machine.")],
    arguments: Arguments,
    token: Annotated[
        int | None, typer.Option("--token", min=0, help="Only if the lease has this token.")
    ] = None,
    slot: Annotated[
        int | None, typer.Option("--slot", min=0, help="Of a gang. Default: its first here.")
    ] = None,
    node: Annotated[
        str | None, typer.Option("--node", metavar="NAME", help="If several reporters run here.")
    ] = None,
    index_mode: IndexMode = False,
    state_dir: StateDir = None,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """Run a command in an existing lease. The slot ends with the first command run in it."""
    from slotbus.jobs import exec_in_lease

    def start(job: "Job") -> Awaitable[int]:
        return exec_in_lease(job, request_id, token, slot)

    pool = options.bus_settings(kafka, prefix).prefix
    _run_job(arguments, start, pool, node, state_dir, index_mode)


def _run_job(
    arguments: list[str],
    start: Callable[["Job"], Awaitable[int]],
    prefix: str,
    node: str | None,
    state_dir: Path | None,
    index_mode: bool,
) -> None:
    from slotbus.client import NotGrantedError
    from slotbus.client.local import LocalReporter
    from slotbus.jobs import Command, Job, NotRunnableError, supervise

    async def main() -> int:
        reporter = await LocalReporter.find(prefix, node=node, state_dir=state_dir)
        if node not in (None, reporter.welcome.node):
            raise ConfigError(f"this machine is {reporter.welcome.node!r}, not {node!r}")
        return await start(Job(command, reporter, print_error, index_mode))

    try:
        command = Command(arguments)
        exit_status = supervise(command, main)
    except NotRunnableError as error:
        print_error(str(error))
        exit_status = error.exit_status
    except NotGrantedError as error:
        print_error(str(error))
        exit_status = options.EXIT_NOT_GRANTED
    raise typer.Exit(exit_status)
