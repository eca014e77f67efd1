"""The truth about requests with `lapse_s`: a live sender's stays, and a dead sender's goes soon."""

import math
from collections import deque

from slotbus.allocator.replica import GAP_S
from slotbus.messages import topics, unpack
from tests.simulation.world import BrokenError, SimulatedProcess

# A leader may go this long without reading to the end of `requests` before the ledger shows a gap.
OVERDUE_S = 10.0
_BACKLOG = 10  # unread requests


class LapseTruth:
    def __init__(self, world):
        self._world = world
        self._dead = set()
        self._heard_at = {}  # by request id: when Kafka took its newest message
        self._promises = {}  # by request id: until when its sender may believe that it waits
        self._lapsed_at = {}
        self._may_lapse = {}  # lapse_s, by the id of a request that waits or was granted so
        self._granted = set()
        self._leader = None
        self._batch_times = deque([0.0], maxlen=2)
        self._requests_end = 0
        self._held_up_at = 0.0  # by a restart of the timers, or by a backlog
        self._restarted_by = -math.inf  # on the broker's clock, as a decision's `at` is

    def note_death(self, request_id):
        self._dead.add(request_id)

    def note_promise(self, request_id, sent_at, lapse_s):
        """A copy of the request was answered with `queued`."""
        self._promises[request_id] = sent_at + lapse_s * (1 - SimulatedProcess.MOST_DRIFT)
        self._check_promise(request_id)

    def on_request(self, record):
        self._requests_end = record.offset + 1
        self._heard_at[unpack(record.value)["request_id"]] = self._world.now

    def on_batch(self, batch, broker_time):
        now = self._world.now
        for decision in batch["decisions"]:
            self._on_decision(decision)
        # The leader measures a gap between acknowledgements, which lie between the appends.
        if batch["leader"] != self._leader or now - self._batch_times[0] > GAP_S * 0.95:
            self._held_up_at = now
            self._restarted_by = broker_time
            for request_id in self._granted:
                del self._may_lapse[request_id]  # a restart gives a lease its whole TTL
            self._granted.clear()
        if self._requests_end - batch["offsets"].get(topics.REQUESTS, 0) > _BACKLOG:
            self._held_up_at = now
        self._leader = batch["leader"]
        self._batch_times.append(now)
        for request_id in sorted(self._dead & self._may_lapse.keys()):
            since = max(self._heard_at[request_id], self._held_up_at)
            if now > since + self._may_lapse[request_id] + OVERDUE_S:
                what = "holds its cards" if request_id in self._granted else "waits"
                raise BrokenError(f"{request_id} still {what} long after its sender died")

    def _on_decision(self, decision):
        match decision:
            case {"op": "queue", "id": name, "lapse_s": lapse_s}:
                self._may_lapse[name] = lapse_s
                self._heard_at[name] = self._world.now
            case {"op": "grant", "id": name, "at": at} if at <= self._restarted_by:
                self._may_lapse.pop(name, None)  # decided before the restart, and written after
            case {"op": "grant", "id": name} if name in self._may_lapse:
                self._granted.add(name)
            case {"op": "close" | "end", "id": name, "reason": reason}:
                self._may_lapse.pop(name, None)
                self._granted.discard(name)
                if reason == "lapsed":
                    self._lapsed_at[name] = self._world.now
                    self._check_promise(name)

    def _check_promise(self, request_id):
        if self._lapsed_at.get(request_id, math.inf) < self._promises.get(request_id, 0):
            raise BrokenError(f"{request_id} lapsed within lapse_s of an answered copy")
