"""Leases on GPUs from Python.

with Client() as client, client.lease(gpu=2, cpu=8, memory="32g") as lease:
    subprocess.run(["python", "train.py"], env=os.environ | lease.env)
"""

from slotbus.client.async_client import AsyncClient
from slotbus.client.errors import (
    CudaInitialisedError,
    InvalidError,
    LeaseLostError,
    NoAnswerError,
    NotGrantedError,
)
from slotbus.client.lease import AsyncLease
from slotbus.client.slot_table import Node, Totals
from slotbus.client.sync_client import Client, Lease
from slotbus.client.terms import Terms
from slotbus.runtime.errors import SlotbusError

__all__ = [
    "AsyncClient",
    "AsyncLease",
    "Client",
    "CudaInitialisedError",
    "InvalidError",
    "Lease",
    "LeaseLostError",
    "NoAnswerError",
    "Node",
    "NotGrantedError",
    "SlotbusError",
    "Terms",
    "Totals",
]
