"""One request, from its first sending until it is granted, refused or taken back."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from slotbus.client.channel import Channel
from slotbus.client.errors import InvalidError, NoAnswerError
from slotbus.messages import Answer, Ended, Granted, Queued, Rejected, Release, Request
from slotbus.runtime.errors import SlotbusError

State = Granted | Queued | Rejected | Ended
OnQueued = Callable[[Queued], None]

# Changes go to the partition that the first sender named, which another program may have chosen.
_ASK_AGAIN_S = 30.0

log = logging.getLogger("slotbus.client")


class RequestTracker:
    """Follows a request's state: of its answers, the one with the highest `seq`."""

    def __init__(self, channel: Channel, request: Request) -> None:
        self.request = request
        self.state: State | None = None
        self._channel = channel
        self._changed = asyncio.Event()

    def hear(self, answer: Answer) -> None:
        if isinstance(answer, State) and (self.state is None or answer.seq >= self.state.seq):
            self.state = answer
            self._changed.set()

    async def ask(self) -> State:
        self.hear(answer := await self._channel.ask(self.request))
        if self.state is None:
            raise SlotbusError(f"the allocator answered a request with {answer.type!r}")
        return self.state

    async def settle(self, on_queued: OnQueued | None) -> Granted | Rejected | Ended:
        """Wait out the queue. Once the request is in it, an outage counts only after `wait_s`."""
        state = await self.ask()
        told = None
        due_at = time.monotonic() + self.request.wait_s
        while isinstance(state, Queued):
            self._changed.clear()
            if on_queued and told != (state.reason, state.detail):
                told = (state.reason, state.detail)
                on_queued(state)
            try:
                async with asyncio.timeout(
                    min(_ASK_AGAIN_S, max(due_at - time.monotonic(), 0) + 2)
                ):
                    await self._changed.wait()
            except TimeoutError:
                await self._ask_again(due_at)
            state = self.state or state
        return state

    async def _ask_again(self, due_at: float) -> None:
        try:
            await self.ask()
        except NoAnswerError:
            if isinstance(self.state, Queued) and time.monotonic() > due_at:
                raise

    async def take_back(self, *, also_if_granted: bool = True) -> None:
        """Withdraw or release, for as long as it takes. A grant may cross the withdrawal."""
        while not isinstance(self.state, Rejected | Ended):
            token = self.state.token if isinstance(self.state, Granted) else None
            if token is not None and not also_if_granted:
                return
            try:
                with contextlib.suppress(NoAnswerError):
                    await self._release(token)
            except SlotbusError as error:
                log.debug("%s was not taken back: %s", self.request.request_id, error)
                return

    async def _release(self, token: int | None) -> None:
        request = self.request
        release = Release(request_id=request.request_id, token=token, secret=request.secret)
        try:
            self.hear(await self._channel.ask(release))
        except InvalidError as error:
            if error.reason != "token_required":
                raise
            await self.ask()
