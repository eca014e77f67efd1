"""`up --listen`, `join` and `credentials`, with a home folder of its own for each account."""

import asyncio
import json
import os
import re
import shlex
import shutil
import stat
import tomllib
from pathlib import Path

import httpx
import psutil
import pytest

from slotbus.bus import AccessDeniedError, BusError, BusSettings, admin
from slotbus.client import Client
from slotbus.local_kafka import free_port
from slotbus.membership.certificates import Authority
from slotbus.membership.invitation import Invitation, fingerprint
from tests.support import SLOTBUS, run_slotbus, wait_for
from tests.support.pool import short_temp_dir
from tests.support.processes import Process, command_lines, only_child, own_environment

pytestmark = [pytest.mark.timeout(400), pytest.mark.slow]

MACHINE = ("--resources", "cpus:4;mem:4096;gpus:2", "--isolation", "environment")


class Account:
    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.env = own_environment(folder)
        self.config = folder / "xdg-config/slotbus/config.toml"

    def run(self, *args, **options):
        return run_slotbus(*args, env=self.env, **options)

    def start(self, *args):
        return Process([*SLOTBUS, *args], self.env, self.folder / "log")

    def settings(self):
        saved = tomllib.loads(self.config.read_text())
        return BusSettings(**{key: value for key, value in saved.items() if key != "client"})

    def client(self):
        return Client(settings=self.settings(), timeout_s=60)

    def submit_waiting_job(self):
        os.environ["SLOTBUS_CONFIG"] = str(self.config)
        with self.client() as client:
            return client.submit(["true"], gpu=1, node="absent").id


class Site:
    def __init__(self):
        self.folder = short_temp_dir()
        self.processes = []
        self.host = self.account("host")
        self.port = free_port()
        self.data = self.folder / "data"

    def account(self, name):
        return Account(self.folder / name)

    def start(self, account, *args):
        self.processes.append(account.start(*args))
        return self.processes[-1]

    def up(self, *args):
        self.process = self.start(self.host, "up", "--node", "first", *MACHINE, *args)
        self.process.wait_event("pool is up", 300)
        lines = re.findall(r"slotbus join \S+", self.process.log(this_run=True))
        self.lines = {re.search(r":(\w+)\.", line)[1]: shlex.split(line)[1:] for line in lines}

    def issue(self, *args):
        return shlex.split(self.host.run("credentials", "issue", *args).stdout)[1:]

    def close(self):
        for process in reversed(self.processes):
            process.terminate()
        shutil.rmtree(self.folder)


@pytest.fixture(scope="module")
def site():
    site = Site()
    try:
        site.data.mkdir(mode=0o755)
        site.up("--listen", f"localhost:{site.port}", "--data-dir", site.data)
        yield site
    finally:
        site.close()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def wait_grantable(account, node):
    with account.client() as client:
        wait_for(lambda: client.dry_run(gpu=1, node=node).fits, f"{node} to take grants")


def test_the_hosts_account_operates_the_pool_with_no_flag(site):
    wait_grantable(site.host, "first")
    assert "stay as they are" in site.host.run(*site.lines["users"]).stdout
    assert "first" in site.host.run("uncordon", "first").stdout
    assert mode(site.host.config) == 0o600
    assert mode(site.data / "access") == 0o700
    assert {mode(path) for path in (site.data / "access").iterdir()} == {0o600}


def test_the_records_are_private_in_a_folder_that_is_not(site):
    assert mode(site.data / "records") == 0o700


def test_the_dashboard_wants_the_owners_token_even_on_loopback(site):
    url = re.search(r"service=gateway event=ready url=(\S+)", site.process.log(this_run=True))[1]
    path = re.search(r'asks for a token" path=(\S+)', site.process.log(this_run=True))[1]
    token = Path(path).read_text().strip()
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        assert http.get("api/v1/leases").status_code == 401
        assert http.get("api/v1/leases", headers={"Authorization": f"Bearer {token}"}).is_success


