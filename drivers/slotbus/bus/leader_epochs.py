"""Asks how often a partition's leader has changed, with a message that aiokafka lacks."""

from aiokafka.errors import for_code
from aiokafka.protocol.api import Response
from aiokafka.protocol.metadata import MetadataRequest_v5, MetadataResponse_v5
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Schema, String

from slotbus.bus.admin import admin_client
from slotbus.bus.aiokafka_internals import send_raw
from slotbus.bus.offsets import Partition
from slotbus.bus.settings import BusSettings

_VERSION = 7  # the first that has the epoch, from Kafka 2.1
_PARTITIONS = Array(
    *(("code", Int16), ("number", Int32), ("leader", Int32), ("leader_epoch", Int32)),
    *((name, Array(Int32)) for name in ("replicas", "in_sync", "offline")),
)
_TOPICS = Array(
    ("code", Int16),
    ("name", String("utf-8")),
    ("is_internal", Boolean),
    ("partitions", _PARTITIONS),
)
_OLDER = MetadataResponse_v5.SCHEMA


class _MetadataResponse(Response):  # type: ignore[misc]
    API_KEY = MetadataResponse_v5.API_KEY
    API_VERSION = _VERSION
    SCHEMA = Schema(*zip(_OLDER.names, (*_OLDER.fields[:-1], _TOPICS), strict=True))


class _MetadataRequest(MetadataRequest_v5):  # type: ignore[misc]
    API_VERSION = _VERSION
    RESPONSE_TYPE = _MetadataResponse


async def leader_epoch(settings: BusSettings, partition: Partition) -> int:
    """It is 0 for a new topic, and rises whenever the partition's broker stops or starts."""
    topic, wanted = settings.topic(partition[0]), partition[1]
    async with admin_client(settings, f"looking at {topic}") as admin:
        request = _MetadataRequest(topics=[topic], allow_auto_topic_creation=False)
        ((code, _, _, partitions),) = (await send_raw(admin, request)).topics
        if code:
            raise for_code(code)(topic)
        return int(next(epoch for _, number, _, epoch, *_ in partitions if number == wanted))
