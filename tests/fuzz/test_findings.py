"""Every input that once broke a parser, and the seeds that led to them."""

from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS, run_target

FOUND = sorted(Path(__file__).with_name("found").iterdir())


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.name)
def test_a_finding_is_taken_or_refused_without_a_crash(path, tmp_path):
    run_target(path.stem, path.read_bytes(), tmp_path)


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_are_valid(name, tmp_path):
    """A seed that is refused at once would leave the rest of its parser unfuzzed."""
    for seed in TARGETS[name].seeds:
        assert TARGETS[name].run(seed, tmp_path) is not None
