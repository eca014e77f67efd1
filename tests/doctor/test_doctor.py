import json

from slotbus.local_kafka import free_port
from tests.support import run_slotbus, wait_for
from tests.support.nvml import VERSION_MISMATCH, Card, StandInNvml

# Probing cgroups is the isolation tests' business.
UNCONFINED = {"SLOTBUS_ISOLATION": "environment"}


def findings(result):
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return {(found["check"], found["status"]): found["detail"] for found in report["checks"]}


def test_with_no_kafka_it_names_a_broken_driver_and_the_address_it_tried(tmp_path, monkeypatch):
    nvml = StandInNvml(tmp_path, [Card(minor=0)])
    nvml.fail(VERSION_MISMATCH)
    for name, value in (nvml.env | UNCONFINED).items():
        monkeypatch.setenv(name, str(value))
    address = f"127.0.0.1:{free_port()}"
    found = findings(run_slotbus("doctor", "--json", "--kafka", address, check=False))
    assert "mismatch" in found["devices", "failed"].lower()
    assert "environment" in found["isolation", "warning"]
    assert address in found["kafka", "failed"]


def test_it_names_each_missing_part_of_a_pool_until_all_are_there(pool):
    def doctor():
        return findings(pool.cli("doctor", "--json", check=False, env=UNCONFINED))

    assert "no pool" in doctor()["topics", "failed"]
    pool.create_topics()
    assert {("allocator", "failed"), ("table", "failed")} <= doctor().keys()
    pool.start_core()
    pool.add_node("n1", gpu=1)
    pool.wire.send(b"junk")
    wait_for(lambda: pool.wire.records("dead-letters"), "the dead letter")
    found = doctor()
    assert "failed" not in {status for _, status in found}
    assert found["nodes", "ok"] == "1 alive"
    assert "dead-letters" in found["messages", "warning"]
