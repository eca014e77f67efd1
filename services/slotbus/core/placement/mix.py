"""The requests seen lately, by shape."""

import heapq

from slotbus.core.state.terms import Shape

_LONGEST_INTERVAL = 2048
_HALF_LIFE = 16_384
_MOST_SHAPES = 512


class Mix:
    def __init__(self) -> None:
        self.weights: dict[Shape, float] = {}
        self._seen = 0
        self._due = 1

    def add(self, shape: Shape) -> bool:
        """True when it is time to learn: often at first, then at a fixed interval."""
        self.weights[shape] = self.weights.get(shape, 0) + 1
        self._seen += 1
        if self._seen < self._due:
            return False
        interval = min(1 + self._seen // 3, _LONGEST_INTERVAL)
        self._due += interval
        fading = 0.5 ** (interval / _HALF_LIFE)
        # Newest first, so that of equally rare shapes the old ones are forgotten.
        kept = heapq.nlargest(_MOST_SHAPES, reversed(self.weights.items()), key=lambda kv: kv[1])
        self.weights = {shape: weight * fading for shape, weight in kept if weight > 0.01}
        return True
