"""The error that the local Kafka raises."""

from slotbus.runtime.errors import SlotbusError


class LocalKafkaError(SlotbusError):
    """The local Kafka cannot be fetched or started."""


def extra_missing(what: str) -> LocalKafkaError:
    return LocalKafkaError(
        f"a local Kafka needs {what}. Install Slotbus with its local-kafka extra (in a clone: "
        "pip install '.[local-kafka]'), or name your own brokers with --kafka"
    )
