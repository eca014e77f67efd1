import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def run(program, *args, **options):
    """Its output. A validator that only warns has failed too."""
    if shutil.which(program) is None:
        pytest.skip(f"needs {program} on PATH")
    done = subprocess.run([program, *args], capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr.strip()) == (0, ""), done.stdout + done.stderr
    return done.stdout
