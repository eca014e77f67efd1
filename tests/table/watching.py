"""Starting workers, and reading what they publish."""

from slotbus.messages import NodeRow, Progress
from tests.support import wait_for

PARTITIONS = 4


def start_table(pool, *args):
    return pool.start("table", "--node-timeout", 3, *args, env={"SLOTBUS_SESSION_TIMEOUT_S": 2})


def add_node(pool, name, total=None):
    inventory = {"total": total or {"cpu": 16, "memory": "64g", "gpu": 4}}
    return pool.add_node(name, inventory, wait=False)


def history(pool, node):
    """Each record of the node, in order. None removed its row."""
    records = [r for r in pool.wire.raw_records("slot-table") if r.key == node.encode()]
    return [record.value and NodeRow.decode(record.value) for record in records]


def wait_row(pool, node, **fields):
    def last_row():
        row = (history(pool, node) or [None])[-1]
        return row if row and all(getattr(row, k) == v for k, v in fields.items()) else None

    return wait_for(last_row, f"a row of {node} with {fields}")


def wait_totals(pool, nodes, free_gpus):
    """For progress on every partition, from now on, with these sums."""
    now_ms = pool.wire.send(b"", "dead-letters").timestamp

    def sums():
        records = pool.wire.raw_records("slot-table")
        newest = {r.key: Progress.decode(r.value) for r in records if r.key.startswith(b"\xff")}
        fresh = [progress for progress in newest.values() if progress.read_to_ms > now_ms]
        return len(fresh), sum(p.nodes for p in fresh), sum(p.free.gpu for p in fresh)

    wait_for(lambda: sums() == (PARTITIONS, nodes, free_gpus), f"{nodes} nodes, {free_gpus} free")
