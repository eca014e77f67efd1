"""`logs` when the file is on another machine, and when that machine is in trouble."""

import json
import os
import re

import psutil
import pytest

from slotbus.local_kafka import free_port
from tests.anywhere.sshd import make_keys, ssh_command, sshd_command
from tests.jobs.users import UNTIL_GO, client, shell, site, wait_text
from tests.support import SLOTBUS, wait_for
from tests.support.processes import kill_all

__all__ = ["client", "site"]

pytestmark = pytest.mark.slow


def without_folder(folder, *command):
    """As on a machine that does not share it."""
    if os.geteuid() != 0:
        pytest.skip("hiding a folder needs root")
    hide = 'mount -t tmpfs none "$0" && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", hide, folder, *command]


def test_a_log_that_this_machine_cannot_see_comes_through_ssh(site, client, tmp_path):
    pool = site.pool
    reporter = site.start_reporter("far")
    port = free_port()
    make_keys(keys := pool.dir / "keys")
    sshd = pool.spawn(sshd_command(keys, "127.0.0.1", port, {"HOME": pool.dir}), name="sshd")
    sshd.wait_log("Server listening")
    env = {"SLOTBUS_SSH": ssh_command(keys, f"Host far\nHostName 127.0.0.1\nPort {port}")}
    job = client.submit(shell(f"echo first; {UNTIL_GO}; echo last"), node="far", output="log")
    wait_text(tmp_path / "log", "first")
    command = without_folder(tmp_path, *SLOTBUS, "logs", job.id)

    logs = pool.spawn(command, env=env, cwd="/")
    logs.wait_log("first")
    reporter.pause()
    logs.wait_log("far is silent")
    cut_off = pool.spawn([*command, "--no-follow"], env={"SLOTBUS_SSH": "false"}, cwd="/")
    assert cut_off.wait() == 1
    assert "cannot reach far" in cut_off.log() and "far is silent" in cut_off.log()
    reporter.resume()
    (tmp_path / "go").touch()
    assert logs.wait() == 0
    assert logs.log().count("first") == 1
    assert "last\n" in logs.log() and logs.log().endswith(f"job {job.id} succeeded\n")
    assert "Accepted publickey" in sshd.log()


def test_logs_says_that_a_machine_rebooted(site, client, tmp_path):
    pool = site.pool
    line = "echo $$ >>pids; echo attempt $SLOTBUS_ATTEMPT; [ $SLOTBUS_ATTEMPT = 2 ] || sleep 600"
    job = client.submit(shell(line), node="n1")
    started = pool.cli("run", "--detach", "--", *shell("echo $$ >>pids; sleep 600"), cwd=tmp_path)
    lease = started.stdout.strip()
    pids = tmp_path / "pids"
    wait_for(lambda: len(pids.read_text().split() if pids.exists() else ()) == 2, "both to run")

    reboot(site.reporters["n1"], map(int, pids.read_text().split()))
    pool.wire.wait_answer(lease, "ended")
    assert "its lease ended (rebooted)" in pool.cli("logs", lease).stderr
    logs = pool.cli("logs", job.id)
    assert logs.stdout == "attempt 1\nattempt 2\n"
    assert "attempt 1 on n1 ended (" in logs.stderr and "rebooted" in logs.stderr


def reboot(reporter, pids):
    """Each job's parent goes first, so that none writes down how its job ended."""
    reporter.kill()
    for job in map(psutil.Process, pids):
        parent = job.parent()
        assert re.search("shepherd|slotbus.cli agent", " ".join(parent.cmdline()))
        kill_all([parent, job, *job.children(recursive=True)])
    path = reporter.state_dir / "state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"boot_id": "an earlier boot"}))
    reporter.restart()
