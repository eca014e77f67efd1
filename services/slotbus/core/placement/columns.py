"""A table of numbers or flags that is read a column at a time."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Mask = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Rows = NDArray[np.intp]


class Columns:
    def __init__(self, width: int, dtype: DTypeLike = np.float64, size: int = 0) -> None:
        self.size = size
        self.cells: NDArray[Any] = np.zeros((width, size), dtype)  # by column, then by row
        self.view: Any = None  # of the cells, through which one is written in half the time

    def __getitem__(self, column: int | slice) -> NDArray[Any]:
        """A view, which may be written to, and is good until the size changes."""
        return self.cells[column, : self.size]

    def __setitem__(self, column: int, values: NDArray[Any]) -> None:
        self.cells[column, : self.size] = values

    def resize(self, size: int) -> None:
        """New rows hold zeros."""
        if size > (room := self.cells.shape[1]):
            self.cells = np.pad(self.cells, ((0, 0), (0, max(size - room, room // 2))))
            self.view = self.cells.data
        self.cells[:, self.size : size] = 0
        self.size = size

    def remove(self, row: int) -> None:
        """The last row takes its place."""
        self.size -= 1
        self.cells[:, row] = self.cells[:, self.size]
