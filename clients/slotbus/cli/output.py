"""Printing. Names that users chose stay text: never markup, never control codes."""

import contextlib
import errno
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from slotbus.runtime.errors import SlotbusError

INDENT = "    "
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def failing_if_output_is_lost() -> Iterator[None]:
    """Flushes at the end, since the flush that Python does as it exits can fail unseen."""
    if sys.stdout is None:  # it was closed before we began, so nobody wants it
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    try:
        try:
            yield
        finally:
            _flush()
    except BrokenPipeError:
        sys.exit(1)  # the reader has left, as `head` does
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        where = f" to {error.filename}" if error.filename else ""
        raise SlotbusError(f"cannot write{where}: {error.strerror}") from None


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        sys.stdout = None  # or Python tries again as it exits, and complains
        if isinstance(error, BrokenPipeError):
            raise
        raise SlotbusError(f"cannot write: {error.strerror}") from None


def printable(text: object) -> str:
    if (whole := str(text)).isprintable():
        return whole
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in whole)


def is_styled_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_error(text: str) -> None:
    lines = "\n".join(map(printable, text.split("\n")))
    print(f"slotbus: {lines}", file=sys.stderr, flush=True)


def print_sentence(text: str) -> None:
    """A terminal gets it broken between words. Into a pipe, it stays on one line."""
    text = printable(text)
    if sys.stdout.isatty() and len(text) > (room := shutil.get_terminal_size().columns):
        text = wrapped(text, room)
    print(text)


def wrapped(text: str, room: int, first_indent: str = "") -> str:
    """No name is broken, so that it can be copied."""
    import textwrap

    return textwrap.fill(
        text,
        room,
        initial_indent=first_indent,
        subsequent_indent=INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Wraps to fit a terminal. Into a pipe, each row stays whole on one line."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headers, *cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in (headers, *cells)]
    if sys.stdout.isatty() and len(cells) <= 500:
        room = shutil.get_terminal_size().columns
        if not all(line.isascii() and len(line) <= room for line in lines):
            _print_wrapped(headers, cells)
            return
        if is_styled_terminal():
            lines[0] = f"\x1b[1m{lines[0]}\x1b[0m"
    print("\n".join(lines), flush=True)  # or a note on standard error could come before it


def _print_wrapped(headers: Sequence[str], cells: Sequence[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=None, pad_edge=False)
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)
