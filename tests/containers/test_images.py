"""`--image` with real Podman, rootless as an ordinary account.

Docker's own client is run too, against the engine in DOCKER_HOST. Whichever that is, it starts the
container outside the job's cgroup, as Docker's daemon does.
"""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import tarfile
import tempfile
from pathlib import Path

import psutil
import pytest

from slotbus.isolation import hierarchies
from tests.isolation import machine
from tests.support import SLOTBUS, new_id, wait_for
from tests.support.jobs import JobSite
from tests.support.processes import only_child

pytestmark = [pytest.mark.containers, pytest.mark.timeout(400), machine.needs_root]

IMAGE = f"localhost/{new_id('tiny')}"
PROGRAMS = ("sh", "cat", "sleep", "id", "ls")
# The first are for root's engine. XDG_ does not go with a job, which would then miss the image.
ROOTLESS = dict.fromkeys(("CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF", "DOCKER_HOST"))
ROOTLESS |= dict.fromkeys(("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR"))
DOCKER = {"SLOTBUS_CONTAINER_ENGINE": "docker"}
LINGERS = 'trap "" TERM; echo >ready; while :; do sleep 0.1; done'


def make_image(path):
    """A few of this machine's programs, since no image can be pulled."""
    with tarfile.open(path, "w", dereference=True) as archive:
        libraries = set()
        for name in PROGRAMS:
            archive.add(shutil.which(name), f"bin/{name}")
            listed = subprocess.check_output(["ldd", shutil.which(name)], text=True)
            libraries.update(re.findall(r"/\S+", listed))
        for library in libraries:
            archive.add(library)
    path.chmod(0o644)


@pytest.fixture(scope="module")
def site(request):
    if not (os.environ.get("DOCKER_HOST") and shutil.which("podman") and shutil.which("docker")):
        pytest.skip("needs Podman, Docker's client, and an engine in DOCKER_HOST")
    pool = request.getfixturevalue("module_pool")
    with JobSite(pool) as made:
        made.dev = Path(made.enter_context(tempfile.TemporaryDirectory(dir="/dev")))
        made.dev.chmod(0o755)
        for minor in (0, 1):
            os.mknod(made.dev / f"card{minor}", stat.S_IFCHR, os.makedev(195, minor))
            (made.dev / f"card{minor}").chmod(0o666)
        (pool.dir / "cards").write_text(json.dumps([machine.card(n, n) for n in (0, 1)]))
        parent, _ = made.enter_context(machine.cgroup_parent([hierarchies.UNIFIED]))
        cards = ("--driver", "gpu=cards.Factory", "--driver-param", f"gpu.file={pool.dir}/cards")
        confined = ("--isolation", "cgroup2", "--cgroup-parent", parent, "--kill-grace", "2")
        env = {"PYTHONPATH": machine.HERE}
        pool.start_core()
        made.callback(
            made.start_reporter("n1", "cpus:8;mem:8192", *cards, *confined, env=env).terminate
        )
        make_image(archive := pool.dir / "image.tar")
        alice = made.account("alice")
        alice.env |= ROOTLESS
        alice.run(alice.command("podman", "import", archive, IMAGE))
        subprocess.run(["docker", "import", archive, IMAGE], check=True, capture_output=True)
        made.callback(subprocess.run, ["docker", "rmi", "--force", IMAGE], capture_output=True)
        yield made


def own_folder(user, name="work"):
    folder = Path(tempfile.mkdtemp(prefix=name, dir=user.home))
    os.chown(folder, user.uid, user.gid)
    return folder


def submit(user, folder, *args, **options):
    words = ("submit", "--image", IMAGE, "--output", "log", *args)
    return user.cli(*words, cwd=folder, **options).stdout.strip()


def process_in(folder):
    """The container's shell, as the host sees it."""
    wait_for((folder / "ready").exists, "the container")
    found = psutil.process_iter(["name", "cwd"])
    shells = [p for p in found if p.info == {"name": "sh", "cwd": str(folder)}]
    return min(shells, key=lambda shell: shell.create_time())


def cgroup_of(process):
    return re.search(r"^0::(.*)", Path(f"/proc/{process.pid}/cgroup").read_text(), re.M)[1]


def has_ended(process):
    return not machine.is_alive(process.pid)


