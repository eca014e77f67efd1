"""Printing. Names that users chose stay text: never markup, never control codes."""

import json
import sys
from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_error(text: str) -> None:
    lines = "\n".join(map(printable, text.split("\n")))
    print(f"slotbus: {lines}", file=sys.stderr, flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Wraps to fit a terminal. Into a pipe, each row stays whole on one line."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    cells = [[printable(cell) for cell in row] for row in rows]
    if sys.stdout.isatty() and len(cells) <= 500:
        columns = (Column(header, overflow="fold") for header in headers)
        table = Table(*columns, box=None, pad_edge=False)
        for row in cells:
            table.add_row(*map(Text, row))
        Console().print(table)
        return
    widths = [max(map(len, column)) for column in zip(headers, *cells, strict=True)]
    for line in (headers, *cells):
        print("  ".join(map(str.ljust, line, widths)).rstrip())
