"""Renames, clones, lost state and secrets, with real reporters and jobs under a real pool."""

import json
import shutil
import sys
import uuid

import pytest

from tests.isolation.machine import AS_NOBODY, HERE, Probe, cgroup_parent, needs_root
from tests.support import SLOTBUS, new_id, wait_for
from tests.table.watching import wait_row

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def core(module_pool):
    module_pool.start_core()
    return module_pool


class Server:
    """Two cards, and reporters that keep their state in the default folder."""

    def __init__(self, pool, *, has_hardware_ids=True):
        self.pool = pool
        self.dir = pool.dir / new_id("server")
        self.devices = self.dir / "dev"
        self.devices.mkdir(parents=True)
        self.env = {"SLOTBUS_STATE_DIR": None, "XDG_STATE_HOME": self.dir / "home"}
        self.folders = self.dir / "home/slotbus/reporters" / pool.prefix
        self.cards = [f"GPU-{uuid.uuid4() if has_hardware_ids else index}" for index in range(2)]
        listed = [{"id": card, "index": index} for index, card in enumerate(self.cards)]
        (self.dir / "cards").write_text(json.dumps(listed))

    def start(self, node, *options, is_host_name=False):
        command = [*SLOTBUS, "reporter", "--resources", "cpus:8;mem:8192", *options]
        command += ["--driver", "gpu=cards.Factory", "--driver-param", f"gpu.file={self.dir}/cards"]
        if is_host_name:
            command = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', node, *command]
        else:
            command += ["--node", node]
        env = self.env | {"PYTHONPATH": HERE, "CUDA_VISIBLE_DEVICES": None}
        return self.pool.spawn(command, name="reporter", env=env).wait_ready()

    def run(self, *options):
        request_id = new_id("job")
        return Probe(self, request_id, ["run", "--id", request_id, *options])


@needs_root
@pytest.mark.parametrize(
    ("is_host_name", "is_state_lost"),
    [(False, False), (True, True), pytest.param(True, False, marks=pytest.mark.slow)],
    ids=["new node option", "new host name and no state", "new host name"],
)
def test_a_job_keeps_its_cards_through_a_rename_and_then_gives_them_back(
    core, is_host_name, is_state_lost
):
    server = Server(core, has_hardware_ids=is_host_name)
    old = new_id("old")
    new = new_id("new")
    with cgroup_parent() as (session, _), cgroup_parent() as (next_session, _):
        reporter = server.start(old, "--cgroup-parent", session, is_host_name=is_host_name)
        core.wait_grantable(old)
        job = server.run("--gpu", 2)
        pid = job.seen()["pid"]
        reporter.terminate()
        if is_state_lost:
            shutil.rmtree(server.folders)

        reporter = server.start(new, "--cgroup-parent", next_session, is_host_name=is_host_name)
        second = server.run("--gpu", 2)
        core.wire.wait_answer(second.request_id, "queued")
        wait_row(core, new, leases=1, state="alive")
        core.wait_grantable(new)
        assert (job.seen()["pid"], job.seen()["signals"]) == (pid, [])
        assert core.wire.latest_answers()[second.request_id]["type"] == "queued"

        saved = server.folders / new / "state.json"
        wait_for(lambda: f"[{pid}," in saved.read_text(), "the job to be on record")
        assert job.exit(7) == 7
        assert f"on {new} exited with status 7" in job.ending()["detail"]
        assert second.seen()["env"]["CUDA_VISIBLE_DEVICES"] == ",".join(server.cards)
        assert second.exit() == 0
        assert old not in core.cli("nodes").stdout
        reporter.terminate()
    core.cli("audit")


GREET_EVERY_SOCKET = """
import asyncio, pathlib, sys
from slotbus.client.local import LocalReporter, NoReporterError

for folder in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        print(asyncio.run(LocalReporter._greet(folder)).welcome.node)
    except NoReporterError as error:
        print(error)
"""


