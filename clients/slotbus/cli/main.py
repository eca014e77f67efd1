"""The entry point: runs a verb, and turns errors into one line and an exit status."""

import os
import sys

from slotbus.cli import startup


def main() -> None:
    if quick_verb := startup.quick_verb(sys.argv[1:]):
        startup.skip_needless_work(only_looks=quick_verb in startup.LOOKING_VERBS)
    _run(quick_verb)


def main_as_process() -> None:
    """For a process that has nothing else to do afterwards."""
    try:
        main()
    except SystemExit as ending:
        if startup.quick_verb(sys.argv[1:]) in startup.LOOKING_VERBS and type(ending.code) is int:
            os._exit(ending.code)  # its output is written, and Python would free every module first
        raise


def _run(quick_verb: str | None) -> None:
    # Only now, so that loading these is spared that work too.
    import logging

    from slotbus.cli import options
    from slotbus.cli.app import build_app
    from slotbus.cli.asking import printing_warnings
    from slotbus.cli.output import failing_if_output_is_lost, print_error
    from slotbus.runtime import standard_input
    from slotbus.runtime.errors import SlotbusError

    # A verb says in its own words what failed; a service sets up its logs itself.
    logging.getLogger().addHandler(logging.NullHandler())
    standard_input.forget()
    try:
        with failing_if_output_is_lost(), printing_warnings("slotbus.pool"):
            build_app(quick_verb)(prog_name="slotbus")
    except SlotbusError as error:
        print_error(str(error))
        sys.exit(options.EXIT_ERROR)
