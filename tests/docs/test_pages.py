"""What holds for every page: its links lead somewhere, its commands exist, and each of its blocks has a test."""

import importlib
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.docs import shell
from tests.docs.excused import EXCUSED
from tests.docs.pages import COVERED, PAGES, ROOT, anchors, block, blocks, inline

OTHER_PROGRAMS_FLAGS = {
    "jobs.md": {"--api-key"},
    "torchrun.md": {"--trainer"},
    "scaling.md": {"--cpus-per-task", "--gpus-per-task", "--mem-per-cpu", "--time"},
    "vertex-sagemaker.md": {"--epochs", "--amp", "--opt"},
}

each_page = pytest.mark.parametrize("page", PAGES)


def links(page):
    return [token.attrs.get("href") or token.attrs["src"] for token in inline(page, "link_open", "image")]


@each_page
def test_links_lead_somewhere(page):
    for link in links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = PAGES[page].parent / path if path else PAGES[page]
            assert target.exists(), link
            assert not anchor or anchor in anchors(target.name), link


def test_the_readme_names_every_page():
    assert {Path(link).name for link in links("README.md")} >= PAGES.keys() - {"README.md"}


def check_pip(arguments):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for listed in re.findall(r"\.\[(.*?)]", " ".join(arguments)):
        assert set(listed.split(",")) <= extras.keys()


def check_make(arguments):
    subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)


CHECKS = {"covey": shell.parse, "pip": check_pip, "make": check_make}


@each_page
def test_shell_blocks_are_understood(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))  # a flag may act as it is parsed
    for text in (one.text for one in blocks(page) if one.language == "sh"):
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)
        for program, *arguments in shell.commands(text):
            if program in CHECKS:
                CHECKS[program](arguments)


@pytest.mark.parametrize("line", ["covey run app --client 3", "A=$(covey token make)", "ls && sudo /bin/covey show"])
def test_a_wrong_command_would_be_noticed(line):
    (arguments,) = [words[1:] for words in shell.commands(line) if words[0] == "covey"]
    with pytest.raises(AssertionError, match="refuses"):
        shell.parse(arguments)


@pytest.fixture(scope="module")
def flags_by_verb():
    return shell.flags_by_verb()


@each_page
def test_verbs_and_flags_in_the_text_exist(page, flags_by_verb):
    of_any_verb = set().union(*flags_by_verb.values(), OTHER_PROGRAMS_FLAGS.get(page, ()))
    for span in (token.content for token in inline(page, "code_inline")):
        flags = set(re.findall(r"(?<!\S)--[a-z][\w-]*", span.partition(" -- ")[0]))
        if span.startswith("--"):
            assert flags <= of_any_verb, span
        elif named := re.match(r"covey((?: [a-z]+\b)+)", span):
            words = tuple(named[1].split())
            verb = words[:2] if any(len(path) > 1 and path[0] == words[0] for path in flags_by_verb) else words[:1]
            assert verb in flags_by_verb, span
            assert flags <= flags_by_verb[verb], span


def test_every_block_is_run_or_excused():
    for path in (*Path(__file__).parent.glob("test_*.py"), ROOT / "tests/test_install.py"):
        importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    excused = {block(page, words) for page, words, _ in EXCUSED}
    left = [one for page in PAGES for one in blocks(page) if one not in COVERED | excused]
    assert not left, "give each a test with @covers, or a reason in excused.py"
    assert not COVERED & excused, "these need no excuse"
    named = {name for *_, reason in EXCUSED for name in re.findall(r"tests/\S+\.py", reason)}
    assert [name for name in named if not (ROOT / name).exists()] == []
