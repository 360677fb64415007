"""Flower's own apps, on the simulator and on nodes."""

import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from covey.flower import digests
from covey.protocol.stored_files import StoredFile
from tests.cluster import Cluster
from tests.conftest import Command
from tests.deployment.test_damage import flip
from tests.federated.lifecycle.test_report import contents, timeline
from tests.flower.test_faults import faulty, metrics, model
from tests.processes import living, wait_until

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("flower-apps")]  # so that the nodes are started once


def write_app(covey, style, server=None, more=""):
    covey.write(
        f"{style}/pyproject.toml",
        f"""
        [project]
        name = "styles"
        version = "1.0.0"
        dependencies = ["flwr[simulation]>=1.20", "numpy"]

        [tool.flwr.app.components]
        serverapp = "{server or f"package.styles:{style}_server"}"
        clientapp = "package.styles:{style}_client"

        [tool.flwr.app.config]
        num-rounds = 2
        train.step = 1.0
        out = "."
        hold = "nowhere"
        {more}
        """,
    )
    shutil.copy(Path(__file__).with_name("apps") / "styles.py", covey.write(f"{style}/package/styles.py", ""))
    return covey.folder / style


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    command = Command(tmp_path_factory.mktemp("nodes"))
    cluster = Cluster(command).start_server()
    cluster.start_node("n0", "--config", "colour=red")
    cluster.start_node("n1")
    cluster.start_node("n2", "--config", "partition-id=5")
    yield cluster.await_nodes()
    command.close()


@pytest.fixture(params=["simulated", "deployed"])
def run(request, covey):
    """Runs an app on three clients. The third says that it has partition 5."""
    covey.write("sites.toml", '[n0]\ncolour = "red"\n[n1]\n[n2]\npartition-id = 5\n')
    if request.param == "simulated":
        where, env = ("--set", "out=out"), {}
    else:
        where, env = (), request.getfixturevalue("nodes").env
    return lambda app, *flags: covey("run", app, "--sites", "sites.toml", "--out", "out", *where, *flags, env=env)


SHARES = np.array([1, 2, 6])
MEAN = np.average(SHARES, weights=SHARES)


@pytest.mark.parametrize(
    ("style", "steps", "tolerance"),
    [("message", 2 * (1 + 2 + 3), 1e-5), ("numpy", 3, 1e-5), ("workflow", 3, 1e-5), ("secagg", 3, 1e-3)],
)
def test_each_style_gives_the_expected_model(covey, run, style, steps, tolerance):
    run(write_app(covey, style), "--run-config", "num-rounds=3 train.step=0.125")
    np.testing.assert_allclose(np.load(covey.folder / "out/model.npy"), steps * 0.125 * MEAN, atol=tolerance)
    lines = [json.loads(line) for line in (covey.folder / "out/metrics.jsonl").open()]
    assert [line["round"] for line in lines] == [1, 2, 3]
    scores = {"eval_calls": 3} if style == "message" else {"eval_loss": 3 * 0.125 * MEAN}
    assert lines[-1] == pytest.approx({"round": 3, "share": MEAN, **scores}, abs=1e-3)
    told, trained = contents(covey.folder / "out"), timeline(covey.folder / "out")[-2]
    assert {("num-rounds", "3"), ("hold", "nowhere")} <= set(map(tuple, told["settings"]))
    assert [name for name, _ in told["code"]] == ["package/styles.py"]
    assert (trained["task"], trained["accepted"], len(trained["times"])) == ("train", 3, 0 if style == "secagg" else 3)


def test_the_grid_delivers_own_messages_errors_and_timeouts(covey, run):
    stderr = run(write_app(covey, "grid")).stderr
    seen = json.loads((covey.folder / "out/seen.json").read_text())
    assert [(found["w"], found["seen"]) for found in seen["own"]] == [(10, 1), (11, 1), (10, 2)]
    assert len({found["random"] for found in seen["own"]}) == 3
    assert {"colour": "red", "partition-id": 0, "num-partitions": 3, "telemetry": "0"}.items() <= seen["own"][0].items()
    assert (seen["faults"][0], seen["faults"][1]["seen"]) == (2, 2)
    assert "n0 raised ValueError" in stderr
    assert [found["w"] for found in seen["timeout"]] == [11]
    # Neither the call that raised nor the one that timed out has changed the state.
    assert (seen["pulled"][0]["seen"], seen["pulled"][1]) == (3, 3)


