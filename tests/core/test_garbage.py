import gc
import weakref

import pytest

from covey.core.garbage import full_collections_put_off


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture(autouse=True)
def usual_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(700, 10, 10)
    yield
    gc.set_threshold(*before)


def test_young_garbage_is_freed_and_no_full_collection_runs():
    full_collections = gc.get_stats()[2]["collections"]
    with full_collections_put_off():
        gone = weakref.ref(Cycle())
        kept = [[] for _ in range(500_000)]
        assert gone() is None
        assert gc.get_stats()[2]["collections"] == full_collections
    assert kept
    assert gc.get_threshold() == (700, 10, 10)


@pytest.mark.parametrize(("given", "kept"), [((5000,), (5000, 10, 10)), ((5000, 20, 30), (5000, 20, 30))])
def test_thresholds_that_an_app_sets_as_it_loads_are_kept(given, kept):
    with full_collections_put_off():
        gc.set_threshold(*given)
    assert gc.get_threshold() == kept
