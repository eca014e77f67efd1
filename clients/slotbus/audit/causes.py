"""Guarantees 4, 6 and 7: the message or command behind each ending, and each expiry's renewals."""

from collections import defaultdict

from slotbus.audit.books import Books
from slotbus.audit.evidence import Slack
from slotbus.audit.lives import Expiry, Life, Moment
from slotbus.audit.report import Report
from slotbus.messages import (
    Drain,
    Forget,
    MessageError,
    Release,
    Renew,
    Revoke,
    decode_command,
    decode_request,
    topics,
)
from slotbus.messages.credentials import hash_secret

_ORDERED_BY = {"revoked": "revoke", "drained": "drain", "forgotten": "forget"}


class Causes:
    def __init__(self, books: Books, slack: Slack, report: Report) -> None:
        self._books, self._slack, self._report = books, slack, report
        self._releases: set[tuple[str, int | None]] = set()
        self._renewals: defaultdict[int, list[tuple[int, float]]] = defaultdict(list)
        self._orders: set[tuple[str, str]] = set()
        self._expired = {expiry.life.token for expiry in books.expiries}

    def on_input(self, topic: str, offset: int, at: float, raw: bytes | None) -> None:
        try:
            message = decode_request(raw) if topic == topics.REQUESTS else decode_command(raw)
        except MessageError:
            return
        match message:
            case Release() if self._is_holders(message):
                self._releases.add((message.request_id, message.token))
            case Renew() if message.token in self._expired and self._is_holders(message):
                self._renewals[message.token].append((offset, at))
            case Revoke():
                self._orders.add((message.type, message.target))
            case Drain(grace_s=float()) | Forget():
                self._orders.add((message.type, message.node))

    def check_releases(self, start: int) -> None:
        """`start` is the oldest offset that `requests` still has."""
        for life, reason, moment in self._endings():
            token = life.token if reason == "released" else None
            if reason in ("released", "withdrawn") and (life.id, token) not in self._releases:
                what = f"{life.id} was {reason}, and no release has its token and secret"
                self._lacks(4, what, moment, topics.REQUESTS, start)

    def check_orders(self, start: int) -> None:
        for life, reason, moment in self._endings():
            if verb := _ORDERED_BY.get(reason):
                names = (life.id,) if verb == "revoke" else life.nodes
                if not any((verb, name) in self._orders for name in names):
                    # The order may have come at any time since the request, with a grace period.
                    since = moment._replace(read=life.begun.read if life.begun else {})
                    what = f"{life.id} was {reason}, and no operator asked for it"
                    self._lacks(6, what, since, topics.COMMANDS, start)
        for node, freed, when in self._books.forgettings:
            if when and ("forget", node) not in self._orders:
                self._lacks(5, f"{freed} with no heartbeat or forget", when, topics.COMMANDS, start)

    def check_expiries(self) -> None:
        """Renewals that are missing can only make this more lenient."""
        for expiry in self._books.expiries:
            self._report.checked["expiries"] += 1
            early_s = self._deadline(expiry) - expiry.moment.at
            if early_s > self._slack.clocks_s:
                what = f"batch {expiry.moment.batch}: {expiry.life.id} expired {early_s:.1f} s"
                self._report.violate(7, "early_expiry", f"{what} before its TTL had passed")

    def _deadline(self, expiry: Expiry) -> float:
        deadline, read = expiry.not_before, expiry.moment.read.get(topics.REQUESTS, 0)
        for offset, at in self._renewals.get(expiry.life.token or 0, ()):
            if offset < read or at + self._slack.commit_s + self._slack.clocks_s < deadline:
                deadline = max(deadline, at + expiry.ttl_s)
        return deadline

    def _endings(self) -> list[tuple[Life, str, Moment]]:
        lives = (life for lives in self._books.lives.values() for life in lives)
        return [
            (x, x.ending.reason, x.ending.moment) for x in lives if x.ending and x.ending.moment
        ]

    def _is_holders(self, message: Renew | Release) -> bool:
        secret = hash_secret(message.request_id, message.secret or "")
        return any(
            life.secret in (None, secret) and message.token in (None, life.token)
            for life in self._books.lives.get(message.request_id, ())
        )

    def _lacks(self, guarantee: int, what: str, moment: Moment, topic: str, start: int) -> None:
        if moment.read.get(topic, 0) < start:
            self._report.skip("causes of endings", f"they may have aged out of {topic}")
        else:
            self._report.violate(guarantee, "no_cause", f"batch {moment.batch}: {what}")
