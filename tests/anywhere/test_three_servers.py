"""From three bare servers to a working pool, with ssh and the commands that Slotbus prints."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.anywhere.site import wait_pid
from tests.anywhere.sshd import make_keys, ssh_command, sshd_command
from tests.isolation.machine import is_alive
from tests.support import SLOTBUS, new_id, wait_for
from tests.support.nvml import Card, StandInNvml
from tests.support.pool import short_temp_dir
from tests.support.processes import Process, home_in, with_changes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1500),
    pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root"),
]

ADDRESSES = {"gpu1": "10.77.0.1", "gpu2": "10.77.0.2", "gpu3": "10.77.0.3"}
PATIENCE_S = 400
_BECOME = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'

RENDEZVOUS = """if 1:
    import os, socket, time
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        peer = socket.create_server(("", address[1])).accept()[1][0]
        print(socket.gethostname(), peer)
    else:
        while socket.socket().connect_ex(address):
            time.sleep(0.05)
        print(socket.gethostname())"""

# mkdir fails if another job has the card. No job ends until six have been running at once.
ON_ONE_CARD = """
    card=$(hostname)-$CUDA_VISIBLE_DEVICES
    mkdir "held/$card" || exit 99
    echo "$1 $card" >>ran
    until [ "$(wc -l <ran)" -ge 6 ]; do sleep 0.1; done
    sleep 0.3; rmdir "held/$card"; echo "job $1 is done"
