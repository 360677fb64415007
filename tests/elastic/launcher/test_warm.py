"""What the warm parent may import for its workers, and what it must leave to them."""

import signal

import psutil
import pytest

from tests.processes import wait_until

LOUD = "import os; os.write(1, b'imported\\n'); "


def launch(covey, library, script, *flags):
    covey.write("site/library.py", LOUD + library)
    path, env = covey.write("own/train.py", script), {"PYTHONPATH": str(covey.folder / "site")}
    done = covey("launch", "--nproc-per-node=2", *flags, path, env=env)
    lines = done.stdout.splitlines()
    return lines.count("imported"), sorted(line for line in lines if line != "imported"), done.stderr


SAY = "\nimport os; os.write(1, f'{library.VALUE}\\n'.encode())"


@pytest.mark.parametrize(("flags", "imports"), [([], 1), (["--cold-start"], 4)])
def test_a_library_is_imported_once_for_all_workers_and_restarts(covey, flags, imports):
    covey.write("own/helper.py", "import os, library\nopen(f'{os.getpid()}.pid', 'w')")
    script = """
        import glob, os, time, helper
        while len(glob.glob("*.pid")) < 2:
            time.sleep(0.01)
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
    """
    assert launch(covey, "", script, "--max-restarts=1", *flags)[0] == imports
    assert len(list(covey.folder.glob("*.pid"))) == 4, "the script's own modules run in each worker"


@pytest.mark.parametrize(
    ("library", "values", "why"),
    [
        ("VALUE = os.getenv('RANK')", ["0", "1"], "reads RANK"),
        (
            "import threading; t = threading.Timer(60, id); t.daemon = True; t.start()\n"
            "def __getattr__(name): return threading.active_count()",
            ["2", "2"],
            "starts a thread",
        ),
        ("import random; random.seed(1)\ndef __getattr__(name): return random.randrange(99)", ["17", "17"], "uses a"),
    ],
)
def test_an_import_that_cannot_be_shared_is_left_to_the_workers(covey, library, values, why):
    _, said, stderr = launch(covey, library, "import library" + SAY)
    assert (said, f"importing library {why}" in stderr) == (values, True)


@pytest.mark.parametrize(
    ("before", "imports", "values"),
    [
        ("os.environ['MODE'] = 'fast'", 1, ["fast", "fast"]),
        ("os.environ.setdefault('MODE', 'fast')", 1, ["fast", "fast"]),
        ("os.environ['MODE'] = os.environ['LOCAL_RANK']", 2, ["0", "1"]),
        ("def prepare(): os.environ.update(MODE='late')\nprepare()", 2, ["late", "late"]),
    ],
)
def test_a_variable_set_before_an_import_is_seen_by_it(covey, before, imports, values):
    script = f"import os\n{before}\nimport library{SAY}"
    assert launch(covey, "VALUE = os.getenv('MODE')", script)[:2] == (imports, values)


def test_unseeded_generators_differ_among_workers(covey):
    script = "import os, numpy.random, random\nfor one in (random, numpy.random): os.write(1, b'%f\\n' % one.random())"
    assert len(set(launch(covey, "", script)[1])) == 4


def test_a_parent_that_is_killed_is_replaced(covey):
    source = """
        import os, time
        print(os.getpid())
        time.sleep(60 * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))
    """
    launcher = covey.start("launch", "--max-restarts=1", covey.write("a.py", source))
    worker = psutil.Process(int(launcher.stdout.readline()))
    [one for one in worker.parents() if "workers.warm" in " ".join(one.cmdline())][-1].kill()
    wait_until(lambda: launcher.poll() is not None)
    assert (launcher.returncode, "1 restart" in launcher.stderr.read()) == (0, True)


DIES = "open(f'{os.getpid()}.pid', 'w'); VALUE = sum('.pid' in name for name in os.listdir())\n"
DIES += "if VALUE <= %d: os.kill(os.getpid(), %d)"


def test_a_parent_that_is_killed_during_its_imports_is_replaced_too(covey):
    imports, said, stderr = launch(covey, DIES % (1, signal.SIGKILL), "import library" + SAY)
    assert (imports, said, "was killed by SIGKILL; starting another" in stderr) == (2, ["2", "2"], True)


@pytest.mark.parametrize(("number", "tries"), [(signal.SIGKILL, 5), (signal.SIGUSR1, 1)])
def test_imports_that_never_get_through_are_given_up(covey, number, tries):
    covey.write("site/library.py", LOUD + DIES % (99, number))
    done = covey("launch", covey.write("own/train.py", "import library"), env={"PYTHONPATH": "site"}, status=1)
    assert (done.stdout.count("imported"), "try --cold-start" in done.stderr) == (tries, True)
