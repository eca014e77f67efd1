"""Finding the next waiting request that may start.

Once none may, a class can only come to fit on a node that is freed, so just the classes that are
small enough for such a node are tried. Where something else than room held a class back, it is
flagged, and woken when that changes. One failure rules out all the classes that must fail alike.

Classes are tried in order, but no search holds up the others for long. Once the work since the
last rest or start is over `_PATIENCE`, a long search is set aside, and its class loses its turn.
Every other class tried is then the newest, so that a newcomer need not wait for them all.
"""

import math
from typing import NamedTuple

import numpy as np

from slotbus.core.budget import Search, SearchTask
from slotbus.core.placement import node_index
from slotbus.core.placement.columns import Mask
from slotbus.core.queueing import class_index as columns
from slotbus.core.queueing.admission import Admission, Applicant, Refusal
from slotbus.core.queueing.claims import RoomClaim
from slotbus.core.queueing.class_index import most_room
from slotbus.core.queueing.context import SchedulingContext
from slotbus.core.queueing.pruning import Pruning
from slotbus.core.state.leases import EquivalenceClass, Waiting
from slotbus.core.state.slots import Slots

_PATIENCE = 200_000
_SHORT_SEARCH = 3000
# While classes wait to be tried in order, searches aside get this few of their turns.
_ONE_TURN_IN = 4


class Placement(NamedTuple):
    """A proposal."""

    waiting: Waiting
    slots: Slots
    seen: tuple[int, int]  # the state's seq and the node index's stamp, as the search began


