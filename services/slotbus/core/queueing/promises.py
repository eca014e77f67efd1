"""The room that preemption makes is kept for the request that it was made for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from slotbus.core.placement.gangs import fit_gang
from slotbus.core.queueing.amounts import Amounts, taken_by
from slotbus.core.queueing.claims import Claim, future_of
from slotbus.core.queueing.fairness import Fairness
from slotbus.core.queueing.trials import Holding, counts_by_node, holding, without
from slotbus.core.state.leases import Lease, Waiting
from slotbus.core.state.node import Node, SlotKey
from slotbus.core.state.pool_state import PoolState
from slotbus.core.state.slots import Slot, add_units


class Promises:
    """The ledger says who was preempted for whom; where the room lies is worked out from that."""

    def __init__(self, state: PoolState, fairness: Fairness) -> None:
        self.claims: dict[str, Claim] = {}
        self.version = 0
        self._state, self._fairness = state, fairness
        self._by_node: dict[str, list[Claim]] = {}
        self._slots: dict[str, tuple[Slot, ...]] = {}
        self._seen: dict[str, int] = {}  # how many victims each request had when last looked at
        self._line_version = -1

    def __contains__(self, request_id: str | None) -> bool:
        return request_id in self.claims

    def on(self, name: str) -> Sequence[Claim]:
        return self._by_node.get(name, ())

    def taken_by(self, request_id: str | None) -> Amounts | None:
        return taken_by(self._slots[request_id]) if request_id in self._slots else None

    def refresh(self, wall: float) -> None:
        """Follow the queue, whose changes may come from another leader's decisions."""
        line = self._state.queue
        if self._line_version == line.version or not (line.promised or self._seen or self.claims):
            return
        self._line_version = line.version
        for request_id in [each for each in self.claims if line.get(each) is None]:
            self.drop(request_id)
        seen, self._seen = self._seen, {each: len(line[each].victims) for each in line.promised}
        for request_id, count in self._seen.items():
            if seen.get(request_id) != count and not self._is_planned(line[request_id]):
                self.drop(request_id)
                self._recover(line[request_id], wall)

    def make(
        self, waiting: Waiting, slots: tuple[Slot, ...], awaited: Mapping[str, Sequence[SlotKey]]
    ) -> None:
        claim = self.claims[waiting.id] = Claim(waiting, counts_by_node(slots), awaited)
        self._slots[waiting.id] = slots
        for name in claim.counts:
            self._by_node.setdefault(name, []).append(claim)
        self._count(waiting, slots, 1)

    def drop(self, request_id: str) -> None:
        if (claim := self.claims.pop(request_id, None)) is None:
            return
        for name in claim.counts:
            self._by_node[name] = [other for other in self._by_node[name] if other is not claim]
            if not self._by_node[name]:
                del self._by_node[name]
        self._count(claim.waiting, self._slots.pop(request_id), -1)

    def is_under_way(self, claim: Claim) -> bool:
        """Whether its nodes are open, and something that it waits for has yet to leave."""
        nodes = self._state.fleet.nodes
        if any(name not in nodes or nodes[name].unschedulable for name in claim.counts):
            return False
        return any(
            key in nodes[name].slots and not self._is_stuck(nodes[name], key)
            for name, keys in claim.awaited.items()
            for key in keys
        )

    def is_leaving(self, lease: Lease, wall: float) -> bool:
        """Whether it was told to leave, and will no later than a victim chosen now would."""
        if (eviction := lease.eviction) is None or eviction.end_at is None:
            return False
        deadline = wall + self._state.settings.preemption_grace_s
        return eviction.for_id is not None or eviction.end_at <= deadline

    def outlook_of(self, node: Node, wall: float) -> tuple[Node, list[Holding]] | None:
        """A copy of the node once what is leaving has left and the promised has started."""
        state, claims = self._state, self.on(node.name)
        future = future_of(state, node, claims) if claims else node
        if future is None:
            return None
        awaited = {key for claim in claims for key in claim.awaited.get(node.name, ())}
        leaving = [holding(state, node, key) for key in self._leaving(node, wall, awaited)]
        return without(future, [held for held in leaving if held.key not in awaited]), leaving

    def _leaving(self, node: Node, wall: float, awaited: set[SlotKey]) -> Iterator[SlotKey]:
        state = self._state
        for key, (_, request_id, _, _) in node.slots.items():
            if key in awaited or (
                not self._is_stuck(node, key)
                if key in state.vacating
                else self.is_leaving(state.leases[request_id], wall)
            ):
                yield key

    def _is_stuck(self, node: Node, key: SlotKey) -> bool:
        return node.status.is_stuck(key)

    def _is_planned(self, waiting: Waiting) -> bool:
        """Whether its claim already waits for its latest victim."""
        claim, victim = self.claims.get(waiting.id), self._state.leases.get(waiting.victims[-1])
        if claim is None or victim is None:
            return False
        return any(key[0] == victim.token for keys in claim.awaited.values() for key in keys)

    def _recover(self, waiting: Waiting, wall: float) -> None:
        state = self._state
        slots = [s for x in waiting.victims if x in state.leases for s in state.leases[x].slots]
        slots += [held.slot for held in state.vacating.values() if held.id in waiting.victims]
        cleared = {}
        for name in dict.fromkeys(slot.node for slot in slots):
            node = state.fleet.nodes[name]
            if node.unschedulable is None and (outlook := self.outlook_of(node, wall)):
                cleared[name] = outlook
        twins = self._twins({name: twin for name, (twin, _) in cleared.items()})
        if found := fit_gang(twins, waiting.terms.shape, state.settings):
            used = [name for name in counts_by_node(found) if name in cleared]
            self.make(waiting, found, {n: [held.key for held in cleared[n][1]] for n in used})

    def _twins(self, first: Mapping[str, Node]) -> Iterable[Node]:
        """Victims that have gone left no trace, so a gang's other nodes may be any."""
        yield from first.values()
        for name, node in self._state.fleet.nodes.items():
            if node.unschedulable is None and name not in first:
                claims = self.on(name)
                future = future_of(self._state, node, claims) if claims else node
                if future is not None:
                    yield without(future)

    def _count(self, waiting: Waiting, slots: Iterable[Slot], sign: int) -> None:
        self.version += 1
        promised = self._fairness.promised.setdefault(waiting.terms.tenant, {})
        for slot in slots:
            add_units(promised, slot.profile, sign)
        if not promised:
            del self._fairness.promised[waiting.terms.tenant]
