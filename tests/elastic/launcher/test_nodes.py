"""`covey launch` on a real coordinator and nodes."""

import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

from tests.cluster import SHORT_TIMEOUTS
from tests.elastic.course import CRAWL, TALLY, launcher_timeouts
from tests.movielens import movielens
from tests.processes import living, wait_until, with_words

pytestmark = pytest.mark.services

DEEPFM = Path(__file__).parents[3] / "examples/deepfm/train.py"


def join(cluster, *names, **options):
    for name in names:
        cluster.start_node(name, "--accept=elastic", **options)
    wait_until(lambda: cluster.online() >= set(names), 60)


def launch(cluster, *words):
    return cluster("launch", "--detach", *words).stdout.strip()


def events(cluster, job):
    return "\n".join(f"{one['type']} {one['message']}" for one in cluster.api("GET", f"/v1/jobs/{job}/events"))


def test_nodes_join_and_leave_without_using_up_restarts(cluster, course, unbroken):
    join(cluster.start_server(timeouts=SHORT_TIMEOUTS), "a")
    job = launch(cluster, "--nnodes=1:3", *course.script("--micro=8", each_step=CRAWL))
    course.next(count=3)
    join(cluster, "b", "c")
    course.next(lambda step: step.world == 3, count=9)
    assert re.search(r"has the state of step \d+ from a", cluster.job_log(job))
    cluster.kill(cluster.nodes["a"])  # rank 0's
    course.next(lambda step: step.world == 2, count=6)
    cluster.nodes["b"].terminate()
    course.next(lambda step: step.world == 1)
    course.open("run")
    cluster("wait", job)
    course.assert_close_to(unbroken)
    assert all(step for _, step in course.starts()[1:])
    shown = cluster.job(job)
    assert (shown["attempts"], shown["training"]["restarts"], shown["training"]["step"]) == (1, 0, 153)
    assert "153 steps, 0 restarts, goodput" in cluster("show", job).stdout


def test_workers_restart_while_the_coordinator_is_down_and_end_with_the_same_bytes(cluster, course, reference):
    flags = ("--noisy", "--loaders=1")
    whole = reference(2, *flags)
    join(cluster.start_server(), "a", "b")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = f"--master-port={free.getsockname()[1]}"
    job = launch(cluster, "--nnodes=2", "--max-restarts=2", port, *course.script(*flags, each_step=CRAWL))
    course.next(count=4)
    cluster.kill(cluster.server)
    course.kill(0, after=3)
    course.kill(1, after=3)
    course.open("run")
    wait_until((course.folder / "result.safetensors").exists)
    cluster.start_server()("wait", job)
    assert course.bytes() == whole.bytes()
    assert re.findall(r"rank (\d) on \w was killed by SIGKILL", events(cluster, job)) == ["0", "1"]


def test_with_every_node_lost_a_new_one_goes_on_from_the_coordinators_copy(cluster, course, unbroken):
    join(cluster.start_server(timeouts=SHORT_TIMEOUTS), "a", env=launcher_timeouts(report=0.3))
    job = launch(cluster, *course.script("--save-every=20", each_step="if (step, attempt) == (21, 0): until('never')"))
    wait_until(lambda: any(b"step-0000000020" in one.read_bytes() for one in cluster.home.rglob("index.json")), 60)
    wait_until(lambda: cluster.job(job)["training"]["step"] == 21)
    cluster.kill(cluster.nodes["a"])
    join(cluster, "b")
    cluster("wait", job)
    assert course.starts() == [(1, 0), (1, 20)]
    assert course.bytes() == unbroken.bytes()


def test_a_node_that_is_left_alone_before_its_peer_has_handed_over_takes_the_coordinators_copy(cluster, course):
    def launcher_on(name):
        family = psutil.Process(cluster.nodes[name].pid).children(recursive=True)
        return next(iter(with_words("launcher.on_node import", family)), None)

    join(cluster.start_server(), "a", env=launcher_timeouts(report=0.3))
    gates = "until('go'); (step, attempt) != (21, 0) or until('never')"
    job = launch(cluster, "--nnodes=1:2", *course.script("--save-every=20", each_step=gates))
    course.next()
    join(cluster, "b", env=launcher_timeouts(silence=1))
    joiner = wait_until(lambda: launcher_on("b"))
    joiner.suspend()  # in its imports, with no checkpoint yet to restore
    course.open("go")
    wait_until(lambda: any(b"step-0000000020" in one.read_bytes() for one in cluster.home.rglob("index.json")), 60)
    wait_until(lambda: cluster.job(job)["training"]["step"] == 21)
    holder = launcher_on("a")
    holder.suspend()
    joiner.resume()
    wait_until(lambda: len(course.starts()) > 1, 90)
    holder.kill()
    assert "2: a, b" in events(cluster, job)
    assert course.starts()[:2] == [(1, 0), (1, 20)]


def test_a_cancelled_job_saves_leaves_nothing_and_is_resumed(covey, cluster, course, unbroken, strays):
    join(cluster.start_server(), "a", "b")
    job = launch(cluster, "--nnodes=2", *course.script(each_step=f"step or sh('{strays.script}'); {CRAWL}"))
    course.next(lambda step: step.step == 3)
    assert strays.alive()
    cluster("cancel", job)
    cluster("wait", job, status=1)
    assert not strays.alive()
    last = course.steps()[-1].step
    cluster("pull", job, "--out=out")
    assert "--each-step has changed" in cluster("launch", "--out=out", "--resume", *course.script(), status=2).stderr
    before, stderr = len(course.steps()), cluster("launch", "--out=out", "--resume", "--force", *course.script()).stderr
    assert course.steps()[before].step == last + 1
    assert f"job {job} succeeded" in stderr
    assert "advice from earlier runs: memory has peaked" in stderr
    assert list(covey.folder.glob("out/checkpoints/step-0000000153-*"))
    course.assert_close_to(unbroken)


