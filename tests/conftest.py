"""One Kafka for the run, a pool for each test that asks, and none of the user's own settings."""

import contextlib
import logging
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import structlog

from tests.support.brokers import shared_broker
from tests.support.pool import Pool, short_temp_dir
from tests.support.processes import home_in

_KEPT_VARIABLES = ("SLOTBUS_TEST_", "SLOTBUS_DATA", "SLOTBUS_IMAGE", "SLOTBUS_MAVEN_URL")
_RUN_WIDE = pytest.StashKey[contextlib.ExitStack]()


def pytest_configure(config):
    stack = config.stash[_RUN_WIDE] = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    home = short_temp_dir()
    stack.callback(shutil.rmtree, home, ignore_errors=True)
    for name in list(os.environ):
        if name.startswith("SLOTBUS_") and not name.startswith(_KEPT_VARIABLES):
            del os.environ[name]
    os.environ.pop("PYTHONUNBUFFERED", None)  # it would hide output that a verb fails to flush
    os.environ.update(home_in(home))
    if data := os.environ.get("SLOTBUS_DATA"):
        os.environ["SLOTBUS_DATA"] = str(Path(data).resolve())
    _let_children_hear_signals()


def _let_children_hear_signals():
    """`&` and nohup make us ignore these. A child would inherit that, but not a handler."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """The workers, which start after this, inherit the one broker's address."""
    os.environ["SLOTBUS_TEST_KAFKA"] = config.stash[_RUN_WIDE].enter_context(shared_broker())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu") and not hasattr(report, "wasxfail"):
        _refuse_skip(report)
    if report.failed:
        for open_pool in Pool.open_pools:
            report.sections.extend(open_pool.log_tails())
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _refuse_skip(report)
    return report


def _refuse_skip(report):
    if report.skipped and os.environ.get("SLOTBUS_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]} (SLOTBUS_TEST_NO_SKIPS makes this a failure)"


@pytest.fixture(autouse=True)
def _restore_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _forget_a_services_logs():
    """A service that ran in this process has pointed them at a capture, which is about to close."""
    yield
    structlog.reset_defaults()
    for handler in logging.root.handlers[:]:
        if isinstance(handler.formatter, structlog.stdlib.ProcessorFormatter):
            logging.root.removeHandler(handler)


@pytest.fixture(scope="session")
def kafka():
    with shared_broker() as address:
        yield address


@pytest.fixture
def pool(kafka):
    with Pool(kafka) as fresh:
        yield fresh


@pytest.fixture(scope="module")
def module_pool(kafka):
    with Pool(kafka) as fresh:
        yield fresh
