"""The brokers, prefix, TLS and credentials by which a process reaches a pool."""

import importlib.util
import os
import re
import shlex
import ssl
import urllib.parse
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from slotbus.bus.aiokafka_internals import notice_closed_sockets, report_kerberos_errors
from slotbus.runtime.errors import ConfigError
from slotbus.runtime.settings import Settings

if TYPE_CHECKING:
    from slotbus.bus.tokens import TokenProvider

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?", re.ASCII)
_MSK_REGION = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com", re.ASCII)
_EXTENSION = re.compile(r"([A-Za-z]+)=([ -~]+)", re.ASCII)

Mechanism = Literal[
    "SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN", "OAUTHBEARER", "AWS_MSK_IAM", "GSSAPI"
]
# The mechanisms that take no password, and how the names of their settings begin.
_OWN_SETTINGS = {
    "OAUTHBEARER": "sasl_oauth_",
    "AWS_MSK_IAM": "sasl_aws_",
    "GSSAPI": "sasl_kerberos_",
}
# The module that a mechanism needs, and the extra that brings it.
_LIBRARIES = {"AWS_MSK_IAM": ("aws_msk_iam_sasl_signer", "msk"), "GSSAPI": ("gssapi", "gssapi")}


class BusSettings(Settings):
    kafka: str = Field("127.0.0.1:9092", description="The brokers, as HOST:PORT[,HOST:PORT]")
    prefix: str = Field(
        "slotbus", description="The pool's name, with which its topics' names begin"
    )
    tls: bool = Field(False, description="Use TLS, with the system's certificate authorities")
    tls_ca: Path | None = Field(None, description="Use TLS, with the authorities in this PEM file")
    tls_cert: Path | None = Field(
        None, description="A PEM file with the client's certificate, for mutual TLS"
    )
    tls_key: Path | None = Field(
        None, description="A PEM file with its key, if that is not in `tls_cert`"
    )
    tls_key_password: SecretStr | None = Field(None, description="The password of that key")
    sasl_mechanism: Mechanism = Field("SCRAM-SHA-512", description="How to log in to Kafka")
    sasl_username: str | None = Field(None, description="The user, for SCRAM or PLAIN")
    sasl_password: SecretStr | None = Field(None, description="That user's password")
    sasl_oauth_token_url: str | None = Field(
        None, description="Where to get an OAuth token with client credentials"
    )
    sasl_oauth_client_id: str | None = Field(None, description="The client's id there")
    sasl_oauth_client_secret: SecretStr | None = Field(
        None, description="The client's secret there"
    )
    sasl_oauth_scope: str | None = Field(
        None, description="The scope to ask for, if the provider wants one"
    )
    sasl_oauth_audience: str | None = Field(
        None, description="The audience to ask for, if the provider wants one"
    )
    sasl_oauth_ca: Path | None = Field(
        None, description="The token endpoint's authorities, if not the system's"
    )
    sasl_oauth_token_command: str | None = Field(
        None,
        repr=False,
        description="A command that prints a token, in place of client credentials",
    )
    sasl_oauth_extensions: str | None = Field(
        None, description="SASL extensions, as NAME=VALUE[,NAME=VALUE]"
    )
    sasl_aws_region: str | None = Field(
        None, description="MSK's region. By default from the brokers' names or AWS_REGION"
    )
    sasl_aws_role_arn: str | None = Field(None, description="An IAM role to assume for MSK")
    sasl_kerberos_service_name: str | None = Field(
        None, description="The service in the brokers' principal. By default `kafka`"
    )
    sasl_kerberos_domain_name: str | None = Field(
        None, description="The host in that principal. By default each broker's own"
    )
    partitions: int = Field(
        4,
        ge=1,
        le=1024,
        description="Partitions of the topics keyed by node. Used only when they are created",
    )
    replication: int | None = Field(
        None,
        ge=1,
        description="Copies of a topic when it is created. By default one a broker, up to 3",
    )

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

    @field_validator("sasl_mechanism", mode="before")
    @classmethod
    def _in_capitals(cls, mechanism: object) -> object:
        return mechanism.strip().upper() if isinstance(mechanism, str) else mechanism

    @field_validator("sasl_oauth_token_url")
    @classmethod
    def _keeps_the_secret(cls, url: str | None) -> str | None:
        if url is not None:
            from slotbus.bus import tokens

            parts = urllib.parse.urlsplit(url := url.strip())
            is_local = parts.scheme == "http" and tokens.is_loopback(parts.hostname or "")
            is_private = parts.scheme == "https" or is_local
            if not (parts.hostname and is_private) or "@" in parts.netloc:
                raise ValueError(
                    "must be an https:// address, or http:// on loopback, with no user"
                )
        return url

    @field_validator("sasl_oauth_token_command")
    @classmethod
    def _is_a_command(cls, line: str | None) -> str | None:
        if line is not None and not shlex.split(line):
            raise ValueError("names no program")
        return line

    @field_validator("sasl_oauth_extensions")
    @classmethod
    def _are_pairs(cls, text: str | None) -> str | None:
        _extensions(text)
        return text

    @field_validator("tls_ca", "tls_cert", "tls_key", "sasl_oauth_ca")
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

    @model_validator(mode="after")
    def _settings_suit_the_mechanism(self) -> Self:
        mechanism = self.sasl_mechanism
        if self.sasl_username is not None and mechanism in _OWN_SETTINGS:
            raise ValueError(f"{mechanism} takes no sasl_username or sasl_password")
        for owner, start in _OWN_SETTINGS.items():
            given = [name for name, value in self if value and name.startswith(start)]
            if given and owner != mechanism:
                raise ValueError(f"{given[0]} needs sasl_mechanism = {owner}")
        client = (
            self.sasl_oauth_token_url,
            self.sasl_oauth_client_id,
            self.sasl_oauth_client_secret,
        )
        is_one_way = not any(client) if self.sasl_oauth_token_command else all(client)
        if mechanism == "OAUTHBEARER" and not is_one_way:
            raise ValueError(
                "OAUTHBEARER needs either sasl_oauth_token_command, or all of "
                "sasl_oauth_token_url, sasl_oauth_client_id and sasl_oauth_client_secret"
            )
        return self

    @property
    def identity(self) -> str | None:
        """Who Kafka takes this to be, for messages."""
        if self.sasl_oauth_client_id:
            return f"OAuth client {self.sasl_oauth_client_id!r}"
        if self.sasl_mechanism in _OWN_SETTINGS:
            return f"this {self.sasl_mechanism} login"
        if self.sasl_username:
            return f"user {self.sasl_username!r}"
        return f"certificate {self.tls_cert}" if self.tls_cert else None

    def topic(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    def ssl_context(self) -> ssl.SSLContext | None:
        if not (self.tls or self.tls_ca or self.tls_cert or self.sasl_mechanism == "AWS_MSK_IAM"):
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
        notice_closed_sockets()
        context = self.ssl_context()
        transport = "SSL" if context else "PLAINTEXT"
        options = {
            "bootstrap_servers": self.kafka,
            "client_id": "slotbus",
            "security_protocol": transport,
            "ssl_context": context,
        }
        if login := self._login():
            return options | {"security_protocol": f"SASL_{transport}"} | login
        return options

    def token_provider(self) -> "TokenProvider | None":
        if self.sasl_mechanism not in ("OAUTHBEARER", "AWS_MSK_IAM"):
            return None
        from slotbus.bus import tokens  # with an HTTP client, which few processes need

        extensions = _extensions(self.sasl_oauth_extensions)
        if self.sasl_mechanism == "AWS_MSK_IAM":
            self._need_library()
            return tokens.provider_of(tokens.MskSigner(self._region(), self.sasl_aws_role_arn), ())
        if self.sasl_oauth_token_command:
            command = tokens.TokenCommand(self.sasl_oauth_token_command)
            return tokens.provider_of(command, extensions)
        if self.sasl_oauth_client_secret is None:
            return None
        client = tokens.ClientCredentials(
            self.sasl_oauth_token_url or "",
            self.sasl_oauth_client_id or "",
            self.sasl_oauth_client_secret.get_secret_value(),
            self.sasl_oauth_scope,
            self.sasl_oauth_audience,
            self.sasl_oauth_ca,
        )
        return tokens.provider_of(client, extensions)

    def _login(self) -> dict[str, Any]:
        if provider := self.token_provider():
            return {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": provider}
        if self.sasl_mechanism == "GSSAPI":
            self._need_library()
            report_kerberos_errors()
            return {
                "sasl_mechanism": "GSSAPI",
                "sasl_kerberos_service_name": self.sasl_kerberos_service_name or "kafka",
                "sasl_kerberos_domain_name": self.sasl_kerberos_domain_name,
            }
        if self.sasl_password is None:
            return {}
        return {
            "sasl_mechanism": self.sasl_mechanism,
            "sasl_plain_username": self.sasl_username,
            "sasl_plain_password": self.sasl_password.get_secret_value(),
        }

    def _need_library(self) -> None:
        module, extra = _LIBRARIES[self.sasl_mechanism]
        if importlib.util.find_spec(module) is None:
            raise ConfigError(
                f"{self.sasl_mechanism} needs a library: pip install 'slotbus[{extra}]'"
            )

    def _region(self) -> str:
        in_address = _MSK_REGION.search(self.kafka)
        variable = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if region := self.sasl_aws_region or (in_address and in_address[1]) or variable:
            return region
        raise ConfigError("AWS_MSK_IAM needs sasl_aws_region, since the brokers' names show none")


def _extensions(text: str | None) -> tuple[tuple[str, str], ...]:
    matches = [_EXTENSION.fullmatch(pair.strip()) for pair in text.split(",")] if text else []
    if not all(matches):
        raise ValueError("must be NAME=VALUE[,NAME=VALUE], with names of letters only")
    return tuple((match[1], match[2]) for match in matches if match)
