import platform

import pytest

from covey.core.errors import UsageError
from covey.runtimes.execution.requirements import checked, declared, missing, of_file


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
    entry = tmp_path / "app.py"
    entry.write_text(block('dependencies = ["covey[privacy]"]'))
    assert [line.partition(">=")[0] for line in declared(entry)] == ["dp-accounting"]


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_requirements_file_means_the_same_however_it_is_saved(tmp_path, encoding):
    text = "\ufeff" * (encoding == "utf-16-be") + "# für alle\r\nsix==1.17 \\\r\n  --hash=sha256:0\r\n-r more.txt\r\n"
    (tmp_path / "requirements.txt").write_bytes(text.encode(encoding))
    (tmp_path / "more.txt").write_text("numpy\n--requirement=requirements.txt")
    assert of_file(tmp_path / "requirements.txt") == ["six==1.17", "numpy"]


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("git+https://example.org/a.git@v1#egg=tiny", "tiny @ git+https://example.org/a.git@v1"),
        ("-e git+ssh://git@example.org/a#egg=tiny-1.0  # why", "tiny @ git+ssh://git@example.org/a"),
        ("git+file:///a#egg=tiny[x]&subdirectory=b", "tiny[x] @ git+file:///a#subdirectory=b"),
        ("git+file:///a#egg=tiny; os_name == 'posix'", "tiny @ git+file:///a ; os_name == 'posix'"),
        ("git+https://example.org/a.git", "git+https://example.org/a.git"),
        ("https://example.org/tiny-1-py3-none-any.whl", "https://example.org/tiny-1-py3-none-any.whl"),
    ],
)
def test_pips_ways_of_naming_a_url_are_taken(tmp_path, line, meaning):
    (tmp_path / "requirements.txt").write_text(f"{line}\ngit+https://example.org/covey#egg=covey")
    assert of_file(tmp_path / "requirements.txt") == checked([meaning], "here") == missing([meaning]) == [meaning]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"-e .", "is a path, which the nodes may not have"),
        (b"git+git@example.org:a.git", "write it like 'name @ git"),
        (b"-r absent.txt", "cannot read .*absent.txt"),
        (b"--index-url https://example.org", "has the option --index-url"),
        ("numpy".encode("utf-32"), "save it with the encoding UTF-8"),
    ],
)
def test_what_a_requirements_file_cannot_have_is_explained(tmp_path, content, message):
    (tmp_path / "requirements.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        of_file(tmp_path / "requirements.txt")
