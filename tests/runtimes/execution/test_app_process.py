import errno
import fcntl
import json
import os
import socket
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import psutil
import pytest

import covey
from covey.core.errors import CoveyError
from covey.protocol.bundles.bundle import pack
from covey.runtimes.execution.app_process import AppProcess, ProcessEnding
from tests.processes import living, wait_until

STOPPED = ProcessEnding(None, "it was stopped before it had started", False)


@pytest.fixture
def start(tmp_path):
    """Starts an app whose own code stands in for our module. `finish()` returns its one ending and its log."""
    started = []

    def start(code="pass", dependencies=(), **options):
        folder = tmp_path / f"app {len(started)}"
        folder.mkdir()
        entry, log, endings = folder / "probe.py", folder / "log", []
        block = f"# /// script\n# dependencies = {json.dumps(dependencies)}\n# ///\n"
        entry.write_text(f"{block}import os, sys, time\ndef main():\n    {code}\n")
        pack(folder, [entry], entry, folder / "zip")
        defaults = {
            "archive": lambda: folder / "zip",
            "unpack_to": folder / "unpacked",
            "environments": tmp_path / "the environments",
            "variables": {"PYTHONPATH": str(folder), "COVEY_GIVEN": "1"},
            "cwd": tmp_path,
        }
        process = AppProcess(**defaults | options, module="probe", log=log, ended=endings.append)
        started.append(process)

        def finish():
            process.join()
            (ending,) = endings
            return ending, log.read_text() if log.exists() else ""

        process.finish = finish
        return process

    yield start
    for process in started:
        process.stop()
        process.join()


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """Makes wheels in a folder that is uv's only source, with empty stand-ins for what every environment gets."""
    folder = tmp_path / "wheels"
    folder.mkdir()
    monkeypatch.setenv("PIP_FIND_LINKS", f"{folder} {tmp_path / 'missing'}")
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("UV_FIND_LINKS", raising=False)

    def wheel(name, extra=""):
        with zipfile.ZipFile(folder / f"{name}-99-py3-none-any.whl", "w") as archive:
            archive.writestr(f"{name}.py", "")
            archive.writestr(
                f"{name}-99.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 99\n{extra}"
            )
            archive.writestr(f"{name}-99.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            archive.writestr(f"{name}-99.dist-info/RECORD", "")

    for name in ("numpy", "ml_dtypes", "safetensors", "cryptography"):
        wheel(name)
    return wheel


def test_an_app_without_dependencies_runs_on_our_python_without_our_token(start, tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_TOKEN", "secret")
    code = "print(sys.executable, sys.argv[-1], os.getcwd(), *[v for v in os.environ if 'COVEY' in v]); sys.exit(3)"
    there = tmp_path / "app 0/unpacked"
    assert start(code).finish() == (
        ProcessEnding(3, None, False),
        f"{sys.executable} {there}/probe.py {tmp_path} COVEY_GIVEN COVEY_WITHHELD\n",
    )
    assert there.with_name("log").stat().st_mode & 0o777 == 0o600


def test_stop_ends_a_running_app_and_its_children(start, tmp_path):
    process = start("os.system('setsid sleep 600 & echo $!'); time.sleep(600)")
    log = tmp_path / "app 0/log"
    child = psutil.Process(int(wait_until(lambda: log.exists() and log.read_text())))
    process.stop()
    assert process.finish()[0] == ProcessEnding(-15, None, False)
    assert not living([child])


def test_stop_during_the_fetch(start, tmp_path):
    fetched = threading.Event()
    process = start(archive=lambda: fetched.wait() and tmp_path / "app 0/zip")
    process.stop()
    fetched.set()
    assert process.finish() == (STOPPED, "")


@pytest.mark.parametrize(
    ("error", "disk_full"), [(OSError(errno.ENOSPC, "full"), True), (CoveyError("gone"), False), (KeyError(1), False)]
)
def test_a_failed_fetch_is_reported(start, error, disk_full):
    def archive():
        raise error

    ending, _ = start(archive=archive).finish()
    assert (ending.status, ending.disk_full) == (None, disk_full)
    assert str(error) in ending.problem


def test_an_environment_is_built_once_and_holds_this_covey_alone(start, wheel, tmp_path):
    wheel("tiny", "Requires-Dist: covey\n")
    code = (
        "import tiny, covey, importlib.util as u; assert not u.find_spec('pytest'); "
        "assert not os.spawnl(os.P_WAIT, sys.executable, sys.executable, '-c', 'import covey'); "
        "print(os.path.realpath(covey.__file__))"
    )
    success = (ProcessEnding(0, None, False), f"{Path(covey.__file__).resolve()}\n")
    assert [process.finish() for process in [start(code, ["tiny"]), start(code, ["tiny"])]] == [success] * 2
    (ready,) = tmp_path.glob("the environments/*/ready")
    assert list(ready.parent.glob("venv/lib/*/site-packages/**/tiny*.pyc"))
    witness, link = ready.with_name("witness"), ready.parent / "source/covey"
    witness.touch()
    link.unlink()
    link.symlink_to("an older copy")
    assert start(code, ["tiny"]).finish() == success
    assert witness.exists()

    ready.unlink()  # as a kill in mid-build leaves it
    with ready.parent.with_suffix(".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        waiting = start(code, ["tiny"])
        wait_until((tmp_path / "app 3/unpacked").exists)
        waiting.stop()
        assert waiting.finish() == (STOPPED, "")
    assert start(code, ["tiny"]).finish() == success
    assert not witness.exists()


def test_a_failed_install_shows_what_uv_said(start, wheel):
    wheel("tiny")
    ending, _ = start(dependencies=["tiny>99"]).finish()
    assert (ending.status, ending.disk_full) == (None, False)
    assert "No solution found" in ending.problem


def test_stop_during_an_install(start, tmp_path, monkeypatch):
    before = set(psutil.Process().children(recursive=True))
    with socket.create_server(("127.0.0.1", 0)) as silent_index:
        silent_index.settimeout(30)
        for name in [name for name in os.environ if name.startswith("UV_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{silent_index.getsockname()[1]}/simple")
        process = start(dependencies=["tiny"])
        with silent_index.accept()[0]:
            installing = set(psutil.Process().children(recursive=True)) - before
            process.stop()
            assert process.finish() == (STOPPED, "")
    assert installing
    assert not living(installing)
    assert not list(tmp_path.glob("the environments/*/ready"))


@pytest.mark.services
def test_packages_come_from_the_index(start):
    assert start("import six, covey.core.values.codec", ["six"]).finish() == (ProcessEnding(0, None, False), "")


def test_a_node_stays_small():
    code = (
        "import sys, covey.runtimes.execution.app_process, "
        "covey.protocol.bundles.packing, covey.protocol.bundles.signing; "
        "assert not sys.modules.keys() & {'numpy', 'pydantic', 'covey.federated', 'uv', 'pathspec', 'cryptography'}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
