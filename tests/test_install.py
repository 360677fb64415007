"""Getting started, as a newcomer follows it: away from the checkout, with nothing but what Covey declares."""

import os
import re
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import pytest

from tests.docs import shell
from tests.docs.pages import ROOT, covers
from tests.templates import accuracies

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("install")]  # so that the wheel is installed once

SOURCE = ROOT / "src/covey"
KINDS = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml", "": "text/html"}
REFERENCES = {
    "text/html": r"""\b(?:src|href)=["']([^"']+)""",
    "text/javascript": r"""(?m)(?:^(?:import|export)\b[^;"']*\bfrom |^import |\bimport\()["']([^"']+)""",
    "text/css": r"""(?:url\(["']?|@import ["'])([^"')]+)""",
}


def wheel(folder):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of a repository that holds what a commit of the working tree would."""
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, "init", "-q", folder], check=True)
    for words in (["add", "."], ["commit", "-qm", "Covey"]):
        subprocess.run([*git, f"--git-dir={folder}/.git", f"--work-tree={ROOT}", *words], cwd=ROOT, check=True)
    return f"git+{folder.as_uri()}"


def new_environment(venv, source, *flags):
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, venv], cwd=venv, check=True)
    subprocess.run([*uv, "pip", "install", "--python", venv, *flags, source], cwd=venv, check=True)
    return venv


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    return new_environment(tmp_path_factory.mktemp("venv"), wheel(tmp_path_factory.mktemp("wheel")))


@pytest.fixture
def installed(venv, covey, monkeypatch):
    """Points `covey` at a new environment, and returns the package's folder there."""
    monkeypatch.setenv("PATH", os.defpath)
    for name in ("PYTHONPATH", "VIRTUAL_ENV"):
        monkeypatch.delenv(name, raising=False)
    covey.program = venv / "bin/covey"
    return next(venv.glob("lib/*/site-packages/covey"))


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def distribution(venv):
    """The bytes of the package's files, and of those that declare its requirements and its commands."""
    (packages,) = venv.glob("lib/*/site-packages")
    (declared,) = packages.glob("covey-*.dist-info")
    paths = [packages / "covey" / path for path in files(packages / "covey")]
    paths += [declared / "METADATA", declared / "entry_points.txt"]
    return {path.relative_to(packages): path.read_bytes() for path in paths}


def test_a_git_url_installs_what_a_wheel_does(venv, tmp_path_factory):
    source = git_url(tmp_path_factory.mktemp("repository"))
    assert distribution(new_environment(tmp_path_factory.mktemp("venv"), source, "--no-deps")) == distribution(venv)


def check_trained(out, rounds):
    scores = accuracies(out)
    assert len(scores) == rounds
    assert scores[0] < scores[-1] > 0.93
    assert (out / "model.safetensors").exists()
    assert str(scores[-1]) in (out / "report.html").read_text()


def load_page(address):
    """Fetches a page and all that it needs, as a browser with no token would. Returns their paths."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    wanted = [f"{address}/"]
    for url in wanted:
        assert url.startswith(f"{address}/"), "the dashboard must need no other host"
        with opener.open(url, timeout=30) as response:
            kind, text = response.headers.get_content_type(), response.read().decode()
        assert kind == KINDS[Path(urlsplit(url).path).suffix], url
        references = re.findall(REFERENCES[kind], text) if kind in REFERENCES else []
        wanted += {urljoin(url, one) for one in references if not one.startswith("data:")} - set(wanted)
    return {urlsplit(url).path for url in wanted}


@covers("start.md", simulation="--resume", up="covey up", on_nodes="--out second")
def test_an_installed_covey_trains_and_serves_its_dashboard(simulation, up, on_nodes, installed, covey):
    assert files(installed) == files(SOURCE)

    shell.follow(covey, simulation)
    check_trained(covey.folder / "first", rounds=40)

    export = covey.start(*shlex.split(up)[1:], "--port", 0).stdout.readline()
    jobs = shell.follow(covey, on_nodes, prefix=("sh", "-c", f'{export}\nexec "$@"', "-"))
    assert "succeeded" in jobs.stdout
    check_trained(covey.folder / "second", rounds=30)

    loaded = load_page(re.search(r"COVEY_SERVER=(\S+)", export)[1])
    assert loaded >= {f"/dashboard/{path}" for path in files(SOURCE / "coordinator/dashboard/assets")} - {
        "/dashboard/index.html"
    }
    assert loaded >= {"/charts/plot.js", "/charts/vendor/uplot.js"}
