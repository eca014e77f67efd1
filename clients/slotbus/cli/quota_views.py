"""Prints tenants' quotas and use for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from slotbus.cli.output import print_table
from slotbus.resources import SIZE_FIELDS, ResourceProfile, format_size


def print_tenants(tenants: Sequence[Mapping[str, Any]]) -> None:
    if not tenants:
        print("No tenants. Add one with `slotbus quota set NAME --gpu N`.")
        return
    rows = (
        [
            tenant["tenant"],
            _limit(tenant["limit"] or {}),
            ResourceProfile.from_wire(tenant["used"]),
            tenant["queued"],
            f"{tenant['weight']:g}",
            "yes" if tenant["borrow"] else "no",
            "any" if tenant["max_priority"] is None else tenant["max_priority"],
            "yes" if tenant["has_key"] else "no",
        ]
        for tenant in tenants
    )
    print_table(
        ["TENANT", "LIMIT", "HOLDS", "QUEUED", "WEIGHT", "BORROWS", "MAX PRIORITY", "KEY"], rows
    )


def _limit(amounts: Mapping[str, Any]) -> str:
    """Not shown as a profile, which would drop a limit of 0."""
    parts = (f"{n} {format_size(a) if n in SIZE_FIELDS else a}" for n, a in amounts.items())
    return ", ".join(parts) or "none"
