"""A worker that holds a quarter of a card, and moves when it is told to leave.

python examples/inference_worker.py NODE < prompts.txt

NODE is this machine's name in `slotbus nodes`. A share is an agreement: the worker itself keeps
within it, as `load_model` shows.
"""

import asyncio
import itertools
import sys
import threading
from collections.abc import Callable

from slotbus.client import AsyncClient, AsyncLease, SlotbusError


def load_model(lease: AsyncLease) -> Callable[[str], str]:
    """A stand-in that counts words.

    A real model would go in a new process with `lease.env`, since CUDA reads its variables once,
    and call `torch.cuda.set_per_process_memory_fraction(float(card.share))`.
    """
    (card,) = lease.devices
    print(f"serving on {card.share} of {card.id} as {lease.request_id}", flush=True)
    return lambda prompt: f"{len(prompt.split())} words"


def must_leave(lease: AsyncLease) -> bool:
    # An unconfirmed lease may have expired, and its share may be someone else's.
    if lease.state != "held" or lease.eviction:
        return True
    return any(notice.reason == "device_lost" for notice in lease.notices)


async def answer_until_told_to_leave(lease: AsyncLease, prompts: asyncio.Queue[str | None]) -> bool:
    """True if the prompts have run out."""
    model = load_model(lease)
    lease.on_change(lambda _: prompts.put_nowait(None))  # wakes the loop below
    while not must_leave(lease):
        prompt = await prompts.get()
        if prompt == "":
            return True
        if prompt:
            print(model(prompt), flush=True)
    return False


def read_prompts(loop: asyncio.AbstractEventLoop, prompts: asyncio.Queue[str | None]) -> None:
    with open(sys.stdin.fileno(), closefd=False) as lines:
        for line in itertools.chain(lines, [""]):
            loop.call_soon_threadsafe(prompts.put_nowait, line)


async def serve(node: str) -> None:
    prompts: asyncio.Queue[str | None] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    is_done = False
    async with AsyncClient() as client:
        threading.Thread(target=read_prompts, args=(loop, prompts), daemon=True).start()
        while not is_done:
            async with client.lease(gpu=0.25, cpu=1, node=node, preemptible=True) as lease:
                is_done = await answer_until_told_to_leave(lease, prompts)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        asyncio.run(serve(sys.argv[1]))
    except SlotbusError as error:
        sys.exit(str(error))
