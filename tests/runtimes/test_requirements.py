import platform

import pytest

from covey.core.errors import UsageError
from covey.runtimes.requirements import declared, missing


def block(*lines):
    return "".join(f"# {line}\n" for line in ("/// script", *lines, "///"))


def test_the_block_comes_before_pyproject_and_covey_is_dropped(tmp_path):
    entry = tmp_path / "app.py"
    entry.write_text("")
    assert declared(entry) == []
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["Covey>=0.1", "covey-x"]')
    assert declared(entry) == ["covey-x"]
    entry.write_text(
        block('requires-python = ">=3.11"', 'dependencies = ["six>1", "covey"]'), "utf-8-sig", None, "\r\n"
    )
    assert declared(entry) == ["six>1"]
    entry.write_text(block())
    assert declared(entry) == []


def test_an_extra_of_covey_stands_for_what_it_adds(tmp_path):
    (entry := tmp_path / "app.py").write_text(block('dependencies = ["covey[privacy]"]'))
    assert declared(entry) == ["dp-accounting>=0.5"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (block('requires-python = "<3"'), f"<3.*{platform.python_version()}"),
        (block("requires-python = 3.11"), "write a range"),
        (block('dependencies = "six"'), "list of strings"),
        (block('dependencies = ["--index-url=x"]'), "not a requirement"),
        (block("dependencies = ["), "not valid TOML"),
        (block() + "\n" + block(), "more than one"),
        ("# /// script\nimport six", "not closed"),
    ],
)
def test_mistakes_are_explained(tmp_path, text, message):
    (tmp_path / "app.py").write_text(text)
    with pytest.raises(UsageError, match=message):
        declared(tmp_path / "app.py")


def test_what_this_environment_lacks():
    met = ["NumPy>=2", "psycopg[binary]", "absent; python_version < '3'"]
    unmet = ["numpy<1", "absent", "psycopg[pool]", "numpy @ file:///numpy.whl"]
    assert missing(met + unmet) == unmet
