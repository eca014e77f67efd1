"""Checks against what really happened, which no program in the pool can know."""

from collections import Counter
from decimal import Decimal

from slotbus.core.state.pool_state import PoolState
from slotbus.ledger import Follower
from slotbus.ledger.snapshot import apply_slice
from tests.simulation.world import BrokenError, Process

_MAY_STOP_A_JOB = {
    *("released", "revoked", "drained", "preempted", "max_runtime", "forgotten"),
    *("exited", "rebooted"),  # of another slot in its gang
}


class Truth:
    """Replays each batch at the instant that it is appended."""

    def __init__(self, world, machines):
        self._world, self._machines = world, machines
        self.follower, self.seen = Follower(), Counter()
        self._endings, self._promises, self._attached, self._live_states = {}, {}, {}, {}
        self._slots, self._forgotten = {}, set()

    def on_ledger(self, record):
        batch = self.follower.feed(record.offset, record.timestamp, record.value)
        if batch is None:
            self.seen["void batch"] += 1
            return
        for decision in batch["decisions"]:
            self._world.say("ledger", f"batch {batch['number']}", decision)
            self.seen[decision["reason"] if decision["op"] == "end" else decision["op"]] += 1
            self._check(decision)
        if batch["id"] in self._live_states:
            compare("the replayed state", self.follower.state, self._live_states[batch["id"]])

    def note_live_state(self, batch_id, state):
        self._live_states[batch_id] = essence(state)

    def note_promise(self, token, sent_at, ttl_s):
        """A renewal was answered, so its holder believes in the lease for a TTL from sending."""
        self._promises[token] = sent_at + ttl_s * (1 - Process.MOST_DRIFT)
        self._check_promise(token)

    def check_snapshot(self, batch_id, slices):
        state = PoolState()
        for raw in slices:
            apply_slice(state, raw)
        compare("a restored snapshot", state, self._live_states[batch_id])
        self.seen["snapshot"] += 1

    def check_launch(self, machine, job):
        self.seen["job"] += 1
        if job.key not in self._forgotten:
            self._check_cards(machine, job.devices, f"{job.request_id} started")

    def check_kill(self, job):
        self.seen["signal to a job"] += 1
        reason, _ = self._endings.get(job.key.token, ("no ending", None))
        if reason not in _MAY_STOP_A_JOB:
            raise BrokenError(f"the job of {job.request_id} was signalled, for {reason}")

    def _check(self, decision):
        match decision:
            case {"op": "grant", "slots": slots}:
                self.seen["gang"] += len(slots) > 1
                self._attached[decision["id"]], self._slots[decision["id"]] = {}, slots
                for slot in slots:
                    machine = self._machines[slot["node"]]
                    self._check_cards(machine, slot["devices"], f"{decision['id']} was granted")
            case {"op": "attach", "id": name, "slot": place}:
                self._attached[name][place] = self._machines[self._slots[name][place]["node"]]
            case {"op": "free", "applied": None}:
                # The operator vouched that the machine is gone, and may have been wrong.
                self._forgotten.add((decision["token"], decision["slot"]))
            case {"op": "end", "token": token, "reason": reason}:
                self._endings[token] = (reason, self._world.now)
                self._check_promise(token)
                if reason in ("exited", "rebooted"):
                    self._check_exit(decision)

    def _check_exit(self, end):
        attached = self._attached[end["id"]].items()
        if all(
            any(job.key == (end["token"], place) for job in machine.running())
            for place, machine in attached
        ):
            raise BrokenError(f"{end['id']} ended as {end['reason']}, and all of its jobs run")

    def _check_promise(self, token):
        reason, at = self._endings.get(token, (None, None))
        if reason == "expired" and at < self._promises.get(token, 0):
            raise BrokenError(f"token {token} expired within a TTL of an answered renewal")

    def _check_cards(self, machine, devices, what):
        running = [job for job in machine.running() if job.key not in self._forgotten]
        for device in devices:
            rivals = [(j, d) for j in running for d in j.devices if d["id"] == device["id"]]
            if (
                rivals
                and sum(Decimal(d["share"]) for _, d in rivals) + Decimal(device["share"]) > 1
            ):
                rival = rivals[0][0].request_id
                raise BrokenError(f"{what} on {device['id']}, where a job of {rival} still runs")


def essence(state):
    """All that the ledger determines."""
    nodes = {
        name: (dict(n.slots), dict(n.attached), dict(n.cordons), dict(n.used), dict(n.device_use))
        for name, n in state.fleet.nodes.items()
        if n.slots or n.cordons
    }
    return {
        "seq": state.seq,
        "settings": state.settings.model_dump(),
        "leases": dict(state.leases),
        "queue": list(state.queue),
        "vacating": dict(state.vacating),
        "closed": list(state.closed.items()),
        "commands": list(state.commands.items()),
        "quotas": dict(state.tenants.quotas),
        "usage": {tenant: dict(usage) for tenant, usage in state.tenants.usage.items()},
        "nodes": nodes,
    }


def compare(what, state, live):
    for part, value in essence(state).items():
        if value != live[part]:
            ours, theirs = repr(value), repr(live[part])
            at = max(0, next((n for n, c in enumerate(ours) if theirs[n : n + 1] != c), 0) - 80)
            difference = f"{ours[at : at + 160]}, and the leader had {theirs[at : at + 160]}"
            raise BrokenError(f"{what} has in {part} {difference}")
