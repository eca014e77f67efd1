"""A job that keeps writing what it can open: `probe.py DEVICES FOLDER [leave-daemon]`.

It exits with the status in FOLDER/exit once that exists. With FOLDER/stubborn it outlives SIGTERM.
"""

import errno
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

devices = Path(sys.argv[1])
folder = Path(sys.argv[2])
signals = []


def on_signal(number, _frame):
    signals.append(number)
    if number == signal.SIGTERM and not (folder / "stubborn").exists():
        sys.exit(128 + number)


def can_open(path):
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        return {errno.ENXIO: True, errno.ENODEV: True, errno.EPERM: False}[error.errno]
    return True


def leave_daemon():
    """Its own session, no parent, no environment, and deaf to SIGTERM."""
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if pid := os.fork():
            (folder / "daemon").write_text(str(pid))
            os._exit(0)
        os.execve("/bin/sleep", ["sleep", "300"], {})
    os.wait()


for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
    signal.signal(number, on_signal)
if "leave-daemon" in sys.argv:
    leave_daemon()
for tick in itertools.count():
    minors = sorted(int(path.name) for path in devices.iterdir() if can_open(path))
    seen = {"pid": os.getpid(), "tick": tick, "minors": minors, "signals": signals}
    (folder / "draft").write_text(json.dumps(seen | {"env": dict(os.environ)}))
    (folder / "draft").replace(folder / "seen")
    if (folder / "exit").exists() and (status := (folder / "exit").read_text()):
        sys.exit(int(status))
    time.sleep(0.1)
