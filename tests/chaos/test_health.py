"""A service that makes no progress says so, and says so no longer once it does."""

import httpx
import pytest

from slotbus.local_kafka import free_port
from tests.support import Pool, wait_for
from tests.support.brokers import own_broker


@pytest.mark.slow
def test_each_service_is_unhealthy_while_kafka_is_frozen():
    ports = {verb: free_port() for verb in ("allocator", "table", "reporter")}
    envs = {verb: {"SLOTBUS_HEALTH_PORT": port} for verb, port in ports.items()}

    def all_answer(status, text):
        urls = (f"http://127.0.0.1:{port}/healthz" for port in ports.values())
        replies = (httpx.get(url, trust_env=False, timeout=30) for url in urls)
        return all(reply.status_code == status and text in reply.text for reply in replies)

    with own_broker() as broker, Pool(broker.address) as pool:
        for verb in ("allocator", "table"):
            pool.start(verb, env=envs[verb]).wait_ready()
        options = ("cpus:1;mem:1024", "--isolation", "environment")
        pool.start_reporter("n1", *options, env=envs["reporter"])
        assert all_answer(200, "ok")
        broker.pause()
        try:
            wait_for(lambda: all_answer(503, "no progress"), "all to be unhealthy", interval=1)
        finally:
            broker.resume()
        wait_for(lambda: all_answer(200, "ok"), "all to be healthy again", interval=1)
