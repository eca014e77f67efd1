"""Every node, which of them take grants, and which node each hardware id belongs to.

A device with a hardware id is offered by one node at most: the node on which it is booked or, if
it is free, the first by name of the heard nodes that report it. Every other node withholds it.
"""

from slotbus.core.faults import Faults
from slotbus.core.state.changes import Changes, NodeChange
from slotbus.core.state.machine import Machine, machine_of
from slotbus.core.state.node import Holding, Node, NodeStatus, SlotKey, UnschedulableReason
from slotbus.messages import NodeRow, Progress, RowUpdate, SlotReport
from slotbus.messages.inventory import is_hardware_id
from slotbus.messages.nodes import is_fresh


class Fleet:
    def __init__(self, changes: Changes) -> None:
        self.nodes: dict[str, Node] = {}
        self._changes = changes
        self._read_to: dict[int, float] = {}
        self._fresh: set[int] = set()
        self._claimants: dict[str, tuple[Node, ...]] = {}  # who reports or books a hardware id
        self._successors: dict[str, dict[Node, None]] = {}  # by a former name that they give

    def node(self, name: str) -> Node:
        if (node := self.nodes.get(name)) is None:
            node = self.nodes[name] = Node(name)
        return node

    def has_machine(self, name: str) -> bool:
        return name in self.nodes and self.nodes[name].machine is not None

    def is_current(self, node: Node) -> bool:
        return node.status.partition in self._fresh

    def predecessors(self, node: Node) -> list[Node]:
        """The nodes that this same machine was before, and that have yet to be renamed."""
        names = node.machine.former_names if node.machine else ()
        earlier = [self.nodes[name] for name in names if name in self.nodes and name != node.name]
        return [
            other
            for other in earlier
            if other.status.reporter == node.status.reporter and not other.is_forgotten
        ]

    def successors(self, name: str) -> list[Node]:
        """The nodes that give this as a former name."""
        return list(self._successors.get(name, ()))

    def active_successor(self, node: Node) -> Node | None:
        """This same machine under a later name, if that has leases or has just taken over.

        A heartbeat that was delayed past the rename brings the old name back, with no leases and
        perhaps no hardware ids by which its cards could be withheld.
        """
        for later in self._successors.get(node.name, ()):
            is_same_machine = later is not node and later.status.reporter == node.status.reporter
            if is_same_machine and (later.slots or node.is_forgotten):
                return later
        return None

    # Node reports

    def observe(self, row: NodeRow | RowUpdate) -> Node | None:
        """Take in a row, and return its node if the row may call for a decision."""
        node = self.node(row.node)
        if row.version <= node.status.version:
            return None
        if _only_echoes_assignment(node, row):
            echoed = (row.version, row.partition, True, row.reporter, row.applied, row.assigned)
            node.status = NodeStatus(*echoed, row.leases, incarnation=row.incarnation)
            return None
        machine = machine_of(row.inventory) if isinstance(row, NodeRow) else node.machine
        node.is_faulty &= node.machine is not None  # else it was the last row that failed
        self._report(node, _status_of(row), machine)
        return node

    def observe_copy(self, name: str, status: NodeStatus, machine: Machine | None) -> None:
        """Take in what another fleet was told of a node."""
        self._report(self.node(name), status, machine)

    def observe_failure(self, name: str, row: NodeRow | RowUpdate | None) -> None:
        """Taking in a row met a bug. The node offers nothing until a later one can be read."""
        node = self.node(name)
        if row is not None:
            known = (row.version, row.partition, False, row.reporter, row.applied, row.assigned)
            node.status = NodeStatus(*known, row.leases, tuple(row.withheld))
        node.failed_machine = node.machine or node.failed_machine
        node.machine = None
        self.set_faulty(node)
        self._changes.note_node(node, NodeChange.RESHAPED)

    def observe_removal(self, name: str) -> None:
        if (node := self.nodes.get(name)) is not None:
            self._report(node, NodeStatus(version=node.status.version), None)
            self._drop_if_unused(node)

    def observe_progress(self, progress: Progress) -> None:
        read_to = progress.read_to_ms / 1000
        self._read_to[progress.partition] = max(read_to, self._read_to.get(progress.partition, 0))

    def set_time(self, wall: float, faults: Faults) -> None:
        """Close the nodes of partitions that the table has fallen behind on, and open the rest."""
        fresh = {p for p, read_to in self._read_to.items() if is_fresh(read_to, wall)}
        if changed := fresh ^ self._fresh:
            self._fresh = fresh
            for node in self.nodes.values():
                try:
                    if node.status.partition in changed:
                        self._review(node)
                except Exception as error:
                    faults.note_node("reading a row", node.name, error, closes=True)

    def set_faulty(self, node: Node) -> None:
        """Handling its report failed. This runs none of the code that may have been the cause."""
        node.is_faulty = True
        if node.unschedulable != "faulty":
            node.unschedulable = "faulty"
            self._changes.note_node(node, NodeChange.RESHAPED)

    def clear_faulty(self, node: Node) -> None:
        node.is_faulty = False
        self._review(node)

    # Decisions

    def hold(self, held: Holding, seq: int) -> Node:
        node = self.node(held.slot.node)
        node.slots[held.key] = held
        self._book(node, held, 1, seq)
        self._changes.note_node(node, NodeChange.TAKEN)
        return node

    def let_go(self, node: Node, key: SlotKey, seq: int) -> Holding:
        held = node.slots.pop(key)
        self._book(node, held, -1, seq)
        self._changes.note_node(node, NodeChange.FREED)
        if (reporter := node.attached.pop(key, None)) is not None:
            node.attached_by_others -= reporter != node.status.reporter
            if node.status.is_running(key):
                node.strays.add(key)
            self.attachments_changed(node.name, seq)
            self._review(node)
        return held

    def attach(self, node: Node, key: SlotKey, reporter: str, seq: int) -> None:
        node.attached[key] = reporter
        node.attached_by_others += reporter != node.status.reporter
        node.strays.discard(key)
        self.attachments_changed(node.name, seq)
        self._review(node)

    def attachments_changed(self, name: str, seq: int) -> None:
        self.node(name).attachments_version = seq
        self._changes.attachments[name] = None

    def set_cordon(self, node: Node, device: str | None, reason: str | None, seq: int) -> None:
        if reason is None:
            node.cordons.pop(device, None)
        else:
            node.cordons[device] = reason
        node.version = seq
        self._exclude(node)
        self._review(node)

    def forget(self, node: Node, seq: int) -> None:
        node.cordons.clear()
        node.capacity = None
        node.version = node.forgotten_at = seq
        self._exclude(node)
        for each in (node, *self.successors(node.name)):
            self._review(each)
        self._drop_if_unused(node)

    def _report(self, node: Node, status: NodeStatus, machine: Machine | None) -> None:
        was_heard = node.status.is_heard
        earlier = node.machine or node.failed_machine
        if any(map(status.is_stuck, status.started)):
            self._changes.note_node(node, NodeChange.FREED)  # those that await it must look again
        node.status = status
        node.strays = set(filter(status.is_running, status.started.keys() - node.attached.keys()))
        node.attached_by_others = sum(r != status.reporter for r in node.attached.values())
        if is_other_machine := machine != earlier or node.failed_machine is not None:
            node.machine = machine
            node.failed_machine = None
            self._follow_former_names(node, earlier)
            self._doubt_renamed_cards(node)
            self._changes.note_node(node, NodeChange.RESHAPED)
        if is_other_machine or was_heard != status.is_heard:
            ids = {**(earlier.by_id if earlier else {}), **(machine.by_id if machine else {})}
            for device_id in filter(is_hardware_id, ids):
                self._assign_device(device_id, node)
        for each in (node, *self.successors(node.name)):
            self._review(each)
        for known in (earlier, machine):
            self._review_former_names(known)

    def _follow_former_names(self, node: Node, earlier: Machine | None) -> None:
        for name in earlier.former_names if earlier else ():
            self._successors.setdefault(name, {}).pop(node, None)
            if not self._successors[name]:
                del self._successors[name]
        for name in node.machine.former_names if node.machine else ():
            self._successors.setdefault(name, {})[node] = None

    def _book(self, node: Node, held: Holding, sign: int, seq: int) -> None:
        node.book(held.slot, held.role, sign)
        node.version = seq
        reported = node.machine.by_id if node.machine else ()
        for device in held.slot.devices:
            is_only_here = device.id in reported and len(self._claimants.get(device.id, ())) < 2
            if not is_only_here and is_hardware_id(device.id):
                self._assign_device(device.id, node)
            if device.id not in reported:
                self._doubt_renamed_cards(node)
        if node.machine and node.machine.former_names:
            self._review_former_names(node.machine)

    def _doubt_renamed_cards(self, node: Node) -> None:
        """An AMD card's id depends on what reads it, so a lease may hold one by an earlier id.

        That id is now the card's `parent` or else, for all we know, any of the cards.
        """
        cards = node.machine.by_id if node.machine else {}
        amd = [card for card in cards.values() if card.api == "rocm"]
        in_doubt: dict[str, str] = {}
        for gone in sorted(node.device_use.keys() - cards.keys()) if amd else ():
            heirs = [card for card in amd if card.parent == gone] or amd
            in_doubt |= {card.id: gone for card in heirs}
        if in_doubt != node.in_doubt:
            node.in_doubt = in_doubt
            self._exclude(node)

    def _assign_device(self, device_id: str, changed: Node) -> None:
        """Work out which node may offer a device, now that `changed` reports or books it anew."""
        claimants = [node for node in self._claimants.pop(device_id, ()) if node is not changed]
        if device_id in changed.device_use or _reports(changed, device_id):
            claimants.append(changed)
        if claimants:
            self._claimants[device_id] = tuple(claimants)
        claimants.sort(key=lambda node: (not node.status.is_heard, node.name))
        # A ledger of the first release may have it booked on two nodes. Neither offers it then.
        owners = [node for node in claimants if device_id in node.device_use] or claimants[:1]
        for node in (*claimants, changed):
            rival = next((owner.name for owner in owners if owner is not node), None)
            if rival is None or not _reports(node, device_id):
                if node.withheld.pop(device_id, None):
                    self._exclude(node)
            elif node.withheld.get(device_id) != rival:
                node.withheld[device_id] = rival
                self._exclude(node)

    def _exclude(self, node: Node) -> None:
        node.excluded = frozenset(filter(None, (*node.cordons, *node.withheld, *node.in_doubt)))
        self._changes.note_node(node, NodeChange.RESHAPED)

    def _drop_if_unused(self, node: Node) -> None:
        if node.machine is None and not node.slots and not node.cordons:
            if node.failed_machine is not None:
                self._report(node, node.status, None)
            del self.nodes[node.name]

    def _review_former_names(self, machine: Machine | None) -> None:
        for name in machine.former_names if machine else ():
            if name in self.nodes:
                self._review(self.nodes[name])

    def _review(self, node: Node) -> None:
        if (reason := self._why_unschedulable(node)) != node.unschedulable:
            node.unschedulable = reason
            self._changes.note_node(node, NodeChange.RESHAPED)

    def _why_unschedulable(self, node: Node) -> UnschedulableReason | None:
        if node.is_faulty:
            return "faulty"
        if node.machine is None:
            return "absent"
        if not node.status.is_heard:
            return "silent"
        if not self.is_current(node):
            return "stale"
        if None in node.cordons:
            return "cordoned"
        if node.machine.refusal:
            return "refusing"
        if node.name in self._successors and self.active_successor(node):
            return "reconciling"
        is_renaming = node.machine.former_names and self.predecessors(node)
        return "reconciling" if node.strays or node.attached_by_others or is_renaming else None


