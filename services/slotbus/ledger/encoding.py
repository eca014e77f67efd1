"""Records built from decisions that are already packed, so that sizes are known as they grow."""

from collections.abc import Mapping, Sequence

import msgpack


def with_decisions(header: Mapping[str, object], decisions: Sequence[bytes]) -> bytes:
    packer = msgpack.Packer()
    # msgpack keeps the order of a map, so the empty list is the last byte.
    fields = {name: value for name, value in header.items() if name != "decisions"}
    head: bytes = packer.pack(fields | {"decisions": []})[:-1]
    return b"".join([head, packer.pack_array_header(len(decisions)), *decisions])
