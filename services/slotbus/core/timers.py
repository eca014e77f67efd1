"""Deadlines by key. Moving one later, or cancelling it, is one dict write; the heap follows."""

import heapq
import math

# So that no call is long, each clears away at most this many entries that are out of date.
_MOST_CLEARED = 4000


class Timers:
    def __init__(self) -> None:
        self._deadlines: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []

    def __contains__(self, key: str) -> bool:
        return key in self._deadlines

    def set(self, key: str, deadline: float) -> None:
        previous = self._deadlines.get(key)
        self._deadlines[key] = deadline
        if previous is None or deadline < previous:
            heapq.heappush(self._heap, (deadline, key))
            if len(self._heap) > 2 * len(self._deadlines) + 10_000:
                self._heap = list(zip(self._deadlines.values(), self._deadlines, strict=True))
                heapq.heapify(self._heap)

    def cancel(self, key: str) -> None:
        self._deadlines.pop(key, None)

    def next_deadline(self) -> float:
        """None is earlier than this."""
        heap = self._heap
        for _ in range(_MOST_CLEARED):
            if not heap or (deadline := self._deadlines.get(heap[0][1])) == heap[0][0]:
                break
            if deadline is None:
                heapq.heappop(heap)
            else:
                heapq.heapreplace(heap, (deadline, heap[0][1]))
        return heap[0][0] if heap else math.inf

    def pop_due(self, now: float) -> str | None:
        if not self._heap or self._heap[0][0] > now or self.next_deadline() > now:
            return None
        listed, key = self._heap[0]
        if self._deadlines.get(key) != listed:
            return None
        heapq.heappop(self._heap)
        del self._deadlines[key]
        return key
