import json
import signal
import time
from pathlib import Path

import psutil
import pytest

from covey.coordinator.timeouts import DEFAULT_TIMEOUTS
from tests.cluster import SHORT_TIMEOUTS, Relay, in_small_mount, outputs, running
from tests.deployment import faulty_app
from tests.processes import living, wait_until

APP = faulty_app.__file__


def simulated(covey, *flags):
    covey("run", APP, *flags, "--out", "simulated", "--workers", 0)
    return outputs(covey.folder / "simulated")


def failures(cluster, id):
    return [json.loads(line)["failures"] for line in cluster.finish(id)[1].splitlines()]


def around(*steps):
    return [f"{when} {step}" for step in steps for when in ("before", "after")]


@pytest.mark.timeout(600)
def test_the_coordinator_is_killed_at_each_commit_point(covey, cluster):
    flags = ("--clients", 3, "--set", "rounds=30")  # the order of a sum shows from three on
    cluster.start_server().start_nodes(3)
    cluster.kill(cluster.server)
    follower = None
    for point in [
        *around("coordinator.store.jobs.add", "coordinator.store.jobs.lease", "coordinator.store.jobs.check_lease"),
        *around(
            "coordinator.store.tasks.open_exchange",
            "core.storage.blobs.PartialBlob.sync",
            "core.storage.blobs.PartialBlob.finish",
        ),
        *around(
            "coordinator.job_files.inbox.Inbox.deliver",
            "coordinator.store.tasks.answer",
            "core.storage.blobs.BlobStore.sweep",
        ),
        *around("coordinator.store.jobs.end"),
    ]:
        cluster.start_server(patch="tests.deployment.mortal_server", env={"DIE_AT": point})
        follower = follower or covey.start("run", APP, *flags, "--out", "out", env=cluster.env)
        assert cluster.server.wait(90) == -signal.SIGKILL, point
    cluster.start_server()
    assert follower.wait(60) == 0
    assert outputs(covey.folder / "out") == simulated(covey, *flags)
    assert [job["state"] for job in cluster.json("jobs")] == ["succeeded"]
    wait_until(lambda: not [*cluster.home.glob("jobs/*/blobs"), *covey.folder.glob("n?/jobs/*/value*")])
    wait_until(lambda: not list(covey.folder.glob("n?/cache/arguments/*")))


def test_a_restart_of_the_coordinator_repeats_no_task(covey, cluster, gates):
    cluster.start_server().start_nodes(2)
    gates.hold(2, 1)
    id = cluster.submit(APP, "--clients", 2, *gates.flags)
    gates.reached(2, 1)
    gates.reached(2, 0)
    (server_process,) = running(cluster.server, "server_process")
    cluster.kill(cluster.server)
    wait_until(lambda: not living([server_process]))
    cluster.start_server()
    wait_until(lambda: "resuming after round 1" in cluster.job_log(id))
    gates.open()
    assert cluster.finish(id) == simulated(covey, "--clients", 2)
    assert [gates.tries(round, client) for round in (1, 2, 3) for client in (0, 1)] == [1] * 6


def test_the_server_worker_is_killed_at_each_commit_point(covey, cluster, gates):
    cluster.start_server().start_nodes(2)
    for point in ("before-stage", "after-stage", "before-commit", "after-commit"):
        (gates.folder / f"die-{point}").touch()
    id = cluster.submit(APP, "--clients", 2, *gates.flags)
    assert cluster.finish(id) == simulated(covey, "--clients", 2)
    restarts = [event["message"] for event in cluster.json("events", id) if event["type"] == "restarted"]
    assert restarts == ["the server function's process was killed by SIGKILL"] * 4
    assert gates.tries(1, 0) == 1


