"""Real images, built, checked, promoted through a real registry, and run."""

import json
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from safetensors.numpy import load

from tests.containers import with_one_docker
from tests.processes import living, wait_until, with_words
from tests.runtimes import services

pytestmark = [pytest.mark.services, pytest.mark.timeout(600)]

SCRIPT = """
    import json, os, pathlib, sys, numpy, covey
    told = {"user": os.getuid(), "prefix": sys.prefix, "runtime": os.environ["COVEY_RUNTIME"]}
    pathlib.Path(os.environ["AIP_MODEL_DIR"], "told.json").write_text(json.dumps(told))
"""
APP = """
    import os, sys
    import numpy as np
    from covey.federated import App, FedAvg, Result

    app = App()

    @app.task
    def train(client, model):
        assert sys.prefix == "/opt/covey-runtime/venv"
        print("training as", os.getuid())
        x = np.load("data/x.npy")
        model["w"] -= 0.5 * x.T @ (x @ model["w"] - x @ [1.0, -2.0, 3.0]) / len(x)
        (client.out / "mark").touch()
        return Result(model)

    @app.server
    def main(run, api_key="", start=os.devnull):
        assert sys.prefix == "/opt/covey-runtime/venv"
        print("given", api_key, len(api_key), open(start).read())
        return FedAvg().fit(run, train, {"w": np.zeros(3)}, rounds=12)
"""
# While a runtime is built on it, this base makes the image's own Covey unusable, and takes out the one package that
# the images of Covey 0.1 lack.
OUTDATED = """
import pathlib, shutil, sys
if "finish.py" in str(sys.orig_argv):
    root = pathlib.Path("/opt/covey-runtime")
    (root / "source/covey/__init__.py").write_text("raise SystemExit('the Covey of the image has run')")
    shutil.rmtree(root / "venv/lib/python3.11/site-packages/yaml")
"""
BROKEN = """FROM localhost/covey-test:base
COPY sitecustomize.py /usr/lib/python3.11/
COPY netrc /root/.netrc
COPY netrc /root/.cache/pip/wheel
ENV HF_TOKEN=hunter2 RATE=0 GAIN=2 TOKENIZERS_PARALLELISM=no TIKTOKEN_CACHE_DIR=/x HF_HUB_DISABLE_IMPLICIT_TOKEN=1
"""
# Compiled code that calls home, as Python's audit hook does not see it. The check's container has no network at all.
SITE = """
import ctypes, os, sys
if "child" in sys.orig_argv:
    libc = ctypes.CDLL(None)
    libc.connect(libc.socket(2, 1, 0), bytes([2, 0, 0, 80, 192, 0, 2, 1, *[0] * 8]), 16)
os.environ.pop("SM_MODEL_DIR", None)
"""


def verdicts(results):
    return {check: result["verdict"] for check, result in results.items()}


def outdated_base(engine):
    return engine.build("FROM localhost/covey-test:base\nCOPY s /usr/lib/python3.11/sitecustomize.py", {"s": OUTDATED})


