"""What keeps the verbs that people wait for quick: the modules and the records that they read."""

import asyncio
import importlib
import os
import py_compile
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import typer

from slotbus.bus import DirectBus
from slotbus.cli.app import build_app
from slotbus.cli.startup import QUICK_VERBS, quick_verb
from slotbus.ledger import store
from slotbus.messages import unpack
from tests.queueing.virtual_jobs import submission
from tests.support import SLOTBUS, wait_for

HEAVY = (
    *("numpy", "structlog", "prometheus_client", "cryptography", "cloudpickle", "psutil"),
    *("importlib.metadata", "urllib.request", "rich.console", "slotbus.cli.verbs.up"),
)
# Writes the names of the modules that the verb loaded to the file in its first argument.
WATCHED = """
import atexit, sys
report = open(sys.argv.pop(1), "w")
atexit.register(lambda: print(*sys.modules, file=report, flush=True))
from slotbus.cli.main import main
main()
"""


@pytest.fixture(scope="module")
def busy(module_pool):
    """Its newest snapshot is large enough to have slices by owner, and more has happened since."""
    pool = module_pool
    pool.env["SLOTBUS_SNAPSHOT_EVERY"] = "300k"
    pool.start_core()
    pool.add_node("n1", gpu=4, cpu=64)
    pool.add_node("n2", gpu=4, cpu=64)
    pool.wire.ask(submission("ends", time.time(), {"wait_s": 0}))  # no node starts jobs
    early = [pool.wire.request({"gpu": 1}, owner="ann", ttl_s=3600, node="n1") for _ in range(2)]
    request = {"v": 1, "type": "request", "profile": {"cpu": "0.01"}, "ttl_s": 3600}
    pool.wire.send_many(
        [
            request | {"request_id": f"{n}-{'x' * 100}", "owner": f"{n % 50:02}{'o' * 200}"}
            for n in range(1500)
        ]
    )
    wait_for(lambda: "by_owner" in newest_manifest(pool), "a snapshot with slices by owner")
    pool.wire.release(early[0])
    pool.kept = [early[1], pool.wire.request({"gpu": 1}, owner="ann", ttl_s=3600, node="n2")]
    return pool


def newest_manifest(pool):
    manifests = [each for each in pool.wire.raw_records("snapshots") if each.partition == 1]
    return unpack(manifests[-1].value) if manifests else {}


def loaded_by(pool, folder, *words):
    command = [sys.executable, "-c", WATCHED, folder / "report", *words]
    subprocess.run(command, env=pool.env, check=True, capture_output=True, timeout=120)
    return (folder / "report").read_text().split()


@pytest.mark.parametrize("verb", ["nodes", "queue", "leases", "jobs", "top --once"])
def test_a_verb_that_looks_loads_nothing_heavy(busy, tmp_path, verb):
    modules = loaded_by(busy, tmp_path, *verb.split())
    clients = ("slotbus.client.async_client", "aiokafka.producer.producer")
    assert [name for name in (*HEAVY, *clients) if name in modules] == []


