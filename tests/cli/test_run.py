import json
import os
import pty
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from safetensors.numpy import load_file

from tests.cli.constants import with_constants
from tests.cluster import in_small_mount
from tests.federated import stateful_app
from tests.processes import KINDS, living, wait_until

APP = """
import os, subprocess, time
import numpy as np
from covey.federated import App, FedAvg, Result

app = App()

@app.task
def train(client, model, step):
    {task}
    return Result({{"w": model["w"] + step * client.config.get("scale", 1)}}, metrics={{"loss": 1 / client.round}})

@app.server
def main(run, rounds: int = 2, step: float = 1, size: int = 1):
    {server}
    return FedAvg().fit(run, train, {{"w": np.zeros(size)}}, rounds=rounds, args={{"step": step}})
"""


def write_app(covey, task="pass", server="pass"):
    return covey.write("shift/app.py", APP.format(task=task, server=server))


def test_a_run_prints_results_to_stdout_and_progress_to_stderr(covey):
    write_app(covey)
    done = covey("run", "shift", "--clients", 3, "--set", "step=2.5")
    assert done.stdout == "loss=0.5\nruns/shift-1/model.safetensors\n"
    assert done.stderr == "round 1/2  loss=1\nround 2/2  loss=0.5\n"
    assert load_file(covey.folder / "runs/shift-1/model.safetensors")["w"] == 5

    assert "runs/shift-2/" in covey("run", "shift/app.py", "--clients", 3, "--workers", 0).stdout
    done = covey("run", "shift", "--clients", 3, "--set", "rounds=3", "--resume", "--workers", 0)
    assert done.stderr.startswith("resuming after round 2\nround 3/3  loss=0.3333\nthe model that was here before")
    assert load_file(covey.folder / "runs/shift-2/model.safetensors")["w"] == 3


def test_sites_get_their_config(covey):
    write_app(covey, task="assert client.name != 'west'")
    covey.write("sites.toml", "[north]\nscale = 1\n[south]\nscale = 3\n[west]")
    done = covey("run", "shift", "--sites", "sites.toml", "--out", "out", "--workers", 1, status=1)
    assert "without any part from west" in done.stderr
    assert "client 2 (west) raised AssertionError; its update was left out of round 1" in done.stderr
    assert load_file(covey.folder / "out/model.safetensors")["w"] == 4


