"""A copy of the pool, ledger and slot table, that stays current and knows when it is not.

An error about one row costs that row alone.
"""

import asyncio
import re
import time

from slotbus.bus import Bus
from slotbus.client.slot_table import NewestRows
from slotbus.gateway.cards import DEFAULT_IDLE_AFTER_S, node_cards
from slotbus.ledger import Mirror, store
from slotbus.ledger.table_feed import TableEvent
from slotbus.messages import DeviceUsage, NodeRow, Progress, topics
from slotbus.messages.ledger import Batch
from slotbus.messages.nodes import is_fresh
from slotbus.runtime.failures import Failures
from slotbus.view import NodeCards, unknown_cards
from slotbus.view.states import state_of

# A leader writes twice a second, and the table once.
QUIET_S = 6.0
# A card can turn idle with no change to its row, so such a node is checked this often.
_RECHECK_S = 5.0


class LivePool:
    """Call `load`, then `follow`. Ages go by this machine's monotonic clock where they can."""

    def __init__(
        self,
        bus: Bus,
        idle_after_s: float = DEFAULT_IDLE_AFTER_S,
        failures: Failures | None = None,
        needs_past: bool = True,
    ) -> None:
        self.failures = failures or Failures()
        self.name = bus.settings.prefix
        self.idle_after_s = idle_after_s
        self.mirror = Mirror(
            bus,
            on_table=self._on_table,
            on_batch=self._on_batch,
            failures=self.failures,
            needs_past=needs_past,
        )
        self.table = NewestRows()
        self.rows = self.table.rows
        self.usage: dict[str, dict[str, DeviceUsage]] = {}
        self._bus = bus
        self._is_loaded = False
        self._began = self._batch_heard = time.monotonic()
        self._progress_heard: dict[int, float] = {}
        self._partitions = 0
        self._cards: dict[str, tuple[object, NodeCards]] = {}
        self._names: list[str] | None = None

    async def load(self) -> None:
        await self.mirror.load()
        self._partitions = self._bus.partition_counts[topics.SLOT_TABLE]
        if self.mirror.wall:
            self._batch_heard = _when_heard(self.mirror.wall)
        self._is_loaded = True

    async def follow(self) -> None:
        await self.mirror.follow()

    async def catch_up(self) -> None:
        """Returns once this copy has every decision that was made before the call."""
        end = (await self._bus.end_offsets([store.LEDGER]))[store.LEDGER]
        while self.mirror.next_offset < end:  # noqa: ASYNC110 - a reload gives no signal
            await asyncio.sleep(0.01)

    @property
    def ledger_age_s(self) -> float:
        return time.monotonic() - self._batch_heard

    @property
    def table_age_s(self) -> float:
        return max(map(self._partition_age_s, range(self._partitions)), default=0.0)

    @property
    def now(self) -> float:
        """The broker's time, as well as it can be told."""
        return self.mirror.wall + self.ledger_age_s if self.mirror.wall else time.time()

    @property
    def leader(self) -> str | None:
        return self.mirror.leader if self.ledger_age_s < QUIET_S else None

    def warnings(self) -> list[str]:
        """Why what is shown may be out of date."""
        has_leader = self.leader is not None
        has_table = self.table_age_s < 2 * QUIET_S
        if not has_leader and self.table_age_s >= QUIET_S:
            age_s = min(self.ledger_age_s, self.table_age_s)
            return [f"Nothing heard for {age_s:,.0f} s: Kafka or all the services are down."]
        warnings = []
        if not has_leader:
            warnings.append("No allocator leads, so nothing is granted or released.")
        if not has_table:
            warnings.append(
                f"The slot table is {self.table_age_s:,.0f} s behind, so nodes' health and "
                "utilisation may have changed."
            )
        return warnings

    def node(self, name: str) -> NodeCards | None:
        if (row := self.rows.get(name)) is None:
            return None
        return self._cards_of(row, self._is_current(row.partition), self.now)

    def nodes(self) -> list[NodeCards]:
        """By name. Only those that changed are worked out again."""
        if self._names is None:
            self._names = sorted(self.rows, key=natural)
        current = set(filter(self._is_current, range(self._partitions)))
        now = self.now
        rows = map(self.rows.__getitem__, self._names)
        return [self._cards_of(row, row.partition in current, now) for row in rows]

    def _cards_of(self, row: NodeRow, is_current: bool, now: float) -> NodeCards:
        try:
            return self._cached_cards(row, is_current, now)
        except Exception as error:
            self.failures.note("showing a node", error, node=row.node)
            state = state_of(row, is_current=is_current, is_cordoned=row.state == "cordoned")
            return unknown_cards(row, state)

    def _cached_cards(self, row: NodeRow, is_current: bool, now: float) -> NodeCards:
        state = self.mirror.state
        node = state.fleet.nodes.get(row.node)
        may_turn_idle = any((u.idle_s or 0) >= self.idle_after_s for u in row.usage.values())
        basis = (
            row.version,
            is_current,
            node and node.version,
            may_turn_idle and now // _RECHECK_S,
        )
        known = self._cards.get(row.node)
        if known is None or known[0] != basis:
            cards = node_cards(
                state,
                row,
                is_current=is_current,
                idle_before=now - self.idle_after_s,
                idle_after_s=self.idle_after_s,
            )
            known = self._cards[row.node] = (basis, cards)
        return known[1]

    def _is_current(self, partition: int) -> bool:
        return is_fresh(*self._progress_and_now(partition))

    def _partition_age_s(self, partition: int) -> float:
        read_to, now = self._progress_and_now(partition)
        return now - read_to

    def _progress_and_now(self, partition: int) -> tuple[float, float]:
        """In the broker's time. With no leader the ledger's clock stops, so ours runs on."""
        read_to = self.table.read_to_s.get(partition, self.mirror.wall)
        silence_s = time.monotonic() - self._progress_heard.get(partition, self._began)
        return read_to, max(self.mirror.wall, read_to + silence_s)

    def _on_batch(self, _: Batch) -> None:
        self._batch_heard = time.monotonic()

    def _on_table(self, event: TableEvent) -> None:
        if isinstance(event, Progress):
            if self.table.add(event):
                heard = (
                    time.monotonic() if self._is_loaded else _when_heard(event.read_to_ms / 1000)
                )
                self._progress_heard[event.partition] = heard
        elif isinstance(event, NodeRow):
            if event.node not in self.rows:
                self._names = None
            if self.table.add(event):
                self.usage[event.node] = event.usage
        elif isinstance(event, str) and self.table.add(event):
            self._names = None
            self.usage.pop(event)
            self._cards.pop(event, None)


def natural(name: str) -> list[str | int]:
    """So that n2 comes before n10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _when_heard(broker_time: float) -> float:
    """For a record from before we listened, only our own wall clock can tell its age."""
    return time.monotonic() - max(0.0, time.time() - broker_time)
