"""The agent's side of a running job: carries its input, output and signals over the link.

EXITED is sent only after all of the job's output.
"""

import contextlib
import fcntl
import os
import queue
import select
import signal
import sys
import termios
import threading
import time
from collections.abc import Callable
from typing import Any

from slotbus.jobs.descriptors import read_some, write_all
from slotbus.jobs.frames import GREETING, FrameKind, StdioLayout, frame, read_frame

STOP_GRACE_S = 10.0
# TCP learns that a caller has vanished only by sending to it.
_PROBE_S = 30.0
_POLL_S = 0.1
_IUTF8 = 0o40000
_END_OF_FILE = b"\4"


class CallerPipe:
    """The `run` at the other end of standard input and output."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._write(GREETING)

    def receive(self) -> tuple[FrameKind, Any] | None:
        try:
            return read_frame(sys.stdin.buffer)
        except OSError:
            return None

    def send(self, kind: FrameKind, body: object = None) -> None:
        self._write(frame(kind, body))

    def is_still_there(self) -> bool:
        """Waits a moment. Only for a caller that has nothing more to send."""
        return not select.select([0], [], [], _POLL_S)[0]

    def _write(self, data: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):  # the reader finds that it has gone
            write_all(1, data)


class JobStdio:
    """Pipes and a terminal like the caller's. Made before the fork; each side keeps its ends."""

    def __init__(self, wiring: StdioLayout, log: int | None) -> None:
        self.input: int | None = None
        self.terminal: int | None = None
        self.outputs: dict[int, int] = {}  # our end, by the caller's descriptor
        self._inner: dict[int, int] = {} if log is None else {1: log, 2: log}
        self._inner_terminal: int | None = None
        if wiring.terminals:
            self._add_terminal(wiring)
        if 0 not in self._inner:
            if wiring.has_input:
                self._inner[0], self.input = os.pipe()
            else:
                self._inner[0] = os.open(os.devnull, os.O_RDONLY)
        if 1 not in self._inner:
            self.outputs[1], self._inner[1] = os.pipe()
        if wiring.is_merged:
            self._inner[2] = self._inner[1]
        elif 2 not in self._inner:
            self.outputs[2], self._inner[2] = os.pipe()

    def keep_outer_ends(self) -> None:
        for descriptor in set(self._inner.values()):
            os.close(descriptor)

    def take_inner_ends(self) -> None:
        os.setsid()
        if self._inner_terminal is not None:
            fcntl.ioctl(self._inner_terminal, termios.TIOCSCTTY, 0)
        for number, descriptor in self._inner.items():
            os.dup2(descriptor, number)
        for spare in {*self._inner.values(), *self.outputs.values(), self.input}:
            if spare is not None:
                os.close(spare)

    def _add_terminal(self, wiring: StdioLayout) -> None:
        outer, inner = os.openpty()
        self.terminal = outer
        self._inner_terminal = inner
        termios.tcsetwinsize(outer, (wiring.size[0], wiring.size[1]))
        modes = termios.tcgetattr(inner)
        modes[0] |= _IUTF8
        if not wiring.is_raw:  # the caller's own terminal does these
            modes[1] &= ~termios.OPOST
            modes[3] &= ~termios.ECHO
        termios.tcsetattr(inner, termios.TCSANOW, modes)
        self._inner |= dict.fromkeys(wiring.terminals, inner)
        self.outputs[next(n for n in (1, 2, 0) if n in wiring.terminals)] = outer
        self.input = outer if 0 in wiring.terminals else None


class Relay:
    """A thread for each thing that can block, so that a signal never waits behind data."""

    def __init__(self, caller: CallerPipe, pid: int, stdio: JobStdio) -> None:
        self._caller = caller
        self._pid = pid
        self._stdio = stdio
        self._typed: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._unread: set[int] = set()
        self._is_over = False
        self._is_stopping = False

    def run(self, events: int, *, until_started: bool) -> None:
        pumps = [_thread(self._pump, *output) for output in self._stdio.outputs.items()]
        for work in (self._obey, self._feed, self._probe):
            _thread(work)
        with os.fdopen(events, "rb") as pipe:
            while event := read_frame(pipe):
                if until_started and event[0] == FrameKind.STARTED:
                    self._is_over = True
                    self._caller.send(*event)
                    return
                self._caller.send(*event)
        self._is_over = True
        code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        for pump in pumps:
            pump.join()
        self._caller.send(FrameKind.EXITED, code if code >= 0 else 128 - code)

    def _pump(self, number: int, descriptor: int) -> None:
        is_terminal = descriptor == self._stdio.terminal
        with contextlib.suppress(OSError):  # how a terminal says that it has closed
            while is_terminal or number not in self._unread:
                was_over = self._is_over
                if select.select([descriptor], [], [], 0 if was_over else _POLL_S)[0]:
                    if not (data := read_some(descriptor)):
                        return
                    self._caller.send(FrameKind.OUTPUT, bytes([number]) + data)
                elif was_over:
                    return
            os.close(descriptor)  # the job's next write fails, as it would beside the reader

    def _feed(self) -> None:
        if (descriptor := self._stdio.input) is None:
            return
        is_terminal = descriptor == self._stdio.terminal
        with contextlib.suppress(OSError):  # the job reads no more
            while (data := self._typed.get()) or is_terminal:
                write_all(descriptor, data or _END_OF_FILE)
                self._caller.send(FrameKind.TAKEN)
            os.close(descriptor)

    def _probe(self) -> None:
        while True:
            time.sleep(_PROBE_S)
            self._caller.send(FrameKind.OUTPUT, b"\1")

    def _obey(self) -> None:
        while heard := self._caller.receive():
            match heard:
                case FrameKind.INPUT, data:
                    self._typed.put(data)
                case FrameKind.CLOSE, number:
                    self._unread.add(number)
                case FrameKind.SIGNAL, name:
                    self._signal(signal.Signals[name])
                case FrameKind.RESIZE, size if self._stdio.terminal is not None:
                    termios.tcsetwinsize(self._stdio.terminal, size)
                case FrameKind.STOP, _:
                    self._stop()
        self._stop()

    def _stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self._signal(signal.SIGTERM)
            threading.Timer(STOP_GRACE_S, self._signal, [signal.SIGKILL]).start()

    def _signal(self, number: int) -> None:
        """A terminal sends its signals to the whole group. `exec` passes on the others."""
        if self._is_over:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            is_for_all = number in (signal.SIGINT, signal.SIGQUIT, signal.SIGKILL)
            if is_for_all and os.getpgid(self._pid) == self._pid:
                os.killpg(self._pid, number)
            else:
                os.kill(self._pid, number)


def _thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
