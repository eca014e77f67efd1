"""Blocks until a drained node has no leases, through outages. Raises if it is uncordoned first."""

import time
from collections.abc import Callable

from slotbus.bus import BusError
from slotbus.client.sync_client import Client
from slotbus.runtime.errors import SlotbusError

_LONGEST_PAUSE_S = 5.0


def wait_until_empty(client: Client, name: str, say: Callable[[str], None]) -> None:
    """The table lags, so a row counts only once it shows the drain's cordon."""
    pause_s = 0.1
    said = ""
    was_cordoned = False
    while True:
        try:
            node = next((node for node in client.nodes() if node.node == name), None)
        except BusError as error:
            news = str(error)
        else:
            if node is None:
                return
            is_cordoned = any(cordon.device is None for cordon in node.row.cordons)
            if is_cordoned and not node.row.leases:
                return
            if was_cordoned and not is_cordoned:
                raise SlotbusError(f"{name} was uncordoned before it was empty")
            was_cordoned = is_cordoned
            news = f"waiting for {name} ({node.state}) to empty; leases left: {node.row.leases}"
        if news != said:
            say(said := news)
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, _LONGEST_PAUSE_S)
