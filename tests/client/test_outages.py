"""The client while Kafka or the allocator is away."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from slotbus.client import Client
from tests.support import Pool, wait_for
from tests.support.brokers import own_broker


@pytest.mark.slow
def test_a_lease_is_unconfirmed_in_an_outage_and_held_again_under_a_new_allocator():
    with own_broker() as kafka, Pool(kafka.address) as pool, ThreadPoolExecutor(1) as thread:
        pool.start_core()
        pool.add_node("n1", gpu=1)
        states = []
        queued = []
        with Client(pool.kafka, pool.prefix) as client:
            lease = client.acquire(gpu=1, ttl_s=5)
            lease.on_change(lambda changed: states.append(changed.state))
            pool.allocator.kill()
            kafka.kill()
            waiting = thread.submit(client.acquire, gpu=1, on_queued=queued.append)
            wait_for(lambda: states == ["unconfirmed"], "the warning")
            assert not lease.lost
            kafka.start()
            pool.allocator.restart()
            wait_for(lambda: states[-1] != "unconfirmed" and queued, "answers", timeout=100)
            assert lease.state == "held"
            lease.release()
            assert waiting.result(100).token > lease.token