def test_a_terminal_gets_a_progress_bar(covey):
    write_app(covey)
    screen, terminal = pty.openpty()
    process = covey.start("run", "shift", "--clients", 2, "--workers", 1, stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while data := os.read(screen, 4096):
            shown += data
    assert process.wait() == 0
    assert all(part in shown.decode() for part in ("━", "2/2", "loss=0.5"))


def test_a_debugger_stops_inside_a_task(covey):
    write_app(covey, task="breakpoint()")
    process = covey.start("run", "shift", "--clients", 1, "--workers", 0, "--set", "rounds=1", stdin=subprocess.PIPE)
    assert "'client-0!'" in process.communicate("p client.name + '!'\ncontinue\n")[0]
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nowhere", "--clients", 2], "there is no nowhere"),
        ([".", "--clients", 2], "has no app.py"),
        (["empty.py", "--clients", 2], "defines no app"),
        (["broken.py", "--clients", 2], "SyntaxError"),
        (["eager.py", "--clients", 2], "put it under `if __name__"),
        (["shift"], "give either --clients N or --sites FILE"),
        (["shift", "--clients", 0], "clients must be a whole number, 1 or more"),
        (["shift", "--clients", 2, "--set", "round=1"], "unknown setting 'round'; this app takes: rounds, step"),
        (["shift", "--clients", 2, "--set", "rounds"], "--set takes name=value"),
        (["shift", "--clients", 2, "--out", "empty.py"], "is a file"),
        (["shift", "--clients", 2, "--force"], "--force goes with --resume"),
        (["shift", "--clients", 2, "--set", "rounds=-1"], "app.py, line 16"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_nothing(covey, args, message):
    covey.write("eager.py", write_app(covey).read_text() + "app.run(clients=1)")
    covey.write("empty.py", "")
    covey.write("broken.py", "def (")
    assert message in covey("run", *args, status=2).stderr
    assert not list(covey.folder.glob("runs/*"))


@pytest.mark.parametrize("where", ["task", "server"])
def test_the_user_sees_their_own_traceback_once_and_can_run_again(covey, where):
    write_app(covey, **{where: "{}['column']"})
    stderr = covey("run", "shift", "--clients", 3, "--workers", 0, "--out", "out", status=1).stderr
    assert (stderr.count("Traceback"), stderr.count("{}['column']")) == (1, 1)
    write_app(covey)
    covey("run", "shift", "--clients", 3, "--workers", 0, "--out", "out")


def test_a_change_to_an_imported_file_needs_force(covey):
    write_app(covey, task="from parts import bias; model['w'] += bias.BIAS")
    covey.write("shift/parts/bias.py", "BIAS = 0")
    args = ("run", "shift", "--clients", 2, "--out", "out", "--resume")
    covey(*args, "--workers", 0)
    covey.write("shift/plot.py", "# not part of the app")
    covey(*args, "--workers", 0)
    covey.write("shift/parts/bias.py", "BIAS = 100")
    assert "the code has changed: parts/bias.py" in covey(*args, "--set", "rounds=3", status=2).stderr
    covey(*args, "--set", "rounds=3", "--force", "--workers", 1)
    assert load_file(covey.folder / "out/model.safetensors")["w"] == 103


@pytest.mark.services
def test_kills_at_random_moments_and_changing_workers_give_the_same_bytes(covey):
    args = ("run", stateful_app.__file__, "--clients", 30, "--set", "rounds=60", "--set", "clients=21", "--resume")
    covey(*args, "--out", "unbroken", "--workers", 0)
    chance = random.Random(0)
    for workers in (2, 3, 0, 1, 2):
        process = covey.start(*args, "--out", "broken", "--workers", workers, start_new_session=True)
        process.stderr.readline()
        time.sleep(chance.random() * 0.1)
        chance.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    covey(*args, "--out", "broken", env={"DIE_IN_ROUND": "60"}, status=-signal.SIGKILL)
    assert "resuming after round 59" in covey(*args, "--out", "broken").stderr
    for name in ("model.safetensors", "metrics.jsonl"):
        assert (covey.folder / "broken" / name).read_bytes() == (covey.folder / "unbroken" / name).read_bytes()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_app_cannot_turn_a_kill_into_a_break(covey, number):
    covey.write(
        "app.py",
        """
        import os, time
        from covey.federated import App
        app = App()

        @app.server
        def main(run):
            try:
                for round in run.rounds(3):
                    time.sleep(60 * (round == 2 and "SLOW" in os.environ))
            except BaseException:
                pass
        """,
    )
    process = covey.start("run", ".", "--clients", 1, "--out", "out", env={"SLOW": "1"})
    process.stderr.readline()
    process.send_signal(number)
    process.communicate()
    assert "round 3/3" in covey("run", ".", "--clients", 1, "--out", "out", "--resume", "--workers", 0).stderr


ENDINGS = {
    "success": (0, lambda process: None),
    "failure": (1, lambda process: None),
    "Ctrl-C": (130, lambda process: os.killpg(process.pid, signal.SIGINT)),
    "SIGTERM": (143, subprocess.Popen.terminate),
    "SIGKILL": (-9, subprocess.Popen.kill),
    "SIGKILL to the group": (-9, lambda process: os.killpg(process.pid, signal.SIGKILL)),
}


@pytest.mark.parametrize(("ending", "workers"), [*((ending, 2) for ending in ENDINGS), ("SIGKILL", 0)])
def test_no_process_survives(covey, strays, ending, workers):
    start = f"subprocess.run(['sh', {str(strays.script)!r}])"
    wait = "[time.sleep(0.01) for _ in iter(lambda: os.path.exists('go'), True)]"
    write_app(covey, task=f"{start}; {wait}; assert {ending != 'failure'}", server=start)
    args = ("run", "shift", "--clients", 2, "--workers", workers, "--set", "rounds=1")
    # The deaf stray uses up the whole grace period. After Ctrl-C the run needs some of it, to end in good order.
    prefix = () if ending == "Ctrl-C" else with_constants({"core.process.supervisor.GRACE_SECONDS": 0.5})
    process = covey.start(*args, prefix=prefix, start_new_session=True)
    strays.wait(times=1 + max(workers, 1))
    assert len(strays.alive()) == len(KINDS) * (1 + max(workers, 1))
    # A listing can miss the children of a parent that exits while it is made.
    wait_until(lambda: set(strays.alive()) < set(psutil.Process(process.pid).children(recursive=True)))
    everything = psutil.Process(process.pid).children(recursive=True) + strays.alive()

    status, end = ENDINGS[ending]
    if ending in ("success", "failure"):
        covey.write("go", "")
    end(process)
    assert process.wait(60) == status
    if status == -9:
        wait_until(lambda: not living(everything))
    assert not living(everything)
    assert ("Traceback" in process.stderr.read()) == (ending == "failure")


@pytest.mark.services
def test_a_model_larger_than_dev_shm_trains(covey):
    write_app(covey, server="assert os.statvfs('/dev/shm').f_blocks * 4096 == 64 << 20")
    args = ("run", "shift", "--clients", 3, "--workers", 2, "--set", "size=12_000_000", "--out", "out")
    covey(*args, prefix=in_small_mount("/dev/shm", 64))
    assert (load_file(covey.folder / "out/model.safetensors")["w"] == 2).all()


@pytest.mark.services
@pytest.mark.parametrize("task", ["pass", "client.state['all'] = model"])
def test_a_full_disk_stops_the_run_with_a_message_and_it_goes_on_afterwards(covey, task):
    write_app(covey, task=f"{task}; client.round == 2 and os.system('[ -e ok ] || cat /dev/zero >disk/fill 2>&-')")
    (covey.folder / "disk").mkdir()
    script = '"$@"; echo status $?; rm disk/fill; touch ok; "$@" && cat disk/out/metrics.jsonl'
    args = ("run", "shift", "--clients", 2, "--set", "size=50000", "--out", "disk/out", "--resume")
    done = covey(*args, prefix=(*in_small_mount("disk", 8), "sh", "-c", script, "-"))
    assert "No space left on device. The committed rounds are safe" in done.stderr
    assert "resuming after round 1" in done.stderr
    assert done.stdout.startswith("status 1")
    assert [json.loads(line)["round"] for line in done.stdout.splitlines()[-2:]] == [1, 2]


def test_help_imports_no_arrays():
    code = "import sys, covey.cli; assert 'numpy' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_missing_dependency_gives_the_command_that_installs_it(covey):
    covey.write("app.py", '# /// script\n# dependencies = ["numpy", "not-here[x]>=2"]\n# ///\nimport not_here')
    stderr = covey("run", "app.py", "--clients", 2, status=2).stderr
    assert stderr == "error: No module named 'not_here'. Install what the app declares: pip install 'not-here[x]>=2'\n"
