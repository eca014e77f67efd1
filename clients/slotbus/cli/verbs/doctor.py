"""`slotbus doctor`: checks this machine and the pool, and exits 1 if a check fails."""

from typing import TYPE_CHECKING

import typer

from slotbus.cli import options
from slotbus.cli.machine_options import MachineFlags, with_machine_options
from slotbus.cli.output import print_json, print_table

if TYPE_CHECKING:
    from slotbus.doctor.finding import Finding

app = typer.Typer()


@app.command(rich_help_panel=options.CHECK)
@with_machine_options
def doctor(
    machine: MachineFlags,
    as_json: options.Json = False,
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
) -> None:
    """Check this machine's drivers and isolation, then the pool. Exit 1 if a check fails."""
    import asyncio

    from slotbus.doctor.machine import check_machine

    findings = [*check_machine(machine), *asyncio.run(_check_pool(kafka, prefix))]
    findings = list(dict.fromkeys(findings))  # both halves read the settings file
    is_well = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_json({"ok": is_well, "checks": [finding._asdict() for finding in findings]})
    else:
        print_table(["CHECK", "STATUS", "DETAIL"], findings)
    raise typer.Exit(0 if is_well else options.EXIT_ERROR)


async def _check_pool(kafka: str | None, prefix: str | None) -> list["Finding"]:
    from slotbus.doctor.finding import Finding
    from slotbus.doctor.machine import check_reporter
    from slotbus.doctor.pool import check_pool
    from slotbus.runtime.errors import ConfigError

    try:
        settings = options.bus_settings(kafka, prefix)
    except ConfigError as error:
        return [Finding("settings", "failed", str(error))]
    return [await check_reporter(settings.prefix), *[f async for f in check_pool(settings)]]
