"""Clients and an operator, who speak the wire protocol and sometimes get it wrong."""

import math

import msgpack

from slotbus.audit.evidence import Observation
from slotbus.messages import pack, topics
from tests.simulation.world import BrokenError, Process, Signal

_RESEND_S = 3.0
_STATES = ("queued", "granted", "rejected", "ended")
_PATIENT_S = 10_000
_PROFILES = ({"gpu": 1, "cpu": 2}, {"gpu": 1}, {"gpu": 2, "cpu": 4}, {"gpu": "0.5"}, {"cpu": 5})


class Users(Process):
    def __init__(self, pool):
        super().__init__(pool.world, "users")
        self._pool, self._log, self._random = pool, pool.log, pool.world.random
        self.observed, self.states, self.busy = [], {}, 0
        self._questions, self._nonce, self.commands_open = {}, 0, 0
        for partition in pool.log.of(topics.MATCHES):
            self.spawn(pool.log.follow(self, partition, 0, self._on_answers))

    def begin(self, task):
        def counted():
            yield from task
            self.busy -= 1

        self.busy += 1
        self.spawn(counted())

    def ask(self, message, topic=topics.REQUESTS):
        """Sends it until it is answered."""
        self._nonce += 1
        answers, arrived = self._questions[self._nonce] = [], Signal(self.world)
        envelope = (topic, 0, None, pack({"v": 1, "nonce": self._nonce} | message))

        def resend():
            while not answers:
                yield from self._log.deliver(self, [envelope])
                yield _RESEND_S

        self.say("sends", message)
        self.spawn(resend())
        yield arrived
        return answers[0]

    def command(self, type, **fields):
        command = {"type": type, "request_id": f"command-{self.world.new_id()}"} | fields
        self.commands_open += 1
        yield from self.ask(command, topics.COMMANDS)
        self.commands_open -= 1

    def client(self, name, delay_s):
        yield delay_s
        request = self._request(name)
        sender = {key: request[key] for key in ("request_id", "reply_partition", "secret")}
        yield from self.ask(request)
        if self.world.chance(0.1):
            yield from self.ask({"type": "release"} | sender)
        while self.states[name]["type"] == "queued":
            yield 0.5
        if (state := self.states[name])["type"] == "granted":
            yield from self._hold(request, sender | {"token": state["token"]}, state["slots"])
        elif request["wait_s"] == _PATIENT_S and _is_turned_away(state):
            raise BrokenError(f"{name} could be served and would wait, but got {state}")
        if self.world.chance(0.2):
            yield from self.ask(request)

    def _request(self, name):
        choice, chance = self._random.choice, self.world.chance
        request = {
            "type": "request",
            "request_id": name,
            "reply_partition": choice((0, 1)),
            "secret": choice((None, f"secret of {name}")),
            "profile": choice(_PROFILES),
            "ttl_s": choice((2, 3, 5)),
            "wait_s": choice((0, 3, _PATIENT_S, _PATIENT_S, _PATIENT_S)),
            "priority": choice((0, 0, 1, 2)),
            "preemptible": chance(0.4),
            "tenant": choice((None, "red", "blue")),
        }
        request |= {"count": 2} if chance(0.25) else {}
        return request | ({"max_runtime_s": 3} if chance(0.1) else {})

    def _hold(self, request, lease, slots):
        name, chance = request["request_id"], self.world.chance
        leave_at = self.world.now + self._random.uniform(0, 6)
        if has_jobs := chance(0.6):
            for place, slot in enumerate(slots):
                if not place or chance(0.8):
                    self.begin(self._start_job(lease, place, slot["node"]))
        if chance(0.2):
            yield from self._blunder(request, lease)
        renews = not has_jobs or chance(0.3)
        while self.world.now < leave_at and self.states[name]["type"] == "granted":
            yield request["ttl_s"] * self._random.uniform(0.3, 0.9)
            sent_at = self.world.now
            if renews and (yield from self.ask({"type": "renew"} | lease))["type"] == "renewed":
                self._pool.truth.note_promise(lease["token"], sent_at, request["ttl_s"])
        if chance(0.4 if has_jobs else 0.7):
            yield from self.ask({"type": "release"} | lease)

    def _blunder(self, request, lease):
        release = {"type": "release"} | lease
        message = self._random.choice(
            [
                release | {"token": lease["token"] - 1},
                release | ({"secret": "a guess"} if lease["secret"] else {"tokn": 1}),
                request | {"priority": 7},
            ]
        )
        if (answer := (yield from self.ask(message)))["type"] != "error":
            raise BrokenError(f"{message} was answered with {answer}")

    def _start_job(self, lease, place, node):
        random, machine = self._random, self._pool.machines[node]
        yield random.choice((0, 0, 0, 3)) * random.random()
        signals = {"SIGTERM": random.choice((0, 1, math.inf)), "SIGKILL": random.choice((0, 0, 4))}
        plan = (random.uniform(0.1, 9), random.choice((0, 0, 1)), signals)
        token, give_up_at = random.choice((lease["token"], None)), random.choice((0.2, 9, 9, 9))
        give_up_at += self.world.now
        while self.world.now < give_up_at:
            if (reporter := machine.reporter).is_alive and not reporter.is_paused:
                ask = reporter.ask(lease["request_id"], token, place, plan)
                while reporter.is_alive and ask in reporter.book.asks:
                    yield 0.3
                    if self.world.now > give_up_at and reporter.is_alive and not reporter.is_paused:
                        reporter.withdraw(ask)
                if ask not in reporter.book.asks:
                    return
            yield 0.5

    def _on_answers(self, records):
        for record in records:
            answer = msgpack.unpackb(record.value)
            name, kind = answer["request_id"], answer["type"]
            self.say("hears", answer)
            if kind in _STATES and answer["seq"] > self.states.get(name, {"seq": 0})["seq"]:
                self.states[name] = answer
                self.observed.append(Observation(f"the client of {name}", answer))
            if question := self._questions.pop(answer.get("nonce"), None):
                question[0].append(answer)
                question[1].notify()


def _is_turned_away(state):
    return state["type"] == "rejected" and state["reason"] != "revoked"
