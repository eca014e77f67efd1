"""Kafka, with a deadline on every call. Topics go by their names after the pool's prefix."""

from slotbus.bus.connection import Bus, persistently
from slotbus.bus.errors import AccessDeniedError, BusError, OffsetGoneError
from slotbus.bus.reader import Partition, Reader, Record
from slotbus.bus.settings import BusSettings
from slotbus.bus.writer import Ack, Envelope, Writer, partition_for

__all__ = [
    "AccessDeniedError",
    "Ack",
    "Bus",
    "BusError",
    "BusSettings",
    "Envelope",
    "OffsetGoneError",
    "Partition",
    "Reader",
    "Record",
    "Writer",
    "partition_for",
    "persistently",
]
