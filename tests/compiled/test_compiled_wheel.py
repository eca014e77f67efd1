"""The wheel of `make compiled` decides exactly as the interpreter does."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.data import data_path

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
SEEDS = 100


def python(*words, first_on_path=None):
    env = os.environ | ({"PYTHONPATH": str(first_on_path)} if first_on_path else {})
    env.pop("PYTEST_ADDOPTS", None)
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """The wheel, unpacked."""
    folder = tmp_path_factory.mktemp("compiled")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HATCH_BUILD_HOOKS_ENABLE", "1")
        python("-m", "hatchling", "build", "--target", "wheel", "--directory", folder)
    (wheel,) = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    where = "import slotbus.core.applier as module; print(module.__file__)"
    assert python("-c", where, first_on_path=folder / "site").strip().endswith(".so")
    return folder / "site"


def test_the_ordinary_wheel_is_for_any_python(tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")]


def test_simulated_pools_write_the_same_bytes(compiled):
    digests = ("-m", "tests.compiled.digests", SEEDS)
    expected = python(*digests).splitlines()
    assert python(*digests, first_on_path=compiled).splitlines() == expected
    assert len({line.split()[1] for line in expected}) == SEEDS


def test_a_real_trace_is_placed_on_the_same_cards(compiled, tmp_path):
    def placements(name, **how):
        lists = data_path("openb")
        nodes = ("--nodes", lists / "openb_node_list_gpu_node.csv")
        requests = ("--requests", lists / "openb_pod_list_gpuspec33.csv")
        out = ("--placements", tmp_path / name)
        python("-m", "slotbus.cli", "simulate", *nodes, *requests, *out, **how)
        return (tmp_path / name).read_text().splitlines()

    expected = placements("plain.csv")
    assert placements("compiled.csv", first_on_path=compiled) == expected
    assert len(expected) > 8000


def test_the_schedulers_own_tests_pass(compiled):
    """Compiled code checks annotations, so a numpy scalar that passes for an int would raise."""
    python("-m", "pytest", "-q", "tests/placement", "tests/queueing", first_on_path=compiled)


def test_a_compiled_allocator_says_so_and_an_interpreted_one_takes_over(compiled, pool):
    pool.start("table").wait_ready()
    leader = pool.start("allocator", env={"PYTHONPATH": str(compiled)})
    leader.wait_event("leading")
    assert "compiled=true" in leader.log()
    pool.add_node("n1", gpu=1)
    held = pool.wire.request({"gpu": 1}, ttl_s=3600)
    waiting = pool.wire.request({"gpu": 1}, wait_s=3600)
    standby = pool.start("allocator").wait_ready()
    assert "compiled=false" in standby.log()
    leader.kill()
    pool.wire.release(held)
    assert pool.wire.wait_answer(waiting["request_id"], "granted")["token"] > held["token"]
