"""Real `slotbus` processes."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from slotbus.runtime.tether import TetheredProcess
from tests.support.waiting import TIMEOUT_S, wait_for

SLOTBUS = (sys.executable, "-P", "-m", "slotbus.cli")


def with_changes(env, changes):
    """A value of None removes the variable."""
    merged = {**env, **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def home_in(folder):
    """The variables that keep Slotbus out of the user's files. The jar cache stays shared."""
    env = {}
    for name in ("CONFIG_HOME", "DATA_HOME", "STATE_HOME", "RUNTIME_DIR"):
        path = folder / f"xdg-{name.partition('_')[0].lower()}"
        path.mkdir(mode=0o700, exist_ok=True)
        env[f"XDG_{name}"] = str(path)
    return env


def own_environment(folder, **changes):
    own = os.environ | home_in(folder) | {"SLOTBUS_STATE_DIR": folder / "state"}
    return with_changes(own, changes)


def run_slotbus(*args, env=None, check=True, timeout=120, **options):
    """Run a verb to its end. `env` is the whole environment."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    command = [*SLOTBUS, *map(str, args)]
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=timeout, **options
    )
    if check and done.returncode:
        words = " ".join(map(str, args))
        raise AssertionError(f"slotbus {words}: exit {done.returncode}\n{done.stdout}{done.stderr}")
    return done


def processes_of(folder):
    """The live processes that inherited `own_environment(folder)`, however deep and detached."""
    found = []
    mark = home_in(folder)["XDG_RUNTIME_DIR"]
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("XDG_RUNTIME_DIR") == mark:
                found.append(process)
    return found


def command_lines(processes):
    """The words of each that still runs. Any process may end, or be a zombie, once it is listed."""
    found = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if words := process.cmdline():
                found[process] = words
    return found


def only_child(pid, word, *, recursive=False):
    """The one running child with that word in its command. A path counts by its last part."""
    children = command_lines(psutil.Process(pid).children(recursive))
    (found,) = (
        child for child, words in children.items() if word in (Path(each).name for each in words)
    )
    return found


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Process:
    """A command in the background. Its stdout and stderr go to one log, kept over restarts."""

    def __init__(self, command, env, log_path, **popen_options):
        self.command = [*map(str, command)]
        self.env = env
        self.log_path = log_path
        self._popen_options = popen_options
        self._start()

    def _start(self):
        with self.log_path.open("ab") as log:
            self._run_start = log.tell()
            self._child = TetheredProcess(
                self.command, env=self.env, stdout=log, stderr=log, **self._popen_options
            )

    @property
    def pid(self):
        return self._child.pid

    @property
    def returncode(self):
        return self._child.poll()

    @property
    def is_running(self):
        return self.returncode is None

    def wait(self, timeout=TIMEOUT_S):
        return self._child.wait(timeout)

    def send_signal(self, number):
        self._child.send_signal(number)

    def kill(self):
        """SIGKILL. Like `terminate`, it waits and gives the exit status."""
        return self._child.kill()

    def ask_to_stop(self):
        self._child.ask_to_stop()

    def terminate(self):
        return self._child.stop(TIMEOUT_S)

    def finish(self, grace_s):
        return self._child.wait_or_kill(grace_s)

    def pause(self):
        self.send_signal(signal.SIGSTOP)

    def resume(self):
        self.send_signal(signal.SIGCONT)

    def restart(self):
        """Run the same command again, after SIGKILL if it still runs. Does not wait for `ready`."""
        self.kill()
        self._start()
        return self

    def log(self, *, this_run=False):
        return self.log_path.read_bytes()[self._run_start if this_run else 0 :].decode(
            errors="replace"
        )

    def wait_log(self, text, timeout=TIMEOUT_S):
        """Wait for text, or a compiled pattern, in what it has logged since it last started."""
        pattern = re.compile(re.escape(text)) if isinstance(text, str) else text

        def logged():
            status = self.returncode
            match = pattern.search(self.log(this_run=True))
            if not match and status is not None:
                raise AssertionError(f"exit {status} before logging {text!r}:\n{self.log()}")
            return match

        return wait_for(logged, f"{text!r} in {self.log_path.name}", timeout)

    def wait_event(self, event, timeout=TIMEOUT_S):
        name = re.escape(event)
        self.wait_log(re.compile(rf'event={name}\s|event(=|": )"{name}"'), timeout)
        return self

    def wait_ready(self, timeout=TIMEOUT_S):
        return self.wait_event("ready", timeout)