def test_a_script_runs_as_its_user_in_its_folder_with_one_card(site):
    alice = site.account("alice")
    folder = own_folder(alice, 'a, "b": c=')
    script = f"""#!/bin/sh
        id -u; umask; ls {site.dev}; ls /usr/bin/podman 2>/dev/null
        echo "$SECRET/$SLOTBUS_JOB_ID/$CUDA_VISIBLE_DEVICES/$SLOTBUS_SECRET/$1"
        echo >made
        exit 3
    """
    (folder / "job.sh").write_text(script)
    secret = {"SECRET": "two\nlines --privileged"}
    options = ("--gpu", 1, "--env", "SLOTBUS_SECRET=stays-outside", "job.sh", "--rm")
    job = submit(alice, folder, *options, env=secret, umask=0o027)
    alice.cli("wait", job, check=False)
    log = (folder / "log").read_text()
    assert (folder / "made").exists(), log
    uid, umask, card, *said = log.splitlines()
    assert (int(uid), umask) == (alice.uid, "0027")
    assert said == ["two", f"lines --privileged/{job}/GPU-{card[-1]}//--rm"]
    assert alice.json("jobs", job)[0]["exit_status"] == 3
    assert (folder / "made").stat().st_uid == alice.uid


def test_run_passes_on_input_and_status_and_gives_no_card_that_was_not_asked_for(site):
    alice = site.account("alice")
    command = ("--", "sh", "-c", f"cat; ls {site.dev} 2>/dev/null; exit 7")
    done = alice.cli("run", "--cpu", 1, "--image", IMAGE, *command, input="typed\n", check=False)
    assert (done.returncode, done.stdout) == (7, "typed\n"), done.stderr


def test_each_line_of_a_sweep_gets_a_container_with_a_card_of_its_own(site):
    alice = site.account("alice")
    folder = own_folder(alice)
    meet = "until [ -s 0 ] && [ -s 1 ]; do sleep 0.1; done"
    (folder / "lines").write_text("".join(f"ls {site.dev} >{n}; {meet}\n" for n in (0, 1)))
    alice.cli("run", "--gpu", 1, "--image", IMAGE, "--each", "lines", cwd=folder)
    assert {(folder / name).read_text() for name in "01"} == {"card0\n", "card1\n"}


def test_a_gangs_containers_have_all_its_cards_and_masks_for_their_own(site):
    alice = site.account("alice")
    folder = own_folder(alice)
    masks = "$CUDA_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES/$PET_NNODES"
    line = f'echo {site.dev}/* "{masks}" >$RANK'
    gang = ("--gpu", 1, "--count", 2, "--index-mode", "--", "sh", "-c", line)
    alice.cli("wait", submit(alice, folder, *gang, env={"HIP_VISIBLE_DEVICES": 5}))
    cards = f"{site.dev}/card0 {site.dev}/card1"
    seen = {(folder / rank).read_text() for rank in "01"}
    assert seen == {f"{cards} 0//2\n", f"{cards} 1//2\n"}


def test_a_container_that_exits_0_at_its_time_limit_has_not_succeeded(site):
    alice = site.account("alice")
    command = ("--", "sh", "-c", 'trap "exit 0" TERM; sleep 100 & wait')
    done = alice.cli("run", "--max-runtime", 3, "--image", IMAGE, *command, check=False)
    assert done.returncode == 124, done.stderr


def test_podmans_container_is_in_the_jobs_cgroup_is_warned_once_and_dies_with_the_job(site):
    alice = site.account("alice")
    folder = own_folder(alice)
    command = ("--", "sh", "-c", f'trap "echo saving" USR1; {LINGERS}')
    job = submit(alice, folder, "--gpu", 1, "--signal", "USR1", "--no-requeue", *command)
    process = process_in(folder)
    assert re.search(r"/slotbus-\w{16}-\d+-0$", cgroup_of(process))
    site.pool.cli("revoke", f"@{job}.1", "--grace", 2)
    site.pool.wait_grantable("n1", {"gpu": 2})
    assert has_ended(process)
    assert (folder / "log").read_text().count("saving") == 1


def test_dockers_container_has_the_slots_limits_and_ends_before_the_slot_is_free(site):
    folder = Path(tempfile.mkdtemp(dir=site.pool.dir))
    terms = ("--cpu", 1, "--memory", "64m", "--image", IMAGE)
    command = [*SLOTBUS, "run", *terms, "--", "sh", "-c", LINGERS]
    run = site.pool.spawn(command, env=DOCKER, cwd=folder)
    process = process_in(folder)
    assert "/slotbus-" not in cgroup_of(process)
    client = only_child(run.pid, "docker")
    assert {"--cpus=1.000", f"--memory={64 * 2**20}"} <= set(client.cmdline())
    site.reporters["n1"].restart().wait_ready()
    client.send_signal(signal.SIGKILL)
    site.pool.wait_grantable("n1", {"cpu": 8})
    assert has_ended(process)
