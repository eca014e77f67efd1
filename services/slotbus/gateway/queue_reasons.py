"""Why the whole queue waits, at a bounded cost however long it is."""

import time
from collections import Counter

from slotbus.core.queueing.lanes import Lane
from slotbus.core.state.leases import Waiting
from slotbus.gateway.live_pool import LivePool
from slotbus.messages import Explanation

REASONS = ("busy", "fragmented", "over_quota", "reserved", "unhealthy", "impossible")
_BUDGET_S = 0.05


class QueueReasons:
    """Like requests wait for one reason, except their oldest, which may hold a reservation.

    A refresh explains the lanes whose turn it is. One not yet reached has its reason at arrival.
    """

    def __init__(self, pool: LivePool) -> None:
        self._mirror = pool.mirror
        self._failures = pool.failures
        self._known: dict[Lane, tuple[str, str]] = {}  # least recently explained first

    def refresh(self) -> None:
        line = self._mirror.state.queue
        give_up_at = time.monotonic() + _BUDGET_S
        lanes = set(line.table.lanes)
        self._known = {lane: why for lane, why in self._known.items() if lane in lanes}
        for lane in (*(lanes - self._known.keys()), *self._known):
            oldest = line.head(lane)
            newest = line[next(reversed(lane.members))]
            first = self._explain(oldest)
            self._known.pop(lane, None)
            self._known[lane] = (first, first if newest is oldest else self._explain(newest))
            if time.monotonic() > give_up_at:
                return

    def of(self, waiting: Waiting) -> str:
        lane = self._mirror.state.queue.lane_of(waiting.terms)
        return waiting.reason if lane is None else self._of_lane(lane)[waiting.id != lane.head]

    def counts(self) -> dict[str, int]:
        counts = Counter(dict.fromkeys(REASONS, 0))
        for lane in self._mirror.state.queue.table.lanes:
            first, rest = self._of_lane(lane)
            counts[first] += 1
            counts[rest] += len(lane.members) - 1
        return dict(counts)

    def _of_lane(self, lane: Lane) -> tuple[str, str]:
        at_arrival = self._mirror.state.queue.head(lane).reason
        return self._known.get(lane, (at_arrival, at_arrival))

    def _explain(self, waiting: Waiting) -> str:
        mirror = self._mirror
        with self._failures.contained("explaining a request", request_id=waiting.id):
            outcome = mirror.scheduler.explain(waiting.terms, mirror.wall, waiting.id)
            if isinstance(outcome, Explanation):
                return outcome.reason
        return waiting.reason
