"""One shape's order of preference among the vacancies of one shelf, worked out lazily."""

import heapq
from collections.abc import Iterator

from slotbus.core.placement.census import Census, Shelf
from slotbus.core.placement.policy import Policy
from slotbus.core.placement.vacancies import Ask, Kind, Vacancy, ask_of
from slotbus.core.state.terms import Shape
from slotbus.messages import PoolSettings

Entry = tuple[float, int, int, int, Vacancy]
"""Cost, the place of its first node, its stamp, and the room of the card that a share goes on."""

# Below any policy's cost, so that a role uses up what is kept for it before it takes from all.
_OWN_RESERVATION = -1e9


class Ranking:
    """An entry is void once a node joins its vacancy; the vacancy then comes up as new."""

    __slots__ = (
        "_asks",
        "_heap",
        "_least",
        "_policy",
        "_seen",
        "_settings",
        "_shape",
        "_shelf",
        "_unscored",
    )

    def __init__(self, shape: Shape, shelf: Shelf, policy: Policy, settings: PoolSettings) -> None:
        self._shape, self._shelf, self._policy, self._settings = shape, shelf, policy, settings
        self._least = ask_of(shape)
        self._asks: dict[Kind, Ask | None] = {}
        self._heap: list[Entry] = []
        self._unscored: list[Vacancy] = []  # the newest last
        self._seen = 0

    def __len__(self) -> int:
        return len(self._heap) + len(self._unscored) + len(self._asks)

    def best(self, census: Census) -> Entry | None:
        """The cheapest vacancy, which stays listed until `drop`. None only if none is left."""
        if self._seen != census.stamp:
            self._note_news(census.stamp)
        heap = self._heap
        while True:
            if self._unscored:
                self._score_some()
            while heap:
                cost, place, stamp, room, vacancy = entry = heap[0]
                if stamp != vacancy.stamp:
                    heapq.heappop(heap)
                elif place != -vacancy.places[-1]:
                    heapq.heapreplace(heap, (cost, -vacancy.places[-1], stamp, room, vacancy))
                else:
                    return entry
            if not self._unscored:
                return None

    def drop(self) -> Entry:
        return heapq.heappop(self._heap)

    def restore(self, entries: list[Entry]) -> None:
        for entry in entries:
            heapq.heappush(self._heap, entry)

    def in_order(self, census: Census, passed: list[Entry]) -> Iterator[Vacancy]:
        """Every vacancy, best first. `restore` those that this puts into `passed`."""
        while entry := self.best(census):
            passed.append(self.drop())
            yield entry[-1]

    def _note_news(self, stamp: int) -> None:
        shelf, seen = self._shelf, self._seen
        self._seen = stamp
        if not seen or len(self) > 3 * len(shelf) + 256:
            # Mostly void entries by now: starting over costs less than what gathered them.
            self._heap.clear()
            self._asks.clear()
            self._unscored = list(shelf)
            return
        news = []
        for vacancy in reversed(shelf):
            if vacancy.stamp <= seen:
                break
            news.append(vacancy)
        self._unscored += news[::-1]

    def _score_some(self) -> None:
        unscored, heap, asks, policy = self._unscored, self._heap, self._asks, self._policy
        cpu, memory, cards, share = least = self._least
        role, left = self._shape.role, policy.most_scored
        while unscored and left:
            vacancy = unscored.pop()
            if cpu > vacancy.cpu or cards > vacancy.idle or memory > vacancy.memory:
                continue
            if not vacancy.stamp or (share and share > vacancy.rooms[-1]):
                continue
            kind = vacancy.kind
            if kind not in asks:
                asks[kind] = ask_on(kind, self._shape, least, self._settings)
            ask = asks[kind]
            if ask is least or (ask is not None and vacancy.holds(ask)):
                cost, room = score(policy, vacancy, ask, role)
                heapq.heappush(heap, (cost, -vacancy.places[-1], vacancy.stamp, room, vacancy))
                left -= 1


def ask_on(kind: Kind, shape: Shape, least: Ask, settings: PoolSettings) -> Ask | None:
    if not kind.admits(shape, settings):
        return None
    return ask_of(shape, kind.card_memory) if shape.gpu_memory else least


def score(policy: Policy, vacancy: Vacancy, ask: Ask, role: str | None) -> tuple[float, int]:
    if role is None or role not in vacancy.kind.machine.reserved:
        return policy.cost(vacancy, ask)
    cost, room = policy.cost(vacancy, ask)
    return cost + _OWN_RESERVATION, room