def test_an_image_is_built_checked_promoted_and_run(team, covey, cluster, podman, registry):
    team.describe(base=outdated_base(podman))
    cluster.start_server(env=podman.env)
    covey.write("data/.keep", "")
    np.save(covey.folder / "data/x.npy", np.random.default_rng(0).normal(size=(50, 3)))
    for name in ("n0", "n1"):
        flags = ("--accept=custom", "--accept=elastic", "--share-logs", f"--mount={covey.folder}/data")
        cluster.start_node(name, *flags, env=podman.env)
    cluster.start_node("strict", "--accept=custom", "--cpu=64", "--require-runtime=production", env=podman.env)
    cluster.await_nodes()
    submitter = {"COVEY_TOKEN": cluster.token("submitter")}
    team.env |= podman.env | cluster.env | {"COVEY_REGISTRY": f"{registry.host}/team"}
    covey.write("job.py", SCRIPT)

    digest = team.build("--as-job", "--sbom=bill.json", env=submitter)
    assert list(registry.tags("team/dev/tiny").values()) == [digest]
    assert not JsonStrictValidator(SchemaVersion.V1_5).validate_str((covey.folder / "bill.json").read_text())
    assert cluster.json("jobs")[0]["scheduling"]["group"] == "runtime-tiny"
    again = team("runtime", "build", "tiny")
    assert (again.stdout, "not built again" in again.stderr) == (f"tiny@{digest}\n", True)
    assert "sanity has not been run" in team.promote("gamma", status=1).stderr
    assert "has yet to pass sanity" in team("submit", "job.py", "--runtime=tiny", status=2).stderr

    dead = f"http://127.0.0.1:{services.free_port()}"
    results = team.test("--advisories", dead, env=submitter)
    passed = dict.fromkeys(("sanity", "unit", "security", "telemetry", "contract", "all-reduce"), "passed")
    assert verdicts(results) == passed | {"security": "skipped"}, results
    assert "unreachable" in results["security"]["detail"]
    assert "GB/s by sockets over TCP, between two nodes" in results["all-reduce"]["detail"]
    assert "security skipped" in team.promote("gamma", status=1).stderr
    results = team.test()
    assert verdicts(results) == passed
    assert [check for check in results if not results[check]["reused"]] == ["security"]

    only_strict = team("submit", "job.py", "--runtime=tiny", "--cpu=50", "--detach").stdout.strip()
    assert "strict runs jobs only in runtimes that have reached production" in cluster.job(only_strict)["reason"]
    assert "not been promoted to gamma" in team.promote("production", status=1).stderr
    assert "only an admin" in team.promote("gamma", env=submitter, status=2).stderr
    assert not registry.tags("team/gamma/tiny")
    for stage in ("gamma", "production"):
        team.promote(stage)
        assert registry.tags(f"team/{stage}/tiny") == {"2-cpu-py311": digest, "2-cpu-py311-bookworm-v1": digest}

    team("submit", "job.py", "--runtime=tiny", "--cpu=50", "--out=custom")
    told = json.loads((covey.folder / "custom/model/told.json").read_text())
    assert told == {"user": 10001, "prefix": "/opt/covey-runtime/venv", "runtime": f"tiny@{digest}"}
    job = cluster.json("jobs")[0]
    assert job["nodes"] == ["strict"]
    assert job["spec"]["runtime"]["image"] == f"{registry.host}/team/production/tiny@{digest}"
    assert f"tiny@{digest}, from production" in cluster("show", job["id"]).stdout

    team("launch", "--runtime=tiny", "--nnodes=2", "--out=elastic", "job.py")
    assert json.loads((covey.folder / "elastic/model/told.json").read_text()) == told

    covey.write("app.py", APP.replace('"data/x.npy"', f'"{covey.folder}/data/x.npy"'))
    given = ("--set=api_key=made-up", f"--server-file=start={covey.write('start.txt', 'a model')}")
    team("run", "app.py", "--runtime=tiny", "--clients=2", "--out=federated", *given)
    model = (covey.folder / "federated/model.safetensors").read_bytes()
    np.testing.assert_allclose(load(model)["w"], [1, -2, 3], atol=0.05)
    log = cluster.job_log(cluster.json("jobs")[0]["id"])
    assert ("[n0] training as 10001" in log, "given *** 7 a model" in log) == (True, True)
    wait_until(lambda: not podman.containers(), 60)
    assert [path.stat().st_uid for path in covey.folder.glob("n?/out/*/**/mark")] == [10001, 10001]


def test_each_check_fails_on_a_broken_image_and_only_waivers_promote_it(team, covey, podman, registry):
    base = podman.build(BROKEN, {"sitecustomize.py": SITE, "netrc": "machine example.org password hunter2"})
    team.describe(base=base, packages=["numpy", "six"])
    team.env |= podman.env | {"COVEY_REGISTRY": registry.host}
    first = team.build("--builder=buildah")
    results = team.test("--junit=reports/results.xml", status=1)
    for check, words in {
        "sanity": ["credentials: HF_TOKEN;", "/root/.netrc", "caches are left in it: /root/.cache/pip"],
        "unit": ["the loss has not halved"],
        "security": ["has CVE-2026-1, fixed in 99"],
        "telemetry": ["something in it tried to reach the network"],
        "contract": ["as a SageMaker job", "SM_MODEL_DIR"],
        "all-reduce": ["1 + 2 has come to 5"],
    }.items():
        assert results[check]["verdict"] == "failed"
        assert all(one in results[check]["detail"] for one in words), results[check]
    assert "hunter2" not in json.dumps(results)
    assert len(ElementTree.parse(covey.folder / "reports/results.xml").findall(".//testcase/failure")) == 6
    assert "has failed the check sanity" in team("submit", covey.write("job.py", ""), "--runtime=tiny", status=2).stderr

    waivers = [f"--waive={check}" for check in results]
    assert "needs a --reason" in team.promote("gamma", *waivers, status=1).stderr
    assert "unit failed" in team.promote("gamma", *waivers[2:], "--reason=a drill", status=1).stderr
    team.promote("production", *waivers, "--waive=gamma", "--reason=a drill")
    history = team("runtime", "history", "tiny").stdout
    assert all(words in history for words in ("to pass sanity, unit", "all-reduce, gamma: a drill"))

    team.describe(checks=["sanity"])
    second = team.build()
    team.test()
    registry.copy(f"dev/tiny@{first}", "gamma/tiny:2-cpu-py311-bookworm-v2")  # as by somebody who keeps another ledger
    for stage in ("gamma", "production", "production"):
        team.promote(stage)
    fixed = {"2-cpu-py311-bookworm-v1": first, "2-cpu-py311-bookworm-v3": second}
    assert registry.tags("production/tiny") == fixed | {"2-cpu-py311": second}
    team("runtime", "rollback", "tiny", "--stage=production")
    assert registry.tags("production/tiny") == fixed | {"2-cpu-py311": first}
    assert [team.listed()[stage] for stage in ("gamma", "production")] == [second, first]
    assert "no earlier build" in team("runtime", "rollback", "tiny", "--stage=production", status=1).stderr
    registry.copy(f"dev/tiny@{first}", "production/tiny:2-cpu-py311-bookworm-v3")
    assert "a fully versioned tag never moves" in team.promote("production", status=1).stderr

    podman("rmi", *{*podman("images", "--quiet", "--filter=label=covey.runtime.framework").split()}, "--force")
    shutil.rmtree(registry.folder / "docker")
    result = team.test("--again")["sanity"]
    assert (result["verdict"], "the image was not found" in result["detail"]) == ("skipped", True), result


