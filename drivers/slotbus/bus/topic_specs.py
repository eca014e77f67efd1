"""The settings that each topic is created with, and those that it cannot do without."""

from collections.abc import Mapping
from typing import NamedTuple

from slotbus.messages import topics
from slotbus.messages.limits import MAX_RECORD_BYTES

_HOUR_MS = 3_600_000
_MIB = 1024 * 1024
MATCHES_PARTITIONS = 8

Config = dict[str, str | int]

_COMMON: Config = {
    "message.timestamp.type": "LogAppendTime",
    "max.message.bytes": MAX_RECORD_BYTES,
    # Or one producer's choice of codec could stop every reader that lacks it.
    "compression.type": "uncompressed",
}
_SHORT: Config = {"cleanup.policy": "delete", "retention.ms": _HOUR_MS, "segment.ms": _HOUR_MS // 4}
_DAYS: Config = {
    "cleanup.policy": "delete",
    "retention.ms": 72 * _HOUR_MS,
    "segment.ms": 6 * _HOUR_MS,
}
# Start-up reads these whole, so they are compacted early.
_COMPACT: Config = {"cleanup.policy": "compact", "segment.ms": 60_000, "segment.bytes": 32 * _MIB}
_KEPT: Config = {
    "cleanup.policy": "delete",
    "retention.ms": -1,
    "retention.bytes": -1,
    "segment.bytes": 32 * _MIB,
    "unclean.leader.election.enable": "false",
}
BY_NODE = (topics.HEARTBEATS, topics.ASSIGNMENTS, topics.TABLE_CHANGELOG, topics.SLOT_TABLE)
_DURABLE = (topics.LEDGER, topics.SNAPSHOTS)
# The ledger holds offsets into these, so records that it has seen must not vanish either.
_INPUTS = (topics.REQUESTS, topics.COMMANDS)


class TopicSpec(NamedTuple):
    partitions: int | None  # None: as many as `heartbeats`
    config: Config


SPECS = {
    topics.HEARTBEATS: TopicSpec(None, _SHORT | {"segment.bytes": 128 * _MIB}),
    topics.ASSIGNMENTS: TopicSpec(None, _COMPACT),
    topics.TABLE_CHANGELOG: TopicSpec(None, _COMPACT),
    topics.SLOT_TABLE: TopicSpec(None, _COMPACT),
    topics.ATTACHMENTS: TopicSpec(None, _SHORT),
    topics.REQUESTS: TopicSpec(1, _DAYS),
    topics.COMMANDS: TopicSpec(1, _DAYS),
    topics.MATCHES: TopicSpec(MATCHES_PARTITIONS, _DAYS),
    topics.DEAD_LETTERS: TopicSpec(1, _DAYS),
    topics.SNAPSHOTS: TopicSpec(2, _KEPT),
    topics.LEDGER: TopicSpec(1, _KEPT),
}


def creation_config(name: str, replication: int) -> dict[str, str]:
    config = {**_COMMON, **SPECS[name].config}
    if replication >= 3:
        config["min.insync.replicas"] = 2
    elif name in _DURABLE:
        config["flush.messages"] = 1
    return {key: str(value) for key, value in config.items()}


def shape_problems(partitions: Mapping[str, int]) -> dict[str, str]:
    """What is wrong with the partition counts of those topics that could be seen."""
    wanted = dict.fromkeys((*_INPUTS, topics.LEDGER), 1) | {topics.SNAPSHOTS: 2}
    if topics.HEARTBEATS in partitions:
        wanted |= dict.fromkeys(BY_NODE, partitions[topics.HEARTBEATS])
    return {
        name: f"has {partitions[name]} partitions and needs {count}"
        for name, count in wanted.items()
        if partitions.get(name, count) != count
    }


def config_problems(name: str, config: Mapping[str, str]) -> list[str]:
    """The settings of an existing topic that would break a guarantee."""
    spec = SPECS[name].config
    required = {"cleanup.policy": str(spec["cleanup.policy"])}
    if name in (topics.HEARTBEATS, topics.LEDGER):
        required["message.timestamp.type"] = "LogAppendTime"
    if name in _DURABLE:
        required |= {key: str(_KEPT[key]) for key in _KEPT if key != "segment.bytes"}
    problems = [
        f"has {key}={config[key]} and needs {value}"
        for key, value in required.items()
        if config.get(key, value) != value
    ]
    is_replicated = int(config.get("min.insync.replicas", 1)) >= 2
    if name in _DURABLE and not is_replicated and config.get("flush.messages") != "1":
        problems.append("needs min.insync.replicas=2 or flush.messages=1")
    size = int(config.get("max.message.bytes", MAX_RECORD_BYTES))
    if name not in _INPUTS and size < MAX_RECORD_BYTES:
        problems.append(f"has max.message.bytes={size} and needs {MAX_RECORD_BYTES}")
    return problems
