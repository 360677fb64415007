"""The pages about the code name only files and classes that exist, and a class name means one thing."""

import ast
import re
from collections import Counter

import pytest

from tests.docs.pages import ROOT, inline

pytestmark = pytest.mark.xdist_group("source-names")  # so that the source is parsed once

SOURCE = ROOT / "src/covey"
PROGRAMS = {"templates", "probes"}  # each file in these stands alone


@pytest.fixture(scope="module")
def classes():
    files = [path for path in SOURCE.rglob("*.py") if not PROGRAMS & set(path.relative_to(SOURCE).parts)]
    return [node for path in files for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]


def test_a_class_name_is_defined_once(classes):
    assert [name for name, count in Counter(one.name for one in classes).items() if count > 1] == []


def test_a_public_class_has_a_docstring(classes):
    assert [one.name for one in classes if not (one.name.startswith("_") or ast.get_docstring(one))] == []


@pytest.mark.parametrize("page", ["architecture.md", "CONTRIBUTING.md"])
def test_paths_and_classes_exist(page, classes):
    spans = {token.content for token in inline(page, "code_inline")}
    paths = {span for span in spans if re.fullmatch(r"[a-z]+/([\w/]+(/|\.py|\.js))?", span)}
    assert [path for path in paths if not ((SOURCE / path).exists() or (ROOT / path).exists())] == []
    assert {span for span in spans if re.fullmatch("([A-Z][a-z]+)+", span)} <= {one.name for one in classes}
