"""What tests share. docs/contributing.md describes it."""

from tests.support.data import data_path
from tests.support.nodes import FakeNode, inventory
from tests.support.pool import Pool
from tests.support.processes import SLOTBUS, Process, run_slotbus
from tests.support.waiting import wait_for
from tests.support.wire import Wire, new_id

__all__ = [
    "SLOTBUS",
    "FakeNode",
    "Pool",
    "Process",
    "Wire",
    "data_path",
    "inventory",
    "new_id",
    "run_slotbus",
    "wait_for",
]
