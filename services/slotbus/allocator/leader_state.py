"""What only the leader does: feeding inputs and time to the core, one bounded turn at a time."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from slotbus.allocator.drafts import Draft, Drafts
from slotbus.allocator.node_updates import NodeUpdates
from slotbus.bus import Record
from slotbus.core import replies
from slotbus.core.applier import Clock
from slotbus.core.budget import RoundRobin, SearchTask
from slotbus.core.faults import Faults
from slotbus.core.pool import Core
from slotbus.ledger import Follower
from slotbus.ledger.mirror import observe
from slotbus.ledger.table_feed import ROWS, TableEvent
from slotbus.messages import (
    ClientMessage,
    Command,
    DeadLetter,
    MessageError,
    dead_letter,
    decode_command,
    decode_request,
    topics,
)
from slotbus.messages.dead_letters import return_address
from slotbus.messages.ledger import Offsets
from slotbus.messages.limits import MAX_RECORD_BYTES, RECORD_HEADROOM_BYTES
from slotbus.messages.requests import Asking

INPUTS = (topics.COMMANDS, topics.REQUESTS)
_MOST_DRAFTS = 3
_INPUTS_AT_ONCE = 64
_BACKLOG = 300
_HANDLING = "handling an input"
_NO_PAYLOADS = (
    "the allocator may not use the pool's `payloads` topic. An operator gives it and the reporters "
    "their roles again with `slotbus credentials grant`, and restarts it"
)


class LeaderState:
    def __init__(
        self,
        follower: Follower,
        clock: Clock,
        partition_counts: Mapping[str, int],
        pool_settings: Mapping[str, Any],
        faults: Faults,
        record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        tip = follower.chain.tip
        self.core = Core(follower.state, clock, faults)
        self.applier = self.core.applier
        self.applier.most_bytes = record_bytes - RECORD_HEADROOM_BYTES
        if topics.PAYLOADS not in partition_counts:
            self.core.submissions.obstacle = _NO_PAYLOADS
        # Inputs between the two were decided, but their answers may never have been sent.
        self.decided = {topic: tip.offsets.get(topic, 0) for topic in INPUTS}
        start = {
            # The first is the higher only just after an input has lost its end.
            topic: min(tip.announced_offsets.get(topic, 0), self.decided[topic])
            for topic in INPUTS
        }
        self._known_ends = dict(self.decided)  # what Kafka is sure to have held
        self.drafts = Drafts(start, partition_counts)
        self.inputs: deque[tuple[str, Record]] = deque()
        self._decoded: deque[Asking | Exception] = deque()  # the first few of them
        self._given_to: Offsets = {}  # the offset after the last input, handled or not
        self.inputs_moved_at = clock.now
        self.dead_letters = 0
        self._reply_partitions = partition_counts[topics.MATCHES]
        self._node_updates = NodeUpdates(self.core, partition_counts)
        self._next_ends: tuple[Offsets, float] | None = None
        self._read_until = -math.inf
        self._may_expire = False
        # Inputs come twice, so that they get every other share of a busy leader's turns.
        self._activities = RoundRobin(
            self.core.budget, self._handle_input, self._settle, self._handle_input, self._expire
        )

        owed = [batch["decisions"] for batch in follower.unannounced]
        follower.unannounced.clear()
        repeating = self.core.announce_again(itertools.chain.from_iterable(owed))
        self._repeating: SearchTask[None] | None = SearchTask(repeating)
        self.core.budget.begin_turn()
        self._repeat_answers()
        # Owed for committed batches, so it goes out with the campaign and waits for no decision.
        self.inheritance = self._take()[0]
        self.core.operations.change_settings(pool_settings)
        self.core.reconcile_later(follower.state.fleet.nodes.values())

    @property
    def handled(self) -> Offsets:
        return self.drafts.open.handled

    @property
    def is_behind(self) -> bool:
        return len(self.inputs) > _BACKLOG

    def on_inputs(self, topic: str, records: Iterable[Record]) -> None:
        waiting = len(self.inputs)
        self.inputs.extend(zip(itertools.repeat(topic), records))
        if len(self.inputs) > waiting:
            self._given_to[topic] = self.inputs[-1][1].offset + 1

    def on_read_to(self, topic: str, position: int) -> None:
        """Every record below `position` has been given, though the last offsets may hold none."""
        if position > self.handled[topic] and not self._has_input_of(topic):
            self.handled[topic] = position

    def on_input_ends(self, ends: Offsets, asked_at: float) -> None:
        """`ends` were fetched no earlier than `asked_at`.

        They lie beyond any open transaction, so a renewal that waits behind one still counts.
        """
        if any(end < self._known_ends[topic] for topic, end in ends.items()):
            self.applier.restart_ttls()  # renewals are landing behind the reader
        self._known_ends = {t: max(self.handled[t], self.decided[t]) for t in INPUTS}
        if self._next_ends is None:
            self._next_ends = (ends, asked_at)

    def has_handled(self, ends: Offsets) -> bool:
        return all(self.handled[topic] >= end for topic, end in ends.items())

    def on_readable_ends(self, ends: Offsets, now: float) -> None:
        """A leader that only waits for a transaction is not stalled: no standby would do better."""
        if self.has_handled(ends):
            self.inputs_moved_at = now

    def on_inputs_lost(self, topic: str, start: int, resume: int) -> None:
        """The topic no longer holds these offsets. Call it with no input waiting."""
        first = max(start, self.decided[topic])
        if first < resume:
            error = f"{resume - first:,} records were deleted before an allocator could read them"
            self._bury(DeadLetter(topic=topic, partition=0, offset=first, error=error, size=0))
        if resume < start:
            self.decided[topic] = resume
        self.handled[topic] = self._given_to[topic] = self._known_ends[topic] = resume
        self._next_ends = None

    def on_table(self, event: TableEvent) -> None:
        if (name := observe(self.core.state, event, self.core.faults)) is not None:
            self.core.guard.run("reading a row", name, self.core.on_report, name)
        if isinstance(event, ROWS):
            self.core.guard.run("reading a row", event.node, self.core.on_load, event)

    def on_unreadable(self, topic: str, record: Record, error: MessageError) -> None:
        self._bury(dead_letter(topic, record.partition, record.offset, record.value, str(error)))

    def work(self, clock: Clock, *, may_expire: bool) -> bool:
        """Take one turn. True if there is more to do right now."""
        self.core.on_time(clock)
        if len(self.drafts) > _MOST_DRAFTS:
            return False
        self.core.budget.begin_turn()
        if self._repeating is not None:
            self._repeat_answers()
            return True
        self._may_expire = may_expire
        if self.inputs:
            self.inputs_moved_at = clock.now
        is_done = self._activities.run()
        self.drafts.collect(self.applier)
        return not is_done

    def has_news(self) -> bool:
        self.drafts.collect(self.applier)
        return self.drafts.has_content() or self._node_updates.has_backlog()

    def take_draft(self, now: float) -> tuple[Draft, bool]:
        """The oldest draft, and whether the state is as it will be once that is committed."""
        draft, is_last = self._take()
        if is_last:
            draft.envelopes += self._node_updates.due(now, is_behind=self.is_behind)
        return draft, is_last

    def _has_input_of(self, topic: str) -> bool:
        return self.handled[topic] < self._given_to.get(topic, 0)

    def _take(self) -> tuple[Draft, bool]:
        self.drafts.collect(self.applier)
        return self.drafts.take()

    def _repeat_answers(self) -> None:
        self.drafts.open.owes_earlier_answers = True
        if self._repeating is not None and self._repeating.advance(self.core.budget):
            self._repeating = None
        self.drafts.collect(self.applier)
        self.drafts.open.owes_earlier_answers = self._repeating is not None

    def _settle(self) -> bool:
        return self._did_work("scheduling", self.core.settle)

    def _expire(self) -> bool:
        if self._next_ends is not None:
            ends, asked_at = self._next_ends
            if self.has_handled(ends):
                self._read_until = asked_at
                self._next_ends = None
                self.inputs_moved_at = self.applier.clock.now
        return self._may_expire and self._did_work(
            "ending what ran out of time", lambda: self.core.expire(self._read_until)
        )

    def _did_work(self, activity: str, run: Callable[[], bool]) -> bool:
        """The core catches the bugs that have a subject. One that has none skips only this run."""
        seq = self.core.state.seq
        try:
            return not run() or self.core.state.seq != seq
        except Exception as error:
            self.core.guard.on_fault(activity, "", error, is_torn=self.applier.is_torn)
            return False

    def _handle_input(self) -> bool:
        if not self.inputs:
            self.core.on_idle()
            return False
        budget = self.core.budget
        handled = {}
        first_ms = self.inputs[0][1].timestamp
        decoded = self._decoded
        if not decoded:
            self._decode_ahead()
        while decoded and budget.spent < budget.limit:
            topic, record = self.inputs[0]
            if not self._handle(topic, record, decoded[0]):
                break
            self.inputs.popleft()
            decoded.popleft()
            handled[topic] = record.offset + 1
        self.drafts.collect(self.applier)
        draft = self.drafts.open
        draft.handled.update(handled)
        draft.first_input_ms = draft.first_input_ms or first_ms
        return True

    def _decode_ahead(self) -> None:
        """Decoding several in a row takes half as long, as the decoder stays in the CPU's cache."""
        budget = self.core.budget
        for topic, record in itertools.islice(self.inputs, _INPUTS_AT_ONCE):
            decode = decode_request if topic == topics.REQUESTS else decode_command
            try:
                self._decoded.append(decode(record.value))
            except Exception as error:
                self._decoded.append(error)
            if budget.charge(20 + len(record.value or b"") // 16):
                return

    def _handle(self, topic: str, record: Record, message: Asking | Exception) -> bool:
        """False if it needs another turn."""
        core = self.core
        is_decided = record.offset < self.decided[topic]
        try:
            if isinstance(message, Exception):
                raise message
            self._admit(message)
            if topic == topics.REQUESTS:
                return core.on_message(cast(ClientMessage, message), decided=is_decided)
            # A decided command's answer is in the ledger.
            return is_decided or core.on_command(cast(Command, message))
        except MessageError as error:
            self._refuse(topic, record, error)
        except Exception as error:
            place = f"{topic} {record.offset}"
            subject = _subject_of(message) if isinstance(message, Asking) else place
            core.guard.on_fault(_HANDLING, subject, error, is_torn=core.abandon_input())
            self._refuse(topic, record, MessageError(replies.FAULTY))
        return True

    def _admit(self, message: Asking) -> None:
        if message.reply_partition >= self._reply_partitions:
            last = self._reply_partitions - 1
            raise MessageError(f"reply_partition: matches has partitions 0 to {last}")
        faults = self.core.faults
        now = self.applier.clock.now
        if faults.has_quarantined and faults.is_quarantined(_HANDLING, _subject_of(message), now):
            raise MessageError(replies.FAULTY)

    def _refuse(self, topic: str, record: Record, error: MessageError) -> None:
        self.core.budget.spent += 300
        self.on_unreadable(topic, record, error)
        if address := return_address(record.value):
            answer = replies.error(address.request_id, "invalid", str(error))
            if address.nonce is not None:
                answer["nonce"] = address.nonce
            self.applier.tell(address.reply_partition, answer)

    def _bury(self, letter: DeadLetter) -> None:
        self.dead_letters += 1
        self.drafts.open.envelopes.append((topics.DEAD_LETTERS, 0, None, letter.encode()))


def _subject_of(message: Asking) -> str:
    """By id and not by offset, since a sender that gets no answer sends its message again."""
    return f"{message.type} {message.request_id}"
