"""Clients that keep a pool nearly full, swap leases at a steady rate, and record what they see."""

import asyncio
import json
import logging
import random
import signal
import sys
import time
from pathlib import Path

from slotbus.client import AsyncClient, NotGrantedError

FULLNESS = 0.96
_MOST_SWAPS_AT_ONCE = 200
_SHAPES = ({"gpu": 1},) * 12 + ({"gpu": "0.5"},) * 4 + ({"gpu": 2}, {"gpu": 1, "count": 2})
_COMMON = {"cpu": 1, "constraints": ["gpu.model=T4"], "wait_s": 3600}


class Load:
    def __init__(self, clients, records):
        self._clients = clients
        self._records = records
        self._held = []

    async def fill(self, cards):
        shapes = []
        while cards > 0:
            shapes.append(shape := random.choice(_SHAPES))
            cards -= float(shape["gpu"]) * shape.get("count", 1)
        await asyncio.gather(*(self._take(random.choice(self._clients), s) for s in shapes))

    async def churn(self, rate):
        """What an outage holds up is made up for afterwards."""
        began = time.monotonic()
        swaps = 0
        room = asyncio.Semaphore(_MOST_SWAPS_AT_ONCE)
        async with asyncio.TaskGroup() as tasks:
            while True:
                swaps += 1
                await asyncio.sleep(began + swaps / rate - time.monotonic())
                await room.acquire()
                tasks.create_task(self._swap()).add_done_callback(lambda _: room.release())

    async def _take(self, client, shape):
        ttl_s = 3 if random.random() < 0.01 else 45
        try:
            lease = await client.acquire(ttl_s=ttl_s, **_COMMON, **shape)
        except NotGrantedError as error:  # a short TTL can run out before its grant is heard
            self._record(error.answer)
            await self._take(client, shape)
            return
        self._record(lease.grant)
        lease.on_change(lambda changed: changed.ending and self._record(changed.ending))
        self._held.append((lease, client, shape))

    async def _swap(self):
        lease, client, shape = self._held.pop(random.randrange(len(self._held)))
        if lease.grant.ttl_s < 10 and random.random() < 0.5:
            lease.disown()  # its holder dies, and the lease has to expire
            await self._take(client, shape)
        else:
            await asyncio.gather(lease.release(), self._take(client, shape))

    def _record(self, answer):
        print(json.dumps(answer.to_wire()), file=self._records, flush=True)


async def main(records, cards, rate):
    logging.disable()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    async with AsyncClient(timeout_s=None) as one, AsyncClient(timeout_s=None) as other:
        load = Load([one, other], records)
        await load.fill(cards * FULLNESS)
        print("event=ready ", flush=True)
        try:
            await load.churn(rate)
        except asyncio.CancelledError:
            return


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a") as file:
        asyncio.run(main(file, int(sys.argv[2]), float(sys.argv[3])))
