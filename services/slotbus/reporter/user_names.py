"""User names by uid, without blocking the event loop while a directory service hangs."""

import asyncio
import contextlib
import pwd
import threading

from slotbus.messages.limits import MAX_NAME_LENGTH
from slotbus.runtime.logs import get_logger

# Under the five seconds for which a caller waits for `welcome`.
LOOKUP_TIMEOUT_S = 3.0

log = get_logger()


class UserNames:
    """Each uid has one lookup at a time, on a daemon thread, which cannot hold up a stop."""

    def __init__(self) -> None:
        self._known: dict[int, str] = {}
        self._lookups: dict[int, asyncio.Event] = {}

    async def of(self, uid: int) -> str:
        """If the lookup is late, the last name that it gave. A uid with no name is its number."""
        if uid not in self._lookups:
            loop = asyncio.get_running_loop()
            threading.Thread(target=self._look_up, args=(uid, loop), daemon=True).start()
            self._lookups[uid] = asyncio.Event()
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT_S):
                await self._lookups[uid].wait()
        except TimeoutError:
            log.warning("the user database does not answer", uid=uid)
        return self._known.get(uid, str(uid))

    def _look_up(self, uid: int, loop: asyncio.AbstractEventLoop) -> None:
        name = None
        with contextlib.suppress(KeyError, OSError):
            name = pwd.getpwuid(uid).pw_name
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._finish, uid, name)

    def _finish(self, uid: int, name: str | None) -> None:
        is_usable = name and name.isprintable() and len(name) <= MAX_NAME_LENGTH
        self._known[uid] = name if name and is_usable else str(uid)
        self._lookups.pop(uid).set()
