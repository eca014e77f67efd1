"""Sparing a reader of the slot table the rows, and the parts of rows, that tell it nothing."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator

import msgpack

from slotbus.bus import Record
from slotbus.core.state.fleet import Fleet
from slotbus.messages import NodeRow, Progress, RowUpdate, decode_table_record, pack, unpack

# A row has its version within this many bytes, however long its node's name is.
_HEAD_BYTES = 1200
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


class Backlog:
    """Of the many rows that each node has until Kafka compacts them, the two that can matter.

    They are the one of the highest version, and the last in case that one proves invalid.
    """

    def __init__(self) -> None:
        self._kept: dict[bytes | None, tuple[int, Record, Record]] = {}

    def sift(self, records: Iterable[Record]) -> Iterator[Record]:
        """Keeps the rows, and gives all else, each after what was kept for its key."""
        kept = self._kept
        for record in records:
            before = kept.get(record.key)
            if (version := _version_of(record.value or b"")) is None:
                yield from self._take(record.key)
                yield record
            elif before is None or version > before[0]:
                kept[record.key] = (version, record, record)
            else:
                kept[record.key] = (before[0], before[1], record)

    def take(self) -> Iterator[Record]:
        for key in list(self._kept):
            yield from self._take(key)

    def _take(self, key: bytes | None) -> list[Record]:
        if key not in self._kept:
            return []
        _, highest, last = self._kept.pop(key)
        return [highest] if last is highest else [highest, last]


def _version_of(raw: bytes) -> int | None:
    unpacker = msgpack.Unpacker(max_buffer_size=_HEAD_BYTES)
    unpacker.feed(raw[:_HEAD_BYTES])
    with contextlib.suppress(ValueError, TypeError, OverflowError, msgpack.UnpackException):
        for _ in range(unpacker.read_map_header()):
            if unpacker.unpack() == "version":
                version = unpacker.unpack()
                return version if type(version) is int else None
            unpacker.skip()
    return None
