"""One pool for these tests: this machine, and two that only ssh leads to."""

import subprocess

from slotbus.local_kafka import free_port
from tests.anywhere.sshd import make_keys, ssh_command, sshd_command
from tests.support import SLOTBUS, wait_for
from tests.support.processes import home_in, with_changes

FAR = ("far1", "far2")


class _Popen(subprocess.Popen):
    def __exit__(self, failure, *rest):
        if failure:
            self.kill()  # else the failed test would wait for it without end
        super().__exit__(failure, *rest)


class Site:
    """`far2` is reached by its `address` attribute, and nothing listens for `down`."""

    def __init__(self, pool):
        self.pool = pool
        self.keys = pool.dir / "keys"
        self.far_home = pool.dir / "far"
        make_keys(self.keys)
        self.far_home.mkdir()
        (self.far_home / ".bashrc").write_text("echo Welcome to the far machine\n")
        far_env = home_in(self.far_home) | {"HOME": self.far_home}
        port = free_port()
        sshd = pool.spawn(sshd_command(self.keys, "127.0.0.1", port, far_env), name="sshd")
        self.hosts = (
            f"Host far1 127.0.0.2\nPort {port}\nHost *\nHostName 127.0.0.1\nPort {free_port()}"
        )
        pool.env |= {"SLOTBUS_SSH": ssh_command(self.keys, self.hosts)}
        plain = ("--resources", "cpus:8;mem:8192;gpus:2", "--isolation", "environment")
        far_env["SLOTBUS_STATE_DIR"] = None
        self.reporters = {
            "here": pool.start("reporter", "--node", "here", *plain),
            "far1": pool.start("reporter", "--node", "far1", *plain, env=far_env),
            "far2": pool.start(
                *("reporter", "--node", "far2", *plain, "--attributes", "address:127.0.0.2"),
                env=far_env,
            ),
        }
        pool.start_core()
        sshd.wait_log("Server listening")
        self.wait_free("here", *FAR)

    def wait_free(self, *nodes):
        for node in nodes:
            self.pool.wait_grantable(node, {"gpu": 2})

    def popen(self, *args, env=None, **options):
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        command = [*SLOTBUS, *(arg if isinstance(arg, bytes) else str(arg) for arg in args)]
        return _Popen(command, env=with_changes(self.pool.env, env), **options)

    def ending(self, request_id):
        return self.pool.wire.wait_answer(request_id, "ended")


def wait_pid(path):
    return int(wait_for(lambda: path.exists() and path.read_text(), f"a pid in {path.name}"))
