"""Whether one request may start now: its quota, a place, and the room kept for others."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from slotbus.core.placement.matcher import match
from slotbus.core.placement.placer import Placer
from slotbus.core.queueing.amounts import Amounts, asked_per_slot, over_limit, taken_by
from slotbus.core.queueing.claims import Claim, future_of
from slotbus.core.queueing.fairness import Fairness
from slotbus.core.queueing.outlook import Outlooks
from slotbus.core.queueing.promises import Promises
from slotbus.core.queueing.reservation import Reservations
from slotbus.core.queueing.trials import counts_by_node
from slotbus.core.state.leases import Waiting
from slotbus.core.state.node import Node
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slot
from slotbus.core.state.terms import Terms

Slots = tuple[Slot, ...]


class Refusal(NamedTuple):
    kind: Literal["no_room", "over_quota", "nothing_to_borrow", "kept", "behind"]
    other: Waiting | None = None  # whom the room or the quota is kept for, or who is ahead
    claim: Claim | None = None
    taken: Amounts | None = None  # what would put it over its quota


NO_ROOM = Refusal("no_room")


class Admission:
    """Starting, a dry run and `explain` all ask here, so they agree."""

    def __init__(self, state: PoolState) -> None:
        self.placer = Placer(state)
        self.outlooks = Outlooks(state)
        self.fairness = Fairness(state, self.outlooks.survey)
        self.promises = Promises(state, self.fairness)
        self.reservations = Reservations(state, self.outlooks, self.fairness, self.promises)
        self._state = state

    def admit(
        self,
        terms: Terms,
        wall: float,
        request_id: str | None = None,
        among: Collection[Node] | None = None,
        *,
        may_borrow: bool = True,
    ) -> Slots | Refusal:
        asker = _Asker(terms, wall, request_id, among)
        if terms.tenant not in self._state.tenants.limits:
            return self._place(asker, ())
        outcome = self._place_within_quota(asker)
        if not isinstance(outcome, Refusal) or outcome.kind != "over_quota":
            return outcome
        if may_borrow and self._state.tenants.may_borrow(terms.tenant):
            borrowed = self._place(asker, (), is_borrowing=True)
            return outcome._replace(kind="nothing_to_borrow") if borrowed is NO_ROOM else borrowed
        return outcome

    def headroom(self, terms: Terms, request_id: str | None) -> Amounts:
        return self.fairness.headroom(terms.tenant, self.promises.taken_by(request_id))

    def reservation_against(
        self, terms: Terms, wall: float, request_id: str | None, *, is_borrowing: bool = False
    ) -> Waiting | None:
        """The request whose reservation this one has to respect."""
        holder = None if request_id in self.promises else self.reservations.holder(wall)
        if holder is None or holder.id == request_id:
            return None
        return holder if self.reservations.binds(holder, terms, is_borrowing=is_borrowing) else None

    def _place_within_quota(self, asker: "_Asker") -> Slots | Refusal:
        shape, headroom = asker.terms.shape, self.headroom(asker.terms, asker.request_id)
        least = {name: units * shape.count for name, units in asked_per_slot(shape).items()}
        if shape.gpu_memory or not least:
            least = self.outlooks.of(shape).least_taken
        if over_limit(least, headroom):
            return Refusal("over_quota", taken=least)
        holder = self.reservations.quota_holder(asker.terms, asker.wall, asker.request_id)
        if over_limit(least, headroom := self.reservations.left_beside(holder, headroom)):
            return Refusal("over_quota", holder, taken=least)
        outcome = self._place(asker, ())
        if isinstance(outcome, Refusal) or not over_limit(taken := taken_by(outcome), headroom):
            return outcome
        # What a slot comes to depends on the node, so another may still do.
        costly = set()
        for node in self.outlooks.of(shape).roomy_nodes():
            slot = match(node, shape, self._state.settings)
            if isinstance(slot, Slot) and over_limit(taken_by([slot] * shape.count), headroom):
                costly.add(node)
        outcome = self._place(asker, costly)
        if isinstance(outcome, Refusal) or over_limit(taken_by(outcome), headroom):
            return Refusal("over_quota", holder, taken=taken)
        return outcome

    def _place(
        self, asker: "_Asker", avoid: Collection[Node], *, is_borrowing: bool = False
    ) -> Slots | Refusal:
        terms, wall, request_id, among = asker
        slots = self.placer.place(terms.shape, avoid=avoid, among=among)
        if slots is None or not self._state.queue:
            return slots or NO_ROOM
        reserved = None
        if holder := self.reservation_against(terms, wall, request_id, is_borrowing=is_borrowing):
            if self._state.settings.queue_order == "fifo":
                return Refusal("behind", holder)
            reserved = self.reservations.claim(holder, wall)
            if reserved and not reserved.is_delayed_by(terms.max_runtime_s, wall):
                reserved = None
        elif not self.promises.claims:
            return slots
        avoided, refusal = set(avoid), NO_ROOM
        while slots is not None:
            harmed = self._harmed(asker, slots, reserved)
            if not harmed:
                return slots
            claim = next(iter(harmed.values()))
            refusal = Refusal("kept", claim.waiting, claim)
            avoided.update(harmed)
            slots = self.placer.place(terms.shape, avoid=avoided, among=among)
        return refusal

    def _harmed(self, asker: "_Asker", slots: Slots, reserved: Claim | None) -> dict[Node, Claim]:
        """The nodes on which these slots would take what is kept for another request."""
        harmed = {}
        for name in counts_by_node(slots):
            claims = [c for c in self.promises.on(name) if c.waiting.id != asker.request_id]
            if reserved is not None and name in reserved.counts:
                claims.append(reserved)
            if claims:
                node = self._state.fleet.nodes[name]
                added = [slot for slot in slots if slot.node == name]
                if future_of(self._state, node, claims, added, asker.terms.shape.role) is None:
                    harmed[node] = claims[0]
        return harmed


class _Asker(NamedTuple):
    terms: Terms
    wall: float
    request_id: str | None
    among: Collection[Node] | None
