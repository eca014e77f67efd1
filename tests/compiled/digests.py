"""python -m tests.compiled.digests SEEDS: prints a digest of all that each seed's pool wrote."""

import sys
from unittest.mock import patch

from tests.simulation.bugs import Bugs
from tests.simulation.run import run_seed


def only_note(bugs, _site, subject):
    """A compiled class takes no patches, so these pools meet no planted bugs."""
    bugs.subjects.add(subject)


if __name__ == "__main__":
    with patch.object(Bugs, "plant", only_note):
        for seed in range(int(sys.argv[1])):
            print(seed, run_seed(seed).digest)
