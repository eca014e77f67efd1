"""Machines that exist only in a file: an openb node list."""

import hashlib
from decimal import Decimal
from pathlib import Path

from slotbus.messages import limits
from slotbus.messages.inventory import Device, Inventory
from slotbus.resources import GPU, ResourceProfile
from slotbus.runtime.csv_files import Row, read_rows
from slotbus.runtime.errors import ConfigError

COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu")
_MIB = 1024 * 1024


def read_node_list(path: Path) -> dict[str, Inventory]:
    """Inventories by node name, in file order. The column `model` is optional."""
    nodes: dict[str, Inventory] = {}
    lines: dict[str, int] = {}
    for row in read_rows(path, COLUMNS):
        name = _name(row, "sn")
        if not name:
            raise row.error("sn, the node's name, is empty")
        if name in lines:
            raise row.error(f"node {name!r} is already on line {lines[name]}")
        lines[name] = row.line
        nodes[name] = _inventory(name, row)
    if not nodes:
        raise ConfigError(f"{path} lists no nodes")
    return nodes


def _inventory(name: str, row: Row) -> Inventory:
    cpu = Decimal(row.integer_at_most("cpu_milli", limits.MAX_CPU * 1000)) / 1000
    memory = row.integer_at_most("memory_mib", limits.MAX_NODE_BYTES // _MIB) * _MIB
    cards = row.integer_at_most("gpu", limits.MAX_DEVICES_PER_NODE, default=0)
    model = _name(row, "model") or None
    stem = name if len(name) <= 100 else hashlib.sha256(name.encode()).hexdigest()[:32]
    return Inventory(
        total=ResourceProfile(cpu=cpu, memory=memory, extended={GPU: cards}),
        devices=[
            Device(id=f"{stem}-gpu{index}", index=index, model=model, kind="logical")
            for index in range(cards)
        ],
    )


def _name(row: Row, column: str) -> str:
    if len(row.text(column)) > limits.MAX_NAME_LENGTH:
        raise row.error(f"{column} is over {limits.MAX_NAME_LENGTH} characters")
    if "\n" in row.text(column):
        raise row.error(f"{column} runs over several lines; is a quote left open?")
    return row.text(column)
