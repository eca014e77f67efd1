"""Asks where a partition stood when its broker took it over, with messages that aiokafka lacks.

Kafka calls the time from one such takeover to the next a leader epoch, and counts them from 0.
"""

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import IncompatibleBrokerVersion
from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v5, MetadataResponse_v5
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Int64, Schema, String

from slotbus.bus.admin import admin_client
from slotbus.bus.aiokafka_internals import send_raw
from slotbus.bus.errors import raise_for_code
from slotbus.bus.offsets import Partition
from slotbus.bus.settings import BusSettings

_NAME = ("name", String("utf-8"))
_CODE = ("code", Int16)
_NUMBER = ("number", Int32)
_EPOCH = ("epoch", Int32)
_BROKER_LISTS = [(name, Array(Int32)) for name in ("replicas", "in_sync", "offline")]
_PLACEMENTS = Array(_CODE, _NUMBER, ("leader", Int32), _EPOCH, *_BROKER_LISTS)
_TOPICS = Array(_CODE, _NAME, ("is_internal", Boolean), ("partitions", _PLACEMENTS))
_WITHOUT_EPOCHS = MetadataResponse_v5.SCHEMA
_NOT_A_REPLICA = -1


class _MetadataResponse(Response):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 7
    SCHEMA = Schema(
        *zip(_WITHOUT_EPOCHS.names, (*_WITHOUT_EPOCHS.fields[:-1], _TOPICS), strict=True)
    )


class _MetadataRequest(MetadataRequest_v5):  # type: ignore[misc]
    API_VERSION = 7
    RESPONSE_TYPE = _MetadataResponse


class _OffsetForLeaderEpochResponse(Response):  # type: ignore[misc]
    API_KEY = 23
    API_VERSION = 3
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("topics", Array(_NAME, ("partitions", Array(_CODE, _NUMBER, _EPOCH, ("end", Int64))))),
    )


class _OffsetForLeaderEpochRequest(RequestStruct):  # type: ignore[misc]
    API_KEY = 23
    API_VERSION = 3
    RESPONSE_TYPE = _OffsetForLeaderEpochResponse
    SCHEMA = Schema(
        ("replica", Int32),
        ("topics", Array(_NAME, ("partitions", Array(_NUMBER, ("present_epoch", Int32), _EPOCH)))),
    )


async def start_of_present_epoch(settings: BusSettings, partition: Partition) -> int | None:
    """None if the partition is in its first epoch, or its broker cannot say."""
    topic, number = settings.topic(partition[0]), partition[1]
    async with admin_client(settings, f"looking at {topic}") as admin:
        try:
            broker, epoch = await _leader_of(admin, topic, number)
            if epoch <= 0:
                return None
            asked = [(topic, [(number, epoch, epoch - 1)])]
            request = _OffsetForLeaderEpochRequest(_NOT_A_REPLICA, asked)
            ((_, ((code, _, _, end),)),) = (await send_raw(admin, request, broker)).topics
        except IncompatibleBrokerVersion:
            return None
        raise_for_code(code)
        return int(end) if end >= 0 else None


async def _leader_of(admin: AIOKafkaAdminClient, topic: str, number: int) -> tuple[int, int]:
    """Its broker and its epoch."""
    request = _MetadataRequest(topics=[topic], allow_auto_topic_creation=False)
    ((code, _, _, partitions),) = (await send_raw(admin, request)).topics
    raise_for_code(code)
    code, _, broker, epoch, *_ = next(each for each in partitions if each[1] == number)
    raise_for_code(code)
    return broker, epoch
