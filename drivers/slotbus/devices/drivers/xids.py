"""Which Xid errors take a card out of service, and for how long."""

from collections import deque
from dataclasses import dataclass, replace

from slotbus.devices.readings import Reading

FALLEN_OFF_THE_BUS = 79
# All others are only recorded: most are an application's fault, and some are mere notices.
_HARDWARE = {
    48: "double-bit ECC error",
    62: "the micro-controller halted",
    64: "a memory page or row could not be retired",
    74: "NVLink error",
    FALLEN_OFF_THE_BUS: "the card has fallen off the bus",
    95: "uncontained ECC error",
    119: "the GSP timed out",
    120: "GSP error",
    140: "unrecovered ECC error",
    143: "initialisation error",
}
_KEPT_EVENTS = 5
# A card that still answers has not fallen off the bus.
_BUS_HOLD_S = 30


@dataclass
class _Fault:
    xid: int
    at: float
    was_unreachable: bool = False


class XidLog:
    def __init__(self, hold_s: float) -> None:
        self._hold_s = hold_s
        self._events: dict[str, deque[str]] = {}
        self._faults: dict[str, _Fault] = {}

    def record(self, card_id: str, xid: int, now: float, when: str) -> None:
        if xid in _HARDWARE:
            self._faults[card_id] = _Fault(xid, now)
        else:
            events = self._events.setdefault(card_id, deque(maxlen=_KEPT_EVENTS))
            events.append(f"Xid {xid} at {when}")

    def judge(self, card: Reading, now: float) -> Reading:
        """A card returns when it answers again after it did not, or else after the hold."""
        card = replace(card, events=tuple(self._events.get(card.id, ())))
        fault = self._faults.get(card.id)
        if fault is None:
            return card
        fault.was_unreachable |= card.state == "lost"
        is_off_the_bus = fault.xid == FALLEN_OFF_THE_BUS
        hold_s = min(self._hold_s, _BUS_HOLD_S) if is_off_the_bus else self._hold_s
        if card.state != "lost" and (fault.was_unreachable or now - fault.at > hold_s):
            del self._faults[card.id]
            return card
        is_lost = card.state == "lost" or is_off_the_bus
        reason = f"Xid {fault.xid}: {_HARDWARE[fault.xid]}"
        return replace(card, state="lost" if is_lost else "unhealthy", reason=reason)
