"""The folder in which a hosted pool keeps its keys and roster, and keeping Kafka in step."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from slotbus.bus import BusError, BusSettings
from slotbus.bus.acls import set_roles
from slotbus.bus.scram import set_passwords
from slotbus.local_kafka.ports import LOOPBACK
from slotbus.membership.addresses import Address
from slotbus.membership.invitation import Invitation, fingerprint
from slotbus.membership.private_files import write_private
from slotbus.membership.roster import Credential, Roster
from slotbus.membership.saved_settings import exact_settings
from slotbus.messages.codec import describe
from slotbus.runtime.errors import ConfigError, SlotbusError
from slotbus.runtime.text_files import read_text

_FOLDER = "access"


class Keyring:
    def __init__(self, data_dir: Path) -> None:
        self.data_dir = data_dir.absolute()
        self.folder = self.data_dir / _FOLDER
        self.authority = self.folder / "ca.pem"
        self.authority_key = self.folder / "ca-key.pem"
        self.broker_key = self.folder / "broker.pem"
        self.gateway_token = self.folder / "gateway-token"
        self._roster = self.folder / "roster.json"

    @classmethod
    def named_by(cls, settings: BusSettings) -> Self | None:
        """That of the pool which these settings point to, if this account hosts it."""
        if settings.tls_ca is None or settings.tls_ca.parent.name != _FOLDER:
            return None
        keyring = cls(settings.tls_ca.parent.parent)
        return keyring if keyring.exists else None

    @property
    def exists(self) -> bool:
        return os.access(self._roster, os.F_OK)

    def read(self) -> Roster:
        if not self.exists:
            raise SlotbusError(
                f"{self.data_dir} holds no pool that this account started with `slotbus up "
                "--listen`. Run this where that runs, or name its folder with --data-dir"
            )
        try:
            return Roster.model_validate_json(read_text(self._roster))
        except ValidationError as error:
            raise ConfigError(
                f"{self._roster} is damaged, or from a newer Slotbus ({describe(error)})"
            ) from None

    def write(self, roster: Roster) -> None:
        write_private(self._roster, roster.model_dump_json(indent=2) + "\n")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Around reading the roster, changing it and telling Kafka."""
        try:
            descriptor = os.open(self.folder, os.O_RDONLY)
        except OSError as error:
            self.read()
            raise ConfigError(f"cannot open {self.folder}: {error.strerror}") from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def invitation(self, roster: Roster, credential: Credential) -> Invitation:
        return Invitation(
            credential.role,
            credential.username,
            credential.password or "",
            fingerprint(read_text(self.authority)),
            Address.parse(roster.address, 0),
            roster.prefix,
        )

    def admin_settings(self, roster: Roster) -> BusSettings:
        """Kafka's superuser, whom only a listener on loopback takes."""
        return exact_settings(
            {
                "kafka": f"{LOOPBACK}:{roster.admin_port}",
                "prefix": roster.prefix,
                "tls_ca": str(self.authority),
                "tls_cert": str(self.broker_key),
            }
        )

    def tell_kafka(self, roster: Roster, credentials: Sequence[Credential]) -> None:
        async def tell() -> None:
            # Kafka applies these in order, so once the rights show, the passwords work too.
            await set_passwords(admin, {c.username: c.password for c in credentials})
            roles = {f"User:{c.username}": None if c.withdrawn else c.role for c in credentials}
            await set_roles(admin, roles)

        admin = self.admin_settings(roster)
        asyncio.run(tell())

    def issue(self, name: str, role: str) -> Invitation:
        with self.locked():
            roster = self.read()
            credential = roster.issue(name, role)
            try:
                self.tell_kafka(roster, [credential])
            except BusError as error:
                raise SlotbusError(
                    f"nothing was issued; is `slotbus up` running? {error}"
                ) from None
            self.write(roster)
        return self.invitation(roster, credential)

    def withdraw(self, name: str) -> None:
        """Written first, so that it holds even if Kafka hears of it only at its next start."""
        with self.locked():
            roster = self.read()
            credential = roster.withdraw(name)
            self.write(roster)
            try:
                self.tell_kafka(roster, [credential])
            except BusError as error:
                raise SlotbusError(
                    f"Kafka was not told, so {name} is withdrawn only when `slotbus up` next "
                    f"starts, or when this command succeeds: {error}"
                ) from None
