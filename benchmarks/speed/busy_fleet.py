"""`slotbus fleet`, but each heartbeat brings new usage for every card, as busy machines' do.

SLOTBUS_KAFKA=... SLOTBUS_PREFIX=... python -m benchmarks.speed.busy_fleet NODES.csv
"""

import asyncio
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import uvloop

from slotbus.bus import Bus, BusSettings, Envelope, partition_for
from slotbus.devices.node_list import read_node_list
from slotbus.messages import Heartbeat, pack, topics, unpack
from slotbus.messages.nodes import HEARTBEAT_INTERVAL_S

_STEPS_PER_INTERVAL = 25


def heartbeats(bodies: list[dict], partitions: int) -> Iterator[Envelope]:
    cards = [[device["id"] for device in body["inventory"]["devices"]] for body in bodies]
    for seq in itertools.count(1):
        usage = {"utilization": seq % 100, "memory_used": 2**30 + seq, "temperature": 60}
        for body, ids in zip(bodies, cards, strict=True):
            key, value = (
                body["node"].encode(),
                body | {"seq": seq, "usage": dict.fromkeys(ids, usage)},
            )
            yield topics.HEARTBEATS, partition_for(key, partitions), key, pack(value)


async def beat(node_list: Path) -> None:
    bodies = [
        unpack(Heartbeat(node=name, reporter=name, incarnation="1", seq=0, inventory=has).encode())
        for name, has in read_node_list(node_list).items()
    ]
    async with Bus(BusSettings.load()) as bus:
        await bus.find_topics(topics.HEARTBEATS)
        writer, due_at = bus.writer(), time.monotonic()
        beats = heartbeats(bodies, bus.partition_counts[topics.HEARTBEATS])
        while True:
            await writer.send_many(itertools.islice(beats, -(-len(bodies) // _STEPS_PER_INTERVAL)))
            due_at += HEARTBEAT_INTERVAL_S / _STEPS_PER_INTERVAL
            await asyncio.sleep(due_at - time.monotonic())


if __name__ == "__main__":
    uvloop.run(beat(Path(sys.argv[1])))
