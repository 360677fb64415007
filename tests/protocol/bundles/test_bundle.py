import json
import os
import stat
import subprocess
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core.errors import UsageError
from covey.protocol.bundles import bundle
from covey.protocol.bundles.packing import Listing

MANIFEST = {"format": 1, "entry": "app.py"}


def write(root, files):
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def choose(folder):
    listing = Listing(folder.resolve())
    return [folder / name for name in listing.files if not listing.is_ignored(name)]


def chosen(folder):
    return {str(path.relative_to(folder)) for path in choose(folder)}


def git(folder, *args):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(["git", *args], cwd=folder, env=env, check=True, capture_output=True, text=True).stdout


def packed(root, target):
    bundle.pack(root, choose(root), root / "app.py", target)
    return target


def forged(path, members, manifest=MANIFEST):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
        for member in members:
            archive.writestr(member, "content")
    return path


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("*.log\n/app/top.txt\nbuild/\n", "!keep.log\n!build/keep.log\n"),
        ("*\n!*/\n!*.py\n", ""),
        ("*.log\n", "!sub/\n!data\n"),
        ("", "data/*\n!data/deep\n/top.txt\n"),
        ("app/data/**\n", "!data/keep.log\n!data/deep/x.py\n"),
        ("", "\ufeff\\#odd\r\n\\!odd\r\nspace\\ \r\ntop.txt  \r\n# app.py\r\n"),
        ("**/deep/*.py\napp/**/keep.log\n", "[a-c].log\n[\nbad\\\n/\n!\n"),
        ("", "*/\n!sub/\n"),
        ("", "**\n!sub\n!?.log\n"),
        ("", "data/**/\n/*.py\n"),
    ],
)
@pytest.mark.services
def test_choose_agrees_with_git(tmp_path, outer, inner):
    names = ["app.py", "a.log", "keep.log", "top.txt", "#odd", "!odd", "space ", "é.py", "deep/x.py", "other/build"]
    app = write(tmp_path / "app", [folder + name for folder in ("", "sub/", "data/", "build/") for name in names])
    write(tmp_path, {".gitignore": outer, "app/.gitignore": inner, "app/sub/.gitignore": "/app.py\n!top.txt\n"})
    git(tmp_path, "init")
    assert chosen(app) == set(git(app, "ls-files", "-z", "--others", "--exclude-standard").split("\0")) - {""}


@pytest.mark.parametrize("rule", ["*", "apps/", "apps/**", "mine"])
def test_a_rule_that_ignores_the_app_itself_does_not_count(tmp_path, rule):
    write(tmp_path, {".git/HEAD": "", ".gitignore": f"*.log\n{rule}\n"})
    assert chosen(write(tmp_path / "apps/mine", ["app.py", "a.log"])) == {"app.py"}


def test_rules_above_the_repository_do_not_count(tmp_path):
    write(tmp_path, {".gitignore": "*.py", "repo/.git/HEAD": "", "repo/app.py": ""})
    assert chosen(tmp_path / "repo") == {"app.py"}


PARTS = st.text(st.characters(codec="utf-8", exclude_characters="/\0"), max_size=8)


@settings(max_examples=25)
@given(st.dictionaries(st.tuples(PARTS, PARTS), st.tuples(st.binary(), st.booleans()), max_size=5))
def test_round_trip(tree):
    files = {"app.py": (b"", False)} | {f"d{folder}/f{name}": value for (folder, name), value in tree.items()}
    with tempfile.TemporaryDirectory() as folder:
        root, there, archive = (Path(folder, name) for name in ("app", "there", "zip"))
        for name, (content, executable) in files.items():
            (write(root, {name: content}) / name).chmod(0o700 if executable else 0o600)
        bundle.pack(root, [root / name for name in files], root / "app.py", archive)
        assert bundle.unpack(archive, there) == there / "app.py"
        found = [path for path in there.rglob("*") if path.is_file()]
        assert {str(p.relative_to(there)): (p.read_bytes(), os.access(p, os.X_OK)) for p in found} == files


