"""Creates, checks and trims a pool's topics. It never changes an existing topic's settings."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Mapping

from aiokafka import TopicPartition
from aiokafka import errors as kafka
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from slotbus.bus.aiokafka_internals import keep_to_a_live_broker, stop_admin
from slotbus.bus.errors import DEADLINE_S, AccessDeniedError, BusError, kafka_call
from slotbus.bus.offsets import Partition
from slotbus.bus.settings import BusSettings
from slotbus.bus.topic_specs import SPECS, config_problems, creation_config, shape_problems
from slotbus.messages import topics
from slotbus.runtime.errors import ConfigError

SLOW_DEADLINE_S = 30.0
# Exists already, or is for a service with more rights to create.
_LEFT_TO_OTHERS = (kafka.TopicAlreadyExistsError, kafka.TopicAuthorizationFailedError)


async def find_topics(
    settings: BusSettings, needed: Collection[str], wait_s: float
) -> dict[str, int]:
    """Partition counts by topic. Never names a topic to Kafka, which might create it wrongly."""
    async with admin_client(settings, "looking for the pool", DEADLINE_S + wait_s) as admin:
        return await _await_topics(admin, settings, needed, wait_s)


async def ensure_topics(settings: BusSettings, needed: Collection[str]) -> dict[str, int]:
    """Create what is missing, refuse what is set up wrongly, and give the partition counts."""
    async with admin_client(settings, "creating topics", SLOW_DEADLINE_S) as admin:
        existing = await _partition_counts(admin, settings)
        if missing := [name for name in SPECS if name not in existing]:
            await _create(admin, settings, missing, existing.get(topics.HEARTBEATS))
        counts = await _await_topics(admin, settings, needed, wait_s=10)
        if problems := await _problems(admin, settings, counts):
            raise ConfigError(
                "; ".join(problems) + ". Change that with Kafka's tools, or use another --prefix"
            )
    return counts


async def topic_problems(settings: BusSettings) -> list[str]:
    async with admin_client(settings, "checking topics") as admin:
        return await _problems(admin, settings, await _partition_counts(admin, settings))


async def cluster_id(settings: BusSettings) -> str:
    async with admin_client(settings, "describing the cluster") as admin:
        return str((await admin.describe_cluster())["cluster_id"])


async def delete_before(settings: BusSettings, offsets: Mapping[Partition, int]) -> None:
    async with admin_client(settings, "trimming") as admin:
        await admin.delete_records(
            {
                TopicPartition(settings.topic(name), number): RecordsToDelete(offset)
                for (name, number), offset in offsets.items()
            }
        )


@contextlib.asynccontextmanager
async def admin_client(
    settings: BusSettings, doing: str, deadline_s: float = DEADLINE_S
) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(**settings.client_options())
    try:
        async with kafka_call(settings, "connecting"):
            await admin.start()
            await keep_to_a_live_broker(admin)
        async with kafka_call(settings, doing, deadline_s):
            yield admin
    finally:
        await stop_admin(admin)


async def _partition_counts(admin: AIOKafkaAdminClient, settings: BusSettings) -> dict[str, int]:
    names = {settings.topic(name): name for name in SPECS}
    return {
        names[topic["topic"]]: len(topic["partitions"])
        for topic in await admin.describe_topics()
        if topic["topic"] in names and topic["partitions"]
    }


async def _await_topics(
    admin: AIOKafkaAdminClient, settings: BusSettings, needed: Collection[str], wait_s: float
) -> dict[str, int]:
    give_up_at = asyncio.get_running_loop().time() + wait_s
    while True:
        counts = await _partition_counts(admin, settings)
        missing = [settings.topic(name) for name in needed if name not in counts]
        if not missing:
            return counts
        if asyncio.get_running_loop().time() >= give_up_at:
            if counts and settings.identity:
                # Kafka hides a topic from those who have no right to it.
                raise AccessDeniedError(
                    f"Kafka at {settings.kafka} shows {settings.identity} pool "
                    f"{settings.prefix!r}, but not {missing[0]}: this needs credentials of a role "
                    "that may use it"
                )
            raise BusError(
                f"Kafka at {settings.kafka} has no pool {settings.prefix!r}: {missing[0]} does not "
                "exist, or these credentials may not use it. Start the pool with `slotbus up`, or "
                "name another with --prefix or SLOTBUS_PREFIX"
            )
        await asyncio.sleep(0.1)


async def _create(
    admin: AIOKafkaAdminClient, settings: BusSettings, names: list[str], by_node: int | None
) -> None:
    brokers = len((await admin.describe_cluster())["brokers"])
    replication = settings.replication or min(3, brokers)
    new_topics = [
        NewTopic(
            settings.topic(name),
            SPECS[name].partitions or by_node or settings.partitions,
            replication,
            topic_configs=creation_config(name, replication),
        )
        for name in names
    ]
    for topic, code, *message in (await admin.create_topics(new_topics)).topic_errors:
        if code and kafka.for_code(code) not in _LEFT_TO_OTHERS:
            raise BusError(f"cannot create {topic}: {message[0] or kafka.for_code(code).__name__}")


async def _problems(
    admin: AIOKafkaAdminClient, settings: BusSettings, counts: Mapping[str, int]
) -> list[str]:
    problems = [f"{settings.topic(n)} {what}" for n, what in shape_problems(counts).items()]
    names = {settings.topic(name): name for name in counts}
    resources = [ConfigResource(ConfigResourceType.TOPIC, topic) for topic in names]
    for response in await admin.describe_configs(resources):
        for code, _, _, topic, entries in response.resources:
            if not code:  # a role with few rights leaves the check to the allocator
                config = {entry[0]: entry[1] for entry in entries}
                problems += [f"{topic} {what}" for what in config_problems(names[topic], config)]
    return problems