class Dispatch:
    def __init__(self, context: SchedulingContext, admission: Admission) -> None:
        self.wake = math.inf  # when time alone may let something start
        self._context = context
        self._classes = context.classes
        self._admission = admission
        self._pruning = Pruning(context, admission)
        self._task: SearchTask[Placement | None] | None = None
        self._aside: dict[
            int, tuple[EquivalenceClass, SearchTask[Placement | None]]
        ] = {}  # by EFFORT
        self._group: EquivalenceClass | None = None  # that `_task` is for
        self._work = 0  # since the last rest or start
        self._is_out_of_turn = False
        self._version = -1  # of the context, when its changes were last taken in
        self._rested_at = 0  # the node index's stamp
        self._freed_at = 0
        self._kinds_seen = 0
        self._steps_aside = 0
        self._kept_for: tuple[object, ...] = ()
        self._is_resting = False

    def is_undecided(self, group: EquivalenceClass | None) -> bool:
        row = self._classes.rows.get(group) if group else None
        is_owed = row is None or self._classes.flags.cells[[columns.TRY, columns.SLOW], row].any()
        return bool(is_owed) or group is self._group

    def step(self, wall: float) -> Placement | bool:
        """A proposal, or whether any work was done. The indexes must be up to date."""
        budget = self._context.budget
        if self._is_resting and self._is_unchanged(wall):
            return False
        self._is_resting = False
        began = budget.spent
        if (task := self._task or self._next_task(wall)) is None:
            return not self._is_resting or bool(self._classes.flags[columns.SLOW].any())
        self._task = None  # so that one which raises is not resumed
        limit = math.inf  # where turns have no limit, as in a simulator, nothing is set aside
        if self._group is not None and budget.limit < math.inf:
            limit = budget.spent + max(_SHORT_SEARCH - task.spent, _PATIENCE - self._work)
        is_done = task.advance(budget, min(limit, budget.limit))
        self._work += budget.spent - began
        if is_done:
            self._group = None
            if task.result and not self._is_out_of_turn:
                self._work = 0
            return task.result or True
        if budget.spent < limit:
            self._task = task
        else:
            self._set_aside()
        return True

    def step_aside(self, wall: float) -> Placement | bool:
        """The same, for the searches that were set aside. The shortest so far goes first.

        One that outlasts its class's EFFORT begins again later, with four times as much.
        """
        classes = self._classes
        budget = self._context.budget
        rows = np.flatnonzero(classes.flags[columns.SLOW])
        self._steps_aside += 1
        if not len(rows) or (self._steps_aside % _ONE_TURN_IN and not self._is_resting):
            return False
        efforts = classes.numbers[columns.EFFORT][rows]
        effort = int(efforts.min())
        budget.charge(classes.cost(2) + classes.cost(8, len(rows)))
        group, task = self._aside.pop(effort, (None, None))
        if task is None or group not in classes.rows:
            group = classes.first(rows[efforts == effort]) or classes.classes[rows[0]]
            classes.settle(classes.rows[group])
            task = SearchTask(self._attempt(group, wall, is_aside=True), group.head.id)
        most = _SHORT_SEARCH * 4 ** (effort + 1)
        if task.advance(budget, min(budget.limit, budget.spent + most - task.spent)):
            self._is_resting = False
            classes.flags[columns.SLOW][classes.rows[group]] = False
            return task.result or True
        if task.spent < most:
            self._aside[effort] = (group, task)
        else:
            classes.numbers[columns.EFFORT][classes.rows[group]] += 1
        return True

    def abandon(self) -> None:
        self.retry(self._group)
        self._task = self._group = None
        self._aside.clear()

    def retry(self, group: EquivalenceClass | None) -> None:
        self._is_resting = False
        if group in self._classes.rows:
            self._classes.wake(self._classes.rows[group])

    def _is_unchanged(self, wall: float) -> bool:
        is_same_claim = self._kept_for[:1] in ((), (self._admission.reservation.present_claim,))
        return self._version == self._context.version and wall < self.wake and is_same_claim

    def _next_task(self, wall: float) -> SearchTask[Placement | None] | None:
        """Requests that leases were preempted for go before all others."""
        context = self._context
        nominations = self._admission.nominations
        self._group = None
        for ids, search in (
            (nominations.unplaced, self._recover),
            (nominations.due, self._nominee),
        ):
            if ids:
                request_id, _ = ids.popitem()
                waiting = context.state.queue.get(request_id)
                return SearchTask(search(waiting, wall), request_id) if waiting else None
        flags = self._classes.flags
        # A long pass takes in no news until it ends, or the youngest would never be reached.
        is_waiting = (flags[columns.TRY] & ~flags[columns.SLOW]).any()
        if not self._is_unchanged(wall) and (self._work < _PATIENCE or not is_waiting):
            self._work = self._work if is_waiting else 0
            self._take_in_freed_nodes()
            if flags[columns.KEPT].any() or flags[columns.OVER_QUOTA].any():
                return SearchTask(self._review_kept(wall))
            self._kept_for = ()
            self.wake = math.inf
        if (group := self._first(wall)) is None:
            self._is_resting = self._is_unchanged(wall)
            self._work = 0
            self._rested_at = self._freed_at
            return None
        self._group = group
        row = self._classes.rows[group]
        among = None
        if self._classes.numbers[columns.EFFORT][row] > 1 and context.budget.limit < math.inf:
            # Its last search was long. One slot need only be sought where there is news.
            if flags[columns.AWAKE][row] or group.terms.shape.is_gang:
                self._set_aside()
                return None
            among = context.nodes.numbers[node_index.FREED_AT] > self._rested_at
        self._classes.settle(row)
        return SearchTask(self._attempt(group, wall, among), group.head.id)

    def _first(self, wall: float) -> EquivalenceClass | None:
        classes = self._classes
        rows = np.flatnonzero(classes.flags[columns.TRY] & ~classes.flags[columns.SLOW])
        self._context.budget.charge(classes.cost(4) + classes.cost(12, len(rows)))
        self._is_out_of_turn = self._work >= _PATIENCE and not self._is_out_of_turn
        if len(rows) <= 1:
            return classes.first(rows)
        if self._is_out_of_turn:
            return classes.classes[int(rows[classes.numbers[columns.SEQ][rows].argmax()])]
        rows = classes.least(rows, lambda rows: classes.numbers[columns.TIER][rows])
        if self._context.state.settings.queue_order == "fifo":
            return classes.first(rows)
        return self._admission.fairness.first(rows, wall)

    def _set_aside(self) -> None:
        if self._group in self._classes.rows:
            self._classes.flags[columns.SLOW][self._classes.rows[self._group]] = True
        self._group = None

    def _take_in_freed_nodes(self) -> None:
        """Flag those that may fit on a node that was just freed, and clear those that no longer."""
        nodes = self._context.nodes
        classes = self._classes
        self._version = self._context.version
        if nodes.freed_at > self._rested_at and classes.classes:
            freed = nodes.numbers[node_index.FREED_AT] * nodes.flags[node_index.IS_OPEN]
            room = most_room(nodes, freed > self._rested_at)
            may_fit = classes.fitting(room)
            if nodes.freed_at > self._freed_at:
                is_anchored = classes.anchored_on(freed > self._freed_at)
                classes.flags[columns.TRY] |= classes.allowed() & is_anchored
            classes.flags[columns.TRY] &= may_fit | classes.flags[columns.AWAKE]
            # By the time that a search aside ends, these nodes are no longer news.
            classes.flags[columns.AWAKE] |= classes.flags[columns.TRY] & classes.flags[columns.SLOW]
            self._context.budget.charge(classes.cost(20))
        self._freed_at = nodes.freed_at
        if self._kinds_seen != nodes.kinds_seen:
            self._kinds_seen = nodes.kinds_seen
            # On a larger card, the same memory is a smaller share.
            classes.wake(
                classes.flags[columns.OVER_QUOTA] & (classes.numbers[columns.GPU_MEMORY] > 0)
            )

    def _review_kept(self, wall: float) -> Search[None]:
        """Wake those that a reservation held back, if it or anything that decides on it changed."""
        admission = self._admission
        is_fifo = self._context.state.settings.queue_order == "fifo"
        yield from admission.holders.refresh(wall)
        holder = admission.holders.holder
        self.wake = admission.holders.next_change()
        if holder and not is_fifo and self._classes.flags[columns.KEPT].any():
            yield from admission.reservation.claim(holder, wall)
            self.wake = min(self.wake, admission.reservation.next_change(holder, wall))
        is_contested = admission.fairness.is_contested or admission.holders.is_for_borrower
        shares = admission.fairness.version if is_contested else 0
        basis = (
            admission.reservation.present_claim,
            holder,
            admission.holders.is_for_borrower,
            shares,
        )
        if basis != self._kept_for:
            self._kept_for = basis
            self._classes.wake(self._classes.flags[columns.KEPT] & self._classes.allowed())
            self._classes.flags[columns.KEPT][:] = False

    def _recover(self, waiting: Waiting, wall: float) -> Search[None]:
        return self._admission.nominations.recover(waiting, wall)

    def _nominee(self, waiting: Waiting, wall: float) -> Search[Placement | None]:
        nominations = self._admission.nominations
        if (claim := nominations.claims.get(waiting.id)) is None:
            return None
        own = self._context.nodes.mask_of(claim.counts)
        self._context.budget.charge(20 + len(claim.counts))
        outcome = yield from self._admit(waiting, Applicant(waiting.terms, wall, waiting.id, own))
        if isinstance(outcome, Placement) and not self._is_outranked(claim):
            return outcome
        if isinstance(outcome, Placement) or not nominations.is_under_way(claim):
            nominations.drop(waiting.id)
        return None

    def _is_outranked(self, claim: RoomClaim) -> bool:
        """Its claim is then given up, and the room goes to whoever is first in order."""
        highest = self._classes.numbers[columns.PRIORITY].max(initial=-math.inf)
        return not claim.is_firm and highest > claim.waiting.terms.priority

    def _admit(self, waiting: Waiting, applicant: Applicant) -> Search[Placement | Refusal]:
        seen = (self._context.state.seq, self._context.nodes.stamp)
        outcome = yield from self._admission.admit(applicant)
        return outcome if isinstance(outcome, Refusal) else Placement(waiting, outcome, seen)

    def _attempt(
        self,
        group: EquivalenceClass,
        wall: float,
        among: Mask | None = None,
        *,
        is_aside: bool = False,
    ) -> Search[Placement | None]:
        classes = self._classes
        began = self._context.budget.spent
        borrows = bool(classes.numbers[columns.TIER][classes.rows[group]] == columns.BORROWING)
        waiting = group.head
        applicant = Applicant(waiting.terms, wall, waiting.id, among, may_borrow=borrows)
        outcome = yield from self._admit(waiting, applicant)
        # A younger member may end before the reservation is due.
        claim = outcome.claim if isinstance(outcome, Refusal) else None
        shortest = group.shortest
        if claim and shortest and not claim.is_delayed_by(shortest.terms.max_runtime_s, wall):
            applicant = applicant._replace(terms=shortest.terms, request_id=shortest.id)
            outcome = yield from self._admit(shortest, applicant)
        if (row := classes.rows.get(group)) is None:
            return None
        if isinstance(outcome, Placement):
            classes.flags[columns.TRY][row] = True
            if among is None:
                classes.flags[columns.AWAKE][row] = True
                classes.numbers[columns.EFFORT][row] = 0
            return outcome
        if among is None:
            work = max(self._context.budget.spent - began, _SHORT_SEARCH)
            classes.numbers[columns.EFFORT][row] = int(math.log(work / _SHORT_SEARCH, 4))
        if outcome.kind == "over_quota":
            self._pruning.hold_back_by_quota(row, waiting, outcome)
        elif outcome.kind != "no_room":
            is_limited = outcome.kind in ("nothing_to_borrow", "over_cap")
            classes.flags[columns.OVER_QUOTA if is_limited else columns.KEPT][row] = True
        if outcome.kind in ("kept", "behind") and not self._kept_for:
            self._version = -1  # to work out when the reservation may move
        # Nodes may have been freed since a search aside began, so it says nothing of others.
        is_thorough = among is None and not is_aside
        is_about_room = outcome.kind not in ("over_quota", "over_cap")
        if is_about_room and is_thorough and classes.flags[columns.TRY].any():
            yield from self._pruning.rule_out_alike(group, outcome, wall)
        return None
