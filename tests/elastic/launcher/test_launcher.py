"""`covey launch` on one machine, with scripts that need no torch."""

import json
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.processes import KINDS, living, wait_until

SHOW = """
    import json, os, sys
    os.write(1, json.dumps({**os.environ, "argv": sys.argv[1:], "name": __name__}).encode() + b"\\n")
"""


def shown(stdout):
    return sorted(map(json.loads, stdout.splitlines()), key=lambda one: one["RANK"])


@pytest.mark.parametrize(
    "words",
    [
        "--nproc-per-node 2 --nnodes 1:4 --max-restarts 3 --rdzv-id=x --standalone show.py",
        "--nproc_per_node=2 --nnodes=1 --max_restarts=3 --rdzv_id x --rdzv_backend=c10d --node_rank=0 -m show",
        f"--nproc-per-node=2 --max-restarts=3 --rdzv-id=x --cold-start --no-python {sys.executable} show.py",
    ],
)
def test_it_takes_torchruns_flags_and_sets_its_variables(covey, words):
    covey.write("show.py", SHOW)
    args = ["--max-restarts", "7", "-m", "--", "a b", "$HOME", "--help"]
    first, second = shown(covey("launch", "--env", "OWN=a=b", *words.split(), *args, env={"RANK": "9"}).stdout)
    for rank, variables in enumerate((first, second)):
        expected = {"argv": args, "name": "__main__", "OWN": "a=b", "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
        expected |= dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
        expected |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), "2")
        expected |= {"GROUP_RANK": "0", "NODE_RANK": "0", "GROUP_WORLD_SIZE": "1", "MASTER_PORT": first["MASTER_PORT"]}
        expected |= {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "3", "TORCHELASTIC_RUN_ID": "x"}
        assert {name: variables.get(name) for name in expected} == expected
    assert not (covey.folder / "runs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gone.py", "there is no script gone.py"),
        (".", "is a folder"),
        ("--no-python no-such-program", "there is no program"),
        ("--nproc-per-node two a.py", "takes a number, gpu, cpu or auto"),
        ("--nproc-per-node 0 a.py", "takes 1 to 256"),
        ("--nnodes 3:2 a.py", "a range such as 2:4"),
        ("--nnodes 2:4 a.py", "--nnodes 2:4 needs a coordinator"),
        ("--node-rank 1 a.py", "--node-rank 1 does not fit --nnodes"),
        ("--nnodes 2 --rdzv-backend etcd --rdzv-endpoint a a.py", "takes c10d or static"),
        ("--nnodes 2 --node-rank 1 --runtime r --tensorboard t a.py", "do not go with --runtime"),
        ("--max-restarts -1 a.py", "--max-restarts takes 0 to"),
        ("--hang-timeout soon a.py", "--hang-timeout:"),
        ("--grace soon a.py", "--grace:"),
        ("--memory 1G a.py", "--memory needs a coordinator"),
        ("--input data=gone a.py", "there is no folder gone"),
        ("--secret NOT_SET_ANYWHERE a.py", "NOT_SET_ANYWHERE"),
        ("--out a.py a.py", "a.py"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(covey, words, message):
    covey.write("a.py", "open('ran', 'w')")
    (line,) = covey("launch", *words.split(), status=2).stderr.splitlines()
    assert message in line
    assert [path.name for path in covey.folder.iterdir()] == ["a.py"]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("1 / 0", "failed with ZeroDivisionError: division by zero"),
        ("sys.exit(3)", "exited with status 3"),
        ("os.abort()", "was killed by SIGABRT"),
    ],
)
def test_restarts_are_counted_and_the_first_failure_is_the_cause(covey, failure, cause):
    source = f"""
        import os, resource, signal, sys, time
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, lambda *_: print("told", attempt) or sys.exit(7))
            open(attempt, "w")
            time.sleep(60)
        while not os.path.exists(attempt):
            time.sleep(0.01)
        {failure}
    """
    done = covey("launch", "--nproc-per-node=2", "--max-restarts=2", covey.write("a.py", source), status=1)
    assert done.stdout == "told 0\ntold 1\ntold 2\n"
    assert f"rank 1 {cause}; restart 2 of 2" in done.stderr
    assert done.stderr.splitlines()[-1] == f"error: rank 1 {cause}"
    assert "status 7" not in done.stderr
    assert "goodput" not in done.stderr


