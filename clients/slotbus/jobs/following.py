"""`logs`: finding a detached job's machines, and copying its logs from them."""

import contextlib
from collections.abc import Callable

from slotbus.bus import Bus, BusSettings
from slotbus.client import AsyncClient
from slotbus.jobs.frames import FrameKind, Order
from slotbus.jobs.log_files import Place, noted_places
from slotbus.jobs.machines import Addresses, Machines
from slotbus.jobs.ranks import RankOutput, all_or_none
from slotbus.jobs.streams import Streams
from slotbus.messages import Granted, MessageError, topics
from slotbus.messages.answers import decode_answer
from slotbus.runtime.errors import SlotbusError


async def copy_logs(
    settings: BusSettings,
    machines: Machines,
    request_id: str,
    say: Callable[[str], None],
    *,
    follow: bool,
) -> None:
    places = noted_places(settings.prefix, request_id) or await _ask_pool(settings, request_id)
    streams = Streams(say)
    is_gang = len(places) > 1

    async def copy(rank: int, place: Place) -> None:
        link = await machines.connect(place, links)
        link.send(
            FrameKind.ORDER, Order(settings.prefix, request_id, 0, rank, place.node, follow=follow)
        )
        output = RankOutput(streams, rank if is_gang else None)
        while (heard := await link.receive())[0] == FrameKind.OUTPUT:
            await output.add(heard[1])
            if output.unread:
                return
        await output.finish()
        streams.say(f"{f'rank {rank} of ' if is_gang else ''}{request_id} {heard[1]}")

    async with contextlib.AsyncExitStack() as links:
        await all_or_none(copy(rank, place) for rank, place in enumerate(places))


async def _ask_pool(settings: BusSettings, request_id: str) -> list[Place]:
    """From the answers, which any client may read and which outlast the lease."""
    grants = []
    key = request_id.encode(errors="replace")
    async with Bus(settings) as bus:
        await bus.find_topics(topics.MATCHES)
        reader = bus.reader(await bus.start_offsets(bus.partitions(topics.MATCHES)))
        async for polled in reader.until():
            for record in (r for records in polled.values() for r in records if r.key == key):
                with contextlib.suppress(MessageError):
                    if isinstance(answer := decode_answer(record.value), Granted):
                        grants.append(answer)
    if not grants:
        raise SlotbusError(f"the pool remembers no lease {request_id!r}")
    nodes = [slot.node for slot in max(grants, key=lambda grant: grant.token).slots]
    async with AsyncClient(settings=settings) as client:
        return await Addresses(client.nodes).places(nodes)