@pytest.mark.parametrize("where", ["simulated", "deployed"])
def test_a_simulation_repeats_and_a_real_nodes_noise_does_not_follow_the_seed(covey, request, where):
    env, diary = request.getfixturevalue("nodes").env if where == "deployed" else {}, covey.folder / "diary"
    app = write_app(covey, "noise", more=f'diary = "{"" if env else diary}"')
    for out in "ab":
        covey("run", app, "--clients", 1, "--out", out, "--set", f"out={'.' if env else out}", env=env)
    same = np.load(covey.folder / "a/model.npy") == np.load(covey.folder / "b/model.npy")
    assert same.tolist() == [where == "simulated"] * 2
    assert env or diary.read_text() == "drawn\n" * 2, "a file that the app has left open was not flushed"


def test_an_older_apps_federation_says_how_many_nodes_and_a_file_holds_settings(covey):
    older = '[tool.flwr.federations]\ndefault = "local"\n[tool.flwr.federations.local]\noptions.num-supernodes = 4'
    covey.write("big.toml", "[train]\nstep = 2.0")
    covey("run", write_app(covey, "numpy", more=older), "--run-config", "big.toml", "--workers", 0)
    assert np.load(covey.folder / "model.npy")[0] == pytest.approx(2 * 2 * 30 / 10)
    assert (covey.folder / "runs/numpy-1/metrics.jsonl").exists()


