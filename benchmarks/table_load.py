"""What one table worker costs, and how far behind it runs, under a large fleet.

SLOTBUS_KAFKA=127.0.0.1:9092 python benchmarks/table_load.py --nodes 10000
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import sys
import time
import uuid

import psutil
from aiokafka.admin import AIOKafkaAdminClient

from slotbus.bus import Bus, BusSettings, Envelope, partition_for
from slotbus.bus.topic_specs import SPECS
from slotbus.messages import pack, topics, unpack
from slotbus.messages.nodes import HEARTBEAT_INTERVAL_S

STEP_S = 0.05
CARDS = 8
WARM_UP_S = 15


class Fleet:
    """Every heartbeat has new usage, as from busy machines."""

    def __init__(self, bus: Bus, nodes: int) -> None:
        self.bus, self.names = bus, [f"node-{number}" for number in range(nodes)]
        self.sent = self.beats = self.version = 0
        self.assigned_at: dict[int, float] = {}
        self.lags: list[float] = []
        self.live: dict[int, int] = {}

    def heartbeat(self) -> Envelope:
        seq, index = divmod(self.beats, len(self.names))
        self.beats += 1
        ids = [f"GPU-{index:08x}-0000-0000-0000-{card:012x}" for card in range(CARDS)]
        card = {"model": "NVIDIA H100 80GB HBM3", "memory": 80 * 2**30}
        usage = {"utilization": seq % 100, "memory_used": 2**30, "temperature": 60}
        return self._envelope(
            topics.HEARTBEATS,
            self.names[index],
            type="heartbeat",
            reporter=self.names[index],
            incarnation="1",
            seq=seq,
            inventory={
                "total": {"cpu": 128, "memory": 2**40, "gpu": CARDS},
                "devices": [{"id": name, "index": n} | card for n, name in enumerate(ids)],
            },
            usage=dict.fromkeys(ids, usage),
        )

    def assignment(self) -> Envelope:
        self.version += 1
        self.assigned_at[self.version] = time.time()
        slot = {"token": 1, "profile": {"cpu": 4, "memory": 2**34, "gpu": 1}}
        slots = [slot | {"request_id": f"job-{n}"} for n in range(random.randint(0, CARDS))]
        fields = {"type": "assignment", "version": self.version, "slots": slots}
        return self._envelope(topics.ASSIGNMENTS, random.choice(self.names), **fields)

    def _envelope(self, topic: str, node: str, **fields: object) -> Envelope:
        self.sent += 1
        partition = partition_for(node.encode(), self.bus.partition_counts[topic])
        return topic, partition, node.encode(), pack({"v": 1, "node": node} | fields)

    async def send(self, seconds: float, assignments_per_s: int) -> None:
        writer, start = self.bus.writer(), time.monotonic()
        beats = round(len(self.names) / HEARTBEAT_INTERVAL_S * STEP_S)
        for step in range(1, round(seconds / STEP_S) + 1):
            await writer.send_many(
                [self.heartbeat() for _ in range(beats)]
                + [self.assignment() for _ in range(round(assignments_per_s * STEP_S))]
            )
            await asyncio.sleep(start + step * STEP_S - time.monotonic())

    async def follow(self) -> None:
        reader = self.bus.reader(dict.fromkeys(self.bus.partitions(topics.SLOT_TABLE), 0))
        while True:
            for records in (await reader.poll()).values():
                for record in records:
                    body = unpack(record.value)
                    if body["type"] == "progress":
                        self.live[body["partition"]] = body.get("nodes", 0)
                    elif sent_at := self.assigned_at.pop(body["assigned"], None):
                        self.lags.append(record.timestamp / 1000 - sent_at)


async def measure(fleet: Fleet, table: psutil.Process, seconds: int, rate: int) -> dict[str, float]:
    fleet.lags.clear()
    cpu_s, sent, start = sum(table.cpu_times()[:2]), fleet.sent, time.monotonic()
    await fleet.send(seconds, rate)
    cpu_s, sent = sum(table.cpu_times()[:2]) - cpu_s, fleet.sent - sent
    elapsed_s = time.monotonic() - start
    return {
        "assignments_per_s": rate,
        "events_per_s": round(sent / elapsed_s),
        "cores": round(cpu_s / elapsed_s, 2),
        "events_per_cpu_s": round(sent / cpu_s),
        "lag_p50_s": round(statistics.median(fleet.lags), 3),
        "lag_max_s": round(max(fleet.lags), 3),
        "live_nodes": sum(fleet.live.values()),
        "memory_mib": table.memory_info().rss >> 20,
    }


async def delete_pool(settings: BusSettings) -> None:
    admin = AIOKafkaAdminClient(**settings.client_options())
    await admin.start()
    await admin.delete_topics([settings.topic(name) for name in SPECS])
    await admin.close()


async def main(nodes: int, seconds: int, rates: list[int]) -> None:
    settings = BusSettings.load(prefix=f"table-load-{uuid.uuid4().hex[:8]}")
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(delete_pool, settings)
        bus = await stack.enter_async_context(Bus(settings))
        await bus.ensure_topics(*SPECS)
        command = ["-m", "slotbus.cli", "table", "--prefix", settings.prefix]
        process = await asyncio.create_subprocess_exec(sys.executable, *command)
        stack.push_async_callback(process.wait)
        stack.callback(process.terminate)
        fleet = Fleet(bus, nodes)
        stack.callback(asyncio.create_task(fleet.follow()).cancel)
        await fleet.send(WARM_UP_S, 0)
        while sum(fleet.live.values()) < nodes and process.returncode is None:
            await fleet.send(HEARTBEAT_INTERVAL_S, 0)
        for rate in rates:
            print(json.dumps(await measure(fleet, psutil.Process(process.pid), seconds, rate)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--assignments-per-s", type=int, nargs="+", default=[20, 2000])
    arguments = parser.parse_args()
    asyncio.run(main(arguments.nodes, arguments.seconds, arguments.assignments_per_s))
