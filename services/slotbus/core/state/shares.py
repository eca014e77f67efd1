"""What each tenant and each owner holds, and has held of late. Fair shares rest on both.

Recent use is a moving average of what was held, which halves with each half-life. It changes only
with grants and endings, at the times that those decisions record, so every replay finds the same.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from slotbus.core.state.changes import Changes
from slotbus.core.state.leases import Lease
from slotbus.core.state.ordered import keys_of
from slotbus.core.state.slots import Units, taken_by
from slotbus.core.state.terms import Party
from slotbus.messages.ledger import RecentUseRecord, RecentUses
from slotbus.resources import GPU

MOST_IDLE_PARTIES = 10_000
# Shares are compared to this many parts of the pool, so that rounding errors break no tie.
PRECISION = 1e12

_HALF_LIVES_KEPT = 20
_MOST_TURNS_SEEN = 64
_RECORDS_AT_ONCE = 100


class Use(NamedTuple):
    """As of `at`, when the party was last granted a lease, one ended or the half-life changed."""

    at: float
    leases: int
    amounts: Mapping[str, tuple[int, float]]  # by resource: what it holds, and its average
    # Of its lease that ended last: when it was asked for, and the seq of its ending.
    last_ending: tuple[float, int]


UNUSED = Use(0.0, 0, {}, (0.0, 0))


class Shares:
    def __init__(self, changes: Changes, half_life_s: float) -> None:
        self.half_life_s = half_life_s
        self.now = 0.0  # of the last grant or ending: time alone changes nobody's share
        self.uses: dict[Party, Use] = {}
        self.gpus: dict[str | None, int] = {}  # held by each owner, under whichever tenants
        self._idle: OrderedDict[Party, None] = OrderedDict()  # with no lease, the longest first
        # The leases that came out of the queue, by token: when each was asked for and granted.
        self._turns: dict[Party, dict[int, tuple[float, float]]] = {}
        self._changes = changes

    def add_lease(self, lease: Lease) -> None:
        taken = self._book(lease, lease.at, 1)
        for party in lease.terms.parties:
            at, leases, amounts, last_ending = self.uses.get(party, UNUSED)
            amounts = self._moved_on(amounts, at, taken, 1)
            self.uses[party] = Use(lease.at, leases + 1, amounts, last_ending)
            if not leases:
                self._idle.pop(party, None)
            if lease.at > lease.asked_at:
                self._turns.setdefault(party, {})[lease.token] = lease.asked_at, lease.at

    def remove_lease(self, lease: Lease, ended_at: float, seq: int) -> None:
        taken = self._book(lease, ended_at, -1)
        for party in lease.terms.parties:
            at, leases, amounts, _ = self.uses[party]
            amounts = self._moved_on(amounts, at, taken, -1)
            self.uses[party] = Use(ended_at, leases - 1, amounts, (lease.asked_at, seq))
            if leases == 1:
                self._idle[party] = None
                self._forget_one()
            if lease.at > lease.asked_at:
                del self._turns[party][lease.token]
                if not self._turns[party]:
                    del self._turns[party]

    def set_half_life(self, half_life_s: float) -> None:
        """The time so far counts by the old one, or a share would depend on when it last moved."""
        if half_life_s != self.half_life_s:
            self.uses = {
                party: Use(self.now, leases, self._aged(amounts, at), last_ending)
                for party, (at, leases, amounts, last_ending) in self.uses.items()
            }
            self.half_life_s = half_life_s

    def share(self, party: Party, totals: Units) -> float:
        """What it holds plus its average, as a part of the resource of which that is most."""
        use = self.uses.get(party, UNUSED)
        kept = self._kept_since(use.at)
        parts = [
            (2 * held + (average - held) * kept) / totals[name]
            for name, (held, average) in use.amounts.items()
            if totals.get(name)
        ]
        return round(max(parts, default=0) * PRECISION) / PRECISION

    def turns(self, party: Party) -> list[tuple[float, float]]:
        """When the latest of its leases that had to wait were asked for, and granted."""
        turns = reversed(self._turns.get(party, {}).values())
        return list(itertools.islice(turns, _MOST_TURNS_SEEN))

    def records(self) -> Iterator[RecentUses]:
        """As they are at this call. They are restored after the leases."""
        return _records(self.now, self.uses.copy(), keys_of(self._idle))

    def restore(self, recorded: RecentUses) -> None:
        self.now = recorded["now"]
        for record in recorded["parties"]:
            party = tuple(record["party"])
            _, leases, present, _ = self.uses.get(party, UNUSED)
            amounts = {
                name: (present[name][0] if name in present else 0, average)
                for name, average in record["averages"].items()
            }
            last_ending = (record["last_asked_at"], record["last_ended"])
            self.uses[party] = Use(record["at"], leases, amounts, last_ending)
            if not leases:
                self._idle[party] = None

    def _book(self, lease: Lease, at: float, sign: int) -> Units:
        terms = lease.terms
        slots = lease.slots
        taken = slots[0].profile.units if len(slots) == 1 else taken_by(slots)
        self.now = at
        if GPU in taken:
            self.gpus[terms.owner] = self.gpus.get(terms.owner, 0) + sign * taken[GPU]
            if not self.gpus[terms.owner]:
                del self.gpus[terms.owner]
        self._changes.note_party(terms.parties[1])
        return taken

    def _moved_on(
        self, amounts: Mapping[str, tuple[int, float]], at: float, taken: Units, sign: int
    ) -> dict[str, tuple[int, float]]:
        """A copy, since a snapshot may yet read the original."""
        moved = dict(amounts) if at == self.now else self._aged(amounts, at)
        for name, units in taken.items():
            held, average = moved.get(name, (0, 0.0))
            moved[name] = (held + sign * units, average)
        return moved

    def _aged(
        self, amounts: Mapping[str, tuple[int, float]], at: float
    ) -> dict[str, tuple[int, float]]:
        kept = self._kept_since(at)
        return {name: (held, held + (x - held) * kept) for name, (held, x) in amounts.items()}

    def _kept_since(self, at: float) -> float:
        """How much of an average is left. The broker's clock may have been set back."""
        if not self.half_life_s:
            return 0.0
        return 0.5 ** ((self.now - at) / self.half_life_s) if at < self.now else 1.0

    def _forget_one(self) -> None:
        party = next(iter(self._idle))
        is_faded = self.now - self.uses[party].at > _HALF_LIVES_KEPT * self.half_life_s
        if is_faded or len(self._idle) > MOST_IDLE_PARTIES:
            del self._idle[party], self.uses[party]
            self._changes.note_party(party)


def _records(now: float, uses: dict[Party, Use], idle: list[Party]) -> Iterator[RecentUses]:
    parties = itertools.chain(idle, filter(lambda party: uses[party].leases, uses))
    while some := list(itertools.islice(parties, _RECORDS_AT_ONCE)):
        yield {"now": now, "parties": [_record(party, uses[party]) for party in some]}


def _record(party: Party, use: Use) -> RecentUseRecord:
    return {
        "party": list(party),
        "at": use.at,
        "averages": {name: average for name, (_, average) in use.amounts.items()},
        "last_asked_at": use.last_ending[0],
        "last_ended": use.last_ending[1],
    }