@pytest.mark.parametrize("words", ["app/__main__.py", "-m app"])
def test_a_script_finds_itself_and_its_variables_as_under_python(covey, words):
    source = """
        import atexit, os, pickle
        print(os.environ["MODE"], os.path.isabs(__file__))
        os.environ["MODE"] = "late"
        class Own: ...
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))).__name__))
    """
    covey.write("app/__main__.py", source)
    assert covey("launch", "--env=MODE=given", *words.split()).stdout == "given True\nOwn\n"


def test_a_misuse_is_not_restarted(covey):
    stderr = covey("launch", "--max-restarts=3", "-m", "nosuch", status=1).stderr
    assert stderr == "error: rank 0 cannot go on: there is no module nosuch\n"


@pytest.mark.parametrize("ending", ["death", "restart", signal.SIGTERM, signal.SIGKILL, "timeout"])
def test_no_child_of_a_worker_survives(covey, strays, ending):
    source = f"""
        import os, subprocess, time
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            subprocess.run(["sh", {str(strays.script)!r}])
        os.write(1, b"%d\\n" % os.getpid())  # in one piece, or the two ranks' could mix
        time.sleep(60)
    """
    flags = {"restart": ["--max-restarts=1"], "timeout": ["--timeout=6"]}.get(ending, [])
    launcher = covey.start("launch", "--nproc-per-node=2", *flags, "--grace=1", covey.write("a.py", source))
    workers = [psutil.Process(int(launcher.stdout.readline())) for _ in range(2)]
    everything = psutil.Process(launcher.pid).children(recursive=True)
    assert len(strays.alive()) == 2 * len(KINDS)
    if ending in ("death", "restart"):
        workers[1].kill()
    elif ending != "timeout":
        launcher.send_signal(ending)

    if ending == "restart":
        assert launcher.stdout.readline()
        assert not living([*strays.alive(), *workers])
        launcher.terminate()
    launcher.wait(30)
    if ending == signal.SIGKILL:
        wait_until(lambda: not living(everything))
    assert not living([*strays.alive(), *everything])


@pytest.mark.parametrize("to_all", [False, True], ids=["launcher", "as-slurm-does"])
def test_user_signals_reach_the_workers_and_end_nothing(covey, to_all):
    source = """
        import os, signal, time
        heard = set()
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: heard.add(number))
        os.write(1, b"up\\n")
        while len(heard) < 2:
            time.sleep(0.01)
        os.write(1, b"heard both\\n")
        while not os.path.exists("go"):
            time.sleep(0.01)
    """
    launcher = covey.start("launch", "--nproc-per-node=2", covey.write("a.py", source))
    assert [launcher.stdout.readline() for _ in range(2)] == ["up\n"] * 2
    root = psutil.Process(launcher.pid)
    for process in [root, *root.children(recursive=True) * to_all]:
        process.send_signal(signal.SIGUSR1)
        process.send_signal(signal.SIGUSR2)
    assert [launcher.stdout.readline() for _ in range(2)] == ["heard both\n"] * 2
    covey.write("go", "")
    assert ("finished: 0 restarts" in launcher.communicate(timeout=30)[1], launcher.returncode) == (True, 0)


def test_a_worker_that_outlasts_the_grace_period_is_named(covey):
    source = """
        import os, signal, time
        if os.environ["RANK"] == "1":
            signal.signal(signal.SIGTERM, lambda *_: time.sleep(60))
        os.write(1, b"up\\n")
        time.sleep(60)
    """
    launcher = covey.start("launch", "--nproc-per-node=2", "--grace=1", covey.write("a.py", source))
    assert [launcher.stdout.readline() for _ in range(2)] == ["up\n"] * 2
    launcher.terminate()
    killed, interrupted = launcher.communicate(timeout=30)[1].splitlines()
    assert "rank 1 was killed, as it was still running 1s after SIGTERM" in killed
    assert interrupted == "interrupted"


def test_a_second_job_cannot_share_a_folder(covey):
    script = covey.write("a.py", "import time; print('up'); time.sleep(60)")
    assert covey.start("launch", "--out=out", script).stdout.readline() == "up\n"
    assert "another job" in covey("launch", "--out=out", "--resume", script, status=2).stderr


@pytest.mark.parametrize("sample", ["history-1.json", "history-2.json"])
def test_the_advice_draws_on_a_stored_history(covey, sample):
    script = covey.write("a.py", "from covey import elastic; list(elastic.shards(1))")
    covey("launch", script)
    (history,) = (covey.folder / "state/covey/history").iterdir()
    shutil.copy(Path(__file__).parents[2] / "stored" / sample, history)
    assert "more than 1 do not pay, so use --nproc-per-node 1" in covey("launch", script).stderr
