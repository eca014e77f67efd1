import pytest

from slotbus.client import Client
from tests.support import new_id


@pytest.fixture(scope="module")
def live(module_pool):
    """One running pool for a module's tests. Each brings its own node."""
    module_pool.start_core()
    return module_pool


@pytest.fixture
def node(live):
    name = new_id("node")
    live.add_node(name, gpu=2, cpu=16, model="A10", card_memory=24 * 2**30)
    yield name
    live.nodes[name].stop(leaving=True)


@pytest.fixture
def client(live):
    with Client(live.kafka, live.prefix) as connected:
        yield connected
