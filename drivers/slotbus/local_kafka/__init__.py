"""Real Apache Kafka as a child process, with nothing installed by hand."""

from slotbus.local_kafka.broker import LocalKafka, start_together
from slotbus.local_kafka.config import BrokerConfig, Listener, cluster, single_broker
from slotbus.local_kafka.errors import LocalKafkaError
from slotbus.local_kafka.jars import fetch_jars
from slotbus.local_kafka.java import find_java
from slotbus.local_kafka.ports import free_port

__all__ = [
    "BrokerConfig",
    "Listener",
    "LocalKafka",
    "LocalKafkaError",
    "cluster",
    "fetch_jars",
    "find_java",
    "free_port",
    "single_broker",
    "start_together",
]
