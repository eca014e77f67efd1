"""The image under testcontainers."""

import contextlib

import pytest
from testcontainers.core.container import DockerContainer
from testcontainers.core.network import Network

from tests.support import Pool, wait_for
from tests.support.brokers import container_log, kafka_container

pytestmark = [pytest.mark.containers, pytest.mark.timeout(900)]


def test_grants_go_on_when_the_leading_allocators_container_is_killed(image):
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network())
        pool = stack.enter_context(Pool(stack.enter_context(kafka_container(network))))

        def start(*command):
            container = DockerContainer(image, command=list(command), network=network)
            container.with_envs(SLOTBUS_KAFKA="kafka:19092", SLOTBUS_PREFIX=pool.prefix)
            stack.enter_context(container)
            stack.callback(lambda: print(container_log(container)))
            wait_for(lambda: "event=ready" in container_log(container), command[0], 120, 0.5)
            return container

        start("table")
        start("reporter", "--node", "n1", "--resources", "cpus:4;mem:4096;gpus:2")
        leader = start("allocator")
        pool.wait_grantable("n1")
        standby = start("allocator")
        first = pool.wire.request({"gpu": 1}, "first", ttl_s=3600)
        assert first["type"] == "granted"
        assert "event=leading" in container_log(leader)
        assert "event=leading" not in container_log(standby)

        leader.get_wrapped_container().kill()

        pool.wire.request({"gpu": 1}, "second", ttl_s=3600)
        second = pool.wire.wait_answer("second", "granted")
        assert "event=leading" in container_log(standby)
        assert second["token"] > first["token"]
        assert second["slots"][0]["devices"] != first["slots"][0]["devices"]
        again = pool.wire.request({"gpu": 1}, "first", ttl_s=3600)
        assert (again["token"], again["slots"]) == (first["token"], first["slots"])
        assert pool.wire.request({"gpu": 1})["type"] == "queued"
