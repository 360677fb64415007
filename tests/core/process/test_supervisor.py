import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from covey.core import linux
from covey.core.process.supervisor import ProcessTree, describe_exit, signal_command
from tests.processes import KINDS, living, wait_until


@pytest.fixture(params=["cgroup if allowed", "subreaper alone"])
def means(request, monkeypatch):
    if request.param == "subreaper alone":
        monkeypatch.setattr(linux, "new_cgroup_path", lambda: None)
        return "from covey.core import linux; linux.new_cgroup_path = lambda: None\n"
    return ""


def lingering(strays):
    return ["sh", "-c", f"sh {strays.script}; exec sleep 600"]


def test_the_strays_do_outlive_a_plain_subprocess(strays):
    subprocess.run(["sh", strays.script], check=True)
    assert len(strays.alive()) == len(KINDS)


def test_closing_ends_every_descendant(strays, means):
    with ProcessTree(lingering(strays), grace=0.2) as tree:
        strays.wait()
        assert tree.poll() is None
    assert tree.poll() == -signal.SIGTERM
    assert not strays.alive()


def test_the_tree_ends_when_its_command_does(strays, means):
    with ProcessTree(["sh", "-c", f"sh {strays.script}; exit 3"], grace=0.2) as tree:
        assert tree.poll(30) == 3
        assert strays.started() == len(KINDS)
        wait_until(lambda: not strays.alive())


@pytest.mark.parametrize("forks", [False, True], ids=["alone", "with a fork that holds the lifeline"])
def test_the_tree_ends_when_its_owner_is_killed(strays, means, forks):
    code = f"""{means}
import os, sys
from covey.core.process.supervisor import ProcessTree, signal_command
tree = ProcessTree({lingering(strays)!r}, grace=0.2)
if {forks}: os.fork()
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as owner:
        strays.wait()
        guard = next(child for child in psutil.Process(owner.pid).children() if child.children())
        tree = [guard, *guard.children(recursive=True)]
        owner.kill()
        wait_until(lambda: not living(tree))
    assert not strays.alive()


@pytest.mark.parametrize("victim", ["guard", "keeper"])
def test_the_tree_ends_when_one_of_its_keepers_is_killed(strays, means, victim):
    with ProcessTree(lingering(strays), grace=0.2) as tree:
        strays.wait()
        guard = psutil.Process(tree._guard.pid)
        (guard if victim == "guard" else guard.children()[0]).kill()
        assert tree.poll(30) < 0
        wait_until(lambda: not strays.alive())


@pytest.mark.parametrize("end", ["exit", "stop", "keeper", "guard"])
def test_the_cleanup_runs_once_after_the_tree_and_before_the_owner_is_told(strays, tmp_path, means, end, capfd):
    alive = "for file in strays/*.pid; do kill -0 $(cat $file) && echo alive >> log; done"
    cleanup = ["sh", "-c", f"{alive}; sleep 0.1; echo noise; echo $WORD >> log"]
    command = ["sh", strays.script.as_posix()] if end == "exit" else lingering(strays)
    with ProcessTree(command, env={**os.environ, "WORD": "done"}, cwd=tmp_path, grace=0.1, cleanup=cleanup) as tree:
        strays.wait()
        guard = psutil.Process(tree.pid)
        if end == "exit":
            assert tree.poll(30) == 0
        elif end != "stop":
            (guard if end == "guard" else guard.children()[0]).kill()
    assert (tmp_path / "log").read_text() == "done\n"
    assert capfd.readouterr() == ("", "")


def test_the_cleanup_runs_when_the_owner_is_killed_and_leaves_nothing_itself(strays):
    code = f"""
import sys
from covey.core.process.supervisor import ProcessTree, signal_command
tree = ProcessTree(["sh", "-c", "echo; sleep 600"], cleanup=["sh", {str(strays.script)!r}])
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        keepers = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
        wait_until(lambda: not living(keepers))
    assert (strays.started(), strays.alive()) == (len(KINDS), [])


def test_a_cleanup_that_hangs_is_ended(strays, monkeypatch):
    impatient = "from covey.core.process import keeper; keeper._CLEANUP_SECONDS = 0.5; keeper.main()"
    monkeypatch.setattr("covey.core.process.supervisor.python_command", lambda _: [sys.executable, "-c", impatient])
    with ProcessTree(["true"], cleanup=lingering(strays)) as tree:
        assert tree.poll(30) == 0
    assert not strays.alive()


