"""Reconciling a node's slot report with the ledger, and telling holders of its troubles."""

from slotbus.core import replies
from slotbus.core.journal import Journal
from slotbus.core.leases import Lease
from slotbus.core.node import Node, SlotKey
from slotbus.messages import SlotReport

_GONE = ("exited", "rebooted")


class Reconciler:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._state = journal, journal.state
        self.refusals: dict[str, dict[str, str]] = {}  # by node, then by ask
        self._troubles: dict[str, frozenset[str | None]] = {}  # lost devices; None for silence

    def reconcile(self, node: Node) -> None:
        self._consider_starts(node)
        for key, reporter in list(node.attached.items()):
            # Another machine under the same name knows nothing of these processes.
            if reporter == node.sighting.reporter:
                self._check_attached(node, key)
        self._tell_of_troubles(node)

    def forget(self, name: str) -> None:
        self.refusals.pop(name, None)
        self._troubles.pop(name, None)

    def _consider_starts(self, node: Node) -> None:
        earlier, refusals = self.refusals.pop(node.name, {}), {}
        for report in node.sighting.reports:
            if report.state != "starting" or not node.sighting.is_heard:
                continue
            ask = report.ask or report.request_id
            if detail := earlier.get(ask) or self._start(node, report):
                refusals[ask] = detail
                if ask not in earlier:
                    seq = self._journal.next_seq
                    self._journal.decide(
                        {
                            "op": "refuse",
                            "seq": seq,
                            "node": node.name,
                            "ask": ask,
                            "detail": detail,
                        }
                    )
        if refusals:
            self.refusals[node.name] = refusals

    def _start(self, node: Node, report: SlotReport) -> str | None:
        """Attach the slot if it is not yet, or say why not."""
        lease = self._state.leases.get(report.request_id)
        if lease is None or report.token not in (None, lease.token):
            closed = self._state.closed.get(report.request_id)
            return f"the lease has ended ({closed.reason})" if closed else "there is no such lease"
        here = [place for place, slot in enumerate(lease.slots) if slot.node == node.name]
        if not here:
            return f"the lease is on {lease.slots[0].node}, not on {node.name}"
        place = here[0] if report.slot is None else report.slot
        if place not in here:
            return f"slot {place} of the lease is not on {node.name}"
        if lease.terms.owner not in (None, report.user, str(report.uid)) and report.uid != 0:
            return f"the lease belongs to {lease.terms.owner}"
        reporter = node.sighting.reporter
        if process := lease.process(place):
            return None if process.reporter == reporter else "another reporter runs this slot"
        seq = self._journal.next_seq
        self._journal.decide(
            {"op": "attach", "seq": seq, "id": lease.id, "slot": place, "reporter": reporter}
        )
        self._journal.restart_ttl(self._state.leases[lease.id])
        return None

    def _check_attached(self, node: Node, key: SlotKey) -> None:
        (token, place), applied = key, node.sighting.applied
        request_id = node.slots[key][0]
        report = _report_of(node, request_id, key)
        is_gone = report is None or report.state in _GONE
        if (held := self._state.vacating.get(key)) is not None:
            if is_gone and applied >= held.seq:
                self._journal.decide(
                    {
                        "op": "free",
                        "seq": self._journal.next_seq,
                        "node": node.name,
                        "token": token,
                        "slot": place,
                        "applied": applied,
                    }
                )
            return
        lease = self._state.leases[request_id]
        process = lease.process(place)
        # A report from before the attachment reached the node says nothing about it.
        if process is None or process.has_exited or applied < process.seq:
            return
        if is_gone or (report is not None and report.state == "stuck"):
            self._finish(node, lease, place, report)

    def _finish(self, node: Node, lease: Lease, place: int, report: SlotReport | None) -> None:
        if report is not None and report.state == "rebooted":
            self._journal.end(lease, "rebooted", f"{node.name} rebooted")
            return
        status = report.exit_status if report else None
        is_clean = report is not None and report.state == "exited" and status == 0
        finished = 1 + sum(process.has_exited for process in lease.processes)
        if is_clean and finished < len(lease.slots):
            seq = self._journal.next_seq
            self._journal.decide({"op": "exit", "seq": seq, "id": lease.id, "slot": place})
            self._journal.restart_ttl(self._state.leases[lease.id])
            return
        how = "is gone" if status is None else f"exited with status {status}"
        note = f": {report.detail}" if report and report.detail else ""
        self._journal.end(lease, "exited", f"the job on {node.name} {how}{note}")

    def _tell_of_troubles(self, node: Node) -> None:
        before, now = self._troubles.pop(node.name, frozenset()), _troubles_of(node)
        if now:
            self._troubles[node.name] = frozenset(now)
        if before == now.keys():
            return
        for lease in self._state.leases_on(node):
            mine = [d.id for slot in lease.slots if slot.node == node.name for d in slot.devices]
            for trouble in (None, *mine):
                if trouble in now and trouble not in before:
                    reason = "node_silent" if trouble is None else "device_lost"
                    self._journal.tell(lease.reply, replies.notice(lease, reason, now[trouble]))
            if None in before and None not in now:
                back = replies.notice(lease, "node_back", f"{node.name} sends heartbeats again")
                self._journal.tell(lease.reply, back)


def _report_of(node: Node, request_id: str, key: SlotKey) -> SlotReport | None:
    starting = None
    for report in node.sighting.reports:
        if report.state != "starting":
            if (report.token, report.slot) == key:
                return report
        elif report.request_id == request_id and report.slot in (None, key[1]):
            starting = report
    return starting


def _troubles_of(node: Node) -> dict[str | None, str]:
    troubles: dict[str | None, str] = {}
    if not node.sighting.is_heard:
        troubles[None] = f"{node.name} has stopped sending heartbeats; the lease stays"
    if node.machine is not None and node.device_use:
        cards = {card.id: card for card in node.machine.all_cards()}
        for device in node.device_use:
            card = cards.get(device)
            if card is None:
                troubles[device] = f"{device} is no longer on {node.name}"
            elif card.state in ("lost", "unhealthy"):
                troubles[device] = f"{device} on {node.name} is {card.state}: {card.reason}"
    return troubles
