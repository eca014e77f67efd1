"""Where the tests' Kafka comes from."""

import contextlib
import os
import shutil

from slotbus.local_kafka import LocalKafka, free_port, single_broker
from slotbus.local_kafka.config import DEFAULT_PROPERTIES
from tests.support.pool import short_temp_dir
from tests.support.waiting import wait_for

KAFKA_IMAGE = os.environ.get("KAFKA_IMAGE") or "apache/kafka:4.4.0"


def engine_has(image=None):
    """Whether a container engine answers and, if one is named, has the image without a pull."""
    import docker
    from requests import RequestException

    try:
        with contextlib.closing(docker.from_env(timeout=5)) as engine:
            return bool(engine.images.get(image) if image else engine.ping())
    except (docker.errors.DockerException, RequestException):
        return False


@contextlib.contextmanager
def shared_broker():
    if address := os.environ.get("SLOTBUS_TEST_KAFKA"):
        yield address
    elif engine_has(KAFKA_IMAGE):
        with kafka_container() as address:
            yield address
    else:
        with own_broker(heap_bytes=2 * 1024**3) as broker:
            yield broker.address


@contextlib.contextmanager
def own_broker(**fields):
    """A started `LocalKafka` in a temporary folder, which a test may kill and start again."""
    folder = short_temp_dir()
    broker = LocalKafka(single_broker(folder, short_lived=True, **fields))
    try:
        broker.start()
        yield broker
    finally:
        broker.kill()
        shutil.rmtree(folder)


@contextlib.contextmanager
def kafka_container(network=None):
    """Gives the address from outside. Containers on `network` reach it as kafka:19092."""
    # testcontainers' KafkaContainer works only with Confluent's images.
    from testcontainers.core.container import DockerContainer

    port = free_port()
    inside = "kafka" if network else "localhost"
    properties = {
        **DEFAULT_PROPERTIES,
        "node.id": 1,
        "process.roles": "broker,controller",
        "listeners": "INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://localhost:9093",
        "advertised.listeners": f"INSIDE://{inside}:19092,OUTSIDE://127.0.0.1:{port}",
        "listener.security.protocol.map": "INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "inter.broker.listener.name": "INSIDE",
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.voters": "1@localhost:9093",
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "log.dirs": "/var/lib/kafka/data",
    }
    container = DockerContainer(KAFKA_IMAGE)
    container.ports["9092/tcp"] = ("127.0.0.1", port)  # with_bind_ports binds every address
    for name, value in properties.items():
        container.with_env(f"KAFKA_{name.replace('.', '_').upper()}", str(value))
    if network:
        container.with_network(network).with_network_aliases("kafka")
    with container:
        wait_for(lambda: "Kafka Server started" in container_log(container), "Kafka", 170, 0.5)
        yield f"127.0.0.1:{port}"


def container_log(container):
    return b"".join(container.get_logs()).decode(errors="replace")
