"""What another user of the machine can put in the way of a root reporter's searches."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from slotbus.reporter.identity import SandboxLabel, sandbox_name
from slotbus.reporter.slot_events import SlotKey
from slotbus.reporter.state_folder import to_json
from tests.isolation.machine import AS_NOBODY, NOBODY, cgroup_parent, needs_root
from tests.reporter.host import Host

pytestmark = needs_root

# Like sudo at its password prompt, it makes its real uid root's if it is setuid.
_WAITS = "import os; os.setreuid(os.geteuid(), -1); print(os.getuid(), flush=True); input()"
_LONGEST_PATH = 4095


def start_as_nobody(host, variables, python=sys.executable):
    """Gives its real uid."""
    command = [*AS_NOBODY, python, "-S", "-c", _WAITS]
    variables = {"PYTHONHOME": sys.base_prefix, **variables}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = host.enter_context(subprocess.Popen(command, env=variables, **pipes))
    host.callback(process.kill)
    return int(process.stdout.readline())


def lose_state(reporter):
    reporter.stop()
    shutil.rmtree(reporter.folder.path)


def test_a_marker_does_not_take_a_confining_reporters_cards(confining_host):
    first = confining_host.start()
    lose_state(first)
    start_as_nobody(confining_host, {"SLOTBUS_JOB": sandbox_name(first.id, SlotKey(7, 0))})
    second = confining_host.start()
    assert (second.states(), second.quarantined()) == ({}, [])


def test_with_no_cgroups_another_users_job_is_found_by_its_marker(host):
    first = host.start()
    lose_state(first)
    start_as_nobody(host, {"SLOTBUS_JOB": sandbox_name(first.id, SlotKey(7, 0))})
    assert host.start().states() == {7: "running"}


def test_a_marker_outside_a_jobs_cgroup_does_not_speak_for_the_job(confining_host):
    first = confining_host.start()
    marker = sandbox_name(first.id, SlotKey(1, 0))
    start_as_nobody(confining_host, {"SLOTBUS_JOB": marker, "SLOTBUS_LEASE_ID": "made up"})
    job = first.run("GPU-aa", is_labelled=False)
    lose_state(first)
    (report,) = confining_host.start().supervisor.book.reports()
    assert (report.token, report.request_id) == (1, job.start.request_id)


def test_a_label_given_to_a_setuid_program_is_not_believed(host):
    first = host.start()
    lose_state(first)
    target = host.folder / "chosen by the user"
    site = first.state.site.model_copy(update={"folder": str(target)})
    forged = first.state.model_copy(update={"reporter": "0" * 16, "site": site})
    variables = {
        "SLOTBUS_JOB": sandbox_name(forged.reporter, SlotKey(7, 0)),
        "SLOTBUS_JOB_LABEL": to_json(SandboxLabel.of(forged, "job")),
    }
    # The copy is in a folder that only root, and this test's user by a capability, can enter.
    (private := host.folder / "private").mkdir(mode=0o700)
    python = Path(shutil.copy(sys.executable, private))
    python.chmod(0o4755)
    host.callback(python.unlink)
    if start_as_nobody(host, variables, python) != 0:
        pytest.skip("setuid has no effect here")
    assert host.start().id == first.id
    assert not target.exists()


def test_a_cgroup_too_deep_to_look_up_does_not_stop_the_start(tmp_path):
    with Host(tmp_path, "cgroup2") as host, cgroup_parent([""]) as (_, folders):
        deep = folders[""]
        while (room := _LONGEST_PATH - 20 - len(str(deep))) > 1:
            (deep := deep / ("d" * min(room - 1, 200))).mkdir()
        name = sandbox_name("0" * 16, SlotKey(7, 0))
        with contextlib.chdir(deep):
            Path(name).mkdir()
            try:
                assert host.start().states() == {}
            finally:
                Path(name).rmdir()


def test_a_link_in_a_folder_that_root_has_locked_does_not_make_the_reporter_a_clone(host):
    first = host.start()
    job = first.run("GPU-aa")
    first.stop()
    (public := host.folder / "tmp").mkdir()
    (public / "state.json").symlink_to(first.folder.path / "state.json")
    os.lchown(public / "state.json", NOBODY, NOBODY)
    descriptor = os.open(public, os.O_RDONLY)
    host.callback(os.close, descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    second = host.start()
    assert (second.id, second.states()) == (first.id, {job.token: "running"})


def test_a_link_in_a_former_folders_place_is_not_written_through(host):
    first = host.start("n1", host.folder / "former")
    job = first.run("GPU-aa")
    first.stop()
    moved = first.folder.path.rename(host.folder / "present")
    (target := host.folder / "etc").mkdir()
    first.folder.path.symlink_to(target)
    assert host.start("n1", moved).states() == {job.token: "running"}
    assert list(target.iterdir()) == []
