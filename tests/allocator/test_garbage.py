import gc
import weakref

import pytest

from slotbus.allocator import garbage


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    gc.collect(0)  # many young objects from an earlier test would make a collection due
    yield
    gc.enable()


def test_young_garbage_is_collected_by_the_count_of_decisions(no_automatic_collection):
    young = garbage.YoungObjects(seq=1_000_000)
    cycle = weakref.ref(Cycle())
    young.collect_if_due(1_000_001)
    assert cycle() is not None
    young.collect_if_due(1_100_000)
    assert cycle() is None
