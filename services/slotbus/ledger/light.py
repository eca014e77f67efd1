"""A light snapshot leaves out the past: ended jobs, and the ids that the allocator remembers.

That can be nearly all of a pool, and nothing that holds or waits depends on it. So the leader can
afford to write light snapshots often, and verbs then have little ledger to replay. They are only
a shortcut for looking: no allocator starts from one.
"""

import msgpack

from slotbus.core.state.job_table import JobTable
from slotbus.core.state.pool_state import PoolState
from slotbus.ledger.chain import Chain
from slotbus.ledger.selection import PRUNED, UNREADABLE
from slotbus.ledger.snapshot import WORTH_SPARING_BYTES
from slotbus.messages import pack
from slotbus.messages.ledger import SnapshotManifest

# Reading fewer takes no longer than finding a light snapshot does.
_LEAST_PAST_RECORDS = 200
_RECORDS_OF_A_JOB = 4
_LEAST_PERIOD_S = 3.0
_PRUNE = pack("op") + pack("prune")


def is_mostly_past(state: PoolState) -> bool:
    """Whether a light snapshot would be about a third of a whole one, or less."""
    jobs = state.jobs
    past = len(state.closed) + len(jobs.submissions) + _RECORDS_OF_A_JOB * len(jobs.ended)
    requests = len(state.leases) + len(state.queue)
    present = requests + len(state.fleet.nodes) + _RECORDS_OF_A_JOB * len(jobs.live)
    return past + jobs.ended_tasks >= _LEAST_PAST_RECORDS + 2 * present


def is_due(chain: Chain, newest: SnapshotManifest | None) -> bool:
    """So that they take no more disk than the ledger does."""
    if newest is None:
        return True
    since = chain.size - newest["ledger_bytes"]
    is_worth_it = since >= max(WORTH_SPARING_BYTES, newest.get("slice_bytes", 0))
    return is_worth_it and chain.tip.at - newest["at"] >= _LEAST_PERIOD_S


def fitted_to(jobs: JobTable, raw: bytes) -> bytes:
    """The next batch, without the pruning of what a light snapshot never had.

    A record that cannot be read is left as it is, for its reader to judge.
    """
    if _PRUNE not in raw:
        return raw
    try:
        batch = msgpack.unpackb(raw)
        for decision in batch["decisions"]:
            if decision["op"] == "prune":
                decision["submissions"] = 0
                for name in decision.keys() & PRUNED:
                    decision[name] = [
                        number
                        for number in decision[name]
                        if number in jobs.by_number or number > jobs.last_number
                    ]
    except UNREADABLE:
        return raw
    return pack(batch)
