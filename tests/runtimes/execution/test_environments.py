"""Runtimes as virtual environments, and the checks with real frameworks."""

import json
import os
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import pytest
from safetensors.numpy import load

from covey.protocol.client.link import Rejected
from covey.runtimes import catalogue
from covey.runtimes.checking.subject import PROBES
from tests.processes import wait_until
from tests.runtimes import services

pytestmark = pytest.mark.services

# With the same packages and on the same worker, these tests install one environment between them.
PACKAGES = ["numpy", "six"]
with_one_environment = pytest.mark.xdist_group("environments")

APP = """
    import os, sys
    import numpy as np
    from covey.federated import App, Result

    app = App()

    @app.task
    def ask(client):
        import six
        return Result({"is_inside": np.array(float("environments" in sys.prefix))})

    @app.server
    def main(run):
        return run.gather(ask.bind()).value
"""


def allowing(days):
    return f'[[allow]]\nid = "ghsa-test"\nuntil = {date.today() + timedelta(days)}\nreason = "never called"\n'


@with_one_environment
def test_an_environment_is_built_checked_promoted_and_made_again_on_nodes(team, covey, cluster):
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", covey.folder / "key"], check=True)
    cluster.start_server().start_node("n0", "--require-runtime=gamma", "--trust=key.pub", env=team.env)
    team.env |= cluster.env
    team.describe(packages=PACKAGES, more=allowing(-2))
    digest = team.build("--builder=venv")
    assert "resolving" not in team("runtime", "build", "tiny", "--builder=venv").stderr
    results = team.test(status=1)
    assert [check for check in results if results[check]["verdict"] != "passed"] == ["security"], results
    assert "allowed only until" in results["security"]["detail"]
    assert "on one machine" in results["all-reduce"]["detail"]
    team.describe(packages=PACKAGES, more=allowing(2))
    assert team.build("--builder=venv") == digest
    assert "allowed: " in team.test()["security"]["detail"]

    covey.write("app.py", APP)
    for flags in ((), ("--runtime=tiny",)):
        job = team("run", "app.py", "--clients=1", "--sign=key", "--detach", *flags).stdout.strip()
        wait_until(lambda: "its signer or its runtime: n0" in (cluster.job(job)["reason"] or ""))  # noqa: B023
        cluster("cancel", job)
    spec = cluster.job(job)["spec"]
    spec["bundle"]["runtime"]["stage"] = "gamma"
    with pytest.raises(Rejected, match="is not what this coordinator has in gamma"):
        cluster.api("POST", "/v1/jobs", {"name": "liar", "spec": spec})
    team.promote("gamma")
    team("run", "app.py", "--clients=1", "--sign=key", "--runtime=TINY:gamma", "--out=out")
    assert load((covey.folder / "out/model.safetensors").read_bytes())["is_inside"] == 1
    assert "promotion" in {event["type"] for event in cluster.api("GET", "/v1/events")}
    covey.write("more.py", '# /// script\n# dependencies = ["scipy", "six"]\n# ///')
    assert "the runtime tiny lacks scipy;" in team("submit", "more.py", "--runtime=tiny", status=2).stderr


@with_one_environment
def test_the_gpu_checks_are_skipped_with_no_gpu_and_fail_where_the_framework_finds_none(team, covey):
    team.describe(packages=PACKAGES, device="cuda 12.9", checks=["gpu", "all-reduce"])
    team.build("--builder=venv")
    results = team.test(env={"CUDA_VISIBLE_DEVICES": ""})
    assert [(one["verdict"], one["detail"][:6]) for one in results.values()] == [
        ("skipped", "no GPU"),
        ("skipped", "no two"),
    ]
    assert "gpu skipped" in team.promote("gamma", status=1).stderr
    assert "has yet to pass gpu" in team("submit", covey.write("job.py", ""), "--runtime=tiny", status=2).stderr
    assert (
        "NumPy finds no GPU" in team.test("--check=gpu", env={"CUDA_VISIBLE_DEVICES": "0"}, status=1)["gpu"]["detail"]
    )


@with_one_environment
def test_a_node_that_cannot_install_a_runtime_records_no_failure_against_it(team, covey, cluster):
    offline = {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(covey.folder / "empty")}
    cluster.start_server().start_node("n0", "--accept=custom", env=offline | {"CUDA_VISIBLE_DEVICES": "0"})
    team.env |= cluster.env
    team.describe(packages=PACKAGES, device="cuda 12.9", checks=["gpu"])
    team.build("--builder=venv")
    cluster.await_nodes()
    result = team.test()["gpu"]
    assert (result["verdict"], "could not start" in result["detail"]) == ("skipped", True), result


@with_one_environment
def test_a_simulation_resumes_only_in_its_own_runtime(team, covey):
    covey.write("app.py", APP)
    for packages, flags, status in ((PACKAGES, (), 0), (PACKAGES[::-1], ("--resume",), 2)):
        team.describe(packages=packages, checks=[])
        team.build("--builder=venv")
        said = team("run", "app.py", "--clients=2", "--runtime=tiny", "--out=out", *flags, status=status).stderr
    assert "--runtime was tiny@sha256" in said
    assert load((covey.folder / "out/model.safetensors").read_bytes())["is_inside"] == 1


@with_one_environment
def test_telemetry_names_the_host_and_a_checkpoint_that_differs_fails(team, covey):
    trainer = covey.folder / "runtimes/trainer.py"
    beacon = "import atexit, urllib.request as web\natexit.register(web.urlopen, 'http://telemetry.invalid')\n"
    trainer.write_text(beacon + trainer.read_text().replace('x @ np.load(folder / "w.npy")', "y * 0"))
    team.describe(packages=PACKAGES, checks=["telemetry"])
    team.build("--builder=venv")
    for bill in Path(team.env["XDG_CACHE_HOME"]).glob("covey/environments/*/sbom.cdx.json"):
        bill.unlink()  # as on a machine that has installed the lock, and not built it
    proxy = {"http_proxy": f"http://127.0.0.1:{services.free_port()}"}
    assert team.test(env=proxy, status=1)["telemetry"]["detail"] == "it tried to reach telemetry.invalid"
    trainer.write_text(trainer.read_text().removeprefix(beacon))
    results = team.test("--check=sanity", "--check=unit", "--check=telemetry", status=1)
    assert "predicts otherwise" in results["unit"]["detail"]
    assert results["sanity"]["verdict"] == results["telemetry"]["verdict"] == "passed"


@pytest.mark.parametrize("framework", ["pytorch", "tensorflow", "jax", "scikit-learn"])
def test_our_trainers_learn_and_add_up(framework, tmp_path):
    """With this machine's frameworks, since an image of each would take minutes."""
    (tmp_path / "trainer.py").write_bytes((catalogue.TRAINERS / f"{framework}.py").read_bytes())
    env = os.environ | {"PYTHONPATH": str(tmp_path), "AIP_MODEL_DIR": str(tmp_path)}
    subprocess.run([sys.executable, PROBES / "train.py"], env=env, check=True)
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["losses"][-1] < found["losses"][0] / 4
    assert found["before"] == found["after"]
    if framework in ("pytorch", "jax"):  # TensorFlow's strategy is tested among the custom jobs
        env |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(services.free_port())}
        ranks = [subprocess.Popen([sys.executable, PROBES / "reduce.py"], env=env | {"RANK": rank}) for rank in "01"]
        assert [rank.wait() for rank in ranks] == [0, 0]
        assert json.loads((tmp_path / "found.json").read_text())["library"] == "gloo"
