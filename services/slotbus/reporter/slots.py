"""One machine's slots as a pure state machine: an event and the time in, actions out.

    ask -> (the ledger lists it) -> launching -> running -> stopping -> exited
                 unclaimed ---------^                          '-> stuck -^

The allocator takes a listed slot that a heartbeat omits for gone. So every slot listed for this
reporter has an entry here from the moment that `applied` reaches the listing.

A listing stops only the jobs that it is known to speak for. A job that was attached under another
node name, or found with no record, lives on with its cards quarantined until a listing has it.
"""

import hmac
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from slotbus.messages import Attachment, Attachments, SlotReport
from slotbus.messages.limits import MAX_SLOTS_PER_NODE
from slotbus.reporter.slot_events import (
    Action,
    Asked,
    Emptied,
    Event,
    Join,
    Launch,
    Launched,
    Listed,
    LocalSlot,
    MainEnded,
    RefuseAsk,
    Restarted,
    Settle,
    Signal,
    SlotKey,
    Tell,
    TimePassed,
    Withdrawn,
    as_text,
    key_of,
)

_DISOWNED = "the pool no longer has this lease on this machine"
_UNLISTED = "its job runs on this machine, and the pool has not said which cards it holds here"


@dataclass(frozen=True)
class SlotTimeouts:
    grace_s: float = 10.0
    """From SIGTERM to SIGKILL, when a lease ends under a job."""
    leftover_s: float = 2.0
    """The same, for what a main process leaves behind."""
    stuck_s: float = 10.0
    """From SIGKILL until the devices are quarantined."""
    unclaimed_s: float = 10.0
    """For a caller to come back to a slot that was attached while it was away."""


