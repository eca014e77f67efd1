"""Builds the components that `up` and `demo` supervise: Kafka, and a process for each service."""

import contextlib
import http.client
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from slotbus.bus import BusSettings
from slotbus.launch.supervisor import Component
from slotbus.local_kafka import LocalKafka, free_port
from slotbus.local_kafka.ports import LOOPBACK
from slotbus.runtime.service import ServiceSettings
from slotbus.runtime.tether import TetheredProcess

Verbs = Mapping[str, Sequence[str]]
"""Service verbs, each with its arguments."""

POOL_SERVICES: Verbs = {"table": (), "allocator": ()}


def kafka_part(broker: LocalKafka) -> Component:
    return Component("kafka", broker.launch, broker.has_started, broker.why_ended)


def service_parts(
    verbs: Verbs,
    bus: BusSettings,
    health: ServiceSettings,
    log_dir: Path | None = None,
    credentials: Callable[[str], Mapping[str, str]] | None = None,
) -> list[Component]:
    """Health ports count up from `health`'s. Logs go to `log_dir`, or else to our own stderr."""
    parts = []
    for position, (verb, arguments) in enumerate(verbs.items()):
        host = LOOPBACK
        port = free_port()
        if health.health_port:
            host = health.health_host
            port = health.health_port + position
        env = os.environ | {
            "SLOTBUS_KAFKA": bus.kafka,
            "SLOTBUS_PREFIX": bus.prefix,
            "SLOTBUS_HEALTH_HOST": host,
            "SLOTBUS_HEALTH_PORT": str(port),
        }
        env.update(credentials(verb) if credentials else {})
        service = _Service([verb, *arguments], env, log_dir and log_dir / f"{verb}.log")
        parts.append(Component(verb, service.launch, service.is_ready, service.why_ended))
    return parts


class _Service:
    def __init__(self, words: list[str], env: dict[str, str], log_path: Path | None) -> None:
        self._words = words
        self._env = env
        self._log_path = log_path

    def launch(self) -> TetheredProcess:
        # -P keeps the working folder's files from shadowing our modules.
        command = [sys.executable, "-P", "-m", "slotbus.cli", *self._words]
        with self._log_path.open("ab") if self._log_path else contextlib.nullcontext() as log:
            return TetheredProcess(command, env=self._env, stdout=log, stderr=log)

    def is_ready(self) -> bool:
        host = self._env["SLOTBUS_HEALTH_HOST"]
        port = int(self._env["SLOTBUS_HEALTH_PORT"])
        try:
            with contextlib.closing(http.client.HTTPConnection(host, port, timeout=1)) as health:
                health.request("GET", "/readyz")
                return health.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False

    def why_ended(self) -> str:
        if self._log_path is None:
            return "its own message is above"
        return self._log_path.read_text(errors="replace").strip().rpartition("\n")[2]
