"""What a node's owner is promised."""

import json
import subprocess

import pytest

from covey.core.errors import CoveyError
from covey.protocol.client.link import Link, Rejected
from tests.cluster import running
from tests.processes import wait_until

APP = """
{header}
import os, signal, sys, time
from covey.federated import App, Collect, Result
app = App()

@app.task
def look(client):
    {task}

@app.server
def main(run, rounds=1):
    for _ in run.rounds(rounds):
        got = run.gather(look.bind(), aggregate=Collect(), min_clients=1)
        run.log(values=[result.value for result in got.value.values()], failures=got.failures)
"""


def write_app(covey, task, header=""):
    return covey.write("app/app.py", APP.format(task=task, header=header)).parent


def metrics(cluster, app, *flags):
    out = cluster("run", app, *flags).stdout.splitlines()[-1]
    return [json.loads(line) for line in (cluster.covey.folder / out).open()]


def test_a_task_gets_the_owners_config_and_none_of_the_nodes_secrets(covey, cluster):
    covey.forks = False
    owners = {"HF_TOKEN": "kept-back", "STUDY": "passed-on", "NCCL_IB_HCA": "of-the-machine"}
    config = ("--config", "data=s.csv", "--config", "batch=8")
    for folder in ("coordinator", "south"):  # which then have another use, and stay open
        covey.write(f"{folder}/notes.txt", "")
    cluster.start_server().start_node("south", *config, "--pass-env=STUDY", env=owners)
    cluster.start_node("north")
    covey.write("app/.env", "KEY=1")
    covey.write("app/north.csv", "id,age\n1,54")
    covey.write("app/labels.txt", "cat")
    task = """started_with, files = repr([os.environ, sys.orig_argv]), os.listdir(os.path.dirname(__file__))
    return Result([client.name, client.config, os.getpid(), started_with, files])"""
    covey.write("sites.toml", "[south]\n[north]")
    flags = ("--set", "rounds=2", "--include", "labels.txt")
    first, second = metrics(cluster, write_app(covey, task), "--sites", "sites.toml", *flags)
    north, south = first["values"]
    assert (north[:2], south[:2]) == (["north", {}], ["south", {"data": "s.csv", "batch": 8}])
    assert south[2] == second["values"][1][2] != cluster.nodes["south"].pid
    assert "covey_" not in south[3]
    assert [name for name in owners if name in south[3]] == ["STUDY", "NCCL_IB_HCA"]
    assert sorted(south[4]) == ["app.py", "labels.txt"]
    inside = [*cluster.home.iterdir(), *(covey.folder / "south").iterdir()]
    assert {path.name for path in inside if path.stat().st_mode & 0o077} <= {"notes.txt", "address"}
    usual = (covey.folder / "south/notes.txt").stat().st_mode
    assert {path.stat().st_mode for path in covey.folder.glob("runs/*/*.*")} == {usual}


@pytest.mark.services
def test_messages_and_logs_stay_on_a_node_unless_its_owner_shares_them(covey, cluster):
    cluster.start_server().start_node("closed", env={"STUDY": "a"})
    cluster.start_node("open", "--share-logs")
    app = write_app(covey, "print('row', client.name); raise KeyError('patient-' + client.name + ' STUDY')")
    stderr = cluster.await_nodes()("run", app, "--clients", 2, status=1).stderr
    assert "Client 0 (closed) raised KeyError" in stderr
    assert ", in look" in stderr
    assert "keeps its STUDY from jobs, unless its owner gives --pass-env STUDY" in stderr
    assert "[open] row open" in stderr
    assert "patient-open" in stderr
    everything = b"".join(path.read_bytes() for path in cluster.home.rglob("*") if path.is_file())
    assert b"patient-closed" not in everything
    assert b"row closed" not in everything
    assert "patient-closed" in next(covey.folder.glob("closed/logs/*")).read_text()


@pytest.mark.services
def test_a_task_that_keeps_crashing_touches_that_task_only(covey, cluster):
    cluster.start_server().start_nodes(2)
    app = write_app(covey, "(client.index, client.round) == (1, 1) and os.kill(os.getpid(), 9); return Result(1)")
    assert [line["failures"] for line in metrics(cluster, app, "--clients", 2, "--set", "rounds=2")] == [
        {"1": "lost its worker 3 times; the last one was killed by SIGKILL"},
        {},
    ]