def test_the_servers_line_runs_a_reporter_and_lets_that_account_run_jobs(site):
    server = site.account("server")
    reporter = site.start(server, *site.lines["servers"], "--node", "second", *MACHINE).wait_ready()
    password = server.settings().sasl_password.get_secret_value()
    assert password not in " ".join(psutil.Process(reporter.pid).cmdline()) + reporter.log()
    wait_grantable(server, "second")
    assert server.run("run", "--gpu", 1, "--", "echo", "ran").stdout == "ran\n"
    assert reporter.terminate() == 0


def test_the_users_line_does_not_cost_a_server_its_credential(site):
    server = site.account("both")
    server.run(*site.issue("gpu-9", "--role", "server"), "--save-only")
    assert "it stays" in server.run(*site.lines["users"]).stdout
    assert server.settings().sasl_username == "gpu-9.1"
    site.host.run("credentials", "withdraw", "gpu-9")
    server.run(*site.lines["users"])
    assert server.settings().sasl_username == "users.1"


def test_join_says_as_json_what_it_saved(site):
    server = site.account("scripted")
    line = site.issue("gpu-10", "--role", "server")
    joined = json.loads(server.run(*line, "--save-only", "--json").stdout)
    settings = server.settings()
    pool = {"prefix": settings.prefix, "kafka": settings.kafka, "backup": None, "account": None}
    assert joined == pool | {"role": "server", "saved_to": str(server.config)}
    kept = json.loads(server.run(*site.lines["users"], "--json").stdout)
    assert kept == pool | {"role": "user", "saved_to": None}


def test_the_users_line_only_saves_and_keeps_the_rest_of_the_file(site):
    user = site.account("user")
    user.config.parent.mkdir()
    before = (
        '# mine\r\nkafka = "elsewhere:1"\r\ntls-cert = "old.pem"\r\n[client]\r\ntenant = "t"\r\n'
    )
    user.config.write_bytes(before.encode("utf-8-sig"))
    user.run("join", "-", input=f"  slotbus {shlex.join(site.lines['users'])}\r\n")
    saved = user.config.read_text()
    assert "# mine" in saved and "old.pem" not in saved
    assert tomllib.loads(saved)["client"] == {"tenant": "t"}
    (backup,) = user.config.parent.glob("config.toml.*")
    assert "elsewhere:1" in backup.read_text()
    assert {mode(path) for path in user.config.parent.iterdir()} == {0o600}
    with user.client() as client, client.lease(gpu=1) as lease:
        assert lease.request_id in user.run("leases").stdout
        with pytest.raises(AccessDeniedError):
            client.revoke(lease.request_id)


def test_a_line_that_the_pool_does_not_bear_out_saves_nothing(site):
    user = site.account("mistaken")
    word = site.lines["users"][1]
    password, pin = re.search(r":(\w+):(\w+)@", word).groups()
    mistakes = {
        word.replace(password, "a" * 26): "refused the password",
        word.replace(pin, fingerprint(Authority.create().certificate)): "is not the pool",
        word.replace("user:", "server:"): "needs credentials of a role",
        word.replace(f":{site.port}/", f":{free_port()}/"): "cannot reach the pool",
    }
    for line, cause in mistakes.items():
        done = user.run("join", line, check=False)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
        assert password not in done.stderr
    assert not user.config.parent.exists()


