"""Metrics sent to TensorBoard and MLflow, and read back with those libraries."""

import sys
import threading
from pathlib import Path

import pytest

from covey.core.errors import UsageError
from covey.jobs.tracking.exporter import MetricsExporter
from covey.jobs.tracking.points import FolderMetrics, MetricsTail
from covey.jobs.tracking.trackers import Trackers, script_params
from tests.cluster import Relay
from tests.processes import wait_until

APP = """
import os, time
from covey.federated import App

app = App()

@app.server
def main(run, rounds: int = 3, rate: float = 0.5, gate: str = ""):
    for round in run.rounds(rounds):
        while round == 3 and gate and not os.path.exists(gate):
            time.sleep(0.05)
        run.log(loss=rate * round, note="text", by={"top-1 (%)": round})
    run.log(loss=-rounds)
"""


def test_lines_become_points_once_and_a_rewritten_file_is_read_anew(tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_text('{"round": 1, "other": 1}\n')
    tail = MetricsTail(FolderMetrics(str(tmp_path), earlier=file.stat().st_ctime_ns))
    assert tail.read() == ({}, True)

    first = '{"round": 0, "a": 1}\n{"round": 1, "a": 2, "nan": null, "b": {"c": [true, "x"]}}\n'
    wait_until(
        lambda: (
            file.write_text(first + '{"round": nu') and tail.read()[0] == {("a", 0): 1, ("a", 1): 2, ("b/c/0", 1): 1}
        )
    )
    file.write_text(first + '{"round": null, "a": 3}\n{"round": 1, "loop": 2, "a": 4}\n')
    assert tail.read() == ({("after/a", 1): 3, ("a", 2): 4}, False)
    assert tail.read() == ({}, False)
    file.write_text(first + '{"round": 2, "a": 5}\n')
    assert tail.read() == ({("a", 0): 1, ("a", 1): 2, ("b/c/0", 1): 1, ("a", 2): 5}, True)


def test_what_cannot_work_is_refused_before_the_run(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name in ("tensorboard", "mlflow"):
        monkeypatch.setitem(sys.modules, name, pytest)
    with pytest.raises(UsageError, match="file is not a folder"):
        Trackers.of(tmp_path / "file/below", None)
    monkeypatch.chdir(tmp_path)
    assert Trackers.of(Path("~no-such-user"), None).places == {"tensorboard": str(tmp_path / "~no-such-user")}
    with pytest.raises(UsageError, match="takes a tracking URI"):
        Trackers.of(None, "localhost:5000")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[mlflow\]'"):
        Trackers.of(None, "http://localhost:5000")


@pytest.fixture
def board(covey, monkeypatch):
    """Read a run's curves from the folder `board`."""
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", pytest)  # its switch for doing without TensorFlow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    def read(run):
        if not (folders := list(covey.folder.glob(f"board/{run}"))):
            return {}
        (folder,) = folders
        events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
        curves = {tag: [(one.step, one.value) for one in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
        if curves:
            (start,) = events.PluginTagToContent("hparams").values()
            curves["rate"] = metadata.parse_session_start_info_plugin_data(start).hparams["rate"].number_value
        return curves

    return read


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    """MLflow's own server, on a thread. Gives its port, and a function that reads an experiment's runs."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("_MLFLOW_SERVER_FILE_STORE", f"sqlite:///{folder}/db")
        patch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", str(folder))
        from mlflow import MlflowClient
        from mlflow.server import app
        from werkzeug.serving import make_server

        server = make_server("127.0.0.1", 0, app, threaded=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        client = MlflowClient(f"http://127.0.0.1:{server.port}")
        client.search_experiments()

        def read(name):
            experiment, found = client.get_experiment_by_name(name), []
            for run in client.search_runs([experiment.experiment_id]) if experiment else ():
                histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
                curves = {key: sorted((one.step, one.value) for one in history) for key, history in histories.items()}
                found.append({**run.data.params, **run.data.tags, **curves, "status": run.info.status})
            return found

        yield server.port, read
        server.shutdown()


def losses(rounds, rate=0.5):
    return [(round, rate * round) for round in range(1, rounds + 1)]


@pytest.mark.services
@pytest.mark.xdist_group("mlflow")
def test_a_run_that_is_killed_and_resumed_has_each_step_once(covey, board, mlflow):
    port, runs = mlflow
    command = ["run", covey.write("here.py", APP), "--clients=1", "--workers=0", "--set=gate=gate", "--out=out"]
    command += ["--tensorboard=board", f"--mlflow=http://127.0.0.1:{port}"]
    process = covey.start(*command)
    wait_until(lambda: board("out-*").get("loss") == losses(2), 60)
    wait_until(lambda: [run.get("loss") for run in runs("here")] == [losses(2)], 60)
    process.kill()
    process.communicate()
    assert runs("here")[0]["status"] == "KILLED"

    covey.write("gate", "")
    assert "missing" not in covey(*command, "--resume", "--set=rounds=5").stderr
    shared = {"loss": losses(5), "after/loss": [(5, -5)]}
    assert board("out-*") == {**shared, "by/top-1 (%)": losses(5, 1), "rate": 0.5}
    (run,) = runs("here")
    assert run.items() >= {**shared, "status": "FINISHED", "rate": "0.5", "rounds": "3", "resumed.rounds": "5"}.items()
    assert [run[name] for name in run if name.startswith("by/top-1")] == [losses(5, 1)]


@pytest.mark.services
@pytest.mark.xdist_group("mlflow")
def test_a_job_outlives_a_tracker_that_is_down_and_is_sent_later(cluster, board, mlflow):
    port, runs = mlflow
    relay = Relay(port)
    relay.is_down, flags = True, ["--tensorboard=board", f"--mlflow=http://127.0.0.1:{relay.port}"]
    cluster.start_server().start_nodes(1)
    app, gate = cluster.covey.write("app.py", APP), cluster.covey.folder / "gate"
    settings = [f"--set=gate={gate}", "--set=rate=2"]
    process = cluster.covey.start("run", app, "--clients=1", "--name=there", *settings, *flags, env=cluster.env)
    wait_until(lambda: board("there-*").get("loss") == losses(2, 2), 90)
    gate.touch()
    stdout, stderr = process.communicate()
    (job,) = cluster.api("GET", "/v1/jobs")
    assert (process.returncode, stdout) == (0, "loss=-3\nruns/there-1/metrics.jsonl\n")
    assert f"Metrics are missing there; `covey pull {job['id']}`" in stderr
    assert board(f"there-{job['id']}")["loss"] == losses(3, 2)

    relay.is_down = False
    assert "runs/there-2/metrics.jsonl" in cluster("pull", job["id"], *flags).stdout
    (run,) = runs("there")
    assert run.items() >= {"loss": losses(3, 2), "rate": "2", "status": "FINISHED"}.items()
    assert board("there-*").items() >= {"loss": losses(3, 2), "rate": 2}.items()
    relay.close()


@pytest.mark.services
@pytest.mark.xdist_group("mlflow")
def test_an_elastic_job_stays_in_one_mlflow_run_when_a_restart_takes_steps_back(tmp_path, mlflow):
    port, runs = mlflow
    params = script_params(["--lr", "1", "--api-key=hunter2-hunter2", "given-apart"], ["given-apart"])
    source = {"folder": str(tmp_path), "earlier": None}
    request = {"tracker": "mlflow", "place": f"http://127.0.0.1:{port}", "app": "elastic", "params": params}
    exporter = MetricsExporter({**request, "source": source})
    for values in ([5, 4, 3], [5], [5, 4.5], [5, 4.5, 3.5, 2]):
        lines = [f'{{"step": {10 * at}, "round": {value}}}\n' for at, value in enumerate(values)]
        (tmp_path / "metrics.jsonl").write_text("".join(lines))
        assert exporter.catch_up(None) is None
    (run,) = runs("elastic")
    assert run["round"] == [(0, 5), (10, 4), (20, 3), (30, 2)]
    assert run["args"] == "--lr 1 '--api-key=***' '***'"
