"""Jobs are submitted to three servers with no sshd, and left alone through every kind of crash."""

import contextlib
import json
import os
import re
from typing import NamedTuple

import pytest

from tests.anywhere.servers import PATIENCE_S, printed_joins, three_servers
from tests.support import SLOTBUS, wait_for
from tests.support.jobs import ThrowawayAccount
from tests.support.processes import command_lines, only_child

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1500),
    pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root"),
]

TASKS = 40
# A task ends once the test allows its index, and a job with no index once it allows them all.
# The kernel drops the lock on its card when it dies.
JOB = f"""#!/bin/sh
note() {{ echo "$1 $name ${{SLOTBUS_TASK:-${{RANK:-0}}}} $(hostname) $(id -un)" >>journal; }}
name=$1
exec 9>>"held/$(hostname)-$CUDA_VISIBLE_DEVICES"
flock -n 9 || note shared
note started
until [ -e "allowed-${{SLOTBUS_TASK:-{TASKS}}}" ]; do sleep 0.2; done
note finished
"""


class Note(NamedTuple):
    what: str
    job: str
    task: str  # or rank
    node: str
    account: str


class Lab(contextlib.ExitStack):
    """Each public method is one step of the test, in order."""

    def set_up(self):
        self.servers = first, *others = self.enter_context(three_servers())
        for server in self.servers:
            server.home["XDG_STATE_HOME"] = None  # so root's files are in /var/lib/slotbus
        self.project = first.dir / "project"
        (self.project / "job.sh").write_text(JOB)
        (self.project / "journal").touch()
        for name in (".", "held", "journal"):
            (self.project / name).chmod(0o777)
        self.alice, self.bob = (
            self.enter_context(ThrowawayAccount(name, first.dir)) for name in ("alice", "bob")
        )
        self.up = first.start(*SLOTBUS, "up", "--listen", "gpu1")
        self.up.wait_log("pool is up", PATIENCE_S)
        for_servers, for_users = printed_joins(self.up.log())
        self.reporters = {server.name: server.start(*SLOTBUS, *for_servers) for server in others}
        export, install = re.search(r"slotbus (.*) \| ssh \S+ slotbus (.*)", self.up.log()).groups()
        job_key = first.slotbus(*export.split()).stdout
        for server in others:
            server.slotbus(*install.split(), input=job_key)
        for user in (self.alice, self.bob):
            self._as(user, "gpu2", *for_users)
        for reporter in self.reporters.values():
            reporter.wait_ready(PATIENCE_S)

    def submit_and_leave(self):
        def submit(user, name, *options):
            words = ("submit", "--name", name, "--gpu", "1", *options, "job.sh", name)
            return self._as(user, "gpu2", *words).stdout.strip()

        spread = ("--count", "2", "--spread-by", "node", "--constraint", "node=gpu2|gpu3")
        self.gang = submit(self.alice, "gang", *spread)
        self._wait_for(lambda: len(self._notes("started", "gang")) == 2, "the gang")
        self.array = submit(self.alice, "array", "--array", f"0-{TASKS - 1}")
        both = ("--after-ok", self.gang, "--after-ok", self.array)
        self.report = submit(self.alice, "report", *both)
        self.bobs = submit(self.bob, "bobs", "--after-any", self.gang)
        hers = command_lines(self.alice.processes())
        assert hers  # the gang
        assert [words for words in hers.values() if "slotbus.cli" in words] == []

    def crash_everything_in_turn(self):
        """The running tasks end during each crash, and the next ones must start after it."""
        self._wait_until_waiting(0)
        only_child(self.up.pid, "java", recursive=True).kill()
        self._allow(8)
        self._wait_until_waiting(8)
        only_child(self.up.pid, "allocator").kill()
        self._allow(16)
        self._wait_until_waiting(16)

        self.reporters["gpu2"].kill()
        before = len(self._notes("finished", node="gpu2"))
        self._allow(24)
        self._wait_for(
            lambda: len(self._notes("finished", node="gpu2")) > before, "an orphan's end"
        )
        self.servers[1].start(*SLOTBUS, "reporter")
        self._wait_until_waiting(24)

        self.cut_short = self._notes("started", "array", node="gpu3")[-1].task
        self.servers[2].reboot()
        self.servers[2].start(*SLOTBUS, "reporter")
        # Or the gang's other rank would finish before it is told to stop.
        self._wait_for(lambda: "rebooted" in self._causes(self.gang), "the gang to be stopped")
        self._allow(TASKS + 1)
        self._as(self.bob, "gpu3", "wait", self.report, self.bobs)

    def check_the_journal(self):
        assert self._notes("shared") == []
        finished = [(note.job, int(note.task)) for note in self._notes("finished")]
        once = [("gang", 0), ("gang", 1), ("report", 0), ("bobs", 0)]
        assert sorted(finished) == sorted(once + [("array", index) for index in range(TASKS)])
        started = self._notes("started")
        assert len(started) == len(finished) + 3  # the gang and one task met the reboot
        assert {note.node for note in self._notes("finished", "array")} == {"gpu1", "gpu2", "gpu3"}
        assert {note.node for note in self._notes("finished", "gang")} == {"gpu2", "gpu3"}
        for note in started:
            assert note.account == (self.bob if note.job == "bobs" else self.alice).name
        of_alice = [note for note in self._notes() if note.job != "bobs"]
        assert [note.job for note in of_alice[-2:]] == ["report", "report"]

    def check_the_story(self):
        listed = json.loads(self._as(self.alice, "gpu3", "jobs", "--json").stdout)
        assert [
            (job["name"], job["state"], job["exit_status"], job["tasks"]) for job in listed
        ] == [
            ("gang", "succeeded", 0, {"succeeded": 1}),
            ("array", "succeeded", 0, {"succeeded": TASKS}),
            ("report", "succeeded", 0, {"succeeded": 1}),
        ]
        assert self._causes(self.gang) == ["rebooted", "exit"]
        assert self._causes(f"{self.array}_{self.cut_short}") == ["rebooted", "exit"]
        assert "rebooted" in self._as(self.bob, "gpu1", "jobs", self.gang).stdout

    def audit(self):
        report = json.loads(self.servers[0].slotbus("audit", "--json").stdout)
        assert report["violations"] == []
        assert (report["checked"]["jobs"], report["checked"]["results"] >= TASKS + 7) == (4, True)
        assert report["checked"]["takeovers"] >= 1

    def _as(self, user, node, *words):
        server = next(server for server in self.servers if server.name == node)
        launcher = ("sh", "-c", 'umask 0; exec "$@"', "sh", *user.python_command())
        return server.slotbus(*words, account=user.env, launcher=launcher)

    def _causes(self, name):
        """Of the attempts that ran."""
        (job,) = json.loads(self._as(self.alice, "gpu1", "jobs", name, "--json").stdout)
        return [each["cause"] for each in job["listed"][0]["attempts"] if each["started_at"]]

    def _notes(self, what=None, job=None, node=None):
        lines = (self.project / "journal").read_text().splitlines()
        notes = (Note(*line.split()) for line in lines)
        wanted = {"what": what, "job": job, "node": node}.items()
        return [n for n in notes if all(value in (None, getattr(n, k)) for k, value in wanted)]

    def _allow(self, count):
        for index in range(count):
            (self.project / f"allowed-{index}").touch()

    def _wait_until_waiting(self, allowed):
        """Four cards are the array's, and each has a task that may not end yet."""

        def are_all_waiting():
            return len(self._notes("started", "array")) == allowed + 4

        self._wait_for(are_all_waiting, f"the tasks after the first {allowed}")

    def _wait_for(self, condition, what):
        wait_for(condition, what, PATIENCE_S, 0.3)


def test_jobs_that_were_left_alone_each_succeed_once_through_every_crash():
    with Lab() as lab:
        lab.set_up()
        lab.submit_and_leave()
        lab.crash_everything_in_turn()
        lab.check_the_journal()
        lab.check_the_story()
        lab.audit()
