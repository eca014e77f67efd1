"""Deadlines by request id. No operation costs more than the logarithm of their number."""

import math

from sortedcontainers import SortedList


class Timers:
    def __init__(self) -> None:
        self._deadlines: dict[str, float] = {}
        self._in_order = SortedList()

    def __contains__(self, key: str) -> bool:
        return key in self._deadlines

    def set(self, key: str, deadline: float) -> None:
        self.cancel(key)
        self._deadlines[key] = deadline
        self._in_order.add((deadline, key))

    def cancel(self, key: str) -> None:
        if (deadline := self._deadlines.pop(key, None)) is not None:
            self._in_order.remove((deadline, key))

    def next_deadline(self) -> float:
        return self._in_order[0][0] if self._deadlines else math.inf

    def pop_due(self, now: float) -> str | None:
        if not self._deadlines or self._in_order[0][0] > now:
            return None
        key: str = self._in_order.pop(0)[1]
        del self._deadlines[key]
        return key