def test_a_verb_that_looks_loads_the_ordinary_clients_when_it_must(busy):
    """The first broker is not there, which the direct bus does not cope with."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        brokers = f"127.0.0.1:{closed.getsockname()[1]},{busy.kafka}"
        script = "import random; random.shuffle = lambda hosts: None\n" + WATCHED
        command = [sys.executable, "-c", script, busy.dir / "report", "nodes", "--kafka", brokers]
        assert b"n1" in subprocess.check_output(command, env=busy.env, timeout=120)
    assert "aiokafka.consumer.consumer" in (busy.dir / "report").read_text().split()


# Python treats output by its size: it keeps a little, loses some unseen, and writes a lot at once.
def test_a_verb_fails_if_its_output_cannot_be_written(pool):
    def top_into(output):
        streams = {"stdout": output, "stderr": subprocess.PIPE, "text": True}
        done = subprocess.run([*SLOTBUS, "top", "--once"], env=pool.env, timeout=120, **streams)
        return done.returncode, done.stderr

    pool.start_core()
    reader, writer = os.pipe()
    os.close(reader)
    no_room = "slotbus: cannot write: No space left on device\n"
    with os.fdopen(writer, "w") as closed_pipe, Path("/dev/full").open("w") as full_disk:
        for cards, least_bytes in ((1, 1), (100, 4096), (101, 8192)):
            pool.add_node(f"n{cards}", gpu=cards)
            assert 0 < len(pool.cli("top", "--once").stdout) - least_bytes < 4096
            assert (top_into(closed_pipe), top_into(full_disk)) == ((1, ""), (1, no_room))


def test_a_verb_whose_output_was_closed_runs_all_the_same(busy):
    command = ["sh", "-c", 'exec "$@" >&-', "sh", *SLOTBUS, "nodes"]
    done = subprocess.run(command, env=busy.env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_plug_in_can_use_all_of_aiokafka_in_a_verb_that_looks():
    script = (
        "from slotbus.cli import startup; startup.skip_needless_work(only_looks=True)\n"
        "import aiokafka.consumer.subscription_state, faust.transport.drivers.aiokafka"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_run_loads_nothing_heavy(busy, tmp_path):
    reporter = busy.start_reporter("here", "cpus:1;mem:64;gpus:0", "--isolation", "environment")
    words = ("run", "--cpu", "1", "--state-dir", reporter.state_dir, "--", "true")
    modules = loaded_by(busy, tmp_path, *words)
    assert [name for name in (*HEAVY, "slotbus.core") if name in modules] == []


def test_a_direct_bus_reads_the_same_over_one_connection_and_after_losing_it(busy, monkeypatch):
    # A starved machine must not be taken for a broker in trouble.
    monkeypatch.setattr("slotbus.bus.direct._FIRST_CALL_S", 60)
    monkeypatch.setattr("slotbus.bus.direct._LATER_CALL_S", 60)
    expected = [(r.offset, r.timestamp, r.value) for r in busy.wire.raw_records("ledger")]

    async def read(*, hangs_up):
        async with DirectBus(busy.settings) as bus:
            await bus.find_topics("ledger")
            (connection,) = bus._brokers._connections.values()
            found = []
            async for record in store.read_range(bus, store.LEDGER, 1, len(expected)):
                found.append((record.offset, record.timestamp, record.value))
                if hangs_up:
                    connection.close()
            assert bus._brokers._is_closed == hangs_up
            return found

    assert asyncio.run(read(hangs_up=False)) == expected[1:]
    assert asyncio.run(read(hangs_up=True)) == expected[1:]


def timeless(leases):
    return [lease | {"age_s": None} for lease in leases]


@pytest.mark.parametrize("owner", ["ann", f"07{'o' * 200}", "nobody"], ids=["ann", "07", "nobody"])
def test_one_owners_leases_are_those_of_the_whole_list(busy, slotbus, owner):
    whole = [lease for lease in slotbus(busy, "leases", "--json").json if lease["owner"] == owner]
    assert timeless(slotbus(busy, "leases", "--owner", owner, "--json").json) == timeless(whole)
    assert len(whole) == {"an": 2, "07": 30, "no": 0}[owner[:2]]


@pytest.mark.parametrize("is_by_owner", [True, False], ids=["by owner", "as first released"])
def test_one_owners_leases_come_from_a_few_slices_or_else_from_all(
    busy, slotbus, monkeypatch, is_by_owner
):
    read_whole = []
    read_slices, decode = store.read_slices, store.decode_manifest

    def counted(bus, manifest, keep):
        read_whole.append(manifest)
        return read_slices(bus, manifest, keep=keep)

    def as_first_released(raw):
        return {name: value for name, value in decode(raw).items() if name != "by_owner"}

    monkeypatch.setattr(store, "read_slices", counted)
    monkeypatch.setattr(store, "decode_manifest", decode if is_by_owner else as_first_released)
    listed = slotbus(busy, "leases", "--owner", "ann", "--json").json
    assert [lease["token"] for lease in listed] == [grant["token"] for grant in busy.kept]
    assert bool(read_whole) != is_by_owner


def test_why_one_owners_request_waits_takes_account_of_the_others(busy, slotbus):
    held = busy.wire.request({"gpu": 3}, owner="bo", node="n1")
    waiting = busy.wire.request({"gpu": 3}, owner="cy", node="n1", wait_s=3600)
    (own,) = slotbus(busy, "queue", "--owner", "cy", "--json").json
    (whole,) = slotbus(busy, "queue", "--json").json
    assert (own["request_id"], own["detail"]) == (waiting["request_id"], whole["detail"])
    assert slotbus(busy, "queue", "--owner", "ann", "--json").json == []
    busy.wire.release(held)
    busy.wire.release(busy.wire.wait_answer(waiting["request_id"], "granted"))


def test_a_job_that_ended_before_the_snapshot_is_found_by_each_verb_that_shows_it(busy, slotbus):
    # While a job of hers waits, these load the whole pool.
    busy.wire.ask(submission("waits", time.time(), {"wait_s": 3600}))
    for whose in (["--all"], ["--owner", "alice"]):
        listed = slotbus(busy, "jobs", *whose, "--json").json
        assert {job["id"]: job["state"] for job in listed} == {1: "failed", 2: "queued"}
    assert slotbus(busy, "jobs", 1, "--json").json[0]["state"] == "failed"
    assert slotbus(busy, "explain", 1, "--json").json["state"] == "failed"
    slotbus(busy, "cancel", "--operator", 2)


@pytest.mark.parametrize("verb", QUICK_VERBS)
def test_each_quick_verb_is_in_the_module_that_is_loaded_for_it(verb):
    assert verb in typer.main.get_command(build_app(verb)).commands


@pytest.mark.parametrize(
    ("line", "verb"),
    [
        ("--prefix nodes --kafka=k:1 leases --owner run", "leases"),
        ("--help nodes", None),
        ("node", None),
        ("--config", None),
    ],
)
def test_the_verb_is_found_after_the_pools_options(line, verb):
    assert quick_verb(line.split()) == verb


@pytest.mark.parametrize("name", ["messages", "client", "jobs", "isolation", "view"])
def test_a_package_that_loads_lazily_has_every_name_that_it_exports(name):
    package = importlib.import_module(f"slotbus.{name}")
    assert set(package.__all__) <= set(dir(package))
    assert all(getattr(package, each) is not None for each in package.__all__)
    with pytest.raises(AttributeError, match=re.escape(f"'slotbus.{name}' has no attribute")):
        package.Nothing  # noqa: B018


def test_a_program_that_ships_only_compiled_files_has_those_names_too(tmp_path):
    source = importlib.import_module("slotbus.client").__file__
    py_compile.compile(source, tmp_path / "compiled" / "__init__.pyc")
    command = [sys.executable, "-c", "from compiled import Terms"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)


LATE_DATACLASSES = """
import dataclasses, inspect, pytest
from slotbus.cli.library_shortcuts import compile_dataclasses_on_use
compile_dataclasses_on_use()
import sys; assert "annotated_types" not in sys.modules
from annotated_types import Ge, Interval

assert Ge(1) == Ge(1) != Ge(2) and len({Ge(1), Ge(1)}) == 1
assert repr(Interval(le=3)) == "Interval(gt=None, ge=None, lt=None, le=3)"
with pytest.raises(dataclasses.FrozenInstanceError):
    Ge(1).ge = 2

@dataclasses.dataclass
class Ours:
    size: int

assert list(inspect.signature(Ours).parameters) == ["size"]
"""


def test_dataclasses_whose_methods_are_compiled_on_use_behave_as_any():
    subprocess.run([sys.executable, "-c", LATE_DATACLASSES], check=True, timeout=120)