def test_ranks_on_two_nodes_keep_their_own_values_and_save_a_loop_that_they_break_off(covey, cluster):
    join(cluster.start_server(), "a", "b")
    script = covey.write("a.py", TALLY)
    cluster("launch", "--nnodes=2", "--max-restarts=1", "--out=out", script, "--die-at=4", "--until=7")
    fewer = cluster("launch", "--out=out", "--resume", script, "--die-at=4", "--until=7", status=1).stderr
    assert re.search("(?s)resuming job.*resume with as many workers as before", fewer)  # which is no mere restart
    done = covey("launch", "--nproc-per-node=2", "--out=out", "--resume", script, "--die-at=4", "--until=7")
    assert sorted(done.stdout.splitlines()) == ["rank 0: step 7, total 7", "rank 1: step 7, total 700"]


def test_the_first_failure_is_the_cause_on_whichever_node(cluster, course):
    join(cluster.start_server(), "a", "b")
    script = course.script(each_step="if (step, rank) == (5, 1): raise KeyError('label')")
    stderr = cluster("launch", "--nnodes=2", "--max-restarts=1", *script, status=1).stderr
    assert re.search(r"rank 1 on \w failed with KeyError: 'label'$", stderr)
    assert "Connection" not in stderr
    assert len(course.starts()) == 2


def test_the_node_check_leaves_a_bad_node_out(cluster, course, unbroken):
    join(cluster.start_server(), "a", "c")
    join(cluster, "b", env={"GLOO_SOCKET_IFNAME": "no-such-card"})
    job = launch(cluster, "--nnodes=2:3", "--node-check", *course.script())
    cluster("wait", job)
    assert re.findall(r"left.out\W+(\w+) failed the node check", events(cluster, job)) == ["b"]
    assert course.starts() == [(2, 0)]
    course.assert_close_to(unbroken)


def test_a_job_that_runs_out_of_memory_gets_more_but_not_for_a_memory_error_that_it_raises(covey, cluster):
    join(cluster.start_server(), "a")
    script = covey.write("greedy.py", "import time; held = b'x' * (220 << 20); time.sleep(3); print('it fits')")
    job = launch(cluster, "--memory=200M", script)
    cluster("wait", job)
    assert "it now asks for" in events(cluster, job)
    assert cluster.job_log(job).count("it fits") == 1

    script = covey.write("gpu.py", "raise RuntimeError('CUDA out of memory: it ran out of memory')")
    job = launch(cluster, "--memory=200M", "--max-restarts=0", script)
    cluster("wait", job, status=1)
    assert "CUDA out of memory" in cluster.job(job)["reason"]
    assert "it now asks for" not in events(cluster, job)


def test_deepfm_learns_movielens_while_workers_die_and_nodes_come_and_go(cluster):
    def until(pattern, count=1):
        wait_until(lambda: len(re.findall(pattern, cluster.job_log(job))) >= count, 120)

    def worker_on_a():
        family = living(psutil.Process(cluster.nodes["a"].pid).children(recursive=True))
        forks = [one for one in family if one.num_threads() > 3 and "warm" in str(one.cmdline())]
        return max(forks, key=lambda one: one.cpu_times().user)

    join(cluster.start_server(timeouts=SHORT_TIMEOUTS), "a")
    flags = ("--nnodes=1:2", "--max-restarts=5", "--hang-timeout=120", f"--input=data={movielens()}")
    job = launch(cluster, *flags, DEEPFM, "--batch-size=256")
    until("epoch 1:")
    worker_on_a().kill()
    until(r"(?s)restart 1 of 5.*epoch")
    held = worker_on_a()
    held.suspend()  # or it could finish while the other node starts
    join(cluster, "b")
    wait_until(lambda: "2: a, b" in events(cluster, job), 60)
    with suppress(psutil.NoSuchProcess):
        held.resume()
    until(r"(?s)starting 2 workers.*epoch")
    worker_on_a().kill()
    until("restart 2 of 5")
    cluster.kill(cluster.nodes["a"])
    until("starting 1 worker on b from step")
    cluster("wait", job)
    assert float(re.search(r"test AUC (\S+)", cluster.job_log(job))[1]) >= 0.77
    cluster("pull", job, "--out=out")
    assert (cluster.covey.folder / "out/model/model.safetensors").exists()
    factors = load_file(cluster.covey.folder / "out/model/factors.safetensors")
    assert sorted(factors["ids"][factors["features"] == 0]) == list(range(1, 672))  # no user's row was lost


def test_a_scripts_own_checkpoint_in_its_working_folder_follows_it_to_another_node(covey, cluster):
    script = """
        import pathlib, time
        last = pathlib.Path("ckpt/last.pt")
        if not last.exists():
            last.parent.mkdir()
            last.write_text("first")
            time.sleep(600)
        last.write_text(last.read_text() + open("config.yaml").read())
    """
    covey.write("config.yaml", "-second")
    join(cluster.start_server(), "a")
    job = launch(cluster, covey.write("train.py", script))
    wait_until(lambda: cluster.api("GET", f"/v1/jobs/{job}/outputs"), 60)
    join(cluster, "b")
    cluster.nodes["a"].terminate()
    cluster("wait", job)
    assert cluster("pull", job, "--out=out").stdout == "out/work/ckpt/last.pt\n"
    assert (covey.folder / "out/work/ckpt/last.pt").read_text() == "first-second"
    assert f"resuming job {job}" in cluster("launch", "--out=out", "--resume", "train.py").stderr
    assert (covey.folder / "out/work/ckpt/last.pt").read_text() == "first-second-second"
