"""Who goes next."""

from typing import NamedTuple

from slotbus.core.leases import Lease, Waiting
from slotbus.core.placement.placer import Placer
from slotbus.core.slots import Slot
from slotbus.core.state import PoolState
from slotbus.core.terms import Terms
from slotbus.messages import Explanation


class Start(NamedTuple):
    waiting: Waiting
    slots: tuple[Slot, ...]


class Evict(NamedTuple):
    waiting: Waiting
    victims: tuple[Lease, ...]
    detail: str


class Scheduler:
    def __init__(self, state: PoolState) -> None:
        self._state, self._placer, self._changes = state, Placer(state), state.fleet.watch()

    def offer(self, terms: Terms, wall: float) -> tuple[Slot, ...] | Explanation:
        self._placer.observe(terms.shape)
        return self.explain(terms, wall)

    def next_move(self, wall: float) -> Start | Evict | None:
        if not self._changes.gained:
            return None
        for waiting in sorted(self._state.line, key=lambda each: -each.terms.priority):
            if slots := self._placer.place(waiting.terms.shape):
                return Start(waiting, slots)
        self._changes.gained.clear()
        return None

    def next_wake(self) -> float | None:
        return None

    def explain(
        self, terms: Terms, wall: float, request_id: str | None = None
    ) -> tuple[Slot, ...] | Explanation:
        return self._placer.place(terms.shape) or Explanation(
            reason="busy", detail=f"none of {len(self._state.fleet.nodes)} nodes has room"
        )