def test_a_task_worker_and_a_node_are_killed_and_come_back(covey, cluster, gates):
    cluster.start_server(timeouts=SHORT_TIMEOUTS).start_nodes(2)
    gates.hold(2, 0, 1)
    id = cluster.submit(APP, "--clients", 2, "--set", "minimum=2", *gates.flags)
    for client in (0, 1):
        gates.reached(2, client)
    running(cluster.nodes["n0"], "worker")[0].kill()
    orphans = psutil.Process(cluster.nodes["n1"].pid).children(recursive=True)
    cluster.kill(cluster.nodes["n1"])
    wait_until(lambda: cluster.online() == {"n0"}, SHORT_TIMEOUTS["offline"] + 2)
    wait_until(lambda: not living(orphans), 10)
    assert cluster.json("show", id)["reason"] == "waiting for n1 (offline)"

    gates.reached(2, 0, times=2)
    cluster.start_node("n1", env={"COVEY_TOKEN": "", "COVEY_SERVER": ""})
    gates.open()
    assert cluster.finish(id) == simulated(covey, "--clients", 2)
    noises = gates.noises()
    assert [(len(tries), len(set(tries))) for tries in noises] == [(1, 1)] * 2 + [(2, 1)] * 2 + [(1, 1)] * 2
    assert len({number for tries in noises for number in tries[0].split()}) == 12


@pytest.mark.services
def test_a_round_goes_on_without_a_silent_node_but_waits_for_a_slow_one_or_one_it_needs(cluster, gates):
    assert DEFAULT_TIMEOUTS.come_back == 15  # which the failure below names, whatever the timeouts are
    cluster.start_server(timeouts=SHORT_TIMEOUTS).start_nodes(3)
    gates.hold(2, 0, 2)
    can_spare = cluster.submit(APP, "--clients", 3, *gates.flags)
    gates.reached(2, 2)
    needs_all = cluster.submit(APP, "--clients", 3, "--set", "minimum=3", "--set", "rounds=100000")
    wait_until(lambda: "round 1/" in cluster.job_log(needs_all))
    cluster.nodes["n2"].send_signal(signal.SIGSTOP)
    wait_until(lambda: "waits for n2, to have the 3 it needs" in cluster.job_log(needs_all), 60)
    wait_until(lambda: cluster.online() == {"n0", "n1"}, 3)  # though n0 has been in one task all this time
    gates.open()
    silent = {"2": "fell silent, and did not come back within 15 s"}
    assert failures(cluster, can_spare) == [{}, silent, silent]

    rounds = cluster.job_log(needs_all).count("\n")
    cluster.nodes["n2"].send_signal(signal.SIGCONT)
    wait_until(lambda: cluster.job_log(needs_all).count("\n") > rounds)
    assert "left out" not in cluster.job_log(needs_all)


@pytest.mark.services
def test_a_node_that_was_frozen_finishes_its_task(cluster, gates):
    cluster.start_server(timeouts=SHORT_TIMEOUTS).start_nodes(1)
    gates.hold(1, 0)
    id = cluster.submit(APP, "--clients", 1, *gates.flags)
    gates.reached(1, 0)
    cluster.nodes["n0"].send_signal(signal.SIGSTOP)
    wait_until(lambda: "round 1 waits for n0" in cluster.job_log(id))
    time.sleep(3)
    cluster.nodes["n0"].send_signal(signal.SIGCONT)
    cluster.await_nodes()
    gates.open()
    assert (failures(cluster, id), gates.tries(1, 0)) == ([{}] * 3, 1)


@pytest.mark.services
def test_a_hung_task_passes_the_deadline_which_does_not_run_while_the_coordinator_is_frozen(cluster, gates):
    cluster.start_server(timeouts={"poll": 0.5, "come_back": 10}).start_nodes(2)
    gates.hold(1, 1)
    gates.hold(2, 1)
    id = cluster.submit(APP, "--clients", 2, "--set", "deadline=10", *gates.flags)
    gates.reached(1, 1)
    (worker,) = running(cluster.nodes["n1"], "worker")
    cluster.server.send_signal(signal.SIGSTOP)
    wait_until(lambda: "trying again" in cluster.log("n0"))
    time.sleep(4)  # with the wait above, longer than both the deadline and the time that a silent node has
    cluster.server.send_signal(signal.SIGCONT)
    cluster.await_nodes()
    (gates.folder / "hold-1-1").unlink()
    gates.reached(3, 1)
    assert failures(cluster, id) == [{}, {"1": "passed the deadline of 10 s"}, {}]
    wait_until(lambda: not living([worker]), 10)


