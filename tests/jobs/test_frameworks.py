"""Training code that was written for Vertex AI, torch or SageMaker, and outputs on S3."""

import json
import os
import re
import signal
import socket
import sys
from pathlib import Path

import pytest

from covey.core.process.supervisor import ProcessTree
from covey.jobs import ContainerJob, JobFailed, PackageJob, ScriptJob
from tests.jobs.test_faults import SAVES_AND_WAITS
from tests.processes import wait_until

pytestmark = pytest.mark.services

SCRIPTS = Path(__file__).with_name("scripts")
# TensorFlow then does not import Keras, which these scripts do not use, and which doubles the time that it takes.
NO_KERAS = {"TF_USE_LEGACY_KERAS": "1"}


def learned(job):
    job.wait(150)
    result = json.loads((job.out / "model/result.json").read_text())
    assert result["last_loss"] < result["first_loss"] / 10
    return result


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/train.csv").write_text("1,2\n2,4\n3,6\n")
    return {"train": tmp_path / "rows"}


@pytest.mark.parametrize("script", ["mirrored.py", "ddp.py"])
def test_two_replicas_on_two_nodes_train_one_model(harness, tmp_path, script):
    for name in ("n0", "n1"):
        harness.node(name)
    job = ScriptJob(SCRIPTS / script).submit(replicas=2, cpu=2, env=NO_KERAS, out=tmp_path / "out")
    result = learned(job)
    assert (result["replicas"], result["weights"]) == (2, pytest.approx([1, 2], abs=0.1))
    assert harness.shown(job)["nodes"] == ["n0", "n1"]


def test_a_parameter_server_job_loses_no_step_with_a_worker_and_resumes_after_a_server(harness, tmp_path):
    def kill_at(step, replica):
        harness.see(job, f"step {step}", seconds=120)
        os.kill(int(re.search(r"pid (\d+)", job.logs(replica))[1]), signal.SIGKILL)
        wait_until(lambda: len(re.findall(r"^pid", job.logs(replica), re.MULTILINE)) == 2)
        (tmp_path / f"gate-{step}").unlink()

    def attempts():
        return [one["attempts"] for one in harness.shown(job)["replicas"]]

    harness.node("n0")
    for step in (3, 6):
        (tmp_path / f"gate-{step}").touch()
    pools = {"worker": {"replicas": 2}, "parameter_server": {}}
    job = ScriptJob(SCRIPTS / "parameter_server.py").submit(
        pools=pools, cpu=0.5, retries=1, grace=1, env={"GATE": tmp_path / "gate", **NO_KERAS}, out=tmp_path / "out"
    )
    kill_at(3, "worker-1")
    harness.see(job, "step 6", seconds=120)
    assert attempts() == [1, 1, 2, 1]
    kill_at(6, "parameter_server-0")
    result = learned(job)
    assert (result["resumed_from"], result["steps"], attempts()) == (6, 10, [2, 1, 2, 2])


def test_a_sagemaker_script_gets_its_hyperparameters_and_channels(harness, tmp_path, rows):
    harness.node("n0")
    hyperparameters = {"epochs": 60, "learning-rate": 0.05}
    job = ScriptJob("sagemaker_style.py", source=SCRIPTS).submit(
        hyperparameters=hyperparameters, inputs=rows, out=tmp_path / "out"
    )
    result = learned(job)
    assert (result["epochs"], result["hyperparameters"], result["slope"]) == (
        60,
        hyperparameters,
        pytest.approx(2, 0.01),
    )


def test_a_sagemaker_container_trains_or_says_why_not(harness, tmp_path, rows, podman):
    harness.engine = podman
    harness.node("n0")
    recipe = (
        f'FROM {podman.image}\nCOPY train.py /opt/ml/code/\nUSER 1234\nENTRYPOINT ["python3", "/opt/ml/code/train.py"]'
    )
    container = ContainerJob(
        podman.build(recipe, {"train.py": (SCRIPTS / "sagemaker_container.py").read_text()}), sagemaker=True
    )
    assert learned(container.submit(hyperparameters={"epochs": 60}, inputs=rows, out=tmp_path / "out"))["epochs"] == 60
    with pytest.raises(JobFailed, match=r"status 1:\nTraining failed: asked to fail: yes$"):
        container.submit(hyperparameters={"fail": "yes"}, inputs=rows).wait()
    hosts = ContainerJob(podman.image, command=["sh", "-c", "echo $SM_CURRENT_HOST >/opt/ml/model/m"], sagemaker=True)
    hosts.submit(replicas=2, out=tmp_path / "hosts").wait()
    assert sorted(path.read_text() for path in (tmp_path / "hosts").rglob("m")) == ["algo-1\n", "algo-2\n"]
    with pytest.raises(JobFailed, match="primary could not start: podman could not pull the image 'localhost/none'"):
        ContainerJob("localhost/none").submit().wait()