def test_after_a_crash_of_the_coordinator_the_app_starts_over_with_fresh_states(covey, cluster):
    cluster.start_server().start_nodes(2)
    hold = covey.write("hold", "")
    id = cluster.submit(write_app(covey, "message"), "--clients", 2, "--set", f"hold={hold}")
    wait_until(hold.read_text, 60)
    cluster.kill(cluster.server)
    hold.unlink()
    cluster.start_server()("wait", id)
    cluster("pull", id, "--out", "out")
    np.testing.assert_allclose(np.load(covey.folder / "out/model.npy"), 2 * (1 + 2) * 5 / 3, atol=1e-5)
    assert "cannot resume, so it starts over" in cluster.job_log(id)
    assert len((covey.folder / "out/metrics.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize("style", ["message", "numpy"])
def test_an_interrupt_ends_the_app_and_its_workers(covey, style):
    hold = covey.write("hold", "")
    process = covey.start("run", write_app(covey, style), "--clients", 2, "--set", f"hold={hold}")
    wait_until(hold.read_text, 60)
    everything = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert (process.wait(20), living(everything)) == (130, [])
    assert process.stderr.read().endswith("interrupted\n")
    # The older strategy has saved the first model, and must not go on to save half a round.
    assert style == "message" or not np.load(covey.folder / "model.npy").any()


def test_slow_imports_miss_no_ttl_two_strategies_keep_their_rounds_and_stragglers_are_not_waited_for(covey):
    app = write_app(covey, "message", "twice:server")
    with (app / "package/styles.py").open("a") as file:
        file.write("\ntime.sleep(1.5)\nmessage_client.query()(lambda message, context: time.sleep(600))\n")
    covey.write(
        "message/twice.py",
        """
        from package.styles import *
        server = ServerApp()

        @server.main()
        def main(grid, context):
            content = RecordDict({"arrays": ArrayRecord([np.zeros(1)]), "config": ConfigRecord()})
            (reply,) = grid.send_and_receive([Message(content, 2, "train", ttl=1)])
            assert reply.has_content()
            for rounds in (2, 1):
                FedAvg(fraction_evaluate=0).start(grid, content["arrays"], num_rounds=rounds)
            grid.push_messages([Message(content, 2, "query")])
            time.sleep(0.5)
        """,
    )
    covey("run", app, "--clients", 2, "--workers", 1, "--out", "out")
    lines = [json.loads(line) for line in (covey.folder / "out/metrics.jsonl").open()]
    assert [(line.get("loop"), line["round"]) for line in lines] == [(None, 0), (None, 1), (None, 2), (2, 1)]
    assert "cannot resume" in covey("run", app, "--clients", 2, "--out", "out", "--resume", status=2).stderr
    assert "cannot resume; choose another" in covey("run", app, "--clients", 2, "--out", "out", status=2).stderr


@pytest.mark.parametrize(
    ("server", "status", "words"),
    [
        ("package.styles:grid_client", 2, "is a ClientApp, not a ServerApp"),
        ("package.absent:app", 2, "No module named 'package.absent'"),
        ("broken:app", 1, "ZeroDivisionError"),
    ],
)
def test_a_broken_app_is_explained(covey, server, status, words):
    app = write_app(covey, "grid", server)
    (app / "broken.py").write_text(
        "from flwr.serverapp import ServerApp\napp = ServerApp()\napp.main()(lambda g, c: 1 / 0)"
    )
    assert words in covey("run", app, "--clients", 2, "--workers", 0, status=status).stderr


@pytest.mark.parametrize("where", ["simulated", "deployed"])
def test_neither_a_workers_start_nor_its_replacement_counts_against_a_timeout(covey, request, where):
    slow = "\nimport sys\ntime.sleep(2.5 * any('.worker' in word for word in sys.orig_argv))\n"
    arguments = faulty(covey, "message", imports=slow, fault="hang once", timeout=2)
    env = request.getfixturevalue("nodes").env if where == "deployed" else {}
    covey(*arguments, *(() if env else ("--workers", 1)), "--out", "out", env=env)
    exchanges = [json.loads(line) for line in (covey.folder / "out/timeline.jsonl").open()]
    assert [line["accepted"] for line in exchanges if line["task"] == "train"] == [2, 3, 3]
    assert model(covey).tolist() == [3, 3, 3]
    # What the ClientApp wrote beside its code outlasts its worker, and stays at the site.
    site = request.getfixturevalue("nodes").home.with_name("n0") if env else covey.folder / "app"
    pattern = "**/out/*-app/trained-2.txt" if env else "trained-2.txt"
    wait_until(lambda: "before the hang.." in [path.read_text() for path in site.glob(pattern)], 30)
    assert not list((covey.folder / "out").rglob("trained-*"))


def test_a_start_over_keeps_what_the_first_start_had_reached(covey, nodes):
    covey(*faulty(covey, "message", event="die"), "--out", "out", env=nodes.env)
    out = covey.folder / "out"
    assert (model(covey)[0], (out / "best.txt").read_text()) == (3, "from the end")
    assert [line["round"] for line in metrics(covey)] == [0, 1, 2, 3]
    assert model(covey, "out/start-1/model.safetensors")[0] == 2
    assert (out / "start-1/best.txt").read_text() == "from round 2"
    assert [line["round"] for line in metrics(covey, "out/start-1")] == [0, 1, 2]
    assert (out / "start-1/app_metrics.jsonl").read_text() == "round 0\nround 1\nround 2\n"
    assert (out / "app/beside.txt").read_text() == "beside the code"


def test_no_flipped_bit_among_the_digests_hides_a_damaged_model(tmp_path):
    (tmp_path / "journal").mkdir()
    (draft := tmp_path / "draft").write_bytes(b"weights")
    digests.note_digest(tmp_path, draft, b"weights")
    found = {"start-1/model.safetensors": StoredFile(size=7, modified=draft.stat().st_mtime_ns, digest="0" * 64)}
    whole = (path := tmp_path / "journal/model-digests.jsonl").read_bytes()
    for at, bit in itertools.product(range(len(whole)), range(8)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
        assert digests.damaged_models(tmp_path, found).keys() == found.keys()


def test_a_model_that_rots_while_its_job_runs_is_noticed_when_it_is_pulled(covey, nodes):
    id = covey(*faulty(covey, "message", event="hold"), "--detach", env=nodes.env).stdout.strip()
    wait_until((covey.folder / "mark").exists, 60)
    (stored,) = (nodes.home / "jobs" / id).glob("*/model.safetensors")
    status = stored.stat()
    flip(stored, at=-3)
    os.utime(stored, ns=(status.st_atime_ns, status.st_mtime_ns))  # a disk's fault leaves the time as it was
    nodes("cancel", id)
    nodes("wait", id, status=1)
    assert "model.safetensors" in nodes("pull", id, "--out", covey.folder / "out", status=1).stderr
    assert not (covey.folder / "out/model.safetensors").exists()
    assert (covey.folder / "out/best.txt").read_text() == "from round 2"


def test_a_cancelled_job_yields_its_rounds_its_model_and_its_files(covey, nodes):
    id = covey(*faulty(covey, "message", event="hold"), "--detach", env=nodes.env).stdout.strip()
    wait_until((covey.folder / "mark").exists, 60)
    nodes("cancel", id)
    nodes("wait", id, status=1)
    nodes("pull", id, "--out", covey.folder / "out")
    assert model(covey).tolist() == [2, 2, 2]
    assert [line["round"] for line in metrics(covey)] == [0, 1, 2]
    assert (covey.folder / "out/best.txt").read_text() == "from round 2"
    assert (covey.folder / "out/app_metrics.jsonl").read_text() == "round 0\nround 1\nround 2\n"
    assert (covey.folder / "out/app/beside.txt").read_text() == "beside the code"
