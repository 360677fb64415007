"""Files that people write."""

import io
import zipfile

import pytest

from covey.federated.sites import read_sites
from covey.federated.studies.tables.files.reading import read_table
from covey.flower.project import FlowerProject
from covey.jobs import job_file, options
from covey.protocol.bundles import packing, signing
from covey.runtimes import catalogue
from covey.runtimes.execution import requirements
from tests.fuzz.guard import as_toml, fuzz, in_file
from tests.fuzz.mutations import damaged
from tests.fuzz.test_words import KEY

JOB = b"""
requirements = ["a>=1"]
inputs = {data = "~/data"}
secrets = ["PATH"]
out = "out"
cpu = 0.5
memory = "1G"
pools = {worker = {replicas = 2, gpus = 1, accelerator = "nvidia"}}
scheduling = {timeout = "1h", start-time = 2027-01-31T22:00:00, engine = "nodes", group = "a"}
"""
RECIPE = b"""
framework = "jax"
version = "0.10"
python = "3.11"
device = "cuda 12.9"
base = "python:3.11"
packages = ["jax==0.10.*"]
checks = ["sanity"]
trainer = "app.py"
tags = ["{version}-{cuda}-v{revision}"]
allow = [{id = "a", until = 2027-01-31, reason = "b"}]
"""
PROJECT = b"""
project = {requires-python = ">=3.11", dependencies = ["flwr[simulation]", "a; os_name == 'posix'"]}
[tool.flwr]
app = {components = {serverapp = "a:b", clientapp = "a:c"}, config = {lr = 0.1, a = {b = "c"}}}
federations = {default = "a", a = {options = {num-supernodes = 2}}}
"""
SCRIPT = b'# /// script\n# requires-python = ">=3.11"\n# dependencies = [\n#   "a>=1",\n# ]\n# ///\nimport a\n'
SITES = b'lr = 0.1\nsizes = [\n[1],\n]\n[north]\ndata = "a"\nday = 2027-01-31\n[south.collections]\na = "b"\n'
BAD_TOML = [b"a = " + b"9" * 5000, b"a = " + b"[" * 3000, b"[b]\nc = 1\n" + b"a." * 1100 + b"a = 1"]
MANY_ROWS = [b"a = [\n" + b"[1],\n" * 3000 + b"]\n[north]"]


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    """`read(limit)` reserves that much without touching it, which would count as use."""
    monkeypatch.setattr("covey.federated.sites.MAX_FILE_BYTES", 1 << 20)
    monkeypatch.setattr("covey.federated.studies.tables.files.formats.MAX_BYTES", 1 << 20)


def job(path):
    _, given = job_file.split(job_file.read(path))
    return options.scheduling_of(given), options.pools_of(given), options.secrets_of(given)


def flower(path):
    project = FlowerProject.find(path.parent)
    return project and project.entry()


# Each has its parser, what that takes, and what has once broken it.
FILES = {
    "sites.toml": (lambda path: read_sites(path).describe(), [SITES], BAD_TOML + MANY_ROWS),
    "job.toml": (
        job,
        [b'script = "app.py"\nsource = "."' + JOB, b'package = "a.whl"\nmodule = "a"' + JOB, b'image = "a"'],
        [*BAD_TOML, b'script = "~nobody-at-all/a.py"', b'script = "~\\u0000"'],
    ),
    "runtime.toml": (lambda path: catalogue.read(path).digest, [RECIPE], []),
    "pyproject.toml": (flower, [PROJECT], [PROJECT + b"[tool.flwr.app.config" + b".a" * 1100 + b"]"]),
    "script.py": (requirements.declared, [SCRIPT], [SCRIPT.replace(b"3.11", b"3" * 5000)]),
    "requirements.txt": (
        requirements.of_file,
        [b"a==1 \\\n --hash=sha256:00 # b\nc[d]; os_name == 'posix'\n"],
        [b"a; os_name == '\0'"],
    ),
    "keys.pub": (signing.read_public_keys, [f'# a\ncommand="a \\" b",no-pty {KEY} a@b\n{KEY}'.encode()], []),
    ".gitignore": (
        lambda path: packing.Listing(path.parent).is_ignored(path.name),
        [b"*.p[a-z]\n!/a/**/b\\ \nd?/\n# c\n*a*"],
        [b"*" * 40 + b"x"],
    ),
}


@pytest.mark.filterwarnings("ignore:Possible .*set:FutureWarning")  # of `re`, about odd brackets in a .gitignore
@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_or_refused(tmp_path, name):
    for beside in ("app.py", "a.whl"):
        (tmp_path / beside).touch()
    read, valid, pinned = FILES[name]
    fuzz(in_file(tmp_path / name, read), valid, as_toml if name.endswith(".toml") else damaged, pinned=pinned)


def within_zip(data, rng):
    """A checksum would stop any damage to the zip itself from reaching what reads its members."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
        chosen = rng.choice([*old.namelist(), *["xl/worksheets/sheet1.xml"] * 10])
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), rng) if name == chosen else old.read(name))
    return out.getvalue()


@pytest.mark.services
@pytest.mark.parametrize("form", ["csv", "xlsx", "parquet"])
def test_a_table_is_read_or_refused(tmp_path, form):
    import pandas

    frame, saved = pandas.DataFrame({"Age": [1.5, None, 3], "label": ["a", "1", "b"], "n": [1, 2, 3]}), io.BytesIO()
    getattr(frame, {"xlsx": "to_excel"}.get(form, f"to_{form}"))(saved)
    untidy = b'sep=;\nA title\n\nage;label;2020;2021\n"1.234,5";a;1;2\nNA;"b\nc";3;4\nTotal;;4;6\n* a note\n'
    parse = in_file(
        tmp_path / "table",
        lambda path: (read_table(path), read_table(path, labels=["label"], columns=["label=a"], missing=[3])),
    )
    from_r = b'"age"\t"label"\n"x"\t1\t"a"\n"y"\t2\t"V45"\n'
    valid = [saved.getvalue(), *[untidy, from_r] * (form == "csv")]
    fuzz(parse, valid, within_zip if form == "xlsx" else damaged, count=10 if form == "xlsx" else 40)
