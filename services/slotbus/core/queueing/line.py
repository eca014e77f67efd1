"""The requests that wait."""

from collections import Counter
from collections.abc import Iterator

from slotbus.core.queueing.lanes import SEARCH, Lane, LaneTable
from slotbus.core.state.leases import Waiting
from slotbus.core.state.terms import Shape, Terms


class WaitingLine:
    def __init__(self) -> None:
        self.table = LaneTable()
        self.promised: dict[str, None] = {}  # the requests that leases were preempted for
        self.version = 0  # rises with each change that may call for a move
        self._by_id: dict[str, Waiting] = {}
        self._lanes: dict[tuple[Shape, str | None, int], Lane] = {}
        self._per_tenant: Counter[str | None] = Counter()

    def add(self, waiting: Waiting) -> None:
        self._by_id[waiting.id] = waiting
        self._per_tenant[waiting.terms.tenant] += 1
        key = _lane_key(waiting.terms)
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = self.table.open_lane(waiting.terms)
            self.version += 1
        elif not (search := self.table.flags(SEARCH))[lane.place]:
            search[lane.place] = True
            self.version += 1
        lane.add(waiting)
        if len(lane.members) == 1 or lane.by_runtime:
            self.table.describe(lane, self.head(lane))

    def remove(self, request_id: str) -> None:
        """Does nothing if it is not waiting."""
        if (waiting := self._by_id.pop(request_id, None)) is None:
            return
        self.version += 1
        self.promised.pop(request_id, None)
        self._per_tenant[waiting.terms.tenant] -= 1
        if not self._per_tenant[waiting.terms.tenant]:
            del self._per_tenant[waiting.terms.tenant]
        key = _lane_key(waiting.terms)
        lane = self._lanes[key]
        lane.remove(waiting)
        if lane.members:
            self.table.describe(lane, self.head(lane))
        else:
            self.table.close_lane(self._lanes.pop(key))

    def promise(self, request_id: str, victim_id: str) -> None:
        """Note that a lease was preempted for this request, if it still waits."""
        waiting = self._by_id.get(request_id)
        if waiting is not None and victim_id not in waiting.victims:
            self._by_id[request_id] = waiting._replace(victims=(*waiting.victims, victim_id))
            self.promised[request_id] = None
            self.version += 1

    def get(self, request_id: str) -> Waiting | None:
        return self._by_id.get(request_id)

    def head(self, lane: Lane) -> Waiting:
        return self._by_id[lane.head]

    def lane_of(self, terms: Terms) -> Lane | None:
        return self._lanes.get(_lane_key(terms))

    def count(self, tenant: str | None) -> int:
        return self._per_tenant[tenant]

    def __getitem__(self, request_id: str) -> Waiting:
        return self._by_id[request_id]

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[Waiting]:
        """In order of arrival."""
        return iter(self._by_id.values())


def _lane_key(terms: Terms) -> tuple[Shape, str | None, int]:
    return terms.shape, terms.tenant, terms.priority
