"""A broker's folder: its layout, its locks and its first formatting."""

import base64
import fcntl
import hashlib
import os
import secrets
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from slotbus.local_kafka.config import MIB, BrokerConfig
from slotbus.local_kafka.errors import LocalKafkaError
from slotbus.runtime.tether import STOP_GRACE_S

_SCRAM_ITERATIONS = 4096
_LOG_ROTATE_BYTES = 16 * MIB


class DataDir:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.records = self.path / "records"
        self.properties = self.path / "server.properties"
        self.log = self.path / "kafka.log"
        if "," in str(self.path):
            raise LocalKafkaError(f"Kafka cannot keep data in {path}: the path has a comma")

    def claim(self) -> BinaryIO:
        """The lock that the broker's parent holds."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._lock("owner.lock", wait_s=0)

    def await_last_broker(self) -> BinaryIO:
        """The lock that Java inherits. A broker whose parent was killed needs a moment to stop."""
        return self._lock("broker.lock", wait_s=STOP_GRACE_S + 5)

    def prepare(self, config: BrokerConfig, java: list[str]) -> None:
        if not self.records.exists():
            self._format(config, java)
        # They hold leases' secrets, and a folder that the user made is usually open to all.
        self.records.chmod(0o700)
        _write_private(self.properties, config.server_properties(self.records))
        if self.log.exists() and self.log.stat().st_size > _LOG_ROTATE_BYTES:
            self.log.replace(self.log.with_suffix(".log.old"))

    def _format(self, config: BrokerConfig, java: list[str]) -> None:
        """Aside and then renamed, so that an interrupted first start leaves nothing half made."""
        staging = self.path / "records.new"
        arguments = self.path / "format.args"
        shutil.rmtree(staging, ignore_errors=True)
        _write_private(self.properties, config.server_properties(staging))
        words = ["kafka.tools.StorageTool", "format", f"--config={self.properties.name}"]
        words += [f"--cluster-id={config.cluster_id}", *_scram_options(config.scram_users)]
        _write_private(arguments, "\n".join(words))  # a command line is visible to every user
        try:
            said = subprocess.run(
                [*java, "-XX:TieredStopAtLevel=1", f"@{arguments.name}"],
                cwd=self.path,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        finally:
            arguments.unlink()
        if said.returncode:
            raise LocalKafkaError(f"Kafka cannot format {self.path}: {cause_in(said.stdout)}")
        staging.rename(self.records)

    def _lock(self, name: str, wait_s: float) -> BinaryIO:
        file = (self.path / name).open("wb")
        give_up_at = time.monotonic() + wait_s
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= give_up_at:
                    file.close()
                    raise LocalKafkaError(
                        f"{self.path} is in use by another Kafka. Stop that one, or choose "
                        "another folder with --data-dir"
                    ) from None
                time.sleep(0.1)
            else:
                return file


def cause_in(output: str) -> str:
    """The line of Java's output that best says why it failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip() and line[0] != "\t"]
    causes = [line for line in lines if "Exception" in line] or lines or ["it printed nothing"]
    return causes[-1][:500]


def _scram_options(users: Mapping[str, str]) -> Iterator[str]:
    """Salted here, since Kafka's syntax cannot carry every password."""
    for name, password in users.items():
        for bits in (256, 512):
            salt = secrets.token_bytes(24)
            salted = hashlib.pbkdf2_hmac(f"sha{bits}", password.encode(), salt, _SCRAM_ITERATIONS)
            yield (
                f"--add-scram=SCRAM-SHA-{bits}=[name={name},iterations={_SCRAM_ITERATIONS},"
                f"salt={base64.b64encode(salt).decode()},"
                f"saltedpassword={base64.b64encode(salted).decode()}]"
            )


def _write_private(path: Path, text: str) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
