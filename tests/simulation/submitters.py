"""Accounts that submit jobs with real seals, and one that tries to run its own as theirs."""

from typing import NamedTuple

from slotbus.messages.credentials import hash_secret
from slotbus.messages.jobs import FINAL_STATES, JobSpec
from slotbus.messages.sealed_parts import Lines, Paths, Program
from tests.simulation.commands import SERVICE, SHORT
from tests.simulation.keys import UIDS, key_of
from tests.simulation.log import EPOCH_S
from tests.simulation.world import BrokenError

HONEST = ("alice", "bob")
_PROFILES = ({"gpu": 1}, {"gpu": 1}, {"gpu": 1, "cpu": 2}, {"gpu": "0.5"}, {"gpu": 2})
_TWO_HOURS_S = 7200
_SHORT_TASKS = 10


class Submission(NamedTuple):
    spec: JobSpec
    raw: bytes
    sealed: list
    secret: str

    def message(self, first=0, end=None):
        parts = {"spec": self.raw, "first_part": first, "sealed": self.sealed[first:end]}
        return {"type": "submit", "request_id": self.spec.id, "secret": self.secret} | parts

    def argv(self, index):
        """What that task is to run."""
        return [*_argv(self.spec), *([b"line %d" % index] if self.spec.line_parts else [])]