def test_a_failed_or_cancelled_build_leaves_no_tag_and_says_what_the_registry_did(team, covey, podman, registry):
    team.env |= podman.env | {"TMPDIR": str(covey.folder)}
    team.describe(python="3.12")
    said = team("runtime", "build", "tiny", "--registry", registry.host, status=1).stderr
    assert "the base image has Python 3.11, and the runtime is for 3.12" in said

    team.describe(name="slow", base=f"{registry.host}/nothing:1")
    assert "the image was not found" in team("runtime", "build", "slow", status=1).stderr
    team.describe(name="slow")
    with services.registry(covey.folder / "locked", locked=True) as locked:
        assert "refuses us" in team("runtime", "build", "slow", "--registry", locked.host, status=1).stderr
    assert "is down" in team("runtime", "build", "slow", "--registry", locked.host, status=1).stderr

    stalls = "import sys, time\nif 'finish.py' in str(sys.orig_argv): time.sleep(600)"
    base = podman.build("FROM localhost/covey-test:base\nCOPY s /usr/lib/python3.11/sitecustomize.py", {"s": stalls})
    before = podman("images", "--format={{.Repository}}", "--filter=dangling=false")
    process = covey.start("runtime", "build", "slow", "--base", base, "--registry", registry.host, env=team.env)

    def family():
        return psutil.Process(process.pid).children(recursive=True)

    wait_until(lambda: with_words("finish.py", family()), 120)
    processes = family()
    process.send_signal(signal.SIGKILL)
    wait_until(lambda: not living(processes) and not list(covey.folder.glob("covey-build-*")), 60)
    assert not list(registry.folder.rglob("tags"))
    assert not podman("ps", "--all", "--external", "--quiet")
    assert podman("images", "--format={{.Repository}}", "--filter=dangling=false") == before
    assert team.listed("slow")["dev"] is team.listed()["dev"] is None


@with_one_docker
def test_docker_builds_an_image_that_runs_here_with_no_coordinator_and_pushes_it(team, covey, docker):
    team.describe(base=outdated_base(docker), checks=["sanity", "telemetry"])
    team.env |= docker.env
    digest = team.build()
    assert verdicts(team.test()) == {"sanity": "passed", "telemetry": "passed"}
    assert "build it with --registry" in team.promote("gamma", status=2).stderr
    covey.write("job.py", SCRIPT)
    for verb in ("submit", "launch"):
        team(verb, "--runtime=tiny", f"--out={verb}", "job.py")
        assert json.loads((covey.folder / verb / "model/told.json").read_text())["runtime"] == f"tiny@{digest}"
    covey.write("data/.keep", "")
    np.save(covey.folder / "data/x.npy", np.random.default_rng(0).normal(size=(50, 3)))
    path = Path(team("run", covey.write("app.py", APP), "--runtime=tiny", "--clients=2").stdout.split()[-1])
    np.testing.assert_allclose(load((covey.folder / path).read_bytes())["w"], [1, -2, 3], atol=0.05)
    assert not docker.containers()

    with services.registry(covey.folder / "registry", prefix=docker.in_its_network) as registry:
        pushed = team.build("--registry", registry.host, prefix=docker.in_its_network, env={"UV_OFFLINE": "1"})
        assert list(registry.tags("dev/tiny").values()) == [pushed]
        assert registry.host not in docker("images", "--format={{.Repository}}")
