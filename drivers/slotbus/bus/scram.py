"""Setting and deleting SCRAM-SHA-512 passwords, with a message that aiokafka lacks."""

import hashlib
import secrets
from collections.abc import Mapping

from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.types import (
    CompactArray,
    CompactBytes,
    CompactString,
    Int8,
    Int16,
    Int32,
    Schema,
    TaggedFields,
)

from slotbus.bus.admin import SLOW_DEADLINE_S, admin_client
from slotbus.bus.aiokafka_internals import send_raw
from slotbus.bus.errors import BusError
from slotbus.bus.settings import BusSettings

MECHANISM = "SCRAM-SHA-512"

_MECHANISM_CODE = 2
_ITERATIONS = 4096
_RESOURCE_NOT_FOUND = 91
_TEXT = CompactString("utf-8")
_TAGS = ("tags", TaggedFields)
_USER = (("name", _TEXT), ("mechanism", Int8))
_SALTED = (("iterations", Int32), ("salt", CompactBytes), ("salted_password", CompactBytes))


class _AlterUserScramCredentialsResponse(Response):  # type: ignore[misc]
    API_KEY = 51
    API_VERSION = 0
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("results", CompactArray(("user", _TEXT), ("code", Int16), ("message", _TEXT), _TAGS)),
        _TAGS,
    )


class _AlterUserScramCredentialsRequest(RequestStruct):  # type: ignore[misc]
    API_KEY = 51
    API_VERSION = 0
    FLEXIBLE_VERSION = True
    RESPONSE_TYPE = _AlterUserScramCredentialsResponse
    SCHEMA = Schema(
        ("deletions", CompactArray(*_USER, _TAGS)),
        ("upsertions", CompactArray(*_USER, *_SALTED, _TAGS)),
        _TAGS,
    )


async def set_passwords(settings: BusSettings, passwords: Mapping[str, str | None]) -> None:
    """None deletes a user. That bars new connections, and leaves open ones as they are."""
    request = _AlterUserScramCredentialsRequest(
        [(user, _MECHANISM_CODE, {}) for user, word in passwords.items() if word is None],
        [(user, _MECHANISM_CODE, *_salted(word), {}) for user, word in passwords.items() if word],
        {},
    )
    async with admin_client(settings, "changing passwords", SLOW_DEADLINE_S) as admin:
        response = await send_raw(admin, request)
    for user, code, why, _ in response.results:
        if code not in (0, _RESOURCE_NOT_FOUND):
            raise BusError(f"Kafka did not change the password of {user}: {why or code}")


def _salted(password: str) -> tuple[int, bytes, bytes]:
    salt = secrets.token_bytes(24)
    return _ITERATIONS, salt, hashlib.pbkdf2_hmac("sha512", password.encode(), salt, _ITERATIONS)