"""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Server:
    """A network namespace with its own name, home folder, sshd and two cards."""

    def __init__(self, name, folder, stack):
        self.name = name
        self.namespace = new_id(name)
        self.dir = folder
        self._stack = stack
        self.processes = []
        ip(f"netns add {self.namespace}")
        stack.callback(ip, f"netns delete {self.namespace}")
        ip(f"-n {self.namespace} link set lo up")
        self.home = self.account("home")
        self._ssh = ssh_command(folder / "keys")
        cards = [Card(minor=0), Card(minor=1)]
        self.cards = StandInNvml(folder / name / "nvml", cards, list(ADDRESSES).index(name))

    def account(self, name):
        (home := self.dir / self.name / name).mkdir(parents=True)
        return home_in(home)

    def command(self, *words):
        enter = ("nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "--uts", "--mount")
        return [*enter, "sh", "-c", _BECOME, self.name, self.dir / "hosts", *words]

    def environment(self, account):
        own = {"SLOTBUS_SSH": self._ssh, "SLOTBUS_ISOLATION": "environment"}
        return with_changes(os.environ, own | (account or self.home))

    def start(self, *words, account=None):
        log = self.dir / f"{self.name}-{len(self.processes)}.log"
        env = self.environment(account) | self.cards.env
        process = Process(self.command(*words), env, log, cwd=self.dir / "project")
        self.processes.append(process)
        self._stack.callback(lambda: (process.terminate(), print(log.name, process.log()[-4000:])))
        return process

    def slotbus(self, *words, account=None, check=True):
        done = subprocess.run(
            self.command(*SLOTBUS, *words),
            env=self.environment(account),
            cwd=self.dir / "project",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done


@pytest.fixture
def servers():
    folder = short_temp_dir()
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        make_keys(folder / "keys")
        (folder / "project" / "held").mkdir(parents=True)
        known = {"localhost": "127.0.0.1"} | ADDRESSES
        (folder / "hosts").write_text("".join(f"{at} {name}\n" for name, at in known.items()))
        first, *others = made = [Server(name, folder, stack) for name in ADDRESSES]
        ip(f"-n {first.namespace} link add lan type bridge")
        for other in others:
            cable = f"{other.name} type veth peer name lan netns {other.namespace}"
            ip(f"-n {first.namespace} link add {cable}")
            ip(f"-n {first.namespace} link set {other.name} master lan up")
        for server in made:
            ip(f"-n {server.namespace} address add {ADDRESSES[server.name]}/24 dev lan")
            ip(f"-n {server.namespace} link set lan up")
            sshd = sshd_command(folder / "keys", ADDRESSES[server.name], 22, server.home)
            server.start(*sshd).wait_log("Server listening")
        yield made


def printed_joins(text):
    return [shlex.split(line)[1:] for line in re.findall(r"slotbus join \w+:\S+", text)]


def test_three_servers_become_a_pool(servers):
    first, second, third = servers
    up = first.start(*SLOTBUS, "up", "--listen", "gpu1")
    up.wait_log("pool is up", PATIENCE_S)
    for_servers, for_users = printed_joins(up.log())
    for reporter in [server.start(*SLOTBUS, *for_servers) for server in (second, third)]:
        reporter.wait_ready(PATIENCE_S)
    user = third.account("user")
    third.slotbus(*for_users, account=user)

    def run(*words):
        return third.slotbus("run", "--anywhere", *words, account=user)

    def has_six_cards():
        whole = ("request", "--gpu", "2", "--count", "3", "--dry-run")
        return '"fits": true' in third.slotbus(*whole, account=user, check=False).stdout

    wait_for(has_six_cards, "all three servers", PATIENCE_S)
    shown = run("--gpu", "2", "--node", "gpu2", "sh", "-c", "hostname; echo $CUDA_VISIBLE_DEVICES")
    assert shown.stdout == f"gpu2\n{second.cards.uuid(0)},{second.cards.uuid(1)}\n"

    gang = run("--gpu", "2", "--count", "2", "--", sys.executable, "-c", RENDEZVOUS)
    (_, leader, peer), (_, follower) = map(str.split, sorted(gang.stdout.splitlines()))
    assert leader != follower and peer == ADDRESSES[follower]

    check_sweep(run, first.dir / "project")
    check_restart(up, third, user)
    check_strangers(first, third, user)


def check_sweep(run, project):
    (project / "jobs.txt").write_text("".join(f"{number}\n" for number in range(30)))
    sweep = ("--gpu", "1", "--each", "jobs.txt", "--", "sh", "-c", ON_ONE_CARD, "job")
    assert "30 succeeded, 0 failed" in run(*sweep).stdout
    assert "0 succeeded, 0 failed, 30 done before" in run(*sweep).stdout
    jobs, cards = zip(*map(str.split, (project / "ran").read_text().splitlines()), strict=True)
    assert sorted(map(int, jobs)) == list(range(30))
    assert len(set(cards)) == 6
    logs = sorted((project / "jobs.txt.logs").glob("*.log"))
    last_lines = [log.read_text().splitlines()[-1] for log in logs]
    assert last_lines == [f"job {number} is done" for number in range(30)]


def check_restart(up, desk, user):
    project = desk.dir / "project"
    script = 'echo $$ >"$0"; until [ -e finish ]; do sleep 0.1; done; echo "$0 finished"'

    def job(node, name, *options):
        where = ("--anywhere", "--gpu", "2", "--node", node, "--wait", "20m", *options)
        return ("run", *where, "--", "sh", "-c", script, name)

    detached = desk.slotbus(*job("gpu1", "detached", "--detach"), account=user).stdout.strip()
    attached = desk.start(*SLOTBUS, *job("gpu2", "attached"), account=user)
    pids = [wait_pid(project / name) for name in ("detached", "attached")]
    queued = desk.start(*SLOTBUS, *job("gpu1", "queued"), account=user)
    queued.wait_log("is waiting")

    assert up.terminate() == 0
    up.restart().wait_log("pool is up", PATIENCE_S)

    def is_booked():
        asked = ("request", "--gpu", "1", "--constraint", "node=gpu1|gpu2", "--dry-run")
        return '"busy"' in desk.slotbus(*asked, account=user, check=False).stdout

    wait_for(is_booked, "the pool to know its jobs again", PATIENCE_S)
    assert all(map(is_alive, pids)) and not (project / "queued").exists()
    (project / "finish").touch()
    assert attached.wait(PATIENCE_S) == queued.wait(PATIENCE_S) == 0
    assert "attached finished" in attached.log() and "queued finished" in queued.log()
    logs = desk.slotbus("logs", detached, account=user)
    assert "detached finished" in logs.stdout and "ended with status 0" in logs.stderr


def check_strangers(host, desk, user):
    job = ("run", "--anywhere", "--gpu", "1", "--", "touch", "intruded")
    saved = Path(user["XDG_CONFIG_HOME"], "slotbus", "config.toml")
    address = tomllib.loads(saved.read_text())["kafka"]
    stranger = desk.account("stranger") | {"SLOTBUS_KAFKA": address}
    assert desk.slotbus("nodes", account=user).stdout.count("alive") == 3
    host.slotbus("credentials", "withdraw", "users")
    for account in (stranger, user):
        for words in (job, ("nodes",)):
            refused = desk.slotbus(*words, account=account, check=False)
            assert (refused.returncode, refused.stdout) == (1, ""), refused.stderr
    assert not (desk.dir / "project" / "intruded").exists()
    assert host.slotbus("nodes").stdout.count("alive") == 3
