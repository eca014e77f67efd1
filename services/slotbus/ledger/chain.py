"""The rule that makes one partition a ledger.

A batch is committed if its parent is the last committed batch before it in the log. Any other is
void, whoever wrote it. So any number of writers may race, and every reader sees the same winner.
"""

from typing import NamedTuple

from slotbus.messages import MessageError, NewerFormatError, unpack
from slotbus.messages.ledger import Batch, Offsets, decode_batch
from slotbus.runtime.errors import SlotbusError

RESTORE = (
    "Restore the pool's topics from a backup, or start a new pool under another --prefix; "
    "running jobs are not touched"
)


class LedgerError(SlotbusError):
    """The ledger cannot be trusted, so no decision may be made on it."""


class Tip(NamedTuple):
    """The last committed batch, less its decisions."""

    number: int = 0
    id: str | None = None
    offset: int = -1
    at: float = 0.0
    leader: str | None = None
    resigns: bool = False
    offsets: Offsets = {}
    announced: int = 0
    announced_offsets: Offsets = {}


class Chain:
    def __init__(self, tip: Tip | None = None, size: int = 0) -> None:
        self.tip = tip or Tip()
        self.next_offset = self.tip.offset + 1
        self.size = size  # of every batch that was ever committed

    def judge(self, offset: int, raw: bytes | None) -> Batch | None:
        """The batch in the next record, if it is committed; the caller then calls `extend`."""
        if offset != self.next_offset:
            raise LedgerError(f"the ledger has a gap at offset {self.next_offset}. {RESTORE}")
        self.next_offset += 1
        try:
            batch = decode_batch(raw)
        except NewerFormatError as error:
            raise newer_format(f"the ledger's record {offset}", error) from None
        except MessageError as error:
            if self._claims_to_follow(raw):
                raise LedgerError(
                    f"the ledger's record {offset} is damaged ({error}). {RESTORE}"
                ) from None
            return None
        if batch["parent"] == self.tip.id:
            return batch
        if batch["number"] > self.tip.number + 1:
            raise LedgerError(
                f"the ledger has a gap: batch {batch['number']} at offset {offset} follows batch "
                f"{self.tip.number}. {RESTORE}"
            )
        return None

    def extend(self, batch: Batch, offset: int, time_ms: int, size: int) -> None:
        # A snapshot counts as announced, though the batches just after it cannot say so yet.
        is_news = batch["announced"] >= self.tip.announced
        self.tip = Tip(
            batch["number"],
            batch["id"],
            offset,
            time_ms / 1000,
            batch["leader"],
            batch.get("resigns", False),
            batch["offsets"],
            batch["announced"] if is_news else self.tip.announced,
            batch["announced_offsets"] if is_news else self.tip.announced_offsets,
        )
        self.next_offset = offset + 1
        self.size += size

    def _claims_to_follow(self, raw: bytes | None) -> bool:
        try:
            body = unpack(raw)
        except MessageError:
            return False
        return body.get("type") == "batch" and body.get("parent") == self.tip.id


def newer_format(what: str, error: NewerFormatError) -> LedgerError:
    return LedgerError(f"{what} was written by a newer Slotbus ({error}). Upgrade this one")
