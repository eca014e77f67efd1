"""A machine that is only heartbeats from a thread of the test."""

import contextlib
import threading

from aiokafka.errors import KafkaError

from slotbus.messages import Heartbeat, Inventory
from tests.support.wire import new_id

BEAT_INTERVAL_S = 1.0


def inventory(name="node", *, gpu=0, cpu=16, memory="64g", model=None, card_memory=None, **fields):
    """A plain machine, as on the wire. Its cards are `GPU-<name>-<index>`."""
    card = {"model": model, "memory": card_memory}
    return {
        "total": {"cpu": cpu, "memory": memory} | ({"gpu": gpu} if gpu else {}),
        "devices": [{"id": f"GPU-{name}-{n}", "index": n} | card for n in range(gpu)],
    } | fields


class FakeNode:
    """Takes the fields of a `Heartbeat`, as models or as they are on the wire."""

    def __init__(self, wire, name, inventory, **fields):
        self.name = name
        self._wire = wire
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = None
        self._fields = {
            "node": name,
            "reporter": f"reporter-{name}"[:200],
            "incarnation": new_id("run"),
            "seq": 0,
            "inventory": inventory,
        } | fields

    @property
    def heartbeat(self):
        return Heartbeat.from_wire(self._fields)

    @property
    def inventory(self) -> Inventory:
        return self.heartbeat.inventory

    def update(self, **fields):
        """Change any fields, such as `inventory`, `slots` or `applied`, and send at once."""
        with self._lock:
            self._fields |= {"seq": self._fields["seq"] + 1} | fields
            self._wire.send(self.heartbeat.encode(), "heartbeats", key=self.name)

    def start(self, **fields):
        """Begin, or after `stop` go on. A restarted reporter would pass a new `incarnation`."""
        self.stop()
        self.update(**{"leaving": False} | fields)
        self._stopping.clear()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def stop(self, *, leaving=False):
        """Fall silent, or with `leaving` say goodbye first."""
        self._stopping.set()
        if self._thread:
            self._thread.join(5)
        if leaving:
            self.update(leaving=True)

    def _beat(self):
        while not self._stopping.wait(BEAT_INTERVAL_S):
            with contextlib.suppress(KafkaError, TimeoutError):  # some tests take Kafka away
                self.update()
