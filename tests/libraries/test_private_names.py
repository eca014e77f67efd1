"""The private names of Faust and aiokafka that we rely on exist, and each sits in one adapter."""

import ast
import inspect
import re
import sys
from pathlib import Path

import aiokafka
import faust
import mode
import pytest
from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import AIOKafkaConnection, SaslGSSAPIAuthenticator
from aiokafka.producer.message_accumulator import MessageAccumulator, MessageBatch
from faust.transport.drivers import aiokafka as driver

from slotbus.bus import aiokafka_internals
from slotbus.table import app, transport
from tests.support import wait_for

ROOT = Path(__file__).parents[2]
# By adapter: each class of the library, and the names of it that the adapter uses or replaces.
RELIED_ON = {
    aiokafka_internals: {
        AIOKafkaAdminClient: "_client _send_request",
        AIOKafkaClient: "_conns get_random_node close",
        AIOKafkaConnection: "_writer send _send_sasl_token",
        AIOKafkaConsumer: "_client _fetch_max_wait_ms _isolation_level",
        SaslGSSAPIAuthenticator: "_step",
        AIOKafkaProducer: "_closed _message_accumulator _sender",
        MessageAccumulator: "_batches _pending_batches reenqueue fail_all",
        MessageBatch: "_drain_waiter",
    },
    transport: {
        driver.AIOKafkaConsumerThread: "_create_consumer _ensure_consumer tp_last_committed_at",
        driver.Consumer: "_acked _acked_index _committed_offset _get_active_partitions _getmany "
        "_read_offset _thread _to_message",
    },
}
# All other methods of our subclasses must override one of the library's.
OWN_METHODS = {"__init__", "abandon", "_may_deliver", "_is_changelog"}
OWN_FIELDS = {"_fetching"}
LIBRARIES = (aiokafka, faust, mode)


def is_library(owner):
    return owner.__module__.partition(".")[0] in {library.__name__ for library in LIBRARIES}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def tree_of(path):
    return ast.parse(Path(path).read_text())


def private_attributes(tree):
    return [n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and is_private(n.attr)]


def overrides():
    for module in (transport, app):
        for ours in vars(module).values():
            is_ours = inspect.isclass(ours) and ours.__module__ == module.__name__
            if is_ours and is_library(ours.__base__):
                for name, member in vars(ours).items():
                    if callable(member) and name not in OWN_METHODS:
                        yield pytest.param(ours, name, id=f"{ours.__name__}.{name}")


@pytest.fixture(scope="module")
def library_source():
    folders = [Path(library.__file__).parent for library in LIBRARIES]
    return "\n".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))


@pytest.mark.parametrize("adapter", RELIED_ON, ids=lambda module: module.__name__)
def test_each_name_that_an_adapter_uses_is_still_there_and_still_read(adapter, library_source):
    listed = {(owner, n) for owner, names in RELIED_ON[adapter].items() for n in names.split()}
    used = {node.attr for node in private_attributes(tree_of(adapter.__file__))}
    assert used - OWN_METHODS - OWN_FIELDS == {name for _, name in listed if is_private(name)}
    for owner, name in listed:
        source = "".join(inspect.getsource(base) for base in owner.__mro__ if is_library(base))
        assert re.search(rf"def {name}\(|self\.{name}(: .*)? = ", source), (owner, name)
        assert re.search(rf"\.{name}\b(?!(: .*)? = )", library_source), (owner, name)


@pytest.mark.parametrize(("ours", "name"), list(overrides()))
def test_each_override_replaces_something_that_the_library_calls(ours, name, library_source):
    override = getattr(ours, name)
    original = getattr(ours.__base__, name)
    assert re.search(rf"\.{name}\b", library_source)
    if inspect.isclass(override):
        assert issubclass(override, original) or original is None
        return
    assert inspect.iscoroutinefunction(override) == inspect.iscoroutinefunction(original)
    theirs = inspect.signature(original).parameters.values()
    passed = [p for p in theirs if p.kind == p.POSITIONAL_OR_KEYWORD]
    inspect.signature(override).bind(*passed)


def test_no_other_module_reaches_into_the_libraries():
    adapters = {Path(module.__file__).resolve() for module in RELIED_ON}
    checked = []
    for path in ROOT.glob("*/slotbus/**/*.py"):
        uses_library = re.search(r"^(from|import) (aiokafka|faust|mode)\b", path.read_text(), re.M)
        if uses_library and path.resolve() not in adapters:
            checked.append(path.name)
            foreign = [
                ast.unparse(node)
                for node in private_attributes(tree_of(path))
                if ast.unparse(node.value) not in ("self", "os")
            ]
            assert foreign == [], path
    assert {"reader.py", "writer.py", "app.py"} <= set(checked)


# Runs Faust's check as after a long life, with records waiting, once a partition has committed.
AGED_TABLE = """
import sys
from aiokafka import TopicPartition
from slotbus.cli.main import main
from slotbus.table.transport import Consumer

def verify_event_path(self, now, tp):
    if tp.topic.endswith("heartbeats") and self._committed_offset.get(tp):
        thread = self._thread
        thread.time_started = now - 1000
        thread._log_slow_processing_commit = lambda text, *_: print(text, file=sys.stderr)
        assignment = thread._ensure_consumer()._subscription.subscription.assignment
        state = assignment.state_value(TopicPartition(*tp))
        state.highwater = state.position + 1000
        thread.verify_event_path(now, tp)
        print("checked", file=sys.stderr, flush=True)

Consumer.verify_event_path = verify_event_path
main()
"""


def test_a_healthy_table_is_not_said_to_have_never_committed(pool):
    table = pool.spawn([sys.executable, "-c", AGED_TABLE, "table"])
    wait_for(lambda: table.log().count("checked") >= 4, "Faust's check to run")
    assert "not committed" not in table.log()
