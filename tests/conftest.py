import gc
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

from tests import containers
from tests import postgres as real_postgres
from tests.cluster import Cluster
from tests.fork_server import ForkedProcess
from tests.processes import Strays

# A shell has background commands ignore Ctrl-C, and what the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Idle threads of BLAS and OpenMP would spin on the cores that other tests are waiting for.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Or `podman info`, which a node calls as it starts, would spend a quarter of a second looking its programs up in dpkg.
os.environ.setdefault("DPKG_ADMINDIR", "/nonexistent")

# Each service's marker, with the fixtures, parameters and files by which a test shows that it uses the service.
SERVICES = {
    "browser": {"browser"},
    "docker": {"docker"},
    "kubernetes": {"on_kubernetes"},
    "mlflow": {"mlflow"},
    "podman": {"podman"},
    "postgres": {"postgres", "postgresql"},
    "ray": {"test_ray.py"},
    "s3": {"s3"},
    "slurm": {"on_slurm"},
    "tpm": {"chips"},
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    """These tests spend much of their time waiting for other processes."""
    return len(os.sched_getaffinity(0)) + 1


def pytest_configure(config):
    gc.set_threshold(700, 10, 1000)  # or full collections would walk every framework that a test imports, often
    for service in SERVICES:
        config.addinivalue_line("markers", f"{service}: one of the tests marked `services`, which needs {service}")


def pytest_itemcollected(item):
    """Mark a test for each service that it uses, so that `-m slurm` or `-m "services and not browser"` finds it."""
    if not item.get_closest_marker("services"):
        return
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    used = {item.path.name, *item.fixturenames, *(one for one in parameters if isinstance(one, str))}
    for service, signs in SERVICES.items():
        if used & signs:
            item.add_marker(service)


def pytest_collection_modifyitems(items):
    """First those that fork often, while the workers are small. Then the longest, so that none is left to the end."""
    ranks = {"test_resume.py": -2, "test_templates.py": -1, "test_images.py": -1}
    items.sort(key=lambda item: ranks.get(item.path.name, 0))


def pytest_collection_finish():
    """Or each full collection of garbage would walk every test and all that the tests import."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI skips nothing: {report.longrepr}"
    return report


_READ_AT_START = ("PYTHON", "LC_", "LANG", "TZ", "TMP")


def _surroundings(variables):
    """What a fork would not get from a test: this thread's namespaces, and variables that Python reads as it starts."""
    namespaces = [path.readlink() for path in sorted(Path("/proc/thread-self/ns").iterdir())]
    return namespaces, {name: variables[name] for name in variables if name.startswith(_READ_AT_START)}


PROGRAM = Path(sys.executable).with_name("covey")
FORK_SERVERS_SURROUNDINGS = _surroundings(os.environ)


class Command:
    """The real `covey` command, run in a test's own folder.

    It comes from the fork server, unless it needs a new interpreter or one of Popen's other options. A test of what a
    process has when it starts from nothing, or of its command line, sets `forks` to False.
    """

    def __init__(self, folder, forks=True):
        self.folder, self.forks = folder, forks
        self.program = PROGRAM
        self.started = []

    def start(self, *args, env=None, prefix=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        argv = [*prefix, self.program, *map(str, args)]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("COVEY_")}
        env = inherited | {"XDG_STATE_HOME": str(self.folder / "state")} | (env or {})
        is_plain = not prefix and self.program == PROGRAM and options.keys() <= {"stdout", "stderr", "patch"}
        if self.forks and is_plain and _surroundings(env) == FORK_SERVERS_SURROUNDINGS:
            env = {name: os.fspath(value) for name, value in env.items()}
            self.started.append(ForkedProcess(argv, self.folder, env, **options))
        else:
            self.started.append(subprocess.Popen(argv, env=env, text=True, **{"cwd": self.folder, **options}))
        return self.started[-1]

    def __call__(self, *args, status=0, **options):
        process = self.start(*args, **options)
        stdout, stderr = process.communicate(timeout=150)
        assert process.returncode == status, stderr
        assert "/covey/" not in stderr.replace(str(self.folder), ""), f"a frame of ours is showing:\n{stderr}"
        return subprocess.CompletedProcess(args, status, stdout, stderr)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()


@pytest.fixture
def ram_path():
    """For tests of hundreds of small runs, which would spend most of their time waiting for the disk."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def covey(tmp_path):
    command = Command(tmp_path)
    yield command
    command.close()


@pytest.fixture
def cluster(covey):
    yield Cluster(covey)
    for path in covey.folder.glob("*.log"):
        print(f"--- {path.name}\n{path.read_text()[-3000:]}")
        assert "Traceback" not in path.read_text()


@pytest.fixture(scope="module")
def lasting_cluster(tmp_path_factory):
    """For the tests of one file that leave it as they found it."""
    command = Command(tmp_path_factory.mktemp("cluster"))
    yield Cluster(command).start_server()
    command.close()


@pytest.fixture(scope="session")
def postgres():
    with real_postgres.started() as server:
        yield server


@pytest.fixture(scope="session")
def podman():
    with containers.podman() as engine:
        yield engine


@pytest.fixture(scope="session")
def docker():
    with containers.docker() as engine:
        yield engine


@pytest.fixture
def strays(tmp_path):
    strays = Strays(tmp_path / "strays")
    yield strays
    strays.kill()
