"""Replaying the committed batches."""

from collections import deque

from slotbus.core.state.pool_state import PoolState
from slotbus.ledger.chain import RESTORE, Chain, LedgerError
from slotbus.messages.ledger import Batch


class Follower:
    def __init__(self, state: PoolState | None = None, chain: Chain | None = None) -> None:
        self.state = state or PoolState()
        self.chain = chain or Chain()
        self.unannounced: deque[Batch] = deque()  # what a new leader must say again

    def feed(self, offset: int, time_ms: int, raw: bytes | None) -> Batch | None:
        """Take the ledger's next record, and return its batch if that is committed."""
        batch = self.chain.judge(offset, raw)
        if batch is not None:
            self.apply(batch, offset, time_ms, len(raw or b""))
        return batch

    def apply(self, batch: Batch, offset: int, time_ms: int, size: int) -> None:
        try:
            for decision in batch["decisions"]:
                self.state.apply(decision)
        except (LookupError, ValueError) as error:
            problem = f"batch {batch['number']} does not follow from those before it"
            raise LedgerError(f"{problem} ({error!r}). {RESTORE}") from error
        self.chain.extend(batch, offset, time_ms, size)
        if batch["decisions"]:
            self.unannounced.append(batch)
        while self.unannounced and self.unannounced[0]["number"] <= self.chain.tip.announced:
            self.unannounced.popleft()