def test_the_same_files_give_the_same_bytes(tmp_path, monkeypatch):
    first = packed(write(tmp_path / "a", ["app.py", "b/c"]), tmp_path / "a.zip")
    os.utime(write(tmp_path / "b", ["b/c", "app.py"]) / "app.py", (0, 0))
    (tmp_path / "b/app.py").chmod(0o600)
    monkeypatch.chdir(tmp_path)
    bundle.pack(Path("b"), reversed(choose(Path("b"))), Path("b/app.py"), Path("b.zip"))
    assert first.read_bytes() == Path("b.zip").read_bytes()


def test_pack_refuses_a_missing_entry_and_too_much(tmp_path):
    app = write(tmp_path / "app", ["other.py"])
    with pytest.raises(UsageError, match="not among the files"):
        packed(app, tmp_path / "zip")
    os.truncate(write(app, ["app.py", "data.bin"]) / "data.bin", bundle.MAX_BYTES + 1)
    with pytest.raises(UsageError, match=r"largest: data\.bin"):
        packed(app, tmp_path / "zip")


@pytest.mark.parametrize(("limit", "value"), [("MAX_FILES", 1), ("MAX_BYTES", 3)])
def test_limits_hold_both_ways(tmp_path, monkeypatch, limit, value):
    app = write(tmp_path / "app", {"app.py": "ab", "b": "cd"})
    archive = packed(app, tmp_path / "zip")
    monkeypatch.setattr(bundle, limit, value)
    with pytest.raises(UsageError, match="gitignore"):
        packed(app, tmp_path / "again")
    with pytest.raises(UsageError, match="limit"):
        bundle.unpack(archive, tmp_path / "there")


def test_a_zip64_index_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)
    assert bundle.unpack(forged(tmp_path / "zip", ["app.py", "b"]), tmp_path / "there").exists()


LINK = zipfile.ZipInfo("link")
LINK.external_attr = (stat.S_IFLNK | 0o777) << 16


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("member", "manifest", "message"),
    [
        *[(name, MANIFEST, "plain name") for name in ("../x", "a/../../x", "{tmp}/x", "./app.py", "a//b", "x" * 300)],
        (LINK, MANIFEST, "link"),
        ("app.py", MANIFEST, "twice"),
        ("app.py/x", MANIFEST, "as a folder"),
        *[("x", bad, "manifest") for bad in (b"", b"\xff", b"[" * 9999, [], {"format": True}, {"format": 1})],
        ("x", {"format": 2}, "upgrade"),
        ("x", {"format": 1, "entry": "../zip"}, "not one of its files"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_evil_zips_are_refused_and_leave_nothing(tmp_path, member, manifest, message):
    member = member.format(tmp=tmp_path) if isinstance(member, str) else member
    archive = forged(tmp_path / "zip", ["app.py", member], manifest)
    with pytest.raises(UsageError, match=message):
        bundle.unpack(archive, tmp_path / "there")
    assert list(tmp_path.iterdir()) == [archive]


def test_damage_anywhere_is_explained_and_leaves_nothing(tmp_path):
    archive = forged(tmp_path / "zip", ["app.py"])
    whole = archive.read_bytes()
    for at in range(len(whole)):
        archive.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        try:
            assert bundle.unpack(archive, tmp_path / str(at)).read_text() == "content"
        except UsageError:
            assert not (tmp_path / str(at)).exists()
    assert not list(tmp_path.glob(".*"))


def test_unpack_reuses_mends_and_shares(tmp_path):
    archive, there = forged(tmp_path / "zip", ["app.py", "a/b"]), tmp_path / "there"
    write(tmp_path, [".there.draft/left-by-a-crash"])
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(bundle.unpack, [archive] * 8, [there] * 8)) == {there / "app.py"}
    assert (chosen(there), sorted(tmp_path.iterdir())) == ({"app.py", "a/b"}, [there, archive])
    bundle.unpack(archive, write(there, ["mine"]))
    assert (there / "mine").exists()
    (there / "a/b").unlink()
    bundle.unpack(archive, there)
    assert chosen(there) == {"app.py", "a/b"}
