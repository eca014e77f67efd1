"""A lone broker loses power, and with it whatever it had not flushed. `make vm` cuts real power."""

import os

import pytest

from slotbus.bus.topic_specs import DURABLE
from slotbus.client import Client
from tests.support import Pool, wait_for
from tests.support.brokers import own_broker
from tests.support.jobs import JobSite

pytestmark = pytest.mark.slow

HOLDS = "echo $SLOTBUS_JOB_ID >>started; until [ -e allowed ]; do sleep 0.2; done"


class Disk:
    """The broker's logs as a power cut leaves them: as long as they were at the last write-back."""

    def __init__(self, broker):
        self._broker = broker
        self._sizes = {}

    def write_back(self):
        self._sizes = {log: log.stat().st_size for log in self._unflushed_logs()}

    def cut_power(self):
        self._broker.kill()
        for log in self._unflushed_logs():
            os.truncate(log, self._sizes.get(log, 0))

    def _unflushed_logs(self):
        flushed = ("__cluster_metadata", *DURABLE)
        logs = self._broker.config.data_dir.glob("records/*/*.log")
        return [log for log in logs if not log.parent.name.rpartition("-")[0].endswith(flushed)]


@pytest.mark.parametrize(
    ("services_die", "is_new"),
    [(True, True), (True, False), (False, False)],
    ids=["a new pool's host", "an old pool's host", "a broker apart"],
)
def test_the_pool_comes_back_by_itself_and_does_nothing_twice(
    tmp_path, monkeypatch, services_die, is_new
):
    with own_broker() as broker, Pool(broker.address) as pool, JobSite(pool) as site:
        disk = Disk(broker)
        site.start("n1", resources="cpus:8;mem:8192;gpus:3")
        if not services_die:  # the flag outlasts the loss that it was given for
            pool.allocator.terminate()
            pool.allocator = pool.start("allocator", "--accept-data-loss").wait_event("leading")
        pool.use_from_here(monkeypatch, tmp_path)
        with Client() as client:
            # It has no nonce, so reading it again would cordon the node.
            cordon = {"v": 1, "type": "cordon", "request_id": "old", "node": "n1"}
            pool.wire.send(cordon, "commands")
            pool.wire.wait_answer("old", "done")
            if not is_new:
                pool.wire.request({"gpu": 9}, dry_run=True)
                disk.write_back()
            pool.wire.command("uncordon", node="n1")
            held = pool.wire.request({"gpu": 1}, ttl_s=3600)
            jobs = [client.submit(["sh", "-c", HOLDS], gpu=1) for _ in range(3)]
            started = tmp_path / "started"
            wait_for(lambda: started.exists() and len(started.read_text().split()) == 2, "two jobs")
            # More than its clients can send again before the allocator looks.
            for _ in range(50):
                pool.wire.request({"gpu": 9}, dry_run=True)

            dying = (pool.table, pool.allocator) if services_die else ()
            for service in dying:
                service.kill()
            disk.cut_power()
            broker.start()
            once = {"v": 1, "type": "request", "request_id": "sent-once", "profile": {"cpu": 1}}
            pool.wire.send(once | {"ttl_s": 3600, "wait_s": 3600})
            for service in dying:
                service.restart()
            pool.allocator.wait_event("an input has lost its end")

            (tmp_path / "allowed").touch()
            jobs.append(client.submit(["sh", "-c", HOLDS], gpu=2))
            assert [job.wait(120).state for job in jobs] == ["succeeded"] * 4
            assert sorted(map(int, started.read_text().split())) == [job.id for job in jobs]
            wait_for(lambda: client.nodes()[0].row.leases == 2, "the table to catch up")
            assert not client.nodes()[0].row.cordons
        leases = {lease["request_id"]: lease["token"] for lease in pool.json("leases")}
        assert leases.keys() == {held["request_id"], "sent-once"}
        assert leases[held["request_id"]] == held["token"]
        assert pool.wire.raw_records("dead-letters") == []
        assert pool.table.is_running and pool.allocator.is_running
