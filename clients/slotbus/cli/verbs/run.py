"""`slotbus run` and `exec`: run a command in a lease, and exit with its status."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slotbus.cli import options
from slotbus.cli.asking import ANSWER_TIMEOUT_S, printing_warnings
from slotbus.cli.job_options import parse_signal, signal_option
from slotbus.cli.output import print_error
from slotbus.cli.request_options import with_request_options
from slotbus.runtime.errors import ConfigError

if TYPE_CHECKING:
    from slotbus.client import Terms
    from slotbus.jobs import LocalJob

app = typer.Typer()

_JOB = "The job"
_SWEEP = "A sweep"
_COMMAND = typer.Argument(metavar="-- COMMAND...", help="Run as it is, with no shell.")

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


_Anywhere = Annotated[
    bool,
    typer.Option("--anywhere", help="On any machine of the pool, by ssh.", rich_help_panel=_JOB),
]
_Detach = Annotated[
    bool,
    typer.Option(
        "--detach", "-d", help="Print its id once it runs; see `logs`.", rich_help_panel=_JOB
    ),
]
_Each = Annotated[
    Path | None,
    options.input_option(
        "--each",
        help="A job for each line: a shell's command, or more arguments for COMMAND.",
        rich_help_panel=_SWEEP,
    ),
]
_LogDir = Annotated[
    Path | None,
    typer.Option(
        "--log-dir",
        help="For the logs and the record of successes. Default: FILE.logs, or stdin.logs.",
        rich_help_panel=_SWEEP,
    ),
]
_AtOnce = Annotated[
    int | None,
    typer.Option(
        "--at-once",
        metavar="N",
        min=1,
        help="The most jobs that run together (default 64).",
        rich_help_panel=_SWEEP,
    ),
]
_Signal = Annotated[
    str | None,
    signal_option(
        "Its warning of a stop with a deadline, also sent TIME before --max-runtime.", _JOB
    ),
]
_Image = Annotated[
    str | None,
    typer.Option(
        "--image", metavar="REF", help="Run it in a container of this image.", rich_help_panel=_JOB
    ),
]
_Json = Annotated[
    bool,
    typer.Option("--json", help="With --detach or --each: print JSON.", rich_help_panel=_JOB),
]


@app.command(rich_help_panel=options.USE, context_settings={"allow_interspersed_args": False})
@with_request_options
def run(
    terms: "Terms",
    arguments: Annotated[list[str] | None, _COMMAND] = None,
    anywhere: _Anywhere = False,
    detach: _Detach = False,
    each: _Each = None,
    log_dir: _LogDir = None,
    at_once: _AtOnce = None,
    signal: _Signal = None,
    image: _Image = None,
    as_json: _Json = False,
    index_mode: IndexMode = False,
    state_dir: StateDir = None,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """Wait for a slot, here or --anywhere, run a command in it, and exit with its status."""
    from slotbus.cli.waiting_notice import TellingClient
    from slotbus.jobs import run_in_new_lease

    if each and (detach or "request_id" in terms):
        raise typer.BadParameter("it cannot go with --detach or --id", param_hint="--each")
    if not each and (log_dir or at_once):
        raise typer.BadParameter("they need --each", param_hint="--log-dir and --at-once")
    if as_json and not (each or detach):
        raise typer.BadParameter("it needs --detach or --each", param_hint="--json")
    if not (each or arguments):
        raise typer.BadParameter("give one after --, or --each FILE", param_hint="COMMAND")
    if image is not None:
        _check_image(image)
    bus = options.bus_settings(kafka, prefix)
    command = arguments or []
    stop_signal = parse_signal(signal, terms.get("max_runtime_s")) if signal else None

    def start(job: "LocalJob") -> Awaitable[int]:
        job.stop_signal = stop_signal
        client = TellingClient(settings=bus, timeout_s=ANSWER_TIMEOUT_S)
        client.about_the_pin = "`run` is pinned to this machine; with --anywhere it may use others"
        return run_in_new_lease(job, client, terms)

    with _exit_statuses(), printing_warnings("slotbus.client.queue"):
        if not (anywhere or detach or each or "count" in terms):
            node = terms.get("node")
            raise typer.Exit(
                _run_job(command, start, bus.prefix, node, state_dir, index_mode, image)
            )
        from slotbus.cli.dispatching import RunPlan

        plan = RunPlan(
            bus, terms, command, anywhere, index_mode, state_dir, as_json, stop_signal, image
        )
        raise typer.Exit(plan.sweep(each, log_dir, at_once) if each else plan.run(detach=detach))


@app.command("exec", rich_help_panel=options.USE)
def exec_(
    request_id: Annotated[str, typer.Argument(metavar="ID", help="A lease on this machine.")],
    arguments: Annotated[list[str], _COMMAND],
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

    def start(job: "LocalJob") -> Awaitable[int]:
        return exec_in_lease(job, request_id, token, slot)

    pool = options.bus_settings(kafka, prefix).prefix
    with _exit_statuses():
        raise typer.Exit(_run_job(arguments, start, pool, node, state_dir, index_mode))


def _check_image(image: str) -> None:
    from slotbus.messages.sealed_parts import check_image

    try:
        check_image(image)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--image") from None


def _run_job(
    arguments: list[str],
    start: Callable[["LocalJob"], Awaitable[int]],
    prefix: str,
    node: str | None,
    state_dir: Path | None,
    index_mode: bool,
    image: str | None = None,
) -> int:
    from slotbus.client.local import LocalReporter
    from slotbus.jobs import Command, LocalJob, supervise

    async def main() -> int:
        reporter = await LocalReporter.find(prefix, node=node, state_dir=state_dir)
        if node not in (None, reporter.welcome.node):
            raise ConfigError(
                f"this machine is {reporter.welcome.node!r}, not {node!r}; see --anywhere"
            )
        return await start(LocalJob(command, reporter, print_error, index_mode))

    command = Command(arguments, image)
    return supervise(command, main)


@contextlib.contextmanager
def _exit_statuses() -> Iterator[None]:
    from slotbus.client import NotGrantedError
    from slotbus.jobs import NotRunnableError
    from slotbus.jobs.link import MachineError

    try:
        yield
    except (NotRunnableError, MachineError) as error:
        print_error(str(error))
        raise typer.Exit(error.exit_status) from None
    except NotGrantedError as error:
        print_error(str(error))
        raise typer.Exit(options.EXIT_NOT_GRANTED) from None
