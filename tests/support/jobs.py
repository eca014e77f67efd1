"""A pool that runs submitted jobs: a job key, reporters that hold it, and real accounts.

@pytest.fixture(scope="module")
def site(module_pool):
    with JobSite(module_pool) as made:
        made.start("n1")
        yield made

site.account("alice").cli("submit", "--", "id")     # as a real account, or
site.pool.cli("submit", "--", "id")                 # as whoever runs the tests
"""

import asyncio
import contextlib
import json
import os
import pwd
import random
import secrets
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from slotbus.bus import admin
from slotbus.messages.credentials import hash_secret
from slotbus.messages.jobs import JobSpec
from slotbus.messages.sealed_parts import Paths, Program
from slotbus.runtime.job_key_file import JobKeyFile
from tests.support.processes import SLOTBUS, home_in, kill_all, with_changes
from tests.support.waiting import wait_for
from tests.support.wire import new_id

RESOURCES = "cpus:8;mem:8192;gpus:2"
# The interpreter may lie where only root can read.
_READ_ANYTHING = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")


class ThrowawayAccount:
    """A real account with no password, like one for ssh keys only. `options` go to useradd."""

    def __init__(self, label, folder, *options):
        if os.geteuid() != 0:
            pytest.skip("making an account needs root")
        self.name = f"sb-{label}-{secrets.token_hex(3)}"
        self.home = folder / self.name
        # Not the next free uid, which would inherit what an earlier test's account left behind.
        free = set(range(20_000, 60_000)) - {entry.pw_uid for entry in pwd.getpwall()}
        uid = () if "--system" in options else ("--uid", random.choice(list(free)))
        plain = ("--no-create-home", "--no-log-init", "--home-dir", self.home, "--shell", "/bin/sh")
        _edit_accounts("useradd", *plain, *uid, *options, self.name)
        entry = pwd.getpwnam(self.name)
        self.uid = entry.pw_uid
        self.gid = entry.pw_gid
        self.home.mkdir(mode=0o700)
        names = {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}
        self.env = home_in(self.home) | names
        for path in (self.home, *self.home.iterdir()):
            os.chown(path, self.uid, self.gid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        wait_for(self._kill_processes, f"the processes of {self.name} to go")
        _edit_accounts("userdel", "--force", self.name)

    def modify(self, *options):
        _edit_accounts("usermod", *options, self.name)

    def command(self, *words):
        """With exactly the account's rights."""
        return ["setpriv", f"--reuid={self.uid}", f"--regid={self.gid}", "--init-groups", *words]

    def python_command(self, *words):
        """For a command that starts the tests' own interpreter. It can read any file."""
        return self.command(*_READ_ANYTHING, *words)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.uids().real == self.uid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def _kill_processes(self):
        running = self.processes()
        kill_all(running)
        return not running


class User(ThrowawayAccount):
    """An account at a site. Its commands run in its home folder."""

    def __init__(self, site, label, *options):
        super().__init__(label, site.pool.dir, *options)
        self._site = site

    def key(self, generation=0):
        return self._site.key_of(self.name, self.uid, generation)

    def environment(self, env=None):
        return with_changes(self._site.pool.env, self.env | (env or {}))

    def run(self, command, *, check=True, env=None, **options):
        """Run what `command` or `python_command` gave to its end."""
        defaults = {"cwd": self.home, "timeout": 120, "capture_output": True, "text": True}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        words = [*map(str, command)]
        done = subprocess.run(words, env=self.environment(env), **defaults | options)
        assert not (check and done.returncode), f"{words}: {done.stdout}{done.stderr}"
        return done

    def cli(self, *args, **options):
        return self.run(self.python_command(*SLOTBUS, *args), **options)

    def json(self, *args, **options):
        return json.loads(self.cli(*args, "--json", **options).stdout)


class JobSite(contextlib.ExitStack):
    """Its reporters also take the jobs of the account that runs the tests, even of root."""

    def __init__(self, pool):
        super().__init__()
        self.pool = pool
        self.reporters = {}
        self._accounts = {}
        self.key_file = JobKeyFile(pool.dir / "job-keys" / "job.key", pool.prefix)
        self.key_file.make()
        pool.env["SLOTBUS_JOB_KEY_FILE"] = str(self.key_file.path)
        with ThreadPoolExecutor(1) as thread:  # an async test has a loop running in this one
            self.cluster = thread.submit(asyncio.run, admin.cluster_id(pool.settings)).result()

    def start(self, *nodes, resources=RESOURCES):
        """The table, the allocator and these reporters, all at once."""
        for node in nodes:
            self.start_reporter(node, resources, wait=False)
        self.pool.start_core()
        for node in nodes:
            self.reporters[node].wait_ready()
            self.pool.wait_grantable(node)

    def start_reporter(self, node, resources=RESOURCES, *args, env=None, wait=True):
        """With no cgroups unless `args` say otherwise. Clients get their keys from the first."""
        if "--isolation" not in args:
            args = (*args, "--isolation", "environment")
        env = {"SLOTBUS_ALLOW_SYSTEM_ACCOUNTS": "true"} | (env or {})
        reporter = self.pool.start_reporter(node, resources, *args, env=env, wait=wait)
        if not self.reporters:
            self.pool.env["SLOTBUS_STATE_DIR"] = str(reporter.state_dir)
        self.reporters[node] = reporter
        return reporter

    def account(self, label, *options):
        """The same one for the same label. It is removed when the site closes."""
        if label not in self._accounts:
            self._accounts[label] = self.enter_context(User(self, label, *options))
        return self._accounts[label]

    def key_of(self, name, uid, generation=0):
        job_key = self.key_file.require().job_keys[0]
        return job_key.account_key(self.cluster, self.pool.prefix, name, uid, generation)

    def own_key(self):
        """That of the account which runs the tests."""
        return self.key_of(pwd.getpwuid(os.geteuid()).pw_name, os.geteuid())


def sealed_job(key, argv, folder, *, env=None, **fields):
    """A job as a client makes it: its spec, the spec's bytes, and its sealed parts by number."""
    submission = fields.pop("id", None) or new_id("job")
    defaults = {
        "id": submission,
        "time": time.time(),
        "account": key.account,
        "uid": key.uid,
        "generation": key.generation,
        "key_id": key.key_id,
        "secret_hash": hash_secret(submission, key.secret_for(submission)).hex(),
        "name": "test",
        "terms": {"profile": {"gpu": 1}},
    }
    spec = JobSpec(**defaults | fields)
    raw = spec.encode()
    paths = Paths(folder=os.fsencode(folder), output=os.fsencode(f"{submission}.out"))
    program = Program(
        argv=[os.fsencode(word) for word in argv],
        env={os.fsencode(name): os.fsencode(value) for name, value in (env or {}).items()},
    )
    return spec, raw, [key.seal(raw, part, each) for part, each in enumerate((paths, program))]


def _edit_accounts(*command):
    def has_worked():
        done = subprocess.run([*map(str, command)], capture_output=True, text=True)
        # Tests that run side by side contend for the files' locks.
        assert done.returncode == 0 or "cannot lock" in done.stderr, done.stderr
        return done.returncode == 0

    wait_for(has_worked, f"{command[0]} to get its lock")
