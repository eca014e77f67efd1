"""Running a command in a slot, on this machine or another."""

from slotbus.jobs.command import Command, NotRunnableError
from slotbus.jobs.running import LocalJob, exec_in_lease, run_in_new_lease, supervise

__all__ = [
    "Command",
    "LocalJob",
    "NotRunnableError",
    "exec_in_lease",
    "run_in_new_lease",
    "supervise",
]
