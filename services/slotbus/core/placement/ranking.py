"""One shape's order of preference among the vacancies of one shelf, worked out lazily."""

import heapq

from slotbus.core.budget import Budget
from slotbus.core.placement.node_index import Shelf
from slotbus.core.placement.policy import Policy
from slotbus.core.placement.vacancies import Ask, Kind, Vacancy, ask_of
from slotbus.core.state.terms import Shape
from slotbus.messages import PoolSettings

Entry = tuple[float, int, int, int, Vacancy]
"""Cost, the row of its first node, its stamp, and the room of the card that a share goes on."""

# Below any policy's cost, so that a role uses up what is kept for it before it takes from all.
_OWN_RESERVATION = -1e9
# What a policy works out once for each kind of machine, such as which requests it admits.
_PRICING_A_KIND = 40
LONGEST_STEP = 12_000
"""The work after which scoring stops, and the best so far is tried."""


class Scorer:
    """The policy's cost of a vacancy for one shape."""

    def __init__(
        self, shape: Shape, policy: Policy, settings: PoolSettings, budget: Budget
    ) -> None:
        self.least = ask_of(shape)
        self.most_scored = policy.most_scored
        self.budget = budget
        self._shape = shape
        self._policy = policy
        self._work_per_score = policy.work_per_score
        self._settings = settings
        self._asks: dict[Kind, Ask | None] = {}

    def score(self, vacancy: Vacancy) -> tuple[float, int] | None:
        """The cost, and the room of the card that a share goes on. None if no slot fits."""
        kind = vacancy.kind
        shape = self._shape
        if kind not in self._asks:
            ask = ask_of(shape, kind.card_memory) if shape.gpu_memory else self.least
            self._asks[kind] = ask if kind.admits(shape, self._settings) else None
            self.budget.spent += 3 + len(shape.constraints) + kind.take_work()
        if (ask_here := self._asks[kind]) is None or not vacancy.holds(ask_here):
            return None
        was_priced = kind.memo is not None
        cost, room = self._policy.cost(vacancy, ask_here)
        self.budget.spent += self._work_per_score + kind.take_work()
        if not was_priced and kind.memo is not None:
            self.budget.spent += _PRICING_A_KIND
        return (cost + _OWN_RESERVATION if shape.role in kind.machine.reserved else cost), room


class Ranking:
    """An entry is void once a node joins its vacancy; the vacancy then comes up as new."""

    __slots__ = ("_heap", "_scorer", "_seen", "_shelf", "unscored")

    def __init__(self, scorer: Scorer, shelf: Shelf) -> None:
        self.unscored: list[Vacancy] = []  # the newest last
        self._scorer = scorer
        self._shelf = shelf
        self._heap: list[Entry] = []
        self._seen = 0

    def __len__(self) -> int:
        return len(self._heap) + len(self.unscored)

    def is_worn_out(self) -> bool:
        """Whether it is new, or mostly void entries: starting over costs less than those did."""
        return not self._seen or len(self._heap) + len(self.unscored) > 3 * len(self._shelf) + 256

    def start_over(self, vacancies: list[Vacancy], stamp: int) -> None:
        self._heap = []
        self.unscored = vacancies
        self._seen = stamp

    def best(self, stamp: int) -> Entry | None:
        """The cheapest of those scored so far. If there is none, `unscored` may still hold one."""
        if self._seen != stamp:
            self._note_news(stamp)
        if self.unscored:
            self._score_some()
        heap = self._heap
        while heap:
            cost, row, entered_at, room, vacancy = entry = heap[0]
            if entered_at != vacancy.stamp:
                heapq.heappop(heap)
            elif row != -vacancy.places[-1]:
                heapq.heapreplace(heap, (cost, -vacancy.places[-1], entered_at, room, vacancy))
            else:
                return entry
            self._scorer.budget.spent += 1
        return None

    def _note_news(self, stamp: int) -> None:
        news = []
        for vacancy in reversed(self._shelf):
            if vacancy.stamp <= self._seen:
                break
            news.append(vacancy)
        self._scorer.budget.spent += len(news) // 8
        self.unscored += news[::-1]
        self._seen = stamp

    def _score_some(self) -> None:
        unscored = self.unscored
        scorer = self._scorer
        budget = scorer.budget
        cpu, memory, cards, share = scorer.least
        left = scorer.most_scored
        before = len(unscored)
        # Stopping here rather than at the turn's end keeps a choice the same however turns fall.
        stop_at = budget.spent + LONGEST_STEP
        while unscored and left:
            vacancy = unscored.pop()
            if cpu > vacancy.cpu or cards > vacancy.idle or memory > vacancy.memory:
                continue
            if not vacancy.stamp or (share and share > vacancy.rooms[-1]):
                continue
            if scored := scorer.score(vacancy):
                entry = (scored[0], -vacancy.places[-1], vacancy.stamp, scored[1], vacancy)
                heapq.heappush(self._heap, entry)
                left -= 1
            if budget.spent > stop_at:
                break
        budget.spent += (before - len(unscored)) // 3