def _reports(node: Node, device_id: str) -> bool:
    return node.machine is not None and device_id in node.machine.by_id


def _only_echoes_assignment(node: Node, row: NodeRow | RowUpdate) -> bool:
    """So are most rows of a busy pool: the node takes grants, runs nothing, and is as it was."""
    status = node.status
    if isinstance(row, NodeRow) or node.unschedulable or node.attached or row.state != "alive":
        return False
    if row.slots or row.offers or row.withheld or status.starting or status.started:
        return False
    return row.reporter == status.reporter and row.partition == status.partition


def _key_of(report: SlotReport) -> SlotKey:
    """A report that lacks its token or its place matches no slot."""
    return report.token or 0, -1 if report.slot is None else report.slot


def _status_of(row: NodeRow | RowUpdate) -> NodeStatus:
    starting = [report for report in row.slots if report.state == "starting"]
    return NodeStatus(
        row.version,
        row.partition,
        row.is_heard,
        row.reporter,
        row.applied,
        row.assigned,
        row.leases,
        tuple(row.withheld),
        {report.ask or report.request_id: report for report in starting},
        frozenset((report.request_id, report.slot) for report in starting),
        {_key_of(report): report for report in row.slots if report.state != "starting"},
        row.incarnation,
        {(report.token, report.slot): report for report in row.offers},
        frozenset((array.job, array.part) for array in row.ready_for),
        row.reported_ms / 1000,
    )
