"""A machine for tests: a real reporter, device files of major 195, and cgroups of its own."""

import contextlib
import json
import os
import signal
import stat
import sys
from pathlib import Path

import pytest

from slotbus.isolation import ProcessId, hierarchies
from slotbus.isolation.cgroups import Cgroup
from slotbus.messages import Heartbeat
from tests.support import new_id, wait_for

HERE = Path(__file__).parent
MINORS = (2, 3, 0, 1)
UNMANAGED = 9
NOBODY = 65534
# The interpreter may lie where only root can read.
AS_NOBODY = (
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="cgroups and mknod need root")


def card(index, minor):
    return {"id": f"GPU-{index}", "index": index, "major": 195, "minor": minor}


def own_cgroup(controller):
    membership = Path("/proc/self/cgroup").read_text()
    found = (h.folder_of(membership) for h in hierarchies.mounted() if controller in h.controllers)
    return next(found, None)


def is_alive(pid):
    return ProcessId.find(pid) is not None


@contextlib.contextmanager
def cgroup_parent(controllers=(hierarchies.UNIFIED, "devices", "cpu", "memory")):
    """A new cgroup below this process's own in each hierarchy. Gives its name and folders."""
    name = new_id("slotbus-test")
    folders = {c: own / name for c in controllers if (own := own_cgroup(c))}
    for folder in folders.values():
        folder.mkdir(exist_ok=True)
    try:
        yield name, folders
    finally:
        for folder in folders.values():
            _remove(folder)


def _remove(folder):
    def is_gone():
        group = Cgroup({"devices": str(folder)})
        assert os.getpid() not in group.pids()
        group.signal(signal.SIGKILL)
        group.remove()
        return not folder.exists()

    wait_for(is_gone, f"{folder} to go")


@contextlib.contextmanager
def machine_in(pool, mode, nvml=None):
    controller = {"cgroup1": "devices", "cgroup2": hierarchies.UNIFIED}.get(mode)
    if controller is not None:
        own = own_cgroup(controller)
        if os.geteuid() != 0 or not own or not os.access(own, os.W_OK):
            pytest.skip(f"needs root and a writable {mode}")
    with cgroup_parent() if controller is not None else contextlib.nullcontext((None, {})) as made:
        machine = Machine(pool, mode, made[0], made[1].get(controller), nvml)
        try:
            yield machine
        finally:
            machine.reporter.terminate()


class Machine:
    def __init__(self, pool, mode, parent, cgroups, nvml):
        self.pool = pool
        self.mode = mode
        self.cgroups = cgroups
        self.node = new_id(mode)
        self.dir = pool.dir / self.node
        self.devices = self.dir / "dev"
        self.devices.mkdir(parents=True)
        for minor in (*MINORS, UNMANAGED) if parent else ():
            os.mknod(self.devices / str(minor), stat.S_IFCHR | 0o666, os.makedev(195, minor))
        self.set_cards(MINORS)
        listed = ("--driver", "gpu=cards.Factory", "--driver-param", f"gpu.file={self.dir}/cards")
        env = {"PYTHONPATH": HERE, "SLOTBUS_STUCK_AFTER_S": 1, "CUDA_VISIBLE_DEVICES": None}
        self.reporter = pool.start_reporter(
            self.node,
            "cpus:8;mem:8192",
            *(() if nvml else listed),
            *("--isolation", mode, "--kill-grace", "1", "--health-port", "0"),
            *(("--cgroup-parent", parent) if parent else ()),
            env=env | (nvml.env if nvml else {}),
        )
        self.state_dir = self.reporter.state_dir
        self.env = {"SLOTBUS_STATE_DIR": self.state_dir}

    def set_cards(self, minors):
        (self.dir / "draft").write_text(json.dumps([card(*pair) for pair in enumerate(minors)]))
        (self.dir / "draft").replace(self.dir / "cards")

    def cli(self, *args, **options):
        return self.pool.cli(*args, env=self.env, **options)

    def run(self, *options, leave_daemon=False):
        request_id = new_id("job")
        return Probe(self, request_id, ["run", "--id", request_id, *options], leave_daemon)

    def exec(self, request_id, *options):
        return Probe(self, request_id, ["exec", request_id, *options])

    def request(self, profile, **fields):
        return self.pool.wire.request(profile, node=self.node, gpu_resources=True, **fields)

    def heartbeat(self):
        records = self.pool.wire.raw_records("heartbeats")
        return Heartbeat.decode([r for r in records if r.key == self.node.encode()][-1].value)

    def slot_states(self):
        return [slot.state for slot in self.heartbeat().slots]

    def wait_free(self):
        self.pool.wait_grantable(self.node, {"gpu": len(MINORS), "cpu": 8})


class Probe:
    """`probe.py` under `slotbus run` or `exec`."""

    def __init__(self, machine, request_id, arguments, leave_daemon=False):
        self.request_id = request_id
        self._wire = machine.pool.wire
        self.dir = machine.dir / new_id("probe")
        self.dir.mkdir()
        command = [sys.executable, "-I", "-S", HERE / "probe.py", machine.devices, self.dir]
        command += ["leave-daemon"] * leave_daemon
        self.process = machine.pool.start(*arguments, "--", *command, env=machine.env)

    def seen(self):
        """What the job sees from now on, so this also shows that it is running."""

        def read():
            with contextlib.suppress(FileNotFoundError):
                return json.loads((self.dir / "seen").read_text())
            assert self.process.is_running, self.process.log()
            return None

        before = wait_for(read, "the job to start")["tick"]
        return wait_for(lambda: (now := read())["tick"] > before + 1 and now, "the job to go on")

    @property
    def indexes(self):
        grant = self._wire.wait_answer(self.request_id, "granted")
        return [device["index"] for device in grant["slots"][0]["devices"]]

    @property
    def daemon(self):
        return int((self.dir / "daemon").read_text())

    def exit(self, status=0):
        (self.dir / "exit").write_text(str(status))
        return self.process.wait()

    def ending(self):
        return self._wire.wait_answer(self.request_id, "ended")
