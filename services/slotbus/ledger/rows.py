"""Decodes the slot table's records for the allocator, and validates an inventory only once.

The fleet ends up as it would if every row were decoded in full.
"""

import hashlib

from slotbus.core.state.fleet import Fleet
from slotbus.messages import NodeRow, Progress, RowUpdate, decode_table_record, pack, unpack

_SPARE_NAMES = 1000


class RowDecoder:
    """Validates an inventory, which is most of a row, only if it differs from the fleet's."""

    def __init__(self, fleet: Fleet) -> None:
        """The fleet must observe each row that this gives."""
        self._fleet = fleet
        self._newest: dict[str, tuple[int, bytes]] = {}  # its version, and its inventory's digest

    def decode(self, raw: bytes) -> NodeRow | RowUpdate | Progress:
        body = unpack(raw)
        name = body.get("node")
        if body.get("type") != "node" or type(name) is not str:
            return decode_table_record(raw)
        version, known = self._newest.get(name, (-1, b""))
        try:
            digest = hashlib.sha256(pack(body.get("inventory"))).digest()
        except ValueError:  # msgpack reads deeper than it writes
            digest = hashlib.sha256(raw).digest()
        has_machine = self._fleet.has_machine(name)
        row = (RowUpdate if has_machine and digest == known else NodeRow).from_wire(body)
        if row.version > version or not has_machine:
            self._forget_removed()
            self._newest[name] = (row.version, digest)
        return row

    def _forget_removed(self) -> None:
        nodes = self._fleet.nodes
        if len(self._newest) > 2 * len(nodes) + _SPARE_NAMES:
            self._newest = {name: seen for name, seen in self._newest.items() if name in nodes}
