"""What other tests take on trust."""

import sys
from pathlib import Path

import pytest

from slotbus.messages import Heartbeat
from tests.support import Pool, inventory, wait_for


def test_a_pool_leaves_no_topic_process_or_file(kafka):
    with Pool(kafka) as pool:
        node = pool.add_node("n1", gpu=2, wait=False)
        node.update(inventory=inventory("n1", gpu=3))
        beats = [Heartbeat.from_wire(record) for record in pool.wire.records("heartbeats")]
        assert [len(beats[n].inventory.devices) for n in (0, -1)] == [2, 3]
        pool.wire.send({"type": "queued", "request_id": "a", "seq": 1}, "matches")
        assert pool.wire.answers("a") == [pool.wire.wait_answer("a", "queued")]
        sleeper = pool.spawn(["sleep", "600"])
    assert not sleeper.is_running
    assert not pool.dir.exists()
    with Pool(kafka, pool.prefix) as again:
        wait_for(lambda: not again.wire.topics(), "the topics to go")


@pytest.mark.slow
@pytest.mark.parametrize(("marker", "status"), [("", 1), ("@pytest.mark.gpu", 0)])
def test_in_ci_only_a_gpu_test_may_skip(pool, marker, status):
    root = Path(__file__).parents[2]
    test = pool.dir / "test_skipping.py"
    test.write_text(f"import pytest\n{marker}\ndef test_it():\n    pytest.skip('no such tool')\n")
    command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "-p", "tests.conftest", test]
    env = {"SLOTBUS_TEST_NO_SKIPS": 1, "PYTEST_ADDOPTS": "-rs -p no:cacheprovider"}
    run = pool.spawn(command, env=env, cwd=root)
    assert run.wait() == status
    assert "no such tool" in run.log()
