"""The files and the output that the manual shows, given to or taken from the real thing."""

import configparser
import re
import shlex
import shutil
import subprocess

import pytest

from covey.cli.devices import print_funnels
from covey.federated.sites import read_sites
from covey.protocol.versions import PeerVersion, describe_mismatch
from covey.runtimes import catalogue
from tests.docs import shell
from tests.docs.pages import ROOT, covers
from tests.templates import accuracies


@covers("running.md", text="[north]")
def test_the_sites_file(text, covey):
    sites = read_sites(covey.write("sites.toml", text))
    assert {name: sites.config(at)["batch"] for at, name in enumerate(sites)} == {"north": 32, "St. Anne's": 8}


@covers("runtimes.md", text="[[allow]]")
def test_the_runtime_file(text, covey):
    recipe = catalogue.read(covey.write("mine.toml", text))
    assert (recipe.cuda, [one.id for one in recipe.allow]) == ("13.0", ["CVE-2027-0001"])


@pytest.mark.services
@covers("jobs.md", text="[pools.worker]")
def test_the_job_file_is_queued(text, cluster):
    cluster.covey.write("train.py", "")
    cluster.covey.write("data/train/rows.csv", "")
    env = cluster.start_server().env | {"WANDB_API_KEY": "not-a-real-key"}
    job = cluster.job(cluster("submit", cluster.covey.write("job.toml", text), "--detach", env=env).stdout.strip())
    assert (job["state"], job["spec"]["pools"]["worker"]["replicas"]) == ("queued", 3)


def check_unit(text, verb):
    unit = configparser.ConfigParser()
    unit.read_string(text)
    assert shell.parse(shlex.split(unit["Service"]["ExecStart"])[1:]).info_name == verb


@covers("deploy.md", server="Covey coordinator", node="Covey node")
@covers("devices.md", device="Type=oneshot")
def test_systemd_units_start_real_commands(server, node, device):
    for text, verb in ((server, "server"), (node, "node"), (device, "node")):
        check_unit(text, verb)


@pytest.mark.services
@covers("scaling.md", text="configMapGenerator")
def test_the_kustomization_builds(text, covey):
    shutil.copytree(ROOT / "deploy", covey.folder / "deploy")
    covey.write("kustomization.yaml", text)
    built = subprocess.run(["kubectl", "kustomize", covey.folder], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert set(re.findall(r"image: (\S+)", built)) == {"registry.example.org/team/covey:1"}


@covers("devices.md", table="OFFERED")
def test_the_funnel_is_printed_so(table, capsys):
    steps = {"goal": 100, "offered": 152, "eligible": 143, "assigned": 133, "reported": 103, "accepted": 100}
    lost = {"computation: framework error": 3, "late": 30, "not eligible (min_examples)": 9}
    print_funnels([{"round": 1, "loop": 1, "task": "train", "stage": 1, "lost": lost, **steps}])
    assert capsys.readouterr().out.split() == table.split()


@covers("README.md", commands="make demo")
def test_the_demo_learns_digits(commands, covey):
    target = shell.commands(commands)[0][1]
    make = ["make", "--dry-run", "--assume-old=.venv/.ready", target]
    shell.follow(covey, subprocess.run(make, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout)
    scores = accuracies(covey.folder / "runs/digits-1")
    assert scores[0] < scores[-1] > 0.93


@pytest.mark.services
@covers("README.md", code="app = App()", first="covey run")
@covers("running.md", template="my-app", clocked="--clock")
def test_the_simulations_run(code, first, template, clocked, covey):
    covey.write("app.py", code)
    shell.follow(covey, first)
    assert {path.name for path in (covey.folder / "line").iterdir()} >= set(
        re.findall(r"\w+\.\w+", first.split("#")[1])
    )
    assert "virtual_seconds" in shell.follow(covey, clocked).stdout

    covey("new", "my-app")
    shell.follow(covey, template)
    assert accuracies(covey.folder / "runs/my-app-1")[4] > 0.85


@pytest.mark.services
@covers("tables.md", commands="covey new")
def test_a_table_is_learnt_with_no_code(commands, covey):
    rows = [f"{age},{age * 7 % 40},{'ill' if age > 60 else 'well'}\n" for age in [*range(20, 50), *range(70, 100)] * 4]
    covey.write("patients.csv", "age,weight,outcome\n" + "".join(rows))
    shell.follow(covey, commands)
    assert accuracies(covey.folder / "runs/study-1")[-1] > 0.9


@covers("deploy.md", text="upgrade Covey on")
def test_a_version_mismatch_is_worded_so(text):
    assert describe_mismatch(PeerVersion(1, "0.1.0"), PeerVersion(2, "0.1.0")) == text.strip()
