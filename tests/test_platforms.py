"""Pythons and operating systems other than the one that the tests run on."""

import os
import subprocess
import sys

import pytest

from covey.core import linux


@pytest.mark.parametrize("platform", ["darwin", "win32"])
@pytest.mark.parametrize("module", ["covey.cli", "covey.federated"])
def test_another_system_is_told_what_to_use(platform, module):
    code = f"import sys; sys.platform = {platform!r}; import {module}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "needs Linux" in line, "WSL 2" in line, "container" in line) == (1, True, True, True)


def test_a_file_in_memory_needs_nothing_that_condas_python_lacks(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with os.fdopen(linux.memory_file("a name"), "r+b", buffering=0) as file:
        file.write(b"kept")
        assert (os.pread(file.fileno(), 9, 0), os.get_inheritable(file.fileno())) == (b"kept", False)
    with pytest.raises(OSError, match="Invalid argument"):
        linux.memory_file("long" * 100)
