"""Reads CSV files as programs and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from slotbus.runtime.errors import ConfigError
from slotbus.runtime.text_files import read_text

_DELIMITERS = ",;\t|"
_MOST_ROWS_ABOVE_HEADER = 20
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_PLAIN = re.compile(r"[+-]?(\d{1,30}(\.\d{0,30})?|\.\d{1,30})([eE][+-]?\d{1,2})?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.' \u2019])\d{3}(\1\d{3})*([.,]\d+)?", re.ASCII)
_ONE_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Row:
    """One row, by lower-case column name. A column that the file lacks reads as empty."""

    path: Path
    line: int
    cells: Mapping[str, str]
    delimiter: str = ","

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.path}, line {self.line}: {problem}")

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def number(self, column: str, default: int | None = None) -> Decimal:
        """A number from 0 up. An empty cell is `default`, or an error if there is none."""
        text = self.text(column)
        if not text:
            if default is None:
                raise self.error(f"{column} is empty")
            return Decimal(default)
        if text.isascii() and text.isdigit() and len(text) < 30:
            return Decimal(text)
        if self.delimiter != "," and _ONE_MARK.fullmatch(text):
            raise self.error(
                f"{column} is {text!r}, which may have decimals or a thousands separator; "
                "save the numbers without separators"
            )
        plain = _without_separators(text, self.delimiter)
        if not _PLAIN.fullmatch(plain):
            raise self.error(f"{column} is {text[:40]!r}, which is not a number")
        if Decimal(plain) < 0:
            raise self.error(f"{column} is {text}, which is negative")
        return Decimal(plain)

    def integer(self, column: str, default: int | None = None) -> int:
        text = self.text(column)
        if "." in text and _ONE_MARK.fullmatch(text):
            raise self.error(f"{column} is {text!r}; write a whole number with no separator")
        number = self.number(column, default)
        if number != int(number):
            raise self.error(f"{column} is {text}, which is not a whole number")
        return int(number)

    def integer_at_most(self, column: str, most: int, default: int | None = None) -> int:
        value = self.integer(column, default)
        if value > most:
            raise self.error(f"{column} is {value:,}; the limit is {most:,}")
        return value


def read_rows(path: Path, required: Collection[str]) -> list[Row]:
    """The rows below the first that names the `required` columns, less a closing row of totals."""
    text = read_text(path)
    delimiter, header_line, header = _find_header(path, text, required)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise ConfigError(f"{path}, line {header_line}: two columns are named {twice[0]!r}")
    needed = 1 + max((header.index(name) for name in required), default=0)
    rows = []
    for line, cells in _records(path, text, delimiter):
        if line <= header_line or _column_names(cells[: len(header)]) == header:
            continue
        row = Row(path, line, dict(zip(header, cells, strict=False)), delimiter)
        if len(cells) < needed or any(cells[len(header) :]):
            raise row.error(f"{len(cells)} cells, where the header has {len(header)}")
        rows.append(row)
    if len(rows) > 1 and _TOTAL.fullmatch(next(iter(rows[-1].cells.values()))):
        rows.pop()
    return rows


def _find_header(path: Path, text: str, required: Collection[str]) -> tuple[str, int, list[str]]:
    missing = list(required)
    for number, line in enumerate(text.split("\n")[:_MOST_ROWS_ABOVE_HEADER], 1):
        for delimiter in _DELIMITERS:
            for _, cells in _records(path, line, delimiter, strict=False):
                header = _column_names(cells)
                lacking = [name for name in required if name not in header]
                if not lacking:
                    return delimiter, number, header
                missing = min(missing, lacking, key=len)
    raise ConfigError(
        f"{path} has no column {missing[0]!r}; its header must name {', '.join(required)}"
    )


def _records(
    path: Path, text: str, delimiter: str, *, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is neither blank nor a comment, with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in raw]
            if any(cells) and not cells[0].startswith(("#", "```")):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ConfigError(f"{path}, line {line}: {error}; is a quote left open?") from None


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]


def _without_separators(text: str, delimiter: str) -> str:
    text = re.sub(r"\s", " ", text)
    is_decimal_point = delimiter == "," and "." in text and _ONE_MARK.fullmatch(text)
    if not is_decimal_point and (grouped := _GROUPED.fullmatch(text)):
        text = text.replace(grouped[1], "")
    return text.replace(",", ".")
