import tomllib
from pathlib import Path

import pytest

from covey.core.errors import UsageError
from covey.flower import project
from covey.flower.project import FlowerProject
from covey.runtimes.execution.requirements import declared_in

PYPROJECT = """
[project]
dependencies = ["Flwr[simulation]==1.20.0", "scipy>=1"]
[tool.flwr.app.components]
serverapp = "a.server:app"
clientapp = "a.client:app"
[tool.flwr.app.config]
num-rounds = 3
name = "x"
adam = { lr = 0.1, fused = false }
"""


@pytest.fixture
def found(tmp_path):
    (tmp_path / "pyproject.toml").write_text(PYPROJECT, "utf-8-sig", None, "\r\n")
    return FlowerProject.find(tmp_path)


def test_nodes_are_asked_for_a_tested_flower_and_no_ray(found):
    entry = found.entry()
    assert declared_in(entry.path, entry.source) == ["scipy>=1", f"flwr{project.TESTED}"]
    ours = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert ours["project"]["optional-dependencies"]["flower"] == [f"flwr{project.TESTED}"]


def test_settings_come_in_flowers_syntax_and_in_ours(found):
    assert found.config == {"num-rounds": 3, "name": "x", "adam.lr": 0.1, "adam.fused": False}
    given = found.overrides(["""num-rounds=5 name="a b=c" """, "adam.fused=true"], {"adam.lr": "1e-3"})
    assert given == {"num-rounds": 5, "name": "a b=c", "adam.fused": True, "adam.lr": 0.001}
    assert found.overrides([], {"name": "12"}) == {"name": "12"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rounds=1", "unknown setting 'rounds'; this app takes: num-rounds"),
        ("name=bare", "quoted text"),
        ("num-rounds=1 stray", "cannot read"),
        ("num-rounds=[1]", "must be a number, text"),
        ("absent.toml", "cannot read absent.toml"),
    ],
)
def test_a_bad_setting_is_named(found, text, words):
    with pytest.raises(UsageError, match=words):
        found.overrides([text], {})


def test_a_folder_that_has_been_ported_is_coveys_and_half_an_app_is_named(found):
    (found.folder / "pyproject.toml").write_text(PYPROJECT.replace("clientapp", "client"))
    with pytest.raises(UsageError, match="must name a serverapp and a clientapp"):
        FlowerProject.find(found.folder)
    (found.folder / "app.py").write_text("from covey.federated import App")
    assert FlowerProject.find(found.folder) is None


def test_an_untested_flower_is_refused_with_the_command(monkeypatch):
    monkeypatch.setattr(project.metadata, "version", lambda name: "1.9.0")
    with pytest.raises(UsageError, match=r"flwr 1\.9\.0 here\. Run: pip install 'flwr>="):
        project.check_installed()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("min-clients = 0", "at least 1"),
        ('min-clients = "2"', "a whole number"),
        ("min_clients = 2", "only min-clients"),
    ],
)
def test_a_wrong_allowance_is_refused(tmp_path, line, words):
    (tmp_path / "pyproject.toml").write_text(f"{PYPROJECT}[tool.covey]\n{line}")
    with pytest.raises(UsageError, match=words):
        FlowerProject.find(tmp_path)
