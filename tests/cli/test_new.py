import shutil
from pathlib import Path

import pytest

from covey.runtimes.execution.requirements import declared

ROOT = Path(__file__).parents[2]
TEMPLATES = ROOT / "src/covey/templates"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_the_default_is_numpy_and_the_printed_command_trains_it(covey):
    stdout = covey("new", "deep/my app").stdout
    assert contents(covey.folder / "deep/my app") == contents(TEMPLATES / "numpy")
    assert stdout.splitlines()[2:] == ["  covey run 'deep/my app' --clients 4"]
    assert "accuracy=0.9" in covey("run", "deep/my app", "--clients", 4, "--workers", 0).stdout


def test_an_unknown_template_lists_them_all_and_writes_nothing(covey):
    stderr = covey("new", "app", "--template", "../cli", status=2).stderr
    assert stderr.strip().rpartition(": ")[2].split(", ") == sorted(path.name for path in TEMPLATES.iterdir())
    assert not (covey.folder / "app").exists()


@pytest.mark.parametrize(
    ("folder", "message"),
    [("mine", "mine is not empty"), ("mine/app.py", "is a file"), ("mine/app.py/below", "cannot write to")],
)
def test_nothing_is_overwritten(covey, folder, message):
    covey.write("mine/app.py", "precious")
    assert message in covey("new", folder, status=2).stderr
    assert contents(covey.folder) == {"mine/app.py": b"precious"}


def test_a_new_repository_counts_as_empty(covey):
    covey.write(".git/HEAD", "ref")
    covey("new", ".")
    assert contents(covey.folder) == {".git/HEAD": b"ref", **contents(TEMPLATES / "numpy")}


def test_caches_stay_behind_and_what_is_missing_is_named(covey):
    shutil.copytree(TEMPLATES.parent, covey.folder / "site/covey")
    covey.write("site/covey/templates/odd/app.py", '# /// script\n# dependencies = ["numpy", "absent>=1"]\n# ///\n')
    covey.write("site/covey/templates/odd/__pycache__/app.pyc", "")
    stdout = covey("new", "app", "--template", "odd", env={"PYTHONPATH": "site"}).stdout
    assert [path.name for path in (covey.folder / "app").iterdir()] == ["app.py"]
    assert "  pip install 'absent>=1'\n" in stdout


def test_every_template_declares_its_dependencies():
    assert [folder.name for folder in TEMPLATES.iterdir() if not declared(folder / "app.py")] == []