@pytest.mark.services
def test_a_node_that_trusts_keys_runs_only_what_they_have_signed(covey, cluster):
    for name in ("friend", "stranger"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", covey.folder / name], check=True)
    cluster.start_server().start_nodes(1, "--trust", "friend.pub")
    app = write_app(covey, "return Result(1)")
    assert metrics(cluster, app, "--clients", 1, "--sign", "friend")[0]["values"] == [1]
    waiting = cluster.submit(app, "--clients", 1, "--sign", "stranger")
    wait_until(lambda: "its signer or its runtime: n0" in (cluster.job(waiting)["reason"] or ""))

    # The coordinator takes a claimed signer at its word. The node does not.
    spec = cluster.job(waiting)["spec"]
    spec["bundle"]["signer"] = " ".join((covey.folder / "friend.pub").read_text().split()[:2])
    forged = cluster.api("POST", "/v1/jobs", {"name": "forged", "spec": spec})["id"]
    assert "runs only bundles signed by a key that its owner trusts" in cluster("wait", forged, status=1).stdout


@pytest.mark.services
def test_declared_dependencies_are_built_once_and_are_all_that_the_app_gets(covey, cluster):
    cluster.start_server().start_nodes(1)
    header = '# /// script\n# dependencies = ["covey", "iniconfig==2.0.0"]\n# ///'
    task = """from importlib import metadata, util
    return Result([metadata.version("iniconfig"), util.find_spec("fastapi") is None, sys.prefix])"""
    app = write_app(covey, task, header)
    first, again = (metrics(cluster, app, "--clients", 1)[0]["values"][0] for _ in range(2))
    assert first == again
    assert first[:2] == ["2.0.0", True]
    write_app(covey, task, header.replace("2.0.0", "0.0.0.404"))
    assert "iniconfig" in cluster("run", app, "--clients", 1, status=1).stderr


@pytest.mark.services
def test_the_owner_can_run_the_workers_where_the_nodes_folder_cannot_be_seen(covey, cluster):
    cluster.start_server().start_nodes(1, "--task-socket", "api/socket")
    token = (covey.folder / "n0/worker.token").read_text().strip()
    hidden = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs none n0 && exec "$@"', "-")

    def start_worker(name):
        args = ("worker", "--dir", name, "--task-socket", "api/socket", "--pass-env=STUDY")
        return cluster._start(name, *args, env={"COVEY_TOKEN": token, "STUDY": "a", "OTHER": "b"}, prefix=hidden)

    task = """n = client.state["n"] = client.state.get("n", 0) + 1
    while n == 2 and not os.path.exists("go"): open("held", "w").close(); time.sleep(0.01)
    return Result([n, os.listdir("n0"), os.getenv("STUDY"), os.getenv("OTHER")])"""
    id = cluster.submit(write_app(covey, task), "--clients", 1, "--set", "rounds=3")
    worker = start_worker("first")
    wait_until((covey.folder / "held").exists)
    assert running(worker, "worker")
    assert not running(cluster.nodes["n0"], "worker")
    with Link(f"unix:{covey.folder}/api/socket", token) as link, pytest.raises(Rejected, match="no such task"):
        link.call("GET", "/v1/task/state")
    start_worker("second")
    wait_until(lambda: "another `covey worker` is serving" in cluster.log("second"))
    cluster.kill(worker)
    covey.write("go", "")
    cluster("wait", id)
    cluster("pull", id, "--out", "out")
    assert [json.loads(line)["values"] for line in (covey.folder / "out/metrics.jsonl").open()] == [
        [[n, [], "a", None]] for n in (1, 2, 3)
    ]


@pytest.mark.services
def test_a_revoked_node_stops_and_its_name_is_free_again(covey, cluster):
    cluster.start_server().start_nodes(1)
    env = {**cluster.env, "COVEY_TOKEN": cluster.token("node")}
    assert "has joined already" in covey("node", "--dir", "twin", "--name", "n0", env=env, status=2).stderr
    cluster("token", "revoke", cluster.json("nodes")[0]["token"])
    assert cluster.nodes["n0"].wait(30) == 1
    assert "has been revoked" in cluster.log("n0")
    covey.start("node", "--dir", "twin", "--name", "n0", env=env)
    cluster.await_nodes()
    with pytest.raises(CoveyError, match="revoked"):
        cluster.api("GET", "/v1/jobs", token=json.loads((covey.folder / "n0/node.json").read_text())["credential"])


@pytest.mark.services
def test_a_task_owns_its_arguments_for_as_long_as_it_keeps_them(covey, cluster):
    cluster.start_server().start_nodes(1)
    covey.write(
        "app.py",
        """
        import numpy as np
        from covey.federated import App, Result
        app, kept = App(), []

        @app.task
        def keep(client, data):
            if client.round % 2:
                kept.append(data[-1:])
            return Result(0, metrics={"total": sum(piece[0] for piece in kept)})

        @app.server
        def main(run):
            for round in run.rounds(4):
                run.log(**run.gather(keep.bind(np.full(50_000, 10.0**round))).metrics)
        """,
    )
    assert [line["total"] for line in metrics(cluster, "app.py", "--clients", 1)] == [10, 10, 1010, 1010]