def test_a_project_is_built_and_gets_its_dependencies_and_the_jobs(harness):
    harness.node("n0")
    harness.cluster.covey.write(
        "project/setup.py",
        "import setuptools; setuptools.setup(name='t', packages=['trainer'], install_requires=['six==1.15.0'])",
    )
    harness.cluster.covey.write("project/trainer/__init__.py", "")
    harness.cluster.covey.write("project/trainer/task.py", "import six, idna; print(six.__version__, idna.__version__)")
    project = harness.cluster.covey.folder / "project"
    job = PackageJob(project, "trainer.task", requirements=["idna==3.4"]).submit()
    assert (harness.end(job), job.logs()) == ("succeeded", "1.15.0 3.4\n")
    job = PackageJob(project, "trainer.task", requirements=["six==1.14.0"]).submit()
    assert harness.end(job) == "failed"
    assert job.reason.startswith("primary could not start: could not install six==1.14.0, six==1.15.0")


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """A server with one bucket. The credentials that it takes are in the variables that this returns."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    login = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "name",
        "AWS_SECRET_ACCESS_KEY": "password",
    }
    argv = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with (tmp_path / "s3.txt").open("w") as log, ProcessTree(argv, output=log.fileno()):
        wait_until(lambda: "Running on" in (tmp_path / "s3.txt").read_text(), 60)
        system = s3fs.S3FileSystem(
            key="name", secret="password", endpoint_url=login["AWS_ENDPOINT_URL"], use_listings_cache=False
        )
        system.mkdir("bucket")
        yield system, login


def test_inputs_outputs_and_checkpoints_go_through_s3(s3, harness, tmp_path, monkeypatch):
    system, login = s3
    system.pipe({"bucket/data/a/rows.csv": b"1,2", "bucket/run/unrelated": b""})
    harness.node("n0", env=login)
    keyless = harness.submit("pass", inputs={"train": "s3://bucket/data"})
    assert (harness.end(keyless), "its owner gives --pass-env AWS_ACCESS_KEY_ID" in keyless.reason) == ("failed", True)
    code = '(model / "copy [1].csv").write_text(Path(os.environ["SM_CHANNEL_TRAIN"], "a/rows.csv").read_text())\n'
    job = harness.submit(
        code + SAVES_AND_WAITS, inputs={"train": "s3://bucket/data"}, out="s3://bucket/run", secrets=login
    )
    wait_until(lambda: system.exists("bucket/run/checkpoints/step"), 60)
    harness.cluster.kill(harness.cluster.nodes["n0"])
    harness.node("n0")
    assert (harness.end(job), job.logs().splitlines()[-1]) == ("succeeded", "resumed from 7")
    assert [path for path in system.find("bucket/run") if "/.covey" not in path] == [
        "bucket/run/checkpoints/step",
        "bucket/run/model/copy [1].csv",
        "bucket/run/unrelated",
    ]
    harness.cluster("pull", job.id, "--out", "pulled", env=harness.cluster.env | login)
    assert (tmp_path / "pulled/model/copy [1].csv").read_text() == "1,2"

    second = harness.submit("pass", out="s3://bucket/run", secrets=login)
    assert (harness.end(second), f"holds the files of job {job.id}" in second.reason) == ("failed", True)
    code = 'print("found", os.path.getmtime(checkpoints / "step"))'
    second = harness.submit(code, out="s3://bucket/run", secrets=login, resume=True, force=True)
    assert harness.end(second) == "succeeded"
    assert f"found {(tmp_path / 'pulled/checkpoints/step').stat().st_mtime}" in second.logs()
    system.pipe("bucket/run/checkpoints/step", b"6")
    said = harness.cluster("pull", job.id, "--out", "again", env=harness.cluster.env | login, status=1).stderr
    assert f"are job {second.id}'s, not job {job.id}'s" in said
    said = harness.cluster("pull", second.id, "--out", "again", env=harness.cluster.env | login, status=1).stderr
    assert "damaged or missing, and were not fetched: checkpoints/step." in said

    lost = harness.submit('(model / "m").write_text("weights")', out="s3://no-such-bucket/run", secrets=login)
    assert (harness.end(lost), lost.logs().count("began")) == ("failed", 0)
    assert lost.reason.startswith("primary could not start: cannot use s3://no-such-bucket/run")

    system.mkdir("doomed")
    lost = harness.submit('until("gone"); (model / "m").write_text("weights")', out="s3://doomed/run", secrets=login)
    harness.see(lost, "began")
    system.rm("doomed", recursive=True)
    harness.open("gone")
    assert (harness.end(lost), lost.reason.endswith("The coordinator has them, for `covey pull`")) == ("failed", True)
    assert [path.read_text() for path in lost.pull(tmp_path / "rescued")] == ["weights"]
