"""The brokers, prefix, TLS and credentials by which a process reaches a pool."""

import os
import re
import ssl
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from slotbus.runtime.errors import ConfigError
from slotbus.runtime.settings import Settings

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?", re.ASCII)


class BusSettings(Settings):
    kafka: str = Field("127.0.0.1:9092", description="Brokers, as HOST:PORT[,HOST:PORT]")
    prefix: str = Field("slotbus", description="The pool")
    tls: bool = False
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_key_password: SecretStr | None = None
    sasl_mechanism: Literal["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN"] = "SCRAM-SHA-512"
    sasl_username: str | None = None
    sasl_password: SecretStr | None = None
    partitions: int = Field(4, ge=1, le=1024, description="Of topics keyed by node, when created")
    replication: int | None = Field(None, ge=1, description="When created; None: up to 3")

    @field_validator("kafka")
    @classmethod
    def _addresses(cls, text: str) -> str:
        addresses = [part.strip() for part in text.split(",") if part.strip()]
        for address in addresses or [text]:
            match = _ADDRESS.fullmatch(address)
            if not match or not 0 < int(match[2] or 9092) < 65536:
                raise ValueError(f"{address!r} is not HOST:PORT")
        return ",".join(addresses)

    @field_validator("prefix")
    @classmethod
    def _topic_safe(cls, prefix: str) -> str:
        prefix = prefix.strip().removesuffix(".")
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", prefix):
            raise ValueError(f"{prefix!r} must be 1 to 200 letters, digits, '.', '_' or '-'")
        return prefix

    @field_validator("tls_ca", "tls_cert", "tls_key")
    @classmethod
    def _from_home(cls, path: Path | None) -> Path | None:
        return path and Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's can raise)

    @model_validator(mode="after")
    def _credentials_are_whole(self) -> Self:
        if (self.sasl_username is None) != (self.sasl_password is None):
            raise ValueError("sasl_username and sasl_password go together")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        return self

    @property
    def identity(self) -> str | None:
        """Who Kafka takes this to be, for messages."""
        if self.sasl_username:
            return f"user {self.sasl_username!r}"
        return f"certificate {self.tls_cert}" if self.tls_cert else None

    def topic(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    def ssl_context(self) -> ssl.SSLContext | None:
        if not (self.tls or self.tls_ca or self.tls_cert):
            return None
        path = self.tls_ca
        try:
            context = ssl.create_default_context(cafile=path)
            if path := self.tls_cert:
                # With no password at all, OpenSSL would wait for one on the terminal.
                password = self.tls_key_password or SecretStr("")
                context.load_cert_chain(path, self.tls_key, password.get_secret_value)
        except ssl.SSLError:
            wanted = "with its key and tls_key_password" if path != self.tls_ca else "in it"
            raise ConfigError(f"cannot load {path} for TLS: no PEM certificate {wanted}") from None
        except OSError as error:
            raise ConfigError(f"cannot load {path} for TLS: {error.strerror}") from None
        return context

    def client_options(self) -> dict[str, Any]:
        """The arguments that every aiokafka client takes."""
        context = self.ssl_context()
        transport = "SSL" if context else "PLAINTEXT"
        options = {
            "bootstrap_servers": self.kafka,
            "client_id": "slotbus",
            "security_protocol": transport,
            "ssl_context": context,
        }
        if self.sasl_password is None:
            return options
        return options | {
            "security_protocol": f"SASL_{transport}",
            "sasl_mechanism": self.sasl_mechanism,
            "sasl_plain_username": self.sasl_username,
            "sasl_plain_password": self.sasl_password.get_secret_value(),
        }
