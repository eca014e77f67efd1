"""Other tests look through processes that may end at any moment."""

import subprocess

import psutil

from tests.support import wait_for
from tests.support.processes import command_lines, kill_all


def test_a_zombie_and_a_process_that_has_gone_are_passed_over():
    children = [subprocess.Popen(["sleep", "600"]) for _ in range(3)]
    listed = running, zombie, gone = [psutil.Process(child.pid) for child in children]
    try:
        kill_all([zombie, gone])
        children[2].wait()
        wait_for(lambda: zombie.status() == psutil.STATUS_ZOMBIE, "it to end")
        assert wait_for(lambda: command_lines(listed), "its words") == {running: ["sleep", "600"]}
    finally:
        kill_all(listed)
        for child in children:
            child.wait()
