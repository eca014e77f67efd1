"""A quick set of seeds, which must pass, meet every kind of event, and replay exactly."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.simulation.faults import FAULTS
from tests.simulation.run import run_seed

MUST_HAPPEN = {
    *(fault.__name__ for fault in FAULTS),
    *("lost write", "lost ack", "late write", "repeated write", "void batch", "deposed"),
    *("start from a snapshot", "gang", "signal to a job", "refuse"),
    *("released", "expired", "exited", "preempted", "revoked", "max_runtime", "forgotten"),
    *("rename under a job", "heartbeat of a perfect clone", "job found with no record"),
    *("dead sender", "lapsed", "lapsed while waiting", "reprieve"),
}


def test_the_quick_seeds_break_no_guarantee_and_meet_every_fault():
    seen = Counter()
    for seed in range(100):
        try:
            seen += run_seed(seed).seen
        except Exception as error:
            error.add_note(f"Replay it with: python -m tests.simulation --seed {seed} --trace")
            raise
    assert MUST_HAPPEN - seen.keys() == set()


def test_a_seed_replays_exactly_in_another_process_with_other_hashes():
    command = [sys.executable, "-m", "tests.simulation", "--seed", "7"]
    env = os.environ | {"PYTHONHASHSEED": "12345"}
    elsewhere = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env, text=True)
    assert run_seed(8).digest != run_seed(7).digest == elsewhere.strip()
