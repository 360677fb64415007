import fcntl
import os

import pytest

from tests.conftest import Command
from tests.elastic.course import Course


@pytest.fixture(autouse=True)
def batch_scheduling():
    """On busy cores, gloo's network thread takes the core from the holder of a lock, and then spins on that lock.

    Under this policy, which all that a test starts inherits, a thread that wakes up waits for its turn.
    """
    policy = os.sched_getscheduler(0)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    yield
    os.sched_setscheduler(0, policy, os.sched_param(0))


@pytest.fixture
def course(tmp_path):
    return Course(tmp_path / "course")


@pytest.fixture(scope="session")
def reference(tmp_path_factory, worker_id):
    """Gives a course in which nothing has gone wrong. Each is run once, for all of pytest's processes."""
    ours = tmp_path_factory.getbasetemp()
    shared = ours if worker_id == "master" else ours.parent

    def run(workers, *flags):
        folder = shared / "".join([f"reference-{workers}", *flags])
        course = Course(folder / "course")
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "done").exists():
                Command(folder)("launch", f"--nproc-per-node={workers}", *course.script(*flags))
                (folder / "done").touch()
        return course

    return run


@pytest.fixture(scope="session")
def unbroken(reference):
    """One worker, and nothing goes wrong."""
    return reference(1)
