import pytest

from covey.core import linux


@pytest.fixture(autouse=True)
def usual_heap():
    """A plan that is made in pytest's own process sets glibc's thresholds for it."""
    yield
    linux.keep_freed_memory()
    linux.release_freed_memory()
