import re
import subprocess

from tests.support.processes import own_environment, processes_of


def check_demo_once(command, folder, **env):
    """Grants on named devices, exit 0, and nothing left behind."""
    (temporary := folder / "tmp").mkdir()
    env = own_environment(folder, TMPDIR=temporary, **env)
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert processes_of(folder) == []
    assert list(temporary.iterdir()) == []
    training = re.search(r"granted train-1.*\n +h100-1 +(.*)", done.stdout)
    assert len(set(training[1].split())) == 8
    steps = ["queued evaluate-1", "ended train-1", "granted evaluate-1"]
    assert sorted(steps, key=done.stdout.index) == steps
