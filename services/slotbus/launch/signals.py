"""Turns the first ending signal into an exception, so that a foreground command cleans up."""

import contextlib
import signal
from collections.abc import Iterator

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(KeyboardInterrupt):
    """A signal asked this process to end. Libraries let a KeyboardInterrupt through."""


@contextlib.contextmanager
def until_signalled() -> Iterator[None]:
    """The first signal unwinds the block, and later ones do not disturb its clean-up."""

    def stop(_number: int, _frame: object) -> None:
        for number in before:
            signal.signal(number, lambda *_: None)
        raise Stopped

    before = {number: signal.getsignal(number) for number in _ENDING}
    if before[signal.SIGHUP] == signal.SIG_IGN:  # under nohup
        del before[signal.SIGHUP]
    for number in before:
        signal.signal(number, stop)
    try:
        with contextlib.suppress(Stopped):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
