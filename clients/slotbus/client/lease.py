"""A lease as its holder sees it. Reading a property never blocks, and is safe from any thread."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Self

from slotbus.client.errors import LeaseLostError
from slotbus.client.renewer import LeaseRenewer, LeaseState
from slotbus.messages import Ended, Error, Granted, GrantedDevice, GrantedSlot, Notice, Rejected

_RELEASE_WAIT_S = 5.0


class BaseLease:
    """What `Lease` and `AsyncLease` share. None of it blocks."""

    def __init__(self, renewer: LeaseRenewer, grant: Granted) -> None:
        self._first_grant = grant
        self.request_id: str = grant.request_id
        self.token: int = grant.token
        self._renewer = renewer

    @property
    def grant(self) -> Granted:
        return self._renewer.grant or self._first_grant

    @property
    def slots(self) -> list[GrantedSlot]:
        return self.grant.slots

    @property
    def node(self) -> str:
        """Of the first slot, as are `devices` and `env`. A gang has the others in `slots`."""
        return self.slots[0].node

    @property
    def devices(self) -> list[GrantedDevice]:
        return self.slots[0].devices

    @property
    def env(self) -> dict[str, str]:
        attachment = self._renewer.attachment
        return attachment.env if attachment else self.slots[0].env

    @property
    def state(self) -> LeaseState:
        """`unconfirmed` has gone a TTL without an answer; the next makes it `held` or `lost`."""
        return self._renewer.state

    @property
    def lost(self) -> bool:
        return self._renewer.ending is not None

    @property
    def ending(self) -> Ended | Rejected | Error | None:
        """The answer that said the lease was lost."""
        return self._renewer.ending

    @property
    def notices(self) -> tuple[Notice, ...]:
        return self._renewer.notices

    @property
    def eviction(self) -> Notice | None:
        """The notice to leave that is in force. Uncordoning a drained node withdraws it."""
        return self._renewer.eviction

    def check(self) -> None:
        """Raise LeaseLostError if the lease is lost."""
        if ending := self._renewer.ending:
            raise LeaseLostError(ending)

    def on_change(self, callback: Callable[[Self], None]) -> None:
        """Call this on the client's loop at each notice, loss, silence, recovery or rename."""
        self._renewer.on_change = lambda: callback(self)
        if self.notices or self.state != "held":
            callback(self)

    def __repr__(self) -> str:
        return f"<lease {self.request_id} on {self.node}, token {self.token}, {self.state}>"


class AsyncLease(BaseLease):
    async def release(self) -> None:
        """In an outage this returns after 5 s, and the client goes on trying while it is open."""
        if release := self._renewer.release():
            await asyncio.wait([release], timeout=_RELEASE_WAIT_S)

    def disown(self) -> None:
        """Stop renewing and never release, for a lease that another process looks after."""
        self._renewer.drop()

    async def wait_lost(self, timeout_s: float | None = None) -> bool:
        """Wait until the lease is lost or released, or the time is up. True if it is lost."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._renewer.over.wait()
        return self.lost

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()
