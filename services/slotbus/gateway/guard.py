"""Decides whether an HTTP call is allowed, from its method, path and headers alone.

The gateway sets no cookie, so a page of another site cannot act with a user's rights.
"""

import hmac
import ipaddress
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slotbus.runtime.vitals import PROBES

SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?", re.ASCII)
_PAGES = ("/", "/docs", "/openapi.json")


class HttpRefusal(NamedTuple):
    status: int
    reason: str
    detail: str


@dataclass(frozen=True)
class Guard:
    token: str | None
    is_loopback: bool
    allowed_hosts: Collection[str] = ()

    @property
    def reads_need_token(self) -> bool:
        """A name means a proxy, which brings other machines' requests to loopback."""
        return not self.is_loopback or bool(self.allowed_hosts)

    def refusal(self, method: str, path: str, headers: Mapping[str, str]) -> HttpRefusal | None:
        is_read = method in ("GET", "HEAD")
        if is_read and path in PROBES:
            return None
        if not self._knows(host_name(headers.get("host", ""))):
            detail = "the gateway does not go by this name; add it with --allow-host"
            return HttpRefusal(403, "unknown_host", detail)
        if is_read and (path in _PAGES or path.startswith("/static/")):
            return None
        if self._is_cross_site(headers):
            return HttpRefusal(403, "cross_site", "another site's page may not use this gateway")
        if is_read and not self.reads_need_token:
            return None
        if self.token is None:
            detail = "this gateway only reads; start it with SLOTBUS_TOKEN or --token-file"
            return HttpRefusal(403, "read_only", detail)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), self.token.encode())
        if scheme.lower() == "bearer" and is_right:
            return None
        detail = "send the gateway's token as `Authorization: Bearer TOKEN`"
        return HttpRefusal(401, "unauthorized", detail)

    def _knows(self, name: str) -> bool:
        """DNS rebinding needs a name that the attacker owns, and gains nothing without a token."""
        if not self.is_loopback and not self.allowed_hosts:
            return True
        return name == "localhost" or name in self.allowed_hosts or _is_address(name)

    def _is_cross_site(self, headers: Mapping[str, str]) -> bool:
        if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            return True
        if (origin := headers.get("origin")) is None:
            return False
        authority = origin.partition("://")[2].lower()
        is_own = authority == headers.get("host", "").lower()
        return not (authority and (is_own or host_name(authority) in self.allowed_hosts))


def host_name(authority: str) -> str:
    """Without its port. Empty if it is not HOST[:PORT]."""
    match = _AUTHORITY.fullmatch(authority.strip().lower())
    return (match[1] or match[2]).removesuffix(".") if match else ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
