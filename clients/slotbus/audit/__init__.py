"""Checks a pool's topics against the guarantees, sharing no accounting with the allocator."""

from slotbus.audit.checker import check
from slotbus.audit.evidence import Entry, Evidence, Slack, Span
from slotbus.audit.report import Report, Violation

__all__ = ["Entry", "Evidence", "Report", "Slack", "Span", "Violation", "check"]
