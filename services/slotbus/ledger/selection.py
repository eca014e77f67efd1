"""One owner's part of a pool: the decisions about their requests and jobs, and about no one's.

A state that is built from these has that owner's leases and jobs exactly as the whole state has
them. It knows nothing of what others hold, so it cannot say what is free or why a request waits.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack

from slotbus.ledger.encoding import begins_with, packed_items
from slotbus.messages import pack
from slotbus.messages.jobs import parse_attempt_id
from slotbus.messages.ledger import DECISION_TYPES

EVERYONE = ""
"""The owner of what every owner's part has. No account has an empty name."""

_WITH_TERMS = frozenset(("queue", "grant", "held"))
_WITH_SPEC = frozenset(("submit", "job"))
_ABOUT_EVERYONE = frozenset(
    ("configure", "cordon", "forget", "rename", "generation", "hold", "job_counters")
)
# A snapshot keeps these only so that the allocator knows a message that is sent again.
_MEMORIES = frozenset(("close", "submission"))
PRUNED = ("jobs", "tasks_of", "programs_of")
# The first field of such a decision.
_NAMES_ITS_OWNER = tuple(pack("op") + pack(op) for op in _WITH_TERMS | _WITH_SPEC)
_OF_ONE_OWNER = DECISION_TYPES.keys() - _ABOUT_EVERYONE - {"prune"}
# Finds every other decision, those of a newer format too.
_MAY_CONCERN_ANYONE = re.compile(
    b"%b(?!%b)" % (pack("op"), b"|".join(re.escape(pack(op)) for op in sorted(_OF_ONE_OWNER)))
)
# With more, searching a record for each takes longer than decoding it.
_MOST_WATCHED = 32
_LOOK_AHEAD_BYTES = 8192
_JOB_NUMBERS = 2**63
UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, msgpack.UnpackException)


def owner_in_snapshot(decision: Mapping[str, Any], owner_before: str | None) -> str | None:
    """None if it is in no owner's part."""
    op = decision["op"]
    owner: str | None = None
    if op in _WITH_TERMS:
        owner = decision["terms"].get("owner")
    elif op in _WITH_SPEC:
        owner = msgpack.unpackb(decision["spec"])["account"]
    elif op in _ABOUT_EVERYONE:
        owner = EVERYONE
    elif op not in _MEMORIES and ("id" in decision or "job" in decision):
        owner = owner_before  # it comes right after the lease or job that it is about
    return owner


