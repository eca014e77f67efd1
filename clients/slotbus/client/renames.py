"""Waits for a slot of this machine, also if its node gets a new name meanwhile.

Such a request names the node, so under the old name it could never be granted. It is withdrawn and
sent again under the new name, for the rest of its wait.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from slotbus.client.lease import AsyncLease
from slotbus.client.local import LocalReporter, RefusedError
from slotbus.client.terms import Terms
from slotbus.messages.requests import DEFAULT_WAIT_S

Acquire = Callable[[Terms], Awaitable[AsyncLease]]

log = logging.getLogger("slotbus.client.queue")


async def acquire_here(reporter: LocalReporter, terms: Terms, acquire: Acquire) -> AsyncLease:
    """`terms` come from `reporter.terms_here`. Cancelling `acquire` must withdraw its request."""
    began = time.monotonic()
    rest = terms
    while True:
        node = reporter.welcome.node
        if lease := await _unless_renamed(reporter, node, acquire({**rest, "node": node})):
            return lease
        news = f"{node} was renamed {reporter.welcome.node}"
        if request_id := terms.get("request_id"):
            raise RefusedError(f"{news} while {request_id} waited; ask again under a new id")
        log.warning("%s; asking again", news)
        wait_s = terms.get("wait_s")
        wait_s = DEFAULT_WAIT_S if wait_s is None else wait_s
        rest = {**terms, "wait_s": max(0, began + wait_s - time.monotonic())}


async def _unless_renamed(
    reporter: LocalReporter, node: str, acquiring: Awaitable[AsyncLease]
) -> AsyncLease | None:
    """`acquiring` runs in the caller's task. In another, a grant could cross a cancellation."""

    async def interrupt() -> None:
        await reporter.wait_renamed(node)
        scope.reschedule(0)

    scope = asyncio.timeout(None)
    try:
        async with scope:
            watcher = asyncio.create_task(interrupt())
            try:
                return await acquiring
            finally:
                watcher.cancel()
    except TimeoutError:
        if not scope.expired():
            raise
        return None
