"""A broker's configuration, as a value. Extend one with `dataclasses.replace`."""

import base64
import ipaddress
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from slotbus.local_kafka.errors import LocalKafkaError
from slotbus.local_kafka.ports import LOOPBACK, free_port

MIB = 1024 * 1024

DEFAULT_PROPERTIES: Mapping[str, object] = {
    "auto.create.topics.enable": "false",
    # A killed broker can register again only once its old session has run out.
    "broker.session.timeout.ms": 3000,
    "broker.heartbeat.interval.ms": 500,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "log.cleaner.dedupe.buffer.size": 16 * MIB,
    "log.index.size.max.bytes": MIB,
    "log.segment.delete.delay.ms": 5000,
}


@dataclass(frozen=True)
class Listener:
    name: str
    port: int
    protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    host: str = LOOPBACK
    advertised_host: str | None = None
    advertised_port: int | None = None

    @property
    def bound(self) -> str:
        return _address(self.host, self.port)

    @property
    def advertised(self) -> str:
        return _address(self.advertised_host or self.host, self.advertised_port or self.port)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def _new_cluster_id() -> str:
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


@dataclass(frozen=True)
class BrokerConfig:
    """One KRaft node that is both broker and controller."""

    data_dir: Path
    listeners: Sequence[Listener]
    """Brokers talk to each other, and `LocalKafka.address` points, to the first."""
    controller: Listener = field(default_factory=lambda: Listener("CONTROLLER", free_port()))
    node_id: int = 1
    voters: Mapping[int, Listener] = field(default_factory=dict)
    """Each node's controller listener; empty for a broker that is alone."""
    properties: Mapping[str, object] = field(default_factory=dict, repr=False)
    """Broker settings that add to or replace ours."""
    cluster_id: str = field(default_factory=_new_cluster_id)
    scram_users: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Passwords by name. Like `cluster_id`, used only when the data folder is new."""
    heap_bytes: int = 1024 * MIB
    short_lived: bool = False
    """Start sooner, at the cost of peak speed: for tests and the demo, not for benchmarks."""

    def __post_init__(self) -> None:
        for listener in self.all_listeners:
            if not listener.is_loopback and not self._authenticates(listener):
                raise LocalKafkaError(
                    f"Kafka will not listen on {listener.bound} without TLS and authentication"
                )

    @property
    def all_listeners(self) -> list[Listener]:
        return [*self.listeners, self.controller]

    def server_properties(self, log_dir: Path) -> str:
        voters = self.voters or {self.node_id: self.controller}
        everyone = self.all_listeners
        settings = {
            **DEFAULT_PROPERTIES,
            "process.roles": "broker,controller",
            "node.id": self.node_id,
            "log.dirs": log_dir,
            "listeners": ",".join(f"{x.name}://{x.bound}" for x in everyone),
            "advertised.listeners": ",".join(f"{x.name}://{x.advertised}" for x in everyone),
            "listener.security.protocol.map": ",".join(f"{x.name}:{x.protocol}" for x in everyone),
            "inter.broker.listener.name": self.listeners[0].name,
            "controller.listener.names": self.controller.name,
            "controller.quorum.voters": ",".join(f"{n}@{x.advertised}" for n, x in voters.items()),
            "offsets.topic.replication.factor": min(3, len(voters)),
            "transaction.state.log.replication.factor": min(3, len(voters)),
            "transaction.state.log.min.isr": min(2, len(voters)),
            **self.properties,
        }
        return "".join(f"{key}={_escape(value)}\n" for key, value in settings.items())

    def _authenticates(self, listener: Listener) -> bool:
        own = f"listener.name.{listener.name.lower()}.ssl.client.auth"
        certificates = self.properties.get(own, self.properties.get("ssl.client.auth"))
        is_mutual = listener.protocol == "SSL" and certificates == "required"
        return is_mutual or listener.protocol == "SASL_SSL"


def single_broker(data_dir: Path, port: int | None = None, **fields: Any) -> BrokerConfig:
    """A broker with one plain listener on loopback, by default on any free port."""
    return BrokerConfig(data_dir, [Listener("PLAINTEXT", port or free_port())], **fields)


def cluster(data_dir: Path, size: int = 3, **fields: Any) -> list[BrokerConfig]:
    """The brokers of one quorum, on free loopback ports."""
    voters = {node_id: Listener("CONTROLLER", free_port()) for node_id in range(1, size + 1)}
    shared: dict[str, Any] = {"voters": voters, "cluster_id": _new_cluster_id()} | fields
    return [
        single_broker(data_dir / f"broker-{n}", node_id=n, controller=controller, **shared)
        for n, controller in voters.items()
    ]


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _escape(value: object) -> str:
    """Java reads a properties file as Latin-1, with UTF-16 escapes."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return "".join(
        c
        if " " <= c <= "~" and c != "\\"
        else "\\u" + c.encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")
        for c in text
    )