class Submitters:
    def __init__(self, pool):
        self._users = pool.users
        self._world = pool.world
        self._random = pool.world.random
        self._truth = pool.truth.jobs
        self._ledger = pool.truth.follower.state.jobs
        self._seen = pool.truth.seen
        self._acknowledged = {}  # by number

    def submit(self, name, delay_s):
        """One job, from its submission to its end."""
        yield delay_s
        chance = self._world.chance
        account = self._random.choice(HONEST)
        answer = {"reason": "stale_key"}
        while answer.get("reason") == "stale_key":
            generation = self._ledger.generations.get(account, 0)
            job = self._sealed(key_of(account, generation), f"{name}.{generation}", self._fields())
            self._truth.note_submission(job)
            answer = yield from self._hand_over(job)
        if answer["type"] != "job" or answer["missing_parts"]:
            raise BrokenError(f"{name} was answered with {answer}")
        number = answer["id"]
        self._acknowledged[number] = job
        if job.spec.keep_running or chance(0.2):
            yield self._random.uniform(0, 8)
            is_one_task = job.spec.is_array and not job.spec.keep_running and chance(0.5)
            task = job.spec.index_at(1) if is_one_task else None
            yield from self._cancel(number, job.secret, task)
        while number in self._ledger.live:
            yield 1.0
        look = {"type": "inspect", "request_id": f"inspect-{number}", "job": number}
        if (answer := (yield from self._users.ask(look))).get("state") not in FINAL_STATES:
            raise BrokenError(f"job {number} has ended, and a look at it got {answer}")

    def attack(self):
        """With another account's own key, and with what the ledger and an old backup show."""
        for _ in range(12):
            if self._acknowledged:
                number, victim = self._random.choice(list(self._acknowledged.items()))
                ways = (self._forge, self._alter, self._replay, self._copy, self._cancel_anothers)
                way = self._random.choice(ways)
                self._seen[f"attack: {way.__name__.strip('_')}"] += 1
                return (yield from way(number, victim))
            yield 0.5
        return None

    def withdraw_key(self):
        """Its thief then submits with it, under its own generation and under the next."""
        account = self._random.choice(HONEST)
        stolen = key_of(account, self._ledger.generations.get(account, 0))
        yield from self._users.command("withdraw_key", account=account)
        late = self._sealed(stolen, self._world.new_id(), {})
        yield from self._expect_error(late.message(), "stale_key")
        ahead = {"generation": self._ledger.generations[account]}
        yield from self._users.ask(self._sealed(stolen, self._world.new_id(), ahead).message())

    def _hand_over(self, job):
        """Now and then in two messages, as a long one is."""
        if job.spec.line_parts and self._world.chance(0.5):
            if (answer := (yield from self._users.ask(job.message(0, 2))))["type"] != "job":
                return answer
            return (yield from self._users.ask(job.message(2)))
        return (yield from self._users.ask(job.message()))

    def _cancel(self, number, secret, task):
        if self._world.chance(0.3):
            yield from self._users.command("cancel_job", job=number, task=task)
            return
        cancel = {"type": "cancel", "request_id": f"cancel-{number}", "job": number, "task": task}
        if (answer := (yield from self._users.ask(cancel | {"secret": secret})))["type"] != "job":
            raise BrokenError(f"the owner's cancel of job {number} was answered with {answer}")

    def _fields(self):
        choice = self._random.choice
        chance = self._world.chance
        terms = {
            "profile": choice(_PROFILES),
            "count": choice((1, 1, 1, 2)),
            "priority": choice((-1, 0, 0, 1)),
            "preemptible": chance(0.5),
            "tenant": choice((None, "red")),
        }
        fields = {"terms": terms, "retries": choice((0, 0, 1)), "requeue": chance(0.8)}
        if chance(0.4):
            fields |= {"indexes": choice(([[0, 2, 1]], [[1, 3, 2]])), "at_once": choice((None, 2))}
            fields["line_parts"] = choice(([], [0], [0, 2]))
            if chance(0.5):  # many short tasks, which follow each other with no offer
                fields |= {"indexes": [[0, _SHORT_TASKS - 1, 1]], "at_once": choice((1, 2, None))}
                terms["count"] = 1
        elif chance(0.2):
            fields["keep_running"] = True
        if self._acknowledged and chance(0.35):
            fields[choice(("after_ok", "after_any"))] = [choice(list(self._acknowledged))]
        if chance(0.15):
            terms["max_runtime_s"] = 3
            fields |= {"signal": "USR1", "signal_before_s": choice((None, 1.0))}
        if chance(0.05):
            terms["wait_s"] = 3
        return fields

    def _sealed(self, key, name, fields, secret=None):
        secret = secret or key.secret_for(name)
        defaults = {
            "id": name,
            "name": name,
            "time": EPOCH_S + self._world.now,
            "account": key.account,
            "uid": key.uid,
            "generation": key.generation,
            "key_id": key.key_id,
            "secret_hash": hash_secret(name, secret).hex(),
            "terms": {"profile": {"gpu": 1}},
        }
        spec = JobSpec(**defaults | fields)
        raw = spec.encode()
        contents = [Paths(folder=b"/work", output=b"log"), Program(argv=_argv(spec))]
        every = [spec.index_at(position) for position in range(spec.task_count)]
        for part in range(len(contents), spec.part_count):
            indexes = [index for index in every if part in spec.parts_for(index)]
            contents.append(Lines(indexes=indexes, arguments=[[b"line %d" % n] for n in indexes]))
        sealed = [key.seal(raw, part, content) for part, content in enumerate(contents)]
        return Submission(spec, raw, sealed, secret)

    # Attacks

    def _forge(self, _, victim):
        account = victim.spec.account
        whose = {"account": account, "uid": UIDS[account], "generation": victim.spec.generation}
        forged = self._sealed(key_of("mallory", 0), self._world.new_id(), whose)
        yield from self._users.ask(forged.message())

    def _alter(self, _, victim):
        """The victim's sealed parts, under a new id and with a secret that the attacker knows."""
        name = self._world.new_id()
        changes = {"id": name, "secret_hash": hash_secret(name, "known").hex()}
        spec = victim.spec.model_copy(update=changes | {"after_ok": [], "after_any": []})
        yield from self._users.ask(
            Submission(spec, spec.encode(), victim.sealed, "known").message()
        )

    def _replay(self, number, victim):
        """The very message is the same job. One that is two hours old is none."""
        if (answer := (yield from self._users.ask(victim.message()))).get("id") != number:
            raise BrokenError(f"job {number} was submitted again, and the answer was {answer}")
        key = key_of(victim.spec.account, victim.spec.generation)
        old = self._sealed(key, self._world.new_id(), {"time": EPOCH_S - float(_TWO_HOURS_S)})
        yield from self._expect_error(old.message(), "clock_skew")

    def _copy(self, _, victim):
        """The ledger shows all of a submission but its secret."""
        yield from self._expect_error(victim.message() | {"secret": "a guess"}, "wrong_secret")

    def _cancel_anothers(self, number, victim):
        secret = key_of("mallory", 0).secret_for(victim.spec.id)
        cancel = {"type": "cancel", "request_id": "mallory", "job": number, "secret": secret}
        yield from self._expect_error(cancel, "wrong_secret")

    def _expect_error(self, message, reason):
        answer = yield from self._users.ask(message)
        if answer.get("reason") != reason:
            raise BrokenError(f"a {message['type']} that was due {reason} got {answer}")


def _argv(spec):
    kinds = {SERVICE: spec.keep_running, SHORT: spec.task_count == _SHORT_TASKS}
    return [spec.id.encode(), *(kind.encode() for kind, holds in kinds.items() if holds)]
