"""Decides, with no I/O, whether a record that a reporter finds at its start is its own.

A reporter id stands for one machine's share of a pool. It must outlast a restart, a reboot and a
new node name. It must not pass to a clone of the machine, or to a second reporter on the host.
"""

import hashlib
import os
import re
from typing import Self

from pydantic import BaseModel

from slotbus.messages.fields import Name, RequestId
from slotbus.messages.inventory import MAX_FORMER_NAMES, is_hardware_id
from slotbus.reporter.slot_events import SlotKey

SANDBOX_NAME = re.compile(r"slotbus-([0-9a-f]{16})-([0-9]{1,18})-([0-9]{1,9})")
# A label has to fit in a variable or an extended attribute.
_CARDS_IN_LABEL = 16


class Site(BaseModel):
    """Where a reporter ran and what it offered. None is not known, as in the first release."""

    folder: str | None = None
    is_default_folder: bool = False
    is_named_after_host: bool = False
    board_id: str | None = None
    machine_id: str | None = None
    cards: list[str] = []
    """The ids of its devices, less the logical ones."""
    offer: str | None = None
    """A digest of its total."""

    @property
    def hardware_ids(self) -> set[str]:
        return set(filter(is_hardware_id, self.cards))

    def shares_hardware_with(self, other: Self) -> bool:
        return not self.hardware_ids.isdisjoint(other.hardware_ids)

    def is_other_machine_than(self, other: Self) -> bool:
        """One card in common is enough for the same machine, since cards fail and are replaced."""
        if self.hardware_ids and other.hardware_ids:
            return not self.shares_hardware_with(other)
        if self.board_id and other.board_id:
            return self.board_id != other.board_id
        return bool(self.machine_id and other.machine_id) and self.machine_id != other.machine_id


class ReporterIdentity(BaseModel):
    reporter: Name
    node: Name
    prefix: str
    boot_id: str
    former_names: list[Name] = []
    clone_of: Name | None = None
    site: Site = Site()

    def names_before(self, node: str) -> list[str]:
        """Its `former_names` once it is called `node`."""
        names = dict.fromkeys([*self.former_names, self.node])
        return [name for name in names if name != node][-MAX_FORMER_NAMES:]


class SandboxLabel(BaseModel):
    """Kept on a job's sandbox, so that the job says whose it is if the state folder is lost."""

    identity: ReporterIdentity
    request_id: RequestId

    @classmethod
    def of(cls, identity: ReporterIdentity, request_id: str) -> Self:
        fields = {name: getattr(identity, name) for name in ReporterIdentity.model_fields}
        fields["site"] = identity.site.model_copy(
            update={"cards": identity.site.cards[:_CARDS_IN_LABEL]}
        )
        return cls(identity=ReporterIdentity(**fields), request_id=request_id)


def sandbox_name(reporter: str, key: SlotKey) -> str:
    return f"slotbus-{reporter}-{key.token}-{key.slot}"


def parse_sandbox_name(name: str) -> tuple[str, SlotKey]:
    _, reporter, token, slot = name.split("-")
    return reporter, SlotKey(int(token), int(slot))


def derived_id(machine_id: str, host: str, folder: str) -> str:
    """A new reporter's id. Derived, so that it is the same if all records are lost."""
    return hashlib.sha256(os.fsencode("\0".join((machine_id, host, folder)))).hexdigest()[:16]


def why_a_copy(
    stored: ReporterIdentity,
    here: ReporterIdentity,
    *,
    is_running_elsewhere: bool,
    is_kept_elsewhere: bool,
) -> str | None:
    """The evidence that the state in a reporter's own folder is another reporter's.

    `is_kept_elsewhere` says that the folder in which it was written still has it.
    """
    if is_running_elsewhere:
        return "a reporter with the same id runs on this host"
    if stored.site.shares_hardware_with(here.site):
        return None
    if is_kept_elsewhere:
        return f"{stored.site.folder} has the same state"
    if (stored.boot_id, stored.site.folder) == (here.boot_id, here.site.folder):
        return None  # its jobs are on this very kernel, whatever became of the cards
    if stored.site.is_other_machine_than(here.site):
        return "it was written on other hardware"
    return None


def succeeds(
    here: ReporterIdentity, earlier: ReporterIdentity, *, has_jobs: bool, is_alone: bool
) -> bool:
    """Whether a reporter with no state is the stopped reporter `earlier`, started another way.

    `is_alone` says that the host has no third reporter of the pool.
    """
    ours = here.site
    theirs = earlier.site
    if earlier.prefix != here.prefix:
        return False
    if theirs.folder == ours.folder or ours.shares_hardware_with(theirs):
        return True
    if ours.is_other_machine_than(theirs):
        return False
    # Ids such as gpu-0 are positions, which mean the same card only on the same machine.
    is_same_machine = earlier.boot_id == here.boot_id or (
        ours.machine_id is not None and ours.machine_id == theirs.machine_id
    )
    if not is_same_machine:
        return False
    shares_cards = not set(ours.cards).isdisjoint(theirs.cards)
    is_same_offer = not ours.cards and theirs.offer in (None, ours.offer)
    if earlier.node == here.node:
        return shares_cards or is_same_offer
    if not (ours.is_default_folder and theirs.is_default_folder):
        return False
    if shares_cards or (ours.is_named_after_host and theirs.is_named_after_host):
        return True
    # With no cards to go by, a new name and a second reporter look alike. A job tips the balance.
    return is_same_offer and has_jobs and is_alone