@pytest.mark.services
def test_transfers_that_are_cut_go_on_where_they_stopped(covey, cluster):
    cluster.start_server("--tls")
    relay, megabytes = Relay(cluster.port), 160
    relay.cut_at = {"up": [30e6, 155e6], "down": [30e6, 155e6]}  # the last round writes over spare files
    cluster.start_node("n0", url=f"https://127.0.0.1:{relay.port}")
    flags = ("--clients", 1, "--set", "rounds=4", "--set", f"size={megabytes // 4 * 250_000}")
    assert cluster.finish(cluster.submit(APP, *flags)) == simulated(covey, *flags)
    assert relay.cut_at == {"up": [], "down": []}
    assert megabytes < min(relay.moved.values()) / 1e6 <= max(relay.moved.values()) / 1e6 < megabytes + 20
    relay.close()


@pytest.mark.services
def test_a_node_never_downloads_a_blob_that_it_holds(covey, cluster):
    cluster.start_server()
    relay = Relay(cluster.port)
    cluster.start_node("n0", url=f"http://127.0.0.1:{relay.port}")
    covey.write("app/bulk.py", "#" * 1_000_000)
    covey.write(
        "app/app.py",
        """
        import numpy as np
        from covey.federated import App, Result
        app = App()

        @app.task
        def total(client, data):
            return Result(data.sum())

        @app.server
        def main(run):
            for _ in run.rounds(3):
                run.log(total=run.gather(total.bind(np.ones(125_000))).value)
        """,
    )
    for _ in range(2):
        assert "total=1.25e+05" in cluster("run", "app", "--clients", 1).stdout
    assert 2 < relay.moved["down"] / 1e6 < 3.2  # the bundle once, and the arguments at most once a job
    relay.close()


@pytest.mark.parametrize("whose", ["coordinator", "n0"])
@pytest.mark.services
def test_a_full_disk_is_named_and_the_job_goes_on_afterwards(covey, cluster, gates, whose):
    small = covey.folder / whose
    small.mkdir()
    if whose == "coordinator":  # started once in the open, so that the test knows its token
        cluster.start_server()
        wait_until(lambda: "listening" in cluster.log("server"))
        cluster.kill(cluster.server)
        copy = f'cp -a {cluster.home} {cluster.home}.copy && exec "$@"'
        fill = f'cp -a {cluster.home}.copy/. {cluster.home} && exec "$@"'
        prefix = ("sh", "-c", copy, "-", *in_small_mount(cluster.home, 16), "sh", "-c", fill, "-")
        process = cluster._start("server", "server", "--dir", cluster.home, "--port", cluster.port, prefix=prefix)
        wait_until(lambda: cluster.log("server").count("listening") == 2)
        cluster.start_node("n0")
    else:
        cluster.start_server().start_node("n0", prefix=in_small_mount(small, 16))
        process = cluster.nodes["n0"]
    gates.hold(2, 0)
    id = cluster.submit(APP, "--clients", 1, *gates.flags)
    gates.reached(2, 0)
    filler = Path(f"/proc/{process.pid}/root{small}/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(17 << 20))
    gates.open()
    wait_until(lambda: "No space left on device" in (cluster.job(id)["reason"] or ""))
    filler.unlink()
    assert cluster.finish(id) == simulated(covey, "--clients", 1)


def test_cancel_leaves_no_process_even_on_a_node_that_was_cut_off(covey, cluster, strays):
    cluster.start_server()
    relay = Relay(cluster.port)
    cluster.start_node("near")
    cluster.start_node("far", url=f"http://127.0.0.1:{relay.port}")
    covey.write(
        "app.py",
        f"""
        import subprocess, time
        from covey.federated import App
        app = App()

        @app.task
        def linger(client):
            subprocess.run(["sh", {str(strays.script)!r}])
            time.sleep(600)

        @app.server
        def main(run):
            subprocess.run(["sh", {str(strays.script)!r}])
            run.gather(linger.bind())
        """,
    )
    id = cluster.submit("app.py", "--clients", 2)
    strays.wait(times=3)

    def below(*parents):
        return living([child for parent in parents for child in psutil.Process(parent.pid).children(recursive=True)])

    relay.is_down = True
    assert cluster("cancel", id).stdout.startswith("cancelled: by admin")
    wait_until(lambda: not below(cluster.server, cluster.nodes["near"]))
    assert below(cluster.nodes["far"])
    relay.is_down = False
    wait_until(lambda: not below(cluster.nodes["far"]))
    assert not strays.alive()
    assert cluster("wait", id, status=1).stdout.startswith("cancelled")
    relay.close()
