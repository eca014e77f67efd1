"""A whole pool from one command."""

import contextlib
from collections.abc import Sequence

from slotbus.bus import BusSettings
from slotbus.launch.parts import POOL_SERVICES, kafka_part, service_parts
from slotbus.launch.signals import until_signalled
from slotbus.launch.supervisor import Supervisor
from slotbus.local_kafka import BrokerConfig, LocalKafka
from slotbus.runtime.logs import configure_logging, get_logger
from slotbus.runtime.service import ServiceSettings

log = get_logger()


def run_up(
    bus: BusSettings,
    health: ServiceSettings,
    local_kafka: BrokerConfig | None,
    reporter_arguments: Sequence[str] | None,
) -> None:
    """Until a signal. Jobs are no children of any part, so they outlive it."""
    configure_logging("up")
    verbs = dict(POOL_SERVICES)
    if reporter_arguments is not None:
        verbs["reporter"] = reporter_arguments
    with until_signalled(), contextlib.ExitStack() as stack:
        stages = []
        if local_kafka:
            broker = LocalKafka(local_kafka)
            stack.callback(broker.stop)
            stages.append([kafka_part(broker)])
            bus = bus.model_copy(update={"kafka": broker.address})
        stages.append(service_parts(verbs, bus, health))
        supervisor = stack.enter_context(Supervisor())
        for stage in stages:
            supervisor.start(stage)
        log.info("pool is up", kafka=bus.kafka, prefix=bus.prefix)
        supervisor.tend_forever()
    log.info("stopped")