async def test_no_listener_of_kafka_takes_a_client_without_a_credential(site):
    java = only_child(site.process.pid, "java", recursive=True)
    ports = [c.laddr.port for c in java.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(ports) == 3
    for port in ports:
        host = "localhost" if port == site.port else "127.0.0.1"
        for tls_ca in (None, site.data / "access/ca.pem"):
            with pytest.raises(BusError, match="hung up"):
                await admin.cluster_id(BusSettings(kafka=f"{host}:{port}", tls_ca=tls_ca))


def test_a_withdrawn_credential_gets_nothing_even_on_an_open_connection(site):
    alice = site.account("alice")
    alice.run(*site.issue("alice"))
    with alice.client() as client:
        assert client.dry_run(cpu=1).type == "explained"
        site.host.run("credentials", "withdraw", "alice")
        site.issue("alice", "--role", "operator")  # a namesake brings nothing back
        with pytest.raises(AccessDeniedError):
            client.dry_run(cpu=1)
    with pytest.raises(AccessDeniedError, match="withdrawn"):
        asyncio.run(admin.cluster_id(alice.settings()))
    listed = site.host.run("credentials").stdout
    assert re.search(r"alice +user +\S+Z +\S+Z\n.*alice +operator +\S+Z +-", listed)
    assert site.lines["users"][1].split(":")[2] not in listed


def test_up_makes_the_job_key_and_it_is_in_no_line_log_or_settings_file(site):
    (path,) = site.host.folder.glob("xdg-state/slotbus/job-keys/slotbus.key")
    material = re.search(r"job-key \w+:(\w+)", path.read_text())[1]
    server = site.account("keyless")
    joined = server.run(*site.lines["servers"], "--save-only")
    for said in (site.process.log(), joined.stderr):
        assert re.search(r"slotbus job-key export .*\| ssh \S+ slotbus job-key import", said)
    children = command_lines(psutil.Process(site.process.pid).children(recursive=True))
    shown = [site.process.log(), site.host.config.read_text(), server.config.read_text()]
    shown += [str((words, child.environ())) for child, words in children.items()]
    assert not any(material in text for text in shown)


def test_withdrawing_a_laptops_line_withdraws_its_key_once_even_with_no_allocator(site):
    laptop = site.account("laptop")
    laptop.run(*site.issue("ann", "--account", "ann", "--uid", 4321))
    allocator = only_child(site.process.pid, "allocator")
    waiting = laptop.submit_waiting_job()
    allocator.suspend()
    try:
        done = site.host.run("credentials", "withdraw", "ann", check=False)
    finally:
        allocator.resume()
    assert (done.returncode, "as soon as one runs" in done.stderr) == (1, True)
    with site.host.client() as client:
        assert client.job(waiting).wait(60).cause == "key_withdrawn"
    site.host.run("credentials", "withdraw", "ann")
    again = site.issue("ann", "--account", "ann", "--uid", 4321)
    assert Invitation.parse(again[1]).account_key.generation == 1


def test_the_secured_data_is_never_served_without_credentials(site):
    done = site.host.run("kafka", "--data-dir", site.data, "--port", free_port(), check=False)
    assert (done.returncode, "a pool with credentials" in done.stderr) == (1, True)


def test_a_second_up_on_the_same_data_changes_nothing(site):
    before = {path: path.read_bytes() for path in (site.data / "access").iterdir()}
    done = site.host.run("up", "--listen", f"127.0.0.1:{free_port()}", check=False)
    assert (done.returncode, "in use by another Kafka" in done.stderr) == (1, True)
    assert {path: path.read_bytes() for path in before} == before


def test_a_restart_with_no_flag_keeps_leases_credentials_and_withdrawals(site):
    stays = site.account("stays")
    leaves = site.account("leaves")
    lines = site.lines
    stays.run(*lines["users"])
    leaves.run(*lines["servers"], "--save-only")
    wait_grantable(stays, "first")
    with stays.client() as client:
        grant = client.request(gpu=1, node="first", ttl_s=600)
    laptop = site.account("lost")
    laptop.run(*site.issue("bo", "--account", "bo", "--uid", 4322))
    waiting = laptop.submit_waiting_job()
    site.process.terminate()
    site.host.run("credentials", "withdraw", "bo", check=False)
    done = site.host.run("credentials", "withdraw", "servers", check=False)
    assert (done.returncode, "when `slotbus up` next starts" in done.stderr) == (1, True)
    site.up()
    assert site.lines == {"users": lines["users"]}
    assert shlex.split(site.host.run("credentials", "show", "users").stdout)[1:] == lines["users"]
    with stays.client() as client:
        assert client.renew(grant.request_id, grant.token).type == "renewed"
        assert client.job(waiting).wait(60).cause == "key_withdrawn"
    assert "withdrawn" in leaves.run("nodes", check=False).stderr


def test_a_pool_that_began_without_listen_keeps_its_leases():
    site = Site()
    try:
        site.up("--port", site.port)
        with Client(f"127.0.0.1:{site.port}", timeout_s=60) as client:
            grant = client.request(gpu=1, ttl_s=600)
        site.process.terminate()
        site.up("--listen", "127.0.0.1", "--port", site.port, "--no-join-lines")
        assert site.lines == {}
        assert grant.request_id in site.host.run("leases").stdout
    finally:
        site.close()