def test_with_a_cleanup_sigterm_goes_to_the_command_alone(tmp_path, means):
    inner = "trap 'touch heard' TERM; touch ready; sleep 600 & wait"
    with ProcessTree(["sh", "-c", 'sh -c "$0" & wait', inner], cwd=tmp_path, grace=0.3, cleanup=["true"]) as tree:
        wait_until((tmp_path / "ready").exists)
    assert (tree.poll(), (tmp_path / "heard").exists()) == (-signal.SIGTERM, False)


def test_it_works_without_root(strays):
    # Root is given up after the imports, since the interpreter may lie where other users cannot read.
    code = f"""
import os, subprocess, sys, psutil
from covey.core.process import supervisor
if os.geteuid() == 0:
    os.chdir({str(strays.script.parent)!r}); os.setgid(65534); os.setuid(65534)
supervisor.confine(grace=0.2)
subprocess.run(["sh", "./start.sh" if os.getuid() == 65534 else {str(strays.script)!r}])
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as owner:
        strays.wait()
        assert [process.uids().effective != 0 for process in strays.alive()] == [True] * len(KINDS)
        owner.kill()
        wait_until(lambda: not strays.alive())


def test_sigterm_comes_first_and_reaches_descendants(tmp_path, means):
    inner = f"trap 'sleep 0.1; touch {tmp_path}/tidied; exit' TERM; touch {tmp_path}/ready; sleep 600 & wait"
    with ProcessTree(["sh", "-c", 'setsid sh -c "$0" & wait', inner], grace=30):
        wait_until((tmp_path / "ready").exists)
    assert (tmp_path / "tidied").exists()


def test_sigkill_waits_for_the_grace_period(tmp_path, means):
    tree = ProcessTree(["sh", "-c", f"trap '' TERM; touch {tmp_path}/ready; sleep 600"], grace=0.5)
    wait_until((tmp_path / "ready").exists)
    started = time.monotonic()
    assert tree.close() == -signal.SIGKILL
    assert time.monotonic() - started >= 0.5


def test_other_processes_are_left_alone(strays, means):
    with subprocess.Popen(["sleep", "600"]) as twin, ProcessTree(["sleep", "600"]) as neighbour:
        with ProcessTree(lingering(strays), grace=0):
            strays.wait()
        assert (twin.poll(), neighbour.poll()) == (None, None)
        twin.kill()


def test_a_child_that_kills_its_whole_group_misses_the_keepers(strays):
    with ProcessTree(["sh", "-c", f"sh {strays.script}; kill -9 0"], grace=0) as tree:
        assert tree.poll(30) == -signal.SIGKILL
    assert not strays.alive()


def test_the_command_gets_its_environment_folder_and_output(tmp_path):
    reader, writer = os.pipe()
    with ProcessTree(
        ["/bin/sh", "-c", 'echo "$A $PWD $1"', "-", "$(id)"], env={"A": "é"}, cwd=tmp_path, output=writer
    ) as tree:
        os.close(writer)
        assert tree.poll(30) == 0
    with os.fdopen(reader) as output:
        assert output.read() == f"é {tmp_path} $(id)\n"


def test_a_missing_program_says_so(capfd):
    with ProcessTree(["no-such-program"]) as tree:
        assert tree.poll(30) == 127
    assert "cannot start no-such-program" in capfd.readouterr().err


@pytest.mark.services
def test_a_cgroup_holds_the_tree_and_is_removed(strays):
    with ProcessTree(lingering(strays), grace=0) as tree:
        strays.wait()
        members = set(map(int, Path(tree._cgroup, "cgroup.procs").read_text().split()))
        assert {process.pid for process in strays.alive()} <= members
    assert not Path(tree._cgroup).exists()


def test_describe_exit():
    assert [describe_exit(3), describe_exit(-9)] == ["exited with status 3", "was killed by SIGKILL"]


def test_a_signal_for_the_command_reaches_it_through_the_keepers(tmp_path):
    script = "trap 'exit 7' USR1; touch up; while :; do sleep 0.05; done"
    with ProcessTree(["sh", "-c", script], cwd=tmp_path) as tree:
        wait_until((tmp_path / "up").exists)
        signal_command(tree.pid, signal.SIGUSR1)
        assert tree.poll(30) == 7
