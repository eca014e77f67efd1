"""Parses and formats the address that a hosted pool listens on."""

import ipaddress
import re
from typing import NamedTuple, Self

from slotbus.runtime.errors import ConfigError

_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST_NAME = re.compile(rf"(?![\d.]+$){_LABEL}(?:\.{_LABEL})*", re.ASCII)
_HOST_AND_PORT = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::(\d{1,5}))?", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int) -> Self:
        """HOST or HOST:PORT, where HOST is a name or an IP address."""
        text = text.strip()
        host = text
        port = default_port
        if match := _HOST_AND_PORT.fullmatch(text):
            host = match[1] or match[2]
            port = int(match[3] or default_port)
        if not _is_host(host) or not 0 < port < 65536:
            raise ConfigError(
                f"{text[:300]!r} is not a host name or IP address, with a port or not"
            )
        return cls(host.lower(), port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _is_host(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return len(host) <= 253 and _HOST_NAME.fullmatch(host) is not None
    return "%" not in host  # a zone means nothing on another machine
