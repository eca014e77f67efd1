"""The events that go into a slot book, the slots that it keeps, and the actions that come out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from slotbus.messages import Attachment, Attachments
from slotbus.messages.fields import Counter, Name
from slotbus.messages.limits import MAX_TEXT_LENGTH


class SlotKey(NamedTuple):
    token: int
    slot: int


def key_of(attachment: Attachment) -> SlotKey:
    return SlotKey(attachment.token, attachment.slot)


def as_text(text: str) -> str:
    """What a message can carry of a text that may be long, or quote a name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()[:MAX_TEXT_LENGTH]


# unclaimed: the ledger has it attached, but no process is known or asking.
# launching: the caller is being confined. stopping: signalled, and not yet empty.
Phase = Literal["unclaimed", "launching", "running", "stopping", "stuck", "exited", "rebooted"]


@dataclass
class LocalSlot:
    """All but the deadline survives a restart."""

    attachment: Attachment
    phase: Phase
    user: Name | None = None
    uid: Counter | None = None
    exit_status: Counter | None = None
    detail: str = ""
    is_listed: bool = True
    is_killed: bool = False
    deadline: float | None = None
    is_recovered: bool = False
    """Its processes were found with no record, and its attachment is a stand-in until listed."""

    @property
    def is_final(self) -> bool:
        return self.phase in ("exited", "rebooted")


@dataclass(frozen=True)
class Asked:
    """A process wants to start in a lease."""

    ask: str
    request_id: str
    user: str
    uid: int
    token: int | None = None
    slot: int | None = None
    secret_hash: str | None = None


@dataclass(frozen=True)
class Withdrawn:
    ask: str


@dataclass(frozen=True)
class Listed:
    """`survivors` are those of the book's `strangers` that turned out to have processes."""

    attachments: Attachments
    survivors: frozenset[SlotKey] = frozenset()


@dataclass(frozen=True)
class Launched:
    key: SlotKey


@dataclass(frozen=True)
class MainEnded:
    """The slot's first process exited or left, or could not be launched."""

    key: SlotKey
    exit_status: int | None = None
    detail: str = ""


@dataclass(frozen=True)
class Emptied:
    key: SlotKey


@dataclass(frozen=True)
class Restarted:
    """The book was read from disk. `recovered` stand in for running jobs that it lacked."""

    has_rebooted: bool
    recovered: tuple[Attachment, ...] = ()


@dataclass(frozen=True)
class TimePassed:
    pass


Event = Asked | Withdrawn | Listed | Launched | MainEnded | Emptied | Restarted | TimePassed


@dataclass(frozen=True)
class Launch:
    """Store, confine, and only then let the process run. Answer with Launched or MainEnded."""

    ask: str
    key: SlotKey


@dataclass(frozen=True)
class Join:
    """Put another process in a running slot."""

    ask: str
    key: SlotKey


@dataclass(frozen=True)
class RefuseAsk:
    ask: str
    detail: str


@dataclass(frozen=True)
class Signal:
    """Signal all of the slot's processes, and send Emptied when there are none."""

    key: SlotKey
    name: Literal["SIGTERM", "SIGKILL"]


@dataclass(frozen=True)
class Tell:
    key: SlotKey
    text: str
    ended: bool = False
    withdraws: bool = False


@dataclass(frozen=True)
class Settle:
    """The slot is empty or stuck: whoever waits for its end need wait no longer."""

    key: SlotKey


Action = Launch | Join | RefuseAsk | Signal | Tell | Settle
