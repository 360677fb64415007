"""Covey on conda-forge's Python, with the oldest torch and packages that it admits. `.ci/oldest` installs them."""

import json
import subprocess
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.cluster import Cluster
from tests.docs.pages import ROOT
from tests.elastic.course import Course
from tests.runtimes.services import advisories
from tests.templates import new, train

pytestmark = pytest.mark.services

OLDEST = ROOT / ".venv/oldest"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"].keys() - {"dev", "flower"}

PRIVATE = """
    import numpy as np
    from covey.federated import App, CentralDP, Mean, Result

    app = App()

    @app.task
    def pull(client, model):
        return Result({"w": model["w"] + 0.5 * (1 - model["w"])})

    @app.server
    def main(run):
        state, privacy = run.state(model={"w": np.zeros(1)}), CentralDP(clip=0.5, epsilon=8.0)
        for _ in run.rounds(8):
            state.model = run.gather(pull.bind(state.model), aggregate=Mean(), like=state.model, privacy=privacy).value
            run.log(w=float(state.model["w"][0]))
        return state.model
"""


@pytest.fixture
def oldest(covey):
    covey.program = OLDEST / "bin/covey"
    if not covey.program.exists():
        pytest.skip("run .ci/oldest first")
    return covey


def test_it_has_the_series_of_each_lower_bound(oldest):
    extras = PROJECT["optional-dependencies"]
    wanted = list(map(Requirement, [*PROJECT["dependencies"], *(line for name in EXTRAS for line in extras[name])]))
    code = "import sys; from importlib.metadata import version; print(*map(version, sys.argv[1:]))"
    versions = subprocess.check_output([OLDEST / "bin/python", "-c", code, *(one.name for one in wanted)], text=True)
    found = {one.name: Version(version).release[:2] for one, version in zip(wanted, versions.split(), strict=True)}
    bounds = {one.name: (*Version(next(iter(one.specifier)).version).release, 0)[:2] for one in wanted}
    assert found == bounds


def test_our_ranges_admit_flowers_pins():
    ours = {one.name: one.specifier for one in map(Requirement, PROJECT["dependencies"])}
    pinned = [one for one in map(Requirement, metadata.requires("flwr")) if one.name in ours and not one.marker]
    assert {"cryptography", "fastapi", "typer"} <= {one.name for one in pinned}
    for one in pinned:
        assert metadata.version(one.name) in ours[one.name] & one.specifier, one


def test_our_ranges_admit_the_pins_of_the_oldest_flower(oldest):
    (wanted,) = map(Requirement, PROJECT["optional-dependencies"]["flower"])
    bound = next(one.version for one in wanted.specifier if one.operator == ">=")
    assert f"\nflwr=={bound}." in (OLDEST / "with-flower.txt").read_text()


def test_the_adapters_load_and_an_audit_finds_a_flaw(oldest):
    code = """if True:
        import sys
        import ray, s3fs
        import covey.jobs.tracking.to_mlflow, covey.engines.kubernetes.engine, covey.engines.ray.executor
        from covey.runtimes.checking.security import _audit
        (flaw,) = _audit({"six": "1.16.0"}, sys.argv[1])[0]["vulns"]
        print(*sorted({flaw["id"], *flaw["aliases"]}))
    """
    with advisories() as service:
        names = subprocess.check_output([OLDEST / "bin/python", "-c", code, service.url], text=True)
    assert names == "CVE-2026-1 GHSA-test\n"


def test_the_demo_learns_simulated_and_on_nodes(oldest):
    oldest("new", "digits")
    oldest("run", "digits", "--clients", 10, "--out", "out", "--tensorboard", "board")
    lines = (oldest.folder / "out/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["accuracy"] > 0.93
    assert any((oldest.folder / "board").rglob("events.*"))
    cluster = Cluster(oldest).start_server().start_nodes(2)
    assert train(oldest, "digits", cluster=cluster, rounds=10).rounds[-1]["accuracy"] > 0.85


def test_two_ranks_learn_through_a_workers_death(oldest):
    course = Course(oldest.folder / "course")
    script = course.script(each_step="if (step, rank, attempt) == (60, 1, 0): die()")
    assert "153 steps, 1 restart" in oldest("launch", "--nproc-per-node=2", "--max-restarts=1", *script).stderr
    course.result()


def test_a_private_run_is_accounted_for(oldest):
    last = train(oldest, oldest.write("app.py", PRIVATE), clients=100).rounds[-1]
    assert (last["w"], last["epsilon"]) == (pytest.approx(1, abs=0.1), pytest.approx(8, abs=0.1))


def test_a_table_is_learned(oldest):
    assert train(oldest, new(oldest, "sklearn")).rounds[-1]["accuracy"] > 0.9
