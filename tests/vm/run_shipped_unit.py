"""The reporter's unit of deploy/systemd, on each layout of cgroups that systemd has.

The tests of one layout share a guest, and go on from one another.
"""

import json

import pytest

from slotbus.launch.systemd.units import variables_file
from tests.deploy.programs import DEPLOY
from tests.vm.confined import TOOLS
from tests.vm.site import SCOPE, UNIT, booted

FILE_SYSTEMS = {"v1": ["tmpfs"], "hybrid": ["tmpfs", "cgroup2fs"], "v2": ["cgroup2fs"]}
VARIABLES = {
    "PYTHONPATH": TOOLS,
    "SLOTBUS_CONFIG": "/root/.config/slotbus/config.toml",
    "SLOTBUS_DRIVERS": json.dumps(["gpu=cards.Factory"]),
    "SLOTBUS_DRIVER_PARAMS": json.dumps([f"gpu.file={TOOLS}/cards"]),
}


@pytest.fixture(scope="module", params=FILE_SYSTEMS)
def site(request, tmp_path_factory):
    with booted(tmp_path_factory.mktemp("vm"), request.param) as made:
        guest = made.guest
        mounted = guest.run("stat -fc %T /sys/fs/cgroup /sys/fs/cgroup/unified || true")
        assert mounted.split() == FILE_SYSTEMS[request.param]
        guest.write(f"/etc/systemd/system/{UNIT}", (DEPLOY / "systemd" / UNIT).read_text())
        guest.write("/etc/slotbus/slotbus.env", variables_file(VARIABLES))
        guest.run(f"systemctl enable --now {UNIT}")
        made.wait_ready()
        yield made


def test_a_process_that_exceeds_its_jobs_memory_takes_no_other_with_it(site):
    """This comes before any reload, at which systemd works out the scope's policy anew."""
    site.submit(site.earlier)
    site.earlier.check_confined()  # which has the kernel kill a child of the job
    assert site.earlier.check_confined()["attempt"] == "1"


def test_a_job_that_began_in_a_session_stays_confined_through_a_reload(site):
    site.run_at_terminal()
    site.at_terminal.check_confined()
    assert site.repairs() == []
    site.reload_with_no_reporter()
    site.at_terminal.check_confined()


def test_a_submitted_job_stays_confined_through_a_reload_and_a_logout(site):
    site.guest.run(f"systemctl start {UNIT}")
    site.wait_ready()
    site.submit(site.submitted)
    site.submitted.check_confined()
    assert SCOPE in site.guest.run(f"cat /proc/{site.submitted.pid}/cgroup")
    assert site.repairs() == []
    site.reload_with_no_reporter()
    site.log_out()
    site.submitted.check_confined()
