"""Real submitted jobs, which lock their card and their task, and keep a journal."""

import contextlib
import dataclasses
import random
from collections import Counter

from aiokafka.errors import KafkaError

from slotbus.messages.jobs import FINAL_STATES
from tests.chaos.cluster import PATIENCE_S, card_locks
from tests.chaos.journal import Plan, broken_guarantees, read_journal
from tests.chaos.users import Users
from tests.support import new_id, wait_for
from tests.support.jobs import sealed_job

# The kernel drops a lock when its job dies. The arguments are a name, seconds and a status.
_JOB = """
    who="$1 $SLOTBUS_JOB_ID ${SLOTBUS_TASK:-0} $SLOTBUS_ATTEMPT ${RANK:-0}"
    note() { echo "$who $*" >>journal; }
    trap 'note signalled; exit 0' TERM
    note started "$(id -u)"
    exec 9<"${SLOTBUS_STATE_DIR##*/}-$CUDA_VISIBLE_DEVICES" 8>>"task-$1-$SLOTBUS_TASK-$RANK"
    flock -n 9 || note shared card
    flock -n 8 || note shared task
    sleep "$2" & wait
    note exited "$3"
    exit "$3"
"""
_RESEND_S = 5


class SubmittedJobs:
    """`key` is that of the account which submits them."""

    def __init__(self, pool, key):
        self.failures = []
        self.outcomes = Counter()
        self._wire = pool.wire
        self._key = key
        self._folder = card_locks(pool)
        self._plans = {}  # by name
        self._numbers = {}  # by name: what each copy of its submission was told
        self._users = Users()

    def keep_submitting(self, users):
        for _ in range(users):
            self._users.add(self._use_the_pool)

    def stop(self):
        self._users.stopping.set()

    def finish(self):
        if not self._users.stop_and_wait():
            self.failures.append("a submitted job never ended")
        if self.failures:
            return
        numbers = {number for told in self._numbers.values() for number in told}
        statuses = {number: self.wait(number) for number in numbers}
        self.outcomes.update(status.get("state") for status in statuses.values())
        runs = read_journal(self._folder / "journal")
        self.outcomes["commands"] = len(runs)
        self.failures += broken_guarantees(self._plans, self._numbers, statuses, runs)

    def submit(self, name, **fields):
        """Twice, as a client does whose answer was lost."""
        plan = self._plans[name] = Plan(self._key.uid, **fields)
        key = dataclasses.replace(self._key, material=bytes(32)) if plan.is_forged else self._key
        _, spec, sealed = sealed_job(
            key,
            ["sh", "-c", _JOB, "job", name, str(plan.seconds), str(plan.status)],
            self._folder,
            id=name,
            name=name,
            terms={"profile": {"gpu": 1}, "count": plan.ranks},
            indexes=[[0, plan.tasks - 1, 1]] if plan.tasks > 1 else [],
            after_any=[plan.after] if plan.after else [],
        )
        message = {"request_id": name, "spec": spec, "sealed": sealed}
        message |= {"type": "submit", "secret": key.secret_for(name)}
        answers = [self._ask(message) for _ in range(2)]
        assert all(answer["type"] == "job" for answer in answers), answers
        self._numbers[name] = [answer["id"] for answer in answers]
        return answers[0]["id"]

    def wait(self, number):
        """Its last status, or the error if the pool does not know it."""

        def has_ended():
            look = {"type": "inspect", "request_id": new_id("look"), "tasks_from": 0}
            answer = self._ask(look | {"job": number})
            return (answer["type"] == "error" or answer["state"] in FINAL_STATES) and answer

        return wait_for(has_ended, f"job {number} to end", PATIENCE_S, 0.5)

    def _use_the_pool(self):
        try:
            self.submit(new_id("forged"), is_forged=True)
            while not self._users.stopping.is_set():
                shape = random.choice(({}, {"status": 3}, {"tasks": 3}, {"ranks": 2}))
                first = self.submit(new_id("first"), seconds=random.randint(1, 6), **shape)
                self.wait(self.submit(new_id("then"), after=first))
        except Exception as error:
            self.failures.append(f"a submitter failed: {error!r}")

    def _ask(self, message):
        def answered():
            with contextlib.suppress(KafkaError, TimeoutError, AssertionError):  # during a fault
                return self._wire.ask(message, timeout=_RESEND_S)
            return None

        return wait_for(answered, f"an answer to {message['request_id']}", PATIENCE_S, 0.5)
