"""Reads ACLs, and sets principals' to exactly those of their roles. aiokafka has no such calls."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from aiokafka import errors as kafka
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol import admin as protocol

from slotbus.bus.admin import SLOW_DEADLINE_S, admin_client
from slotbus.bus.aiokafka_internals import send_raw
from slotbus.bus.errors import raise_for_code
from slotbus.bus.roles import ROLES, Right, rights_of
from slotbus.bus.settings import BusSettings

# The numbers that Kafka's protocol gives these.
_ANY = 1
_LITERAL = 3
_PREFIXED = 4
_ALLOW = 3
_ALL_OPERATIONS = 2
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

# Kafka lets whoever may do one of these also describe the resource.
_ALSO_ALLOWED_BY = {"Describe": (3, 4, 6, 7), "DescribeConfigs": (11,)}


class Acls(NamedTuple):
    """All that a cluster has. One that allows counts for any host, as ours are not known."""

    entries: frozenset[_Acl]

    @property
    def principals(self) -> list[str]:
        return sorted({entry[3] for entry in self.entries})

    def lacking(self, principal: str, rights: set[Right]) -> list[Right]:
        own = [entry for entry in self.entries if entry[3] in (principal, "User:*")]
        return sorted(right for right in rights if not _is_allowed(own, right))


async def existing_acls(settings: BusSettings) -> Acls | None:
    """None if the cluster has no authorizer, or does not show its ACLs to these credentials."""
    async with admin_client(settings, "reading ACLs") as admin:
        try:
            return Acls(frozenset(await _described(admin, _ANY, None, _ANY)))
        except (kafka.SecurityDisabled, kafka.ClusterAuthorizationFailedError):
            return None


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
        allowed = await _described(admin, _LITERAL, "*", _ALLOW)
        return {acl for acl in allowed if acl[3] in roles and acl[:2] in resources}

    async with admin_client(settings, "changing ACLs", SLOW_DEADLINE_S) as admin:
        found = await present()
        if extra := found - wanted:
            response = await send_raw(admin, protocol.DeleteAclsRequest_v1(sorted(extra)))
            for code, why, _ in response.filter_responses:
                raise_for_code(code, why)
        if missing := wanted - found:
            response = await send_raw(admin, protocol.CreateAclsRequest_v1(sorted(missing)))
            for code, why in response.creation_responses:
                raise_for_code(code, why)
        while found != wanted:
            await asyncio.sleep(0.05)
            found = await present()


def _acl(principal: str, right: Right) -> _Acl:
    operation = _OPERATIONS[right.operation]
    return (_KINDS[right.kind], right.name, _LITERAL, principal, "*", operation, _ALLOW)


def _is_allowed(entries: list[_Acl], right: Right) -> bool:
    exact = (_OPERATIONS[right.operation], _ALL_OPERATIONS)
    is_allowed = False
    for kind, name, pattern, _, host, operation, permission in entries:
        covers = right.name.startswith(name) if pattern == _PREFIXED else name in (right.name, "*")
        if kind != _KINDS[right.kind] or not covers:
            continue
        if permission == _ALLOW:
            is_allowed |= operation in (*exact, *_ALSO_ALLOWED_BY.get(right.operation, ()))
        elif operation in exact and host == "*":
            return False
    return is_allowed


async def _described(
    admin: AIOKafkaAdminClient, pattern: int, host: str | None, permission: int
) -> set[_Acl]:
    every = protocol.DescribeAclsRequest_v1(_ANY, None, pattern, None, host, _ANY, permission)
    response = await send_raw(admin, every)
    raise_for_code(response.error_code, response.error_message)
    return {(*resource, *entry) for *resource, entries in response.resources for entry in entries}
