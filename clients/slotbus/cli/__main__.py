"""Lets `python -m slotbus.cli` run the command."""

from slotbus.cli.main import main_as_process

main_as_process()
