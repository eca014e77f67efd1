"""Finding the next waiting request that may start.

Once none may, a lane can only come to fit on a node that gains, so just those nodes are looked at.
The exceptions are remembered: a lane that its quota held up is AWAKE, and nodes whose room was
kept from a lane are looked at again.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from slotbus.core.placement.matcher import match
from slotbus.core.queueing.admission import Admission, Refusal
from slotbus.core.queueing.amounts import Amounts, free_on, most_of
from slotbus.core.queueing.claims import Claim, spare_on
from slotbus.core.queueing.lanes import (
    AWAKE,
    KIND,
    PRIORITY,
    SEARCH,
    SHORTEST,
    Lane,
    Mask,
    Numbers,
    bare,
)
from slotbus.core.state.leases import Waiting
from slotbus.core.state.node import Node
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slot

_FEW = 8
_MANY_AWAKE = 256  # as after a takeover, or a change of a quota
_RECHECK_PROMISES_S = 1.0


class Start(NamedTuple):
    waiting: Waiting
    slots: tuple[Slot, ...]


class Dispatch:
    def __init__(self, state: PoolState, admission: Admission) -> None:
        self.wake = math.inf  # when time alone may let something start
        self._state, self._admission, self._table = state, admission, state.queue.table
        self._gained: dict[Node, None] = {}
        self._was_kept = False
        self._held_for: str | None = None  # whose reservation held lanes back last time
        self._spares: dict[Node, tuple[Claim, int, Amounts]] = {}  # with the node's version

    def notice(self, gained: Iterable[Node]) -> None:
        self._gained.update(dict.fromkeys(gained))

    def next_start(self, wall: float) -> Start | None:
        admission, self._was_kept = self._admission, False
        if admission.promises.claims and (start := self._start_promised(wall)):
            return start
        if self._state.settings.queue_order == "fifo":
            self._table.flags(AWAKE)[:] = True
            if (oldest := admission.reservations.holder(wall)) is not None:
                self._rest(wall)
                outcome = admission.admit(oldest.terms, wall, oldest.id)
                return None if isinstance(outcome, Refusal) else Start(oldest, outcome)
        if np.count_nonzero(awake := self._table.flags(AWAKE)) > _MANY_AWAKE:
            awake &= self._table.fitting(admission.outlooks.survey.most_free())
        nodes = [node for node in self._gained if node.unschedulable is None]
        wanted = awake | self._fitting(map(free_on, nodes), nodes)
        if wanted.any() and (start := self._start_wanted(wanted, nodes, wall)):
            return start
        self._rest(wall)
        return None

    def _start_promised(self, wall: float) -> Start | None:
        promises, nodes = self._admission.promises, self._state.fleet.nodes
        for claim in list(promises.claims.values()):
            waiting = self._state.queue[claim.waiting.id]
            own = [nodes[name] for name in claim.counts if name in nodes]
            is_under_way = promises.is_under_way(claim)
            # Its own promise can make its lane seem over quota, so room elsewhere is sought here.
            is_limited = waiting.terms.tenant in self._state.tenants.limits
            has_news = self._gained if is_limited else any(node in self._gained for node in own)
            if is_under_way and not has_news:
                continue
            for among in (own, None):
                outcome = self._admission.admit(waiting.terms, wall, waiting.id, among)
                if not isinstance(outcome, Refusal):
                    return Start(waiting, outcome)
            if not is_under_way:
                promises.drop(waiting.id)
                if lane := self._state.queue.lane_of(waiting.terms):
                    self._table.flags(SEARCH)[lane.place] = True
        return None

    def _start_wanted(self, wanted: Mask, nodes: list[Node], wall: float) -> Start | None:
        fairness, table = self._admission.fairness, self._table
        shares, within = fairness.lane_shares(), fairness.lanes_within_quota()
        over = wanted & ~within
        if start := self._first_start(_Round(wanted & within, over, shares, nodes, wall, False)):
            return start
        if not over.any():
            return None
        borrowing = over & fairness.lanes_that_may_borrow()
        # Whatever room is left may suit these once their quota allows.
        table.flags(AWAKE)[:] |= over & ~borrowing
        return self._first_start(_Round(borrowing, over, shares, nodes, wall, True))

    def _first_start(self, current: "_Round") -> Start | None:
        table = self._table
        has_narrowed = self._narrow_as_before(current)
        while lane := table.first(current.mask, current.shares):
            current.mask[lane.place] = False
            is_awake = table.flags(AWAKE)[lane.place]
            if not is_awake and self._is_ruled_out(lane, current):
                continue
            outcome = self._try(lane, current, is_awake=bool(is_awake))
            if isinstance(outcome, Start):
                return outcome
            is_over = outcome.kind == "over_quota"
            current.over[lane.place], table.flags(AWAKE)[lane.place] = is_over, is_over
            if is_over and outcome.other is not None:
                self._was_kept = True
                self._narrow_to_quota(current, outcome.other)
            if outcome.claim is not None:
                self._was_kept = True
                if not has_narrowed and current.mask.any():
                    has_narrowed = True
                    self._narrow_to_spare(current, outcome.claim)
        return None

    def _try(self, lane: Lane, current: "_Round", *, is_awake: bool) -> Start | Refusal:
        line, wall = self._state.queue, current.wall
        is_local = not is_awake and lane.terms.shape.count == 1 and len(current.nodes) <= _FEW

        def attempt(waiting: Waiting) -> Start | Refusal:
            among = current.nodes if is_local else None
            outcome = self._admission.admit(
                waiting.terms, wall, waiting.id, among, may_borrow=current.is_borrowing
            )
            return outcome if isinstance(outcome, Refusal) else Start(waiting, outcome)

        outcome = attempt(line.head(lane))
        if isinstance(outcome, Refusal) and outcome.claim and lane.by_runtime:
            runtime_s, _, shortest = lane.by_runtime[0]
            if not outcome.claim.is_delayed_by(runtime_s, wall):
                return attempt(line[shortest])
        return outcome

    def _is_ruled_out(self, lane: Lane, current: "_Round") -> bool:
        """If its cards or constraints rule out the gained nodes, they do for all of its kind."""
        if len(current.nodes) > _FEW:
            return False
        shape, settings = lane.terms.shape, self._state.settings
        if any(isinstance(match(node, shape, settings), Slot) for node in current.nodes):
            return False
        if not any(isinstance(match(node, bare(shape), settings), Slot) for node in current.nodes):
            current.mask[:] &= ~self._table.sharing(KIND, lane) | self._table.flags(AWAKE)
        return True

    def _narrow_as_before(self, current: "_Round") -> bool:
        """A reservation that held lanes back last time most likely still does."""
        reservations = self._admission.reservations
        if self._held_for is None or not current.mask.any():
            return False
        holder = reservations.holder(current.wall)
        if holder is None or holder.id != self._held_for:
            return False
        if (claim := reservations.claim(holder, current.wall)) is None:
            return False
        before = np.count_nonzero(current.mask)
        self._narrow_to_spare(current, claim)
        self._was_kept |= bool(np.count_nonzero(current.mask) < before)
        return True

    def _narrow_to_quota(self, current: "_Round", holder: Waiting) -> None:
        """Drop at once the lanes that need the part of their quota that is kept for `holder`."""
        table, admission = self._table, self._admission
        left = admission.reservations.left_beside(holder, admission.headroom(holder.terms, None))
        held = current.mask & table.of_tenant(holder.terms.tenant)
        held &= ~table.within([left] * len(table.tenants))
        if lane := self._state.queue.lane_of(holder.terms):
            held[lane.place] = False
        table.flags(AWAKE)[:] |= held
        current.over[:] |= held
        current.mask[:] &= ~held

    def _narrow_to_spare(self, current: "_Round", claim: Claim) -> None:
        """Drop at once the lanes that could only start in room that is kept from them."""
        table, promises, holder = self._table, self._admission.promises, claim.waiting
        is_reservation = holder.id not in promises
        is_for_borrower = self._admission.reservations.is_for_borrower
        if is_reservation and is_for_borrower and not current.is_borrowing:
            return

        def spare(node: Node) -> Amounts:
            if is_reservation and node.name in claim.counts:
                return self._spare_beside(node, claim)
            claims = promises.on(node.name)
            return spare_on(self._state, node, claims) if claims else free_on(node)

        hopeful = table.flags(AWAKE) | self._fitting(map(spare, current.nodes), current.nodes)
        if is_reservation and current.is_borrowing == is_for_borrower:
            hopeful |= table.numbers(PRIORITY) > holder.terms.priority
            if current.shares is not None:
                hopeful |= current.shares < self._admission.fairness.share(holder.terms.tenant)
            if lane := self._state.queue.lane_of(holder.terms):
                hopeful[lane.place] = True
        if claim.due is not None:
            hopeful |= current.wall + table.numbers(SHORTEST) <= claim.due
        current.mask[:] &= hopeful

    def _spare_beside(self, node: Node, claim: Claim) -> Amounts:
        known = self._spares.get(node)
        if known is None or known[0] is not claim or known[1] != node.version:
            if len(self._spares) > len(claim.counts):
                self._spares.clear()
            known = self._spares[node] = claim, node.version, spare_on(self._state, node, [claim])
        return known[2]

    def _fitting(self, rooms: Iterable[Amounts], nodes: list[Node]) -> Mask | bool:
        return bool(nodes) and self._table.fitting(most_of(rooms), (node.name for node in nodes))

    def _rest(self, wall: float) -> None:
        """Nothing may start now. Note what would change that, besides a node that gains."""
        promises, reservations = self._admission.promises, self._admission.reservations
        self._gained, self.wake, self._held_for = {}, math.inf, None
        if promises.claims:
            self.wake = wall + _RECHECK_PROMISES_S
        if self._was_kept:
            claims = list(promises.claims.values())
            if (holder := reservations.holder(wall)) and (held := reservations.claim(holder, wall)):
                claims.append(held)
                self._held_for = holder.id
            nodes = self._state.fleet.nodes
            self.notice(nodes[name] for claim in claims for name in claim.counts if name in nodes)
            self.wake = min(self.wake, reservations.next_change(wall))


class _Round(NamedTuple):
    """One sweep over lanes: first those within their quota, then those that would borrow."""

    mask: Mask  # the lanes yet to try
    over: Mask  # those found to be over their quota
    shares: Numbers | None
    nodes: list[Node]  # that gained
    wall: float
    is_borrowing: bool
