"""Runs one broker as a child process, which ends when this process does."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import BinaryIO, Self

from slotbus.local_kafka.config import MIB, BrokerConfig
from slotbus.local_kafka.data_dir import DataDir, cause_in
from slotbus.local_kafka.errors import LocalKafkaError
from slotbus.local_kafka.jars import fetch_jars
from slotbus.local_kafka.java import find_java
from slotbus.local_kafka.ports import require_free
from slotbus.runtime.tether import TetheredProcess

START_DEADLINE_S = 180.0

_READY = "Kafka Server started"
_LOGGING = {
    "defaultLogLevel": "warn",
    "log.kafka.server.KafkaRaftServer": "info",
    "showDateTime": "true",
    "dateTimeFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSXXX",
}


class LocalKafka:
    """One broker. It ends with this process, and can start again after `stop` or `kill`."""

    def __init__(self, config: BrokerConfig) -> None:
        self.config = config
        self.data_dir = DataDir(config.data_dir)
        self.process: TetheredProcess | None = None
        self._claim: BinaryIO | None = None
        self._log_start = 0

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def address(self) -> str:
        return self.config.listeners[0].advertised

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def has_started(self) -> bool:
        return _READY in self.log()

    def start(self) -> None:
        """Returns once it serves."""
        start_together([self])

    def launch(self) -> TetheredProcess:
        """Start it without waiting for it to serve."""
        try:
            self._claim = self._claim or self.data_dir.claim()
            with self.data_dir.await_last_broker() as lock:
                for listener in self.config.all_listeners:
                    require_free(listener.host, listener.port)
                java = self._java_command()
                self.data_dir.prepare(self.config, java)
                with self.data_dir.log.open("ab") as log:
                    self._log_start = log.tell()
                    self.process = TetheredProcess(
                        [*java, "kafka.Kafka", str(self.data_dir.properties)],
                        cwd=self.data_dir.path,
                        stdout=log,
                        stderr=subprocess.STDOUT,
                        pass_fds=[lock.fileno()],
                    )
        except OSError as error:
            raise LocalKafkaError(
                f"cannot start Kafka in {self.data_dir.path}: {error.strerror}"
            ) from None
        return self.process

    def wait_ready(self, deadline_s: float = START_DEADLINE_S) -> None:
        give_up_at = time.monotonic() + deadline_s
        while not self.has_started():
            if not self.is_running:
                raise LocalKafkaError(f"Kafka did not start: {self.why_ended()}")
            if time.monotonic() > give_up_at:
                raise LocalKafkaError(
                    f"Kafka did not start in {deadline_s:.0f} s; see {self.data_dir.log}"
                )
            time.sleep(0.05)

    def log(self) -> str:
        """What it has logged since it was last started."""
        with self.data_dir.log.open("rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")

    def why_ended(self) -> str:
        return f"{cause_in(self.log())} (more in {self.data_dir.log})"

    def stop(self) -> None:
        if self.process:
            self.process.stop()
        self.kill()

    def kill(self) -> None:
        if self.process:
            self.process.kill()
        if self._claim:
            self._claim.close()
        self.process = self._claim = None

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self.process is None:
            raise LocalKafkaError("Kafka is not running")
        self.process.send_signal(number)

    def _java_command(self) -> list[str]:
        quick = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        return [
            str(find_java()),
            "-Xms64m",
            f"-Xmx{self.config.heap_bytes // MIB}m",
            "-XX:-UsePerfData",
            "-XX:+ExitOnOutOfMemoryError",
            *(quick if self.config.short_lived else ["-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"]),
            *(f"-Dorg.slf4j.simpleLogger.{key}={value}" for key, value in _LOGGING.items()),
            "-cp",
            os.pathsep.join(map(str, fetch_jars())),
        ]


def start_together(brokers: Sequence[LocalKafka]) -> None:
    """The brokers of a cluster serve only once most of them run."""
    try:
        for broker in brokers:
            broker.launch()
        for broker in brokers:
            broker.wait_ready()
    except BaseException:
        for broker in brokers:
            broker.kill()
        raise
