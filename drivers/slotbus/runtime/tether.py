"""Child processes that end with their parent, however it ends."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

STOP_GRACE_S = 20

# Its input closes when the parent dies. Unlike PR_SET_PDEATHSIG, this does not depend on Linux or
# on which thread started the child.
_WATCHER = """
read -r _
kill -TERM "$1" && kill -CONT "$1" || exit
ticks=$(($2 * 10))
while [ $((ticks -= 1)) -ge 0 ]; do sleep 0.1; kill -0 "$1" || exit; done
kill -KILL "$1"
"""


class TetheredProcess:
    """Runs in a session of its own, so a terminal's Ctrl-C reaches only the parent."""

    def __init__(self, command: Sequence[str], **popen_options: Any) -> None:
        self.popen = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, **popen_options
        )
        self.pid = self.popen.pid
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER, "slotbus-tether", str(self.pid), str(STOP_GRACE_S)],
            env=os.environ | {"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def poll(self) -> int | None:
        """The exit status, negative for a signal, or None while it runs."""
        return None if self.popen.poll() is None else self.wait()

    def wait(self, timeout_s: float | None = None) -> int:
        status = self.popen.wait(timeout_s)
        with self._watcher:  # the process id is free for reuse now
            self._watcher.kill()
        return status

    def send_signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def ask_to_stop(self) -> None:
        self.send_signal(signal.SIGTERM)
        self.send_signal(signal.SIGCONT)

    def stop(self, grace_s: float = STOP_GRACE_S) -> int:
        self.ask_to_stop()
        return self.wait_or_kill(grace_s)

    def wait_or_kill(self, grace_s: float = STOP_GRACE_S) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(grace_s)
        return self.kill()

    def kill(self) -> int:
        self.send_signal(signal.SIGKILL)
        return self.wait()