class SlotBook:
    def __init__(
        self,
        reporter: str,
        timeouts: SlotTimeouts,
        applied: int = 0,
        slots: Iterable[LocalSlot] = (),
        contained: Callable[[SlotKey], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`contained` surrounds the work on one slot, so that its error need not stop the rest."""
        self._contained = contained
        self.reporter = reporter
        self.applied = applied
        self.slots = {key_of(slot.attachment): slot for slot in slots}
        self.asks: dict[str, Asked] = {}
        self._timeouts = timeouts

    def handle(self, event: Event, now: float) -> list[Action]:
        actions = self._dispatch(event, now)
        for key in [k for k, slot in self.slots.items() if slot.is_final and not slot.is_listed]:
            del self.slots[key]
        return actions + self._answer_asks()

    def reports(self) -> list[SlotReport]:
        starting = (
            SlotReport(
                state="starting",
                request_id=asked.request_id,
                token=asked.token,
                slot=asked.slot,
                ask=asked.ask,
                user=asked.user,
                uid=asked.uid,
                secret_hash=asked.secret_hash,
            )
            for asked in self.asks.values()
        )
        return [*map(_report, self.slots.values()), *starting]

    def quarantined(self) -> dict[str, str]:
        """Reasons by device id, for the cards of jobs that are stuck or not known to be booked."""
        return {
            device["id"]: as_text(f"lease {slot.attachment.request_id}: {slot.detail or _UNLISTED}")
            for slot in self.slots.values()
            if not slot.is_final
            if slot.phase == "stuck" or slot.is_recovered or not slot.is_listed
            for device in slot.attachment.held["devices"]
        }

    def strangers(self, attachments: Attachments) -> list[SlotKey]:
        """Listed for this reporter but not in the book: new slots, or those of a lost disk."""
        return [key for key in self._mine(attachments) if key not in self.slots]

    def has_processes(self) -> bool:
        return not all(slot.is_final for slot in self.slots.values())

    def _dispatch(self, event: Event, now: float) -> list[Action]:
        match event:
            case Asked() if len(self.asks) >= MAX_SLOTS_PER_NODE:
                return [RefuseAsk(event.ask, f"{len(self.asks):,} processes already wait to start")]
            case Asked():
                self.asks[event.ask] = event
            case Withdrawn():
                self.asks.pop(event.ask, None)
            case Listed():
                return self._on_listed(event, now)
            case Restarted():
                return self._on_restarted(event, now)
            case TimePassed():
                return self._on_time_passed(now)
            case _ if event.key in self.slots and not self.slots[event.key].is_final:
                return self._on_process_event(event, now)
        return []

    def _on_process_event(self, event: Launched | MainEnded | Emptied, now: float) -> list[Action]:
        slot = self.slots[event.key]
        match event:
            case Launched() if slot.phase == "launching":
                slot.phase = "running"
            case MainEnded():
                if slot.exit_status is None:
                    slot.exit_status = event.exit_status
                slot.detail = slot.detail or event.detail
                grace_s = min(self._timeouts.leftover_s, self._timeouts.grace_s)
                return self._stop(event.key, now + grace_s)
            case Emptied():
                slot.detail = "" if slot.phase == "stuck" else slot.detail
                return self._close(event.key)
        return []

    def _on_listed(self, event: Listed, now: float) -> list[Action]:
        attachments = event.attachments
        actions: list[Action] = [
            RefuseAsk(refused.ask, refused.detail)
            for refused in attachments.refused
            if self.asks.pop(refused.ask, None)
        ]
        if attachments.version < self.applied:
            return actions
        mine = self._mine(attachments)
        for key, attachment in mine.items():
            if key in event.survivors and key not in self.slots:
                self.slots[key] = LocalSlot(attachment, "running")
            elif key not in self.slots:
                deadline = now + self._timeouts.unclaimed_s
                self.slots[key] = LocalSlot(attachment, "unclaimed", deadline=deadline)
            with self._contained(key):
                actions += self._follow(key, attachment, now)
        if attachments.version > self.applied:
            for key in [key for key in self.slots if key not in mine]:
                slot = self.slots[key]
                slot.is_listed = False
                # After a rename, a listing for the new name may precede the move of the slots.
                if not slot.is_recovered and slot.attachment.held["node"] == attachments.node:
                    with self._contained(key):
                        actions += self._end(key, _DISOWNED, now)
        self.applied = attachments.version
        return actions

    def _follow(self, key: SlotKey, attachment: Attachment, now: float) -> list[Action]:
        slot = self.slots[key]
        told = slot.attachment.notice
        slot.attachment = attachment
        slot.is_listed = True
        slot.is_recovered = False
        if attachment.ended is not None:
            return self._end(key, f"the lease has ended ({attachment.ended})", now)
        if attachment.notice == told or slot.phase != "running":
            return []
        if attachment.notice:
            return [Tell(key, attachment.notice)]
        # Only a drain's notice is ever taken back.
        return [Tell(key, f"{attachment.held['node']} is no longer being drained", withdraws=True)]

    def _on_restarted(self, event: Restarted, now: float) -> list[Action]:
        actions: list[Action] = []
        for key, slot in self.slots.items():
            if slot.is_final:
                continue
            if event.has_rebooted:
                slot.phase = "rebooted"
                slot.detail = "the machine restarted"
            elif slot.phase == "unclaimed":
                slot.deadline = now + self._timeouts.unclaimed_s
            elif slot.phase == "launching":
                slot.phase = "running"
            elif slot.phase != "running":
                slot.deadline = now + self._timeouts.grace_s
                actions.append(Signal(key, "SIGKILL" if slot.is_killed else "SIGTERM"))
        for attachment in event.recovered:
            if known := self.slots.get(key := key_of(attachment)):
                self.slots[key] = replace(known, phase="running", detail="", deadline=None)
            else:
                self.slots[key] = LocalSlot(attachment, "running", is_recovered=True)
        return actions

    def _on_time_passed(self, now: float) -> list[Action]:
        actions: list[Action] = []
        for key in self.slots:
            with self._contained(key):
                actions += self._on_deadline(key, now)
        return actions

    def _on_deadline(self, key: SlotKey, now: float) -> list[Action]:
        slot = self.slots[key]
        if slot.deadline is None or now < slot.deadline:
            return []
        if slot.phase == "unclaimed":
            slot.detail = "no process was found in the slot"
            return self._close(key)
        slot.deadline = now + self._timeouts.stuck_s
        if slot.is_killed and slot.phase == "stopping":
            slot.phase = "stuck"
            slot.detail = f"processes are still there {self._timeouts.stuck_s:g} s after SIGKILL"
            return [Signal(key, "SIGKILL"), Settle(key)]
        slot.is_killed = True
        return [Signal(key, "SIGKILL")]

    def _end(self, key: SlotKey, why: str, now: float) -> list[Action]:
        slot = self.slots[key]
        if slot.phase not in ("unclaimed", "launching", "running"):
            return []
        slot.detail = why
        if slot.phase == "unclaimed":
            return self._close(key)
        text = f"{why}; sending SIGTERM, and SIGKILL in {self._timeouts.grace_s:g} s"
        return [Tell(key, text, ended=True), *self._stop(key, now + self._timeouts.grace_s)]

    def _stop(self, key: SlotKey, kill_at: float) -> list[Action]:
        slot = self.slots[key]
        if slot.phase in ("stopping", "stuck"):
            return []
        slot.phase = "stopping"
        slot.deadline = kill_at
        return [Signal(key, "SIGTERM")]

    def _close(self, key: SlotKey) -> list[Action]:
        self.slots[key].phase = "exited"
        self.slots[key].deadline = None
        return [Settle(key)]

    def _answer_asks(self) -> list[Action]:
        actions: list[Action] = []
        for asked in list(self.asks.values()):
            key = min((k for k in self.slots if _matches(asked, self.slots[k])), default=None)
            # A stand-in names no owner, so nobody could be checked against it.
            if key is None or self.slots[key].phase == "launching" or self.slots[key].is_recovered:
                continue
            del self.asks[asked.ask]
            slot = self.slots[key]
            if refusal := _refusal(asked, slot):
                actions.append(RefuseAsk(asked.ask, refusal))
            elif slot.phase == "running":
                actions.append(Join(asked.ask, key))
            else:
                slot.phase = "launching"
                slot.deadline = None
                slot.user = asked.user
                slot.uid = asked.uid
                actions.append(Launch(asked.ask, key))
        return actions

    def _mine(self, attachments: Attachments) -> dict[SlotKey, Attachment]:
        return {key_of(a): a for a in attachments.slots if a.reporter == self.reporter}


def _matches(asked: Asked, slot: LocalSlot) -> bool:
    attachment = slot.attachment
    return (
        asked.request_id == attachment.request_id
        and asked.token in (None, attachment.token)
        and asked.slot in (None, attachment.slot)
    )


def _refusal(asked: Asked, slot: LocalSlot) -> str | None:
    lease = slot.attachment.request_id
    owner = slot.attachment.owner
    secret_hash = slot.attachment.secret_hash
    if asked.uid != 0 and owner not in (None, asked.user, str(asked.uid)):
        return f"lease {lease} belongs to {owner}, not to {asked.user}"
    if asked.uid != 0 and owner is None and secret_hash is not None:
        if asked.secret_hash is None:
            return f"lease {lease} has a secret; give it in SLOTBUS_SECRET"
        if not hmac.compare_digest(asked.secret_hash.encode(), secret_hash.encode()):
            return f"lease {lease} has another secret than the one given"
    if slot.phase not in ("unclaimed", "running"):
        return f"lease {lease} is over on this machine: {slot.detail or 'its command has exited'}"
    return None


def _report(slot: LocalSlot) -> SlotReport:
    return SlotReport(
        state=slot.phase if slot.phase in ("stuck", "exited", "rebooted") else "running",
        request_id=slot.attachment.request_id,
        token=slot.attachment.token,
        slot=slot.attachment.slot,
        user=slot.user,
        uid=slot.uid,
        exit_status=slot.exit_status,
        detail=as_text(slot.detail),
    )
