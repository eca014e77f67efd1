"""Asks the allocator on behalf of HTTP callers, who have no Kafka client.

A queued request outlives the call, since its caller may come back for it. It lapses only if the
caller gives `lapse_s`, or holds the call for the whole wait.
"""

import asyncio
import contextlib

from slotbus.bus import Bus
from slotbus.client.channel import Channel
from slotbus.client.tracker import RequestTracker
from slotbus.gateway.live_pool import LivePool
from slotbus.gateway.responses import ApiError
from slotbus.messages import Answer, Queued, Release, Renew, Request, topics


class AllocatorProxy:
    """Sends exactly what it is given: no owner, tenant or secret of the gateway's own user."""

    def __init__(self, bus: Bus, pool: LivePool, timeout_s: float) -> None:
        self._bus = bus
        self._pool = pool
        self._timeout_s = timeout_s
        self._channel: Channel | None = None

    async def request(self, request: Request, hold_s: float, *, is_new: bool) -> Answer:
        """If it is queued, wait up to `hold_s` for it to leave the queue.

        `is_new` says that the gateway made the id. Nobody else knows it before the answer, so a
        call that is cancelled while the request waits withdraws it.
        """
        channel = await self._connected()
        if request.dry_run:
            return await channel.ask(request)
        lapses = 0 < request.wait_s <= hold_s
        tracker = RequestTracker(channel, request, is_new=is_new, lapses=lapses)
        channel.watch(request.request_id, tracker.hear)
        try:
            await asyncio.wait_for(tracker.first_answer(), self._timeout_s)
            if isinstance(tracker.state, Queued) and hold_s:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(tracker.settle(), hold_s)
            return await asyncio.wait_for(tracker.confirm_if_lapsing(), self._timeout_s)
        except asyncio.CancelledError:
            if is_new and isinstance(tracker.state, Queued):
                channel.run_errand(tracker.take_back())
            raise
        finally:
            channel.unwatch(request.request_id, tracker.hear)

    async def about_lease(self, message: Renew | Release) -> Answer:
        await self._check_has_secret(message.request_id)
        return await (await self._connected()).ask(message)

    async def close(self) -> None:
        if self._channel:
            await self._channel.close(0)

    async def _check_has_secret(self, request_id: str) -> None:
        """The allocator takes any secret for a request that has none, and tokens are public."""
        if self._pool.mirror.state.find(request_id) is None:
            await asyncio.wait_for(self._pool.catch_up(), self._timeout_s)
        if (found := self._pool.mirror.state.find(request_id)) is None:
            detail = "no request has this id, or it ended too long ago to be remembered"
            raise ApiError(404, "unknown_request", detail, request_id=request_id)
        if found.secret is None:
            detail = "the request was made with no secret, so it cannot be changed over HTTP"
            raise ApiError(403, "wrong_secret", detail, request_id=request_id)

    async def _connected(self) -> Channel:
        # Late, so that a gateway which only reads needs no right to these topics.
        if self._channel is None:
            await self._bus.find_topics(topics.REQUESTS, topics.MATCHES)
            self._channel = self._channel or Channel(self._bus, self._timeout_s)
        return self._channel
