"""Following the ledger: which batches are committed, and the state that they build."""

from slotbus.ledger.chain import Chain, LedgerError
from slotbus.ledger.follower import Follower
from slotbus.ledger.mirror import Mirror

__all__ = ["Chain", "Follower", "LedgerError", "Mirror"]
