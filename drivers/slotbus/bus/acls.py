"""Sets principals' ACLs to exactly those of their roles. aiokafka has no call for this."""

import asyncio
from collections.abc import Mapping

from aiokafka import errors as kafka
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol import admin as protocol

from slotbus.bus.admin import SLOW_DEADLINE_S, admin_client
from slotbus.bus.aiokafka_internals import send_raw
from slotbus.bus.roles import ROLES, Right, rights_of
from slotbus.bus.settings import BusSettings

# The numbers that Kafka's protocol gives these.
_ANY = 1
_LITERAL = 3
_ALLOW = 3
_KINDS = {"topic": 2, "group": 3}
_OPERATIONS = {
    "Read": 3,
    "Write": 4,
    "Create": 5,
    "Delete": 6,
    "Describe": 8,
    "DescribeConfigs": 10,
}

_Acl = tuple[int, str, int, str, str, int, int]
"""Resource kind, name and pattern; principal and host; operation and permission."""


async def set_roles(settings: BusSettings, roles: Mapping[str, str | None]) -> None:
    """Leave each principal exactly its role's rights in this pool, or none for None.

    Rights on anything else stay. Returns once the broker that it asked enforces the change.
    """
    prefix = settings.prefix
    resources = {
        (_KINDS[right.kind], right.name) for role in ROLES for right in rights_of(role, prefix)
    }
    wanted = {
        _acl(principal, right)
        for principal, role in roles.items()
        for right in (rights_of(role, prefix) if role else ())
    }

    async def present() -> set[_Acl]:
        return {acl for acl in await _allowed(admin) if acl[3] in roles and acl[:2] in resources}

    async with admin_client(settings, "changing ACLs", SLOW_DEADLINE_S) as admin:
        found = await present()
        if extra := found - wanted:
            response = await send_raw(admin, protocol.DeleteAclsRequest_v1(sorted(extra)))
            for code, why, _ in response.filter_responses:
                _check(code, why)
        if missing := wanted - found:
            response = await send_raw(admin, protocol.CreateAclsRequest_v1(sorted(missing)))
            for code, why in response.creation_responses:
                _check(code, why)
        while found != wanted:
            await asyncio.sleep(0.05)
            found = await present()


def _acl(principal: str, right: Right) -> _Acl:
    operation = _OPERATIONS[right.operation]
    return (_KINDS[right.kind], right.name, _LITERAL, principal, "*", operation, _ALLOW)


async def _allowed(admin: AIOKafkaAdminClient) -> set[_Acl]:
    every = protocol.DescribeAclsRequest_v1(_ANY, None, _LITERAL, None, "*", _ANY, _ALLOW)
    response = await send_raw(admin, every)
    _check(response.error_code, response.error_message)
    return {(*resource, *entry) for *resource, entries in response.resources for entry in entries}


def _check(code: int, why: str | None) -> None:
    if code:
        raise kafka.for_code(code)(why)
