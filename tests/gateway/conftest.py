import pytest

from tests.gateway.scene import CARDS, IDLE_AFTER, set_scene
from tests.gateway.serving import Gateway


@pytest.fixture(scope="module")
def gateway(module_pool):
    """Started before the pool has topics, so that it must follow everything live."""
    served = Gateway(module_pool, *IDLE_AFTER)
    module_pool.start_core()
    set_scene(module_pool)
    served.wait_ready().wait_cards(**CARDS)
    return served
