"""Tells the user of a waiting `run` or `request` why it waits, and then when it should start.

The forecast is made by a child process that runs this module. So the waiting process, which may
live for days, never holds a copy of the pool, and a grant is never held up by one.
"""

import asyncio
import contextlib
import fcntl
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from typing import BinaryIO, Unpack

from slotbus.bus import BusSettings
from slotbus.cli.asking import say_queued
from slotbus.cli.output import print_error
from slotbus.client import AsyncClient, AsyncLease, Terms
from slotbus.client.tracker import OnQueued
from slotbus.messages import Queued

_AFTER_S = 1.0  # a shorter wait is not worth a forecast
_LOOK_AGAIN_S = 0.25
_READ_WITHIN_S = 60.0


class TellingClient(AsyncClient):
    """Each `acquire` that is given no `on_queued` has a notice."""

    about_the_pin = ""  # said if the request's pin keeps it from free cards

    async def acquire(
        self, *, local: bool = False, on_queued: OnQueued | None = None, **terms: Unpack[Terms]
    ) -> AsyncLease:
        with WaitingNotice(self.settings, self.about_the_pin) as notice:
            return await super().acquire(local=local, on_queued=on_queued or notice, **terms)


class WaitingNotice:
    """An `on_queued`. It has no forecast after its `with`, or without the right to the ledger."""

    def __init__(self, settings: BusSettings, about_the_pin: str = "") -> None:
        self._settings = settings
        self._about_the_pin = about_the_pin
        self._is_over = threading.Event()
        self._guard = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "WaitingNotice":
        return self

    def __exit__(self, *_: object) -> None:
        with self._guard:
            self._is_over.set()
            if self._child:
                self._child.kill()

    def __call__(self, answer: Queued) -> None:
        say_queued(answer)
        if self._about_the_pin and "; the pin to " in answer.detail:
            print_error(self._about_the_pin)
        threading.Thread(target=self._tell, args=[answer.request_id], daemon=True).start()

    def _tell(self, request_id: str) -> None:
        with contextlib.suppress(OSError):
            if self._is_over.wait(_AFTER_S) or (child := self._start_in_turn()) is None:
                return
            said, _ = child.communicate(pickle.dumps((self._settings, request_id)))
            with self._guard:
                if said and not self._is_over.is_set():
                    print_error(said.decode(errors="replace"))

    def _start_in_turn(self) -> "subprocess.Popen[bytes] | None":
        """Hundreds may wait on one machine, so they take turns by a lock on this file.

        The child holds it, in a session of its own, so that a Ctrl-Z holds up nobody else.
        """
        with Path(__file__).open("rb") as lock:
            while _is_held_by_another(lock):
                if self._is_over.wait(_LOOK_AGAIN_S):
                    return None
            with self._guard:
                if not self._is_over.is_set():
                    self._child = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.DEVNULL,
                        pass_fds=[lock.fileno()],
                        start_new_session=True,
                    )
                    return self._child
        return None


def _is_held_by_another(lock: BinaryIO) -> bool:
    """If not, it is taken, unless this is a network file system that has no such locks."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


async def _notice(settings: BusSettings, request_id: str) -> str:
    from slotbus.bus import Bus
    from slotbus.cli.outlook_text import outlook_facts
    from slotbus.ledger import Mirror
    from slotbus.ledger.waiting_views import forecast_now

    async with asyncio.timeout(_READ_WITHIN_S), Bus(settings) as bus:
        mirror = Mirror(bus, needs_past=False)
        await mirror.load()
    if (outlook := forecast_now(mirror).get(request_id)) is None:
        return ""
    facts = outlook_facts(outlook.to_json(), mirror.wall)
    return "; ".join(f"{label}: {text}" for label, text in facts)


if __name__ == "__main__":
    notice = asyncio.run(_notice(*pickle.load(sys.stdin.buffer)))
    os.write(sys.stdout.fileno(), notice.encode(errors="replace"))
