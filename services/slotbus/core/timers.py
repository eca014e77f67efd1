"""Deadlines by request id."""

import heapq
from collections.abc import Mapping


class Timers:
    """A later deadline or a cancellation costs one dict write; the heap catches up lazily."""

    def __init__(self) -> None:
        self._deadlines: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []

    def reset(self, deadlines: Mapping[str, float]) -> None:
        self._deadlines = dict(deadlines)
        self._heap = [(deadline, key) for key, deadline in deadlines.items()]
        heapq.heapify(self._heap)

    def set(self, key: str, deadline: float) -> None:
        previous = self._deadlines.get(key)
        self._deadlines[key] = deadline
        if previous is None or deadline < previous:
            heapq.heappush(self._heap, (deadline, key))
            if len(self._heap) > 2 * len(self._deadlines) + 10_000:
                self.reset(self._deadlines)

    def cancel(self, key: str) -> None:
        self._deadlines.pop(key, None)

    def next_deadline(self) -> float | None:
        heap = self._heap
        while heap:
            listed, key = heap[0]
            deadline = self._deadlines.get(key)
            if deadline == listed:
                return deadline
            if deadline is None:
                heapq.heappop(heap)
            else:
                heapq.heapreplace(heap, (deadline, key))
        return None

    def pop_due(self, now: float) -> str | None:
        deadline = self.next_deadline()
        if deadline is None or deadline > now:
            return None
        _, key = heapq.heappop(self._heap)
        del self._deadlines[key]
        return key