def test_callers_that_wait_for_a_machine_follow_it_to_its_new_name(core):
    server = Server(core)
    old = new_id("old")
    new = new_id("renamed")
    reporter = server.start(old, "--isolation", "environment")
    core.wait_grantable(old)
    job = server.run("--gpu", 2)
    job.seen()
    (server.dir / "lines").write_text("one\n")
    forms = [[], ["--each", server.dir / "lines"], ["--id", new_id("chosen")]]
    plain, sweep, chosen = (
        core.start("run", "--gpu", 1, *form, "--", "true", env=server.env) for form in forms
    )
    for waiting in (plain, sweep, chosen):
        waiting.wait_log("waiting")
    reporter.terminate()
    reporter = server.start(new, "--isolation", "environment")

    # A client of the first release greets every folder, and must be answered only once.
    greeter = core.spawn([sys.executable, "-c", GREET_EVERY_SOCKET, server.folders])
    assert greeter.wait() == 0
    refusal, greeting = greeter.log().splitlines()
    assert refusal.endswith(f"it has moved to {server.folders / new}")
    assert greeting == new
    core.cli("exec", "--state-dir", server.folders / old, job.request_id, "true")

    assert chosen.wait() == 1
    assert f"{old} was renamed {new}" in chosen.log()
    assert job.exit(7) == 7
    assert "status 7" in job.ending()["detail"]
    assert (plain.wait(), sweep.wait()) == (0, 0)
    assert core.json("queue") == []
    reporter.terminate()


@pytest.mark.parametrize("has_hardware_ids", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_clone_takes_neither_the_row_nor_the_job_even_while_the_original_is_down(
    core, has_hardware_ids
):
    node = new_id("node")
    options = ("--isolation", "environment")
    original = Server(core, has_hardware_ids=has_hardware_ids)
    reporter = original.start(node, *options)
    core.wait_grantable(node)
    job = original.run("--gpu", 2)
    job.seen()
    reporter_id = wait_row(core, node, leases=1).reporter

    clone = Server(core, has_hardware_ids=has_hardware_ids)
    shutil.copytree(original.folders, clone.folders, ignore=shutil.ignore_patterns("*.sock"))
    cloned_reporter = clone.start(node, *options)
    wait_for(lambda: "clone" in core.cli("nodes").stdout, "`nodes` to say why")
    reporter.terminate()
    wait_row(core, node, state="stopped")

    def heartbeats():
        return sum(record.key == node.encode() for record in core.wire.raw_records("heartbeats"))

    before = heartbeats()
    wait_for(lambda: heartbeats() > before, "the clone to beat alone")
    reporter.restart().wait_ready()
    row = wait_row(core, node, state="alive")
    assert row.reporter == reporter_id
    assert [device.id for device in row.inventory.devices] == original.cards
    assert job.seen()["signals"] == []
    assert job.exit(3) == 3
    assert "status 3" in job.ending()["detail"]
    cloned_reporter.terminate()
    reporter.terminate()


ATTACH_WITH_A_SECRET = """
import asyncio, sys
from slotbus.client.local import LocalReporter

async def main():
    handle = await (await LocalReporter.find("any")).attach(sys.argv[1], secret="sesame")
    print(handle.is_main)
    await handle.leave()

asyncio.run(main())
"""


@needs_root
def test_a_lease_with_a_secret_and_no_owner_takes_only_those_who_have_the_secret(core):
    node = new_id("node")
    reporter = core.start_reporter(node, "cpus:4;mem:1024", "--isolation", "environment")
    lease = core.wire.request({"cpu": 1}, node=node, secret="sesame")["request_id"]

    def as_nobody(*command, secret=None):
        env = {"SLOTBUS_STATE_DIR": reporter.state_dir, "SLOTBUS_SECRET": secret}
        return core.spawn([*AS_NOBODY, *command], env=env)

    def check_strangers_are_refused():
        strangers = [as_nobody(*SLOTBUS, "exec", lease, "true", secret=s) for s in (None, "barley")]
        for stranger in strangers:
            assert stranger.wait() == 1
            assert "secret" in stranger.log()
        assert core.wire.latest_answers()[lease]["type"] == "granted"

    check_strangers_are_refused()
    script = "echo started; exec sleep 300"
    holder = as_nobody(*SLOTBUS, "exec", lease, "--", "sh", "-c", script, secret="sesame")
    holder.wait_log("started")
    check_strangers_are_refused()
    guest = as_nobody(sys.executable, "-c", ATTACH_WITH_A_SECRET, lease)
    assert (guest.wait(), guest.log()) == (0, "False\n")
    assert not any(b"sesame" in record.value for record in core.wire.raw_records("heartbeats"))
    holder.terminate()
    reporter.terminate()
