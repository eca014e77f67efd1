"""What only the leader does: feeding inputs and time to the core."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from slotbus.allocator.drafts import Draft, Drafts
from slotbus.allocator.node_updates import NodeUpdates
from slotbus.bus import Record
from slotbus.core import replies
from slotbus.core.applier import Clock
from slotbus.core.pool import Core
from slotbus.ledger import Follower
from slotbus.ledger.mirror import observe
from slotbus.ledger.table_feed import ROWS, TableEvent
from slotbus.messages import (
    DeadLetter,
    MessageError,
    Request,
    dead_letter,
    decode_command,
    decode_request,
    topics,
)
from slotbus.messages.dead_letters import return_address
from slotbus.messages.ledger import Offsets
from slotbus.messages.requests import Asking

Addressed = TypeVar("Addressed", bound=Asking)

INPUTS = (topics.COMMANDS, topics.REQUESTS)
_INPUTS_PER_TURN = 250
_MOST_DRAFTS = 3
_NEVER = float("-inf")
_FAULTY = "the allocator failed on this message, which is a bug; its log has the cause"


class InputFaultError(Exception):
    """The core raised on the input at this topic and offset, and may be half changed: drop it."""


class Leader:
    def __init__(
        self,
        follower: Follower,
        clock: Clock,
        partition_counts: Mapping[str, int],
        pool_settings: Mapping[str, Any],
        faulty_inputs: Collection[tuple[str, int]] = (),
    ) -> None:
        tip = follower.chain.tip
        self.core = Core(follower.state, clock)
        self.applier = self.core.applier
        # Inputs between the two were decided, but their answers may never have been sent.
        self.decided = {topic: tip.offsets.get(topic, 0) for topic in INPUTS}
        start = {topic: tip.announced_offsets.get(topic, 0) for topic in INPUTS}
        self.drafts = Drafts(start, partition_counts)
        self.inputs: deque[tuple[str, Record]] = deque()
        self.inputs_moved_at = clock.now
        self.dead_letters = 0
        self._reply_partitions = partition_counts[topics.MATCHES]
        self._node_updates = NodeUpdates(self.core, partition_counts)
        self._next_ends: tuple[Offsets, float] | None = None
        self._read_until = _NEVER
        self._faulty_inputs = faulty_inputs

        self.core.announce_again(d for batch in follower.unannounced for d in batch["decisions"])
        follower.unannounced.clear()
        self.drafts.collect(self.applier)
        # Owed for batches that stand, so it goes out with the bid and waits for no decision.
        self.inheritance, _ = self.drafts.take()
        self.core.operations.change_settings(pool_settings)
        self._unreconciled = deque(follower.state.fleet.nodes)

    @property
    def handled(self) -> Offsets:
        return self.drafts.open.handled

    def on_inputs(self, topic: str, records: Iterable[Record]) -> None:
        self.inputs.extend((topic, record) for record in records)

    def on_read_to(self, topic: str, position: int) -> None:
        """Every record below `position` has been given, though the last offsets may hold none."""
        if position > self.handled[topic] and all(other != topic for other, _ in self.inputs):
            self.handled[topic] = position

    def on_input_ends(self, ends: Offsets, asked_at: float) -> None:
        """`ends` were fetched no earlier than `asked_at`."""
        if self._next_ends is None:
            self._next_ends = (ends, asked_at)

    def on_inputs_lost(self, topic: str, start: int, resume: int) -> None:
        """The topic no longer holds these offsets. Call it with no input waiting."""
        first = max(start, self.decided[topic])
        if first < resume:
            error = f"{resume - first:,} records were deleted before an allocator could read them"
            self._bury(DeadLetter(topic=topic, partition=0, offset=first, error=error, size=0))
        if resume < start:
            self.decided[topic] = resume
        self.handled[topic], self._next_ends = resume, None

    def on_table(self, event: TableEvent) -> None:
        if isinstance(event, ROWS):
            self.core.on_row(event)
            return
        observe(self.core.state, event)
        if isinstance(event, str):
            self.core.reconciler.forget(event)

    def on_unreadable(self, topic: str, record: Record, error: MessageError) -> None:
        self._bury(dead_letter(topic, record.partition, record.offset, record.value, str(error)))

    def work(self, clock: Clock, *, may_expire: bool) -> bool:
        """Decide for a few milliseconds. True if there is more to do right now."""
        self.core.on_time(clock)
        if len(self.drafts) > _MOST_DRAFTS:
            return False
        is_done = self._reconcile_inherited() and self._handle_inputs(clock.now)
        self._note_inputs_read(clock.now)
        is_done &= self.core.settle()
        if may_expire:
            is_done &= self.core.expire(self._read_until) and self.core.settle()
        self.drafts.collect(self.applier)
        return not is_done

    def has_news(self) -> bool:
        self.drafts.collect(self.applier)
        return self.drafts.has_content() or self._node_updates.has_backlog()

    def take_draft(self, now: float) -> tuple[Draft, bool]:
        self.drafts.collect(self.applier)
        draft, is_last = self.drafts.take()
        if is_last:
            draft.envelopes += self._node_updates.due(now)
        return draft, is_last

    def _reconcile_inherited(self) -> bool:
        nodes = self.core.state.fleet.nodes
        for _ in range(min(len(self._unreconciled), 2000)):
            node = nodes.get(self._unreconciled.popleft())
            if node is not None and node.machine is not None:
                self.core.reconciler.reconcile(node)
        return not self._unreconciled

    def _handle_inputs(self, now: float) -> bool:
        inputs, drafts = self.inputs, self.drafts
        if inputs:
            self.inputs_moved_at = now
        for _ in range(min(len(inputs), _INPUTS_PER_TURN)):
            topic, record = inputs[0]
            if not self._handle(topic, record):
                return False
            inputs.popleft()
            drafts.collect(self.applier)
            draft = drafts.open
            draft.handled[topic] = record.offset + 1
            draft.first_input_ms = draft.first_input_ms or record.timestamp
        return not inputs

    def _handle(self, topic: str, record: Record) -> bool:
        """False if those that wait must be served first."""
        is_decided = record.offset < self.decided[topic]
        try:
            if self._faulty_inputs and (topic, record.offset) in self._faulty_inputs:
                raise MessageError(_FAULTY)
            if topic == topics.COMMANDS:
                command = self._addressable(decode_command(record.value))
            else:
                message = self._addressable(decode_request(record.value))
        except MessageError as error:
            self._refuse(topic, record, error)
            return True
        if topic == topics.REQUESTS and isinstance(message, Request) and not self.core.settle():
            return False
        try:
            if topic == topics.REQUESTS:
                self.core.on_message(message, decided=is_decided)
            elif not is_decided:  # else its answer is in the ledger
                self.core.on_command(command)
        except Exception as error:
            raise InputFaultError(topic, record.offset) from error
        return True

    def _addressable(self, message: Addressed) -> Addressed:
        if message.reply_partition >= self._reply_partitions:
            last = self._reply_partitions - 1
            raise MessageError(f"reply_partition: matches has partitions 0 to {last}")
        return message

    def _refuse(self, topic: str, record: Record, error: MessageError) -> None:
        self.on_unreadable(topic, record, error)
        if address := return_address(record.value):
            answer = replies.error(address.request_id, "invalid", str(error))
            if address.nonce is not None:
                answer["nonce"] = address.nonce
            self.applier.tell(address.reply_partition, answer)

    def _bury(self, letter: DeadLetter) -> None:
        self.dead_letters += 1
        self.drafts.open.envelopes.append((topics.DEAD_LETTERS, 0, None, letter.encode()))

    def _note_inputs_read(self, now: float) -> None:
        if self._next_ends is not None:
            ends, asked_at = self._next_ends
            if all(self.handled[topic] >= end for topic, end in ends.items()):
                self._read_until, self._next_ends, self.inputs_moved_at = asked_at, None, now