class Selection:
    """Give it the slices of a snapshot and then the batches, each once and in order."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self._packed_owner = owner.encode(errors="replace")
        self._standing_signs = [self._packed_owner]
        self._requests: set[str] = set()  # that have not ended, since others may reuse an id
        self._attempts: set[str] = set()
        self._tokens: set[int] = set()
        self._jobs: set[int] = set()
        # By job or request that may get more decisions: bytes of which each of those has some.
        self._watched: dict[int | str, list[bytes]] = {}

    def of(self, raw: bytes, parent: str | None = None) -> bytes:
        """A slice, or a batch that may follow `parent`, less the decisions about others.

        A record that is void or cannot be read is left as it is, for its reader to judge.
        """
        try:
            record = self._sift(raw, parent)
        except UNREADABLE:
            return raw
        return raw if record is None else pack(record)

    def _sift(self, raw: bytes, parent: str | None) -> dict[str, Any] | None:
        unpacker = msgpack.Unpacker(read_size=len(raw))
        unpacker.feed(raw)
        record = {}
        for _ in range(unpacker.read_map_header()):
            name = unpacker.unpack()
            if name != "decisions":
                record[name] = unpacker.unpack()
            elif record.get("parent") != parent:
                return None
            else:
                record[name] = list(self._own(raw, unpacker, record.get("type") == "batch"))
        if unpacker.tell() != len(raw):
            raise ValueError("more follows the record")
        return record

    def _own(self, raw: bytes, unpacker: msgpack.Unpacker, is_batch: bool) -> Iterator[Any]:
        for packed in self._candidates(raw, unpacker, is_batch):
            decision = msgpack.unpackb(packed)
            if self._concerns(decision):
                self._watch(decision)
                yield self._own_part(decision)

    def _candidates(
        self, raw: bytes, unpacker: msgpack.Unpacker, is_batch: bool
    ) -> Iterator[bytes]:
        """Most bytes are in decisions that would name the owner, and those need no decoding."""
        find = (
            self._with_signs if is_batch and len(self._watched) <= _MOST_WATCHED else packed_items
        )
        for packed in find(raw, unpacker):
            if self._packed_owner in packed or not begins_with(packed, _NAMES_ITS_OWNER):
                yield packed

    def _with_signs(self, raw: bytes, unpacker: msgpack.Unpacker) -> Iterator[bytes]:
        """Those decisions that may concern the owner. Searching is far quicker than decoding."""
        if self._next_sign(raw, 0, len(raw)) == len(raw):
            unpacker.skip()
            return
        sign_at = 0
        skip, tell = unpacker.skip, unpacker.tell
        count = unpacker.read_array_header()
        end = tell()
        for _ in range(count):
            skip()
            start, end = end, tell()
            if end > sign_at:
                yield raw[start:end]
                sign_at = self._next_sign(raw, end, end + _LOOK_AHEAD_BYTES)

    def _next_sign(self, raw: bytes, start: int, end: int) -> int:
        """Where the first begins that lies whole between these two; or else `end`."""
        if len(self._watched) > _MOST_WATCHED:
            return start
        for sign in itertools.chain(self._standing_signs, *self._watched.values()):
            if (found := raw.find(sign, start, end)) >= 0:
                end = found
        anyones = _MAY_CONCERN_ANYONE.search(raw, start, end)
        return anyones.start() if anyones else end

    def _watch(self, decision: dict[str, Any]) -> None:
        op = decision["op"]
        if op in _WITH_SPEC and not decision.get("state"):
            self._watched[decision["job"]] = [_sign_of_job(decision["job"])]
        elif op in ("finish", "outcome"):
            self._watched.pop(decision["job" if op == "finish" else "id"], None)
        elif request := decision if op in (*_WITH_TERMS, "attempt") else decision.get("attempt"):
            signs = self._watched.setdefault(request["id"], [pack(request["id"])])
            if op in ("grant", "held"):
                signs.append(pack("token") + pack(decision.get("token", decision["seq"])))

    def _concerns(self, decision: dict[str, Any]) -> bool:
        op = decision["op"]
        if op in _WITH_TERMS:
            return self._follows_request(decision)
        if op in _WITH_SPEC and owner_in_snapshot(decision, None) == self.owner:
            self._jobs.add(decision["job"])
        if op not in DECISION_TYPES:
            return True  # so that it is refused as a newer format
        if "job" in decision:
            is_own = decision["job"] in self._jobs
            if is_own and (attempt := decision if op == "attempt" else decision.get("attempt")):
                self._attempts.add(attempt["id"])
            return is_own
        if "id" in decision:
            is_own = decision["id"] in self._requests or decision["id"] in self._attempts
            if op in ("end", "close"):
                self._requests.discard(decision["id"])
            return is_own
        if op == "free":
            return decision["token"] in self._tokens
        return op in _ABOUT_EVERYONE or op == "prune"

    def _follows_request(self, decision: dict[str, Any]) -> bool:
        is_own = self._is_own_request(decision)
        if is_own:
            self._tokens.add(decision.get("token", decision["seq"]))
            if decision["op"] != "held":
                self._requests.add(decision["id"])
        return is_own

    def _is_own_request(self, decision: dict[str, Any]) -> bool:
        return bool(decision["terms"].get("owner") == self.owner)

    def _own_part(self, decision: dict[str, Any]) -> dict[str, Any]:
        if decision["op"] != "prune":
            return decision
        lists = {name: [n for n in decision.get(name, ()) if n in self._jobs] for name in PRUNED}
        return decision | lists | {"submissions": 0}


class SubjectSelection(Selection):
    """The same for one job or request, or one of each, whoever owns them."""

    def __init__(self, job: int | None, request_id: str | None) -> None:
        super().__init__(EVERYONE)
        self._request_id = request_id
        attempt = parse_attempt_id(request_id or "")  # its decisions make sense only with its job's
        self._jobs = {n for n in (job, attempt and attempt[0]) if n and n < _JOB_NUMBERS}
        self._standing_signs = list(map(_sign_of_job, self._jobs))
        if request_id is not None:
            self._standing_signs.append(pack(request_id.encode(errors="replace").decode()))

    def _candidates(
        self, raw: bytes, unpacker: msgpack.Unpacker, is_batch: bool
    ) -> Iterator[bytes]:
        return self._with_signs(raw, unpacker)

    def _concerns(self, decision: dict[str, Any]) -> bool:
        if decision["op"] == "close" and decision["id"] == self._request_id:
            self._requests.add(decision["id"])  # it need not have been queued or granted
        return super()._concerns(decision)

    def _is_own_request(self, decision: dict[str, Any]) -> bool:
        return bool(decision["id"] == self._request_id or decision["id"] in self._attempts)


def _sign_of_job(number: int) -> bytes:
    return pack("job") + pack(number)
