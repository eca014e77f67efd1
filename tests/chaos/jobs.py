"""Real jobs under `slotbus run`, which notice if their card is shared or they are killed."""

import random
from collections import Counter

from tests.chaos.cluster import card_locks
from tests.chaos.users import Users

# The lock stands for the card, and the kernel drops it when the job dies.
_JOB = """
    exec 9<"$1-$CUDA_VISIBLE_DEVICES"
    flock -n 9 || { echo shared; exit 1; }
    echo started; sleep "$2"; echo done
"""


class Jobs:
    """A user on each machine competes for its cards with the submitted jobs."""

    def __init__(self, cluster):
        self.outcomes = Counter()
        self.failures = []
        self._pool = cluster.pool
        self._users = Users()
        for reporter in cluster.reporters:
            self._users.add(self._keep_running, reporter)

    def stop(self):
        self._users.stopping.set()

    def finish(self):
        if not self._users.stop_and_wait():
            self.failures.append("a job never got its slot, or never ended")

    def _keep_running(self, reporter):
        card = card_locks(self._pool) / reporter.state_dir.name
        # Each takeover restarts TTLs, so a long one would never free the lease of a user who left.
        options = ["--gpu", 1, "--ttl", "5s", "--state-dir", reporter.state_dir]
        # A run asks for its node by name, so one that waits across a rename is never served.
        options += ["--wait", "60s"]
        while not self._users.stopping.is_set():
            command = ["sh", "-c", _JOB, "job", card, random.randint(8, 20)]
            run = self._pool.start("run", *options, "--", *command)
            status = run.wait(None)
            log = run.log()
            said = set(log.splitlines())
            if "shared" in said:
                self.failures.append(f"two jobs ran on a card of {reporter.node}")
            elif "Traceback" in log or ("started" in said and (status or "done" not in said)):
                self.failures.append(f"a job on {reporter.node} ended with {status}:\n{log}")
            elif "started" in said:
                self.outcomes["ran to their end"] += 1
            else:
                self.outcomes["were refused during a fault"] += 1
                self._users.stopping.wait(5)
