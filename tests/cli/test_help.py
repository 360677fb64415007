import os
import pty
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from covey.cli import cli
from covey.cli.command import CheckedCommand

ROOT = typer.main.get_command(cli)


def walk(command, path=()):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from walk(child, (*path, name))


COMMANDS = dict(walk(ROOT))


def parse(words):
    """Return the command that the words name, without running it."""
    path = max((path for path in COMMANDS if path == tuple(words[: len(path)])), key=len)
    assert not hasattr(COMMANDS[path], "commands"), f"{words} names no command"
    COMMANDS[path].make_context("covey", words[len(path) :])
    return path


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_has_an_example_that_parses_and_cuts_no_summary(path):
    text = CliRunner().invoke(cli, [*path, "--help"], terminal_width=78).output
    examples = re.findall(r"Example: covey (.*)\n(.*)", text)
    assert examples
    for example, next_line in examples:
        assert not next_line, "it is too long to be pasted as one line"
        assert parse(shlex.split(example))[: len(path)] == path
    summaries = text.partition("Commands:\n")[2].splitlines()
    assert [line for line in summaries if not re.fullmatch(r"  \w+ +\w.*\w\.", line)] == []


def test_every_argument_and_flag_is_explained():
    for path, command in COMMANDS.items():
        arguments = iter(command.argument_help() if isinstance(command, CheckedCommand) else ())
        for one in (one for one in command.params if not one.hidden):
            assert one.help if one.param_type_name == "option" else all(next(arguments)), (path, one.name)


def test_an_argument_is_shown_once_and_as_it_is_spelt():
    text = CliRunner().invoke(cli, ["show", "--help"], prog_name="covey").output
    assert text.startswith("Usage: covey show [OPTIONS] ID\n")
    assert text.count("  ID  The job's id.\n") == 1


def test_a_flag_is_shown_alike_wherever_it_appears():
    shown = defaultdict(set)
    for path, command in COMMANDS.items():
        for flag in command.params:
            if flag.param_type_name == "option" and not flag.hidden and not flag.is_flag:
                assert flag.help.endswith("Repeatable.") == flag.multiple, (path, flag.name)
                if not hasattr(flag.type, "choices"):
                    assert flag.metavar == "N" or len(flag.metavar) > 1, (path, flag.name)
                    shown[flag.opts[0]].add(flag.metavar)
    differing = {name: metavars for name, metavars in shown.items() if len(metavars) > 1}
    assert differing == {"--gpus": {"N", "SHARE", "IDS"}}  # a job's count, a worker's share, a node's devices


def test_help_imports_nothing_heavy(covey):
    report = covey("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = set(re.findall(r"\| +(\w+)", report))
    assert "typer" in imported
    assert not imported & {"numpy", "pydantic", "fastapi", "sqlalchemy", "rich", "cryptography", "psutil"}


def test_bash_completes_what_is_typed(tmp_path):
    (tmp_path / "my-app.py").touch()
    typed = {
        "covey lau\t": "launch",
        "covey token create --role sub\t": "token create --role submitter",
        "covey new x --template sk\t": "new x --template sklearn",
        "covey run my-\t--cli\t": "run my-app.py --clients",
    }
    # Completion calls the real command, and Enter calls the alias.
    script = ["covey --install-completion; source ~/.bashrc; alias covey='echo >>lines'", *typed, "exit", ""]
    keyboard, terminal = pty.openpty()
    env = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.defpath}", "TERM": "dumb"}
    os.write(keyboard, "\n".join(script).encode())
    try:
        ends = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
        subprocess.run(["bash", "--norc", "-i"], cwd=tmp_path, env=env, start_new_session=True, timeout=60, **ends)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert (tmp_path / "lines").read_text().splitlines() == list(typed.values())


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("server --dir d --max-upload lots", "--max-upload: 'lots' is not a size"),
        ("server --dir d --max-upload 100", "--max-upload is at least 1M"),
        ("worker --dir d", "--task-socket PATH"),
    ],
)
def test_a_services_flags_are_checked(covey, words, complaint):
    assert complaint in covey(*words.split(), status=2).stderr


def test_the_manual_lists_every_command():
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    assert set(re.findall(r"^\| `covey (\w+)", page, re.MULTILINE)) == {path[0] for path in COMMANDS if path}
