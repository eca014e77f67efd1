"""What the reporter asks of systemd, with a stand-in for it. `make vm` tries the real one."""

import contextlib
import os

import pytest

from slotbus.isolation import IsolationError, scope

SYSTEMD_RUN = """#!/bin/sh
case "$*" in *"$(cat "$0.unknown")"*) cat "$0.refusal"; exit 1 ;; esac
printf '%s\\n' "$@" >"$0.asked"
while [ "$1" != -- ]; do shift; done
shift
exec "$@"
"""
SYSTEMCTL = """#!/bin/sh
[ ! -e "${0%/*}/systemd-run.asked" ] || echo /no-such.slice/slotbus-jobs.scope
"""


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Gives the words with which the scope began, under a systemd that refuses one property."""
    monkeypatch.setattr(os, "defpath", f"{tmp_path}:{os.defpath}")
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setattr(scope, "_holders", holders := [])
    for name, text in {"systemd-run": SYSTEMD_RUN, "systemctl": SYSTEMCTL}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def hold(unknown="nothing=", refusal=""):
        (tmp_path / "systemd-run.unknown").write_text(unknown)
        (tmp_path / "systemd-run.refusal").write_text(refusal)
        assert scope.hold().name == scope.SCOPE
        return (tmp_path / "systemd-run.asked").read_text().splitlines()

    yield hold
    with contextlib.ExitStack() as ending:
        for holder in holders:
            ending.enter_context(holder)


def test_the_scope_is_delegated_and_outlives_a_job_that_runs_out_of_memory(ask):
    assert {"--property=Delegate=yes", "--property=OOMPolicy=continue"} <= set(ask())


@pytest.mark.parametrize(
    "refusal",
    [
        "Unknown assignment: OOMPolicy=continue",
        "Failed to start transient scope unit: Cannot set property OOMPolicy, or unknown property.",
    ],
)
def test_a_systemd_with_no_such_policy_still_delegates_it(ask, refusal):
    assert "--property=Delegate=yes" in ask("OOMPolicy=", refusal)


def test_any_other_refusal_is_reported(ask):
    with pytest.raises(
        IsolationError, match=r"did not delegate slotbus-jobs\.scope: Access denied"
    ):
        ask("--scope", "Access denied")
