"""Runs a local Kafka in the foreground. Its data outlasts the process."""

from pathlib import Path

from platformdirs import user_data_path

from slotbus.launch.signals import until_signalled
from slotbus.local_kafka import BrokerConfig, LocalKafka, LocalKafkaError
from slotbus.membership.keyring import Keyring
from slotbus.runtime.logs import configure_logging, get_logger

log = get_logger()


def default_data_dir() -> Path:
    return user_data_path("slotbus") / "kafka"


def run_kafka(config: BrokerConfig) -> None:
    if Keyring(config.data_dir).exists:
        raise LocalKafkaError(
            f"{config.data_dir} holds a pool with credentials, which this would open to every user "
            "of the machine. Start that pool with `slotbus up`, or choose another --data-dir"
        )
    configure_logging("kafka")
    with until_signalled(), LocalKafka(config) as broker:
        log.info("ready", kafka=broker.address, data_dir=str(broker.data_dir.path))
        if broker.process:
            status = broker.process.wait()
            raise LocalKafkaError(f"Kafka ended with status {status}; see {broker.data_dir.log}")
    log.info("stopped")
