"""A confined job while each service dies, on a Kafka of the test's own."""

import pytest

from tests.isolation.machine import MINORS, UNMANAGED, machine_in
from tests.support import Pool
from tests.support.brokers import own_broker

pytestmark = pytest.mark.slow


def test_a_job_runs_on_while_reporter_allocator_and_kafka_are_killed():
    with own_broker() as broker, Pool(broker.address) as pool:
        pool.start_core()
        with machine_in(pool, "cgroup2") as machine:
            job = machine.run("--gpu", 2, "--ttl", 5)
            brief = machine.run("--gpu", 2, "--ttl", 5)
            own = sorted([UNMANAGED, *(MINORS[index] for index in job.indexes)])
            pid = job.seen()["pid"]
            brief.seen()

            def check_undisturbed():
                seen = job.seen()
                assert (seen["pid"], seen["minors"], seen["signals"]) == (pid, own, [])

            machine.reporter.kill()
            check_undisturbed()
            machine.reporter.restart().wait_ready()
            pool.allocator.kill()
            check_undisturbed()
            pool.allocator.restart().wait_event("leading")
            broker.kill()
            assert brief.exit(4) == 4
            check_undisturbed()
            broker.start()

            assert "status 4" in brief.ending()["detail"]
            pool.wait_grantable(machine.node, {"gpu": 2})
            assert machine.request({"gpu": 3}, wait_s=0)["type"] == "rejected"
            check_undisturbed()
            assert job.exit(6) == 6
            assert "status 6" in job.ending()["detail"]
