import tempfile

import pytest


@pytest.fixture(autouse=True)
def property_tests_run_in_ram(request, tmp_path_factory):
    """Each example is a small run in a temporary folder, and would spend a quarter of its time on the disk."""
    if not request.node.get_closest_marker("hypothesis"):
        yield
        return
    tmp_path_factory.getbasetemp()  # so that pytest's own folder is settled, and stays on the disk
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", folder)
        yield
