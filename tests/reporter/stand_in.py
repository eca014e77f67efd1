"""A real reporter on real Kafka, with the test in the allocator's place."""

import contextlib
import itertools
import os
import signal
from pathlib import Path

import psutil

from slotbus.messages import Attachment, Attachments, Heartbeat
from slotbus.messages.attachments import AttemptStart, Offer, Payload
from slotbus.messages.jobs import attempt_id
from slotbus.messages.sealed_parts import Paths, Program
from slotbus.reporter.identity import sandbox_name
from slotbus.reporter.slot_events import SlotKey
from tests.support import new_id, wait_for
from tests.support.jobs import RESOURCES, sealed_job

_numbers = itertools.count(1)


def text_of(path, containing=""):
    """Waits for the file to have that text, and a whole last line."""

    def read():
        text = path.read_text() if path.exists() else ""
        return containing in text and text.endswith("\n") and text

    return wait_for(read, f"{containing!r} in {path}")


class Attempt:
    """One slot of a job of its own. `spec` has further fields of the `JobSpec`."""

    def __init__(self, node, argv, *, key, folder, spec=None, paths=None, offer=None, **program):
        self._node = node
        self.token = next(_numbers)
        self.folder = folder
        self.spec, self.raw, _ = sealed_job(key, argv, folder, **spec or {})
        self.log = Path(folder) / f"{self.token}.out"
        places = {"folder": folder, "output": "%A.out"} | (paths or {})
        contents = [
            Paths(**{name: os.fsencode(path) for name, path in places.items()}),
            Program(argv=[*map(os.fsencode, argv)], **program),
        ]
        self.sealed = [key.seal(self.raw, *numbered) for numbered in enumerate(contents)]
        card = {"id": "gpu-1", "index": 1, "share": 1}
        held = {"node": node.name, "profile": self.spec.terms["profile"], "devices": [card]}
        fields = {"slot": 0, "task": 0, "attempt": 1, "held": held} | (offer or {})
        index = fields["task"] if self.spec.is_array else None
        request_id = attempt_id(self.token, index, fields["attempt"])
        self.offer = Offer(request_id=request_id, token=self.token, job=self.token, **fields)
        self.attachment = None

    def send_payloads(self):
        common = {"node": self._node.name, "job": self.offer.job, "spec": self.raw}
        payloads = [Payload(**common, part=n, sealed=s).encode() for n, s in enumerate(self.sealed)]
        self._node.pool.wire.send_many(payloads, "payloads", key=self._node.name)

    def answer(self):
        """Offer it, and give the reporter's answer."""
        self._node.listed[self.token] = self.offer
        self._node.list()
        self.send_payloads()
        return self._node.wait(lambda beat: self._own(beat.offers), "an answer to the offer")

    def start(self, **fields):
        answer = self.answer()
        assert answer.state == "ready", answer
        return self.attach(**fields)

    def attach(self, incarnation=None, **fields):
        beat = self._node.heartbeat()
        self.attachment = Attachment(
            **self.offer.model_dump(exclude={"job", "task", "attempt"}),
            reporter=beat.reporter,
            owner=self.spec.account,
            start=AttemptStart(incarnation=incarnation or beat.incarnation, address="head", port=7),
        )
        self.name = sandbox_name(beat.reporter, SlotKey(self.token, self.offer.slot))
        return self.change(**fields)

    def change(self, **fields):
        self.attachment = self.attachment.model_copy(update=fields)
        self._node.listed[self.token] = self.attachment
        self._node.list()
        return self

    def report(self):
        """What the reporter says of it, once it has acted on the last listing."""
        return self._own(self._node.caught_up().slots)

    def ending(self):
        def final(beat):
            report = self._own(beat.slots)
            return report and report.state in ("exited", "rebooted") and report

        return self._node.wait(final, f"{self.offer.request_id} to end")

    def output(self, containing=""):
        return text_of(self.log, containing)

    def release(self):
        """Let a command that ends in `WAIT` go on."""
        (Path(self.folder) / f"{self.token}.go").touch()

    def _own(self, reports):
        return next((report for report in reports if report.token == self.token), None)


# For `sh -c`. It gives up when the test's folder has gone.
WAIT = 'until [ -e "$SLOTBUS_JOB_ID.go" ] || [ ! -d "$PWD" ]; do sleep 0.05; done'


class StandInNode(contextlib.ExitStack):
    def __init__(self, site, *args, env=None, start=None):
        """`start` starts the reporter in another way, given its name."""
        super().__init__()
        self.site = site
        self.pool = site.pool
        self.name = new_id("node")
        self.folder = self.pool.dir / self.name
        self.folder.mkdir()
        self.listed = {}
        self.generations = {}
        self.version = 0
        if start:
            self.reporter = start(self.name).wait_ready()
        else:
            self.reporter = site.start_reporter(self.name, RESOURCES, *args, env=env)
        self.callback(self.kill_jobs)
        self.callback(self.reporter.terminate)

    def attempt(self, *argv, user=None, **options):
        key = user.key() if user else self.site.own_key()
        defaults = {"key": key, "folder": user.home if user else self.folder}
        return Attempt(self, argv, **defaults | options)

    def shell(self, line, **options):
        return self.attempt("sh", "-c", line, **options)

    def list(self):
        self.version = next(_numbers)
        listing = Attachments(
            node=self.name,
            version=self.version,
            slots=[each for each in self.listed.values() if isinstance(each, Attachment)],
            offers=[each for each in self.listed.values() if isinstance(each, Offer)],
            generations=self.generations,
        )
        self.pool.wire.send(listing.encode(), "attachments", key=self.name)

    def clear(self):
        self.listed.clear()
        self.list()

    def heartbeat(self):
        records = self.pool.wire.raw_records("heartbeats")
        return Heartbeat.decode([r for r in records if r.key == self.name.encode()][-1].value)

    def wait(self, condition, what):
        return wait_for(lambda: condition(self.heartbeat()), what)

    def caught_up(self):
        return self.wait(lambda beat: beat.applied >= self.version and beat, "the listing")

    def restart(self):
        self.reporter.restart().wait_ready()

    def shepherd_of(self, attempt):
        status_file = str(self.reporter.state_dir / f"{attempt.name}.status")

        def find():
            for process in psutil.process_iter(["name"]):
                with contextlib.suppress(psutil.Error):
                    is_shepherd = process.info["name"] == "sb-shepherd"
                    if is_shepherd and status_file in (f.path for f in process.open_files()):
                        return process
            return None

        return wait_for(find, "the shepherd")

    def kill_jobs(self):
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SLOTBUS_LEASE_NODE") == self.name:
                    process.send_signal(signal.SIGKILL)
