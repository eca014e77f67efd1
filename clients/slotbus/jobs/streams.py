"""Where a job's input comes from and its output goes, on the user's side."""

import asyncio
import contextlib
import errno
import os
import re
import signal
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator

from slotbus.jobs.descriptors import read_some, write_all
from slotbus.jobs.frames import CHUNK_BYTES, FrameKind, StdioLayout
from slotbus.jobs.link import Link
from slotbus.runtime.errors import SlotbusError

_CHUNKS_IN_FLIGHT = 32
_BACKGROUND_POLL_S = 0.2
_LINE = re.compile(rb"[^\r\n]*(?:\r?\n|\r(?=.))", re.DOTALL)


class Labels:
    """Puts a label before each line, and holds a line back until it is whole."""

    def __init__(self, rank: int) -> None:
        self._label = b"[%d] " % rank
        self._rest = b""

    def add(self, data: bytes) -> bytes:
        """A carriage return ends a line too, so that a progress bar is seen to move."""
        data = self._rest + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        lines = _LINE.findall(data, 0, end + 1) if end else []
        self._rest = data[sum(map(len, lines)) :]
        whole = b"".join(self._label + line for line in lines)
        return whole + self.finish() if len(self._rest) >= CHUNK_BYTES else whole

    def finish(self) -> bytes:
        rest = self._rest
        self._rest = b""
        return self._label + rest + b"\n" if rest else b""


class Streams:
    """This process's standard output and error, as pipes for the job, and no input."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.wiring = StdioLayout()
        self._say = say
        self._writing = {number: asyncio.Lock() for number in (0, 1, 2)}

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._say(text)

    async def write(self, number: int, data: bytes) -> bool:
        """False if nobody reads it any more."""
        try:
            async with self._writing[number]:
                await asyncio.to_thread(write_all, number, data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.EBADF):
                self.say(f"cannot write the job's output: {error.strerror}")
            return False
        return True

    @contextlib.contextmanager
    def feeding(self, link: Link) -> Iterator[None]:
        """While the job runs. Before that, the keyboard is ssh's."""
        yield

    def on_taken(self) -> None:
        """The job's machine has room for more input."""


class LogStreams(Streams):
    """Both outputs, and remarks, into one file."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(lambda text: write_all(descriptor, os.fsencode(f"slotbus: {text}\n")))
        self.wiring = StdioLayout(is_merged=True)
        self._descriptor = descriptor

    async def write(self, number: int, data: bytes) -> bool:
        try:
            write_all(self._descriptor, data)
        except OSError as error:
            raise SlotbusError(f"cannot write the job's log: {error.strerror}") from None
        return True


class Console(Streams):
    """All three of this process's descriptors, each a terminal for the job if it is one here."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__(say)
        terminals = [number for number in (0, 1, 2) if os.isatty(number)]
        self.wiring = StdioLayout(
            has_input=True,
            is_merged=_is_same_file(1, 2),
            terminals=terminals,
            is_raw=terminals[:2] == [0, 1] and _is_in_foreground(),
            size=list(termios.tcgetwinsize(terminals[0]) if terminals else (24, 80)),
        )
        self._room = threading.Semaphore(_CHUNKS_IN_FLIGHT)
        self._is_raw = False

    def say(self, text: str) -> None:
        super().say(text)
        if self._is_raw:
            with contextlib.suppress(OSError):
                write_all(1, b"\r")

    @contextlib.contextmanager
    def feeding(self, link: Link) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        if self.wiring.terminals:
            loop.add_signal_handler(signal.SIGWINCH, self._resize, link)
            self._resize(link)
        with self._raw_mode() if self.wiring.is_raw else contextlib.nullcontext():
            threading.Thread(target=self._read, args=(loop, link), daemon=True).start()
            yield

    def on_taken(self) -> None:
        self._room.release()

    @contextlib.contextmanager
    def _raw_mode(self) -> Iterator[None]:
        modes = termios.tcgetattr(0)
        tty.setraw(0, termios.TCSADRAIN)
        self._is_raw = True
        try:
            yield
        finally:
            self._is_raw = False
            with contextlib.suppress(termios.error):  # it has been hung up
                termios.tcsetattr(0, termios.TCSADRAIN, modes)

    def _resize(self, link: Link) -> None:
        with contextlib.suppress(termios.error):
            link.send(FrameKind.RESIZE, termios.tcgetwinsize(self.wiring.terminals[0]))

    def _read(self, loop: asyncio.AbstractEventLoop, link: Link) -> None:
        # In the background, a read of the terminal now fails, and does not stop the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while self._room.acquire():
                loop.call_soon_threadsafe(link.send, FrameKind.INPUT, data := _read_input())
                if not data and not os.isatty(0):
                    return


def _read_input() -> bytes:
    while True:
        try:
            return read_some(0)
        except OSError as error:
            if error.errno != errno.EIO or not os.isatty(0):
                return b""
            time.sleep(_BACKGROUND_POLL_S)


def _is_same_file(one: int, other: int) -> bool:
    try:
        return os.path.sameopenfile(one, other)
    except OSError:
        return False


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
