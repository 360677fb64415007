"""Keeping other users out of a service's folder, and removing what a job has made read-only."""

import os
import stat
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from covey.coordinator.home import CONTENTS
from covey.core.errors import UsageError
from covey.core.storage import private_files
from covey.node import home

NOBODY = 65534


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def make(path, mode):
    path.mkdir(parents=True)
    path.chmod(mode)
    return path


@pytest.fixture
def open_folder():
    """One that every user can reach and write to, as they cannot `tmp_path`."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


def as_plain_user(script, folder):
    """Root may change anything, so it first becomes a user who may not."""
    start = f"""
        import os, subprocess
        from pathlib import Path
        from covey.core.process import supervisor
        from covey.core.storage import files, private_files
        if os.geteuid() == 0:
            os.setgroups([])
            os.setgid({NOBODY})
            os.setuid({NOBODY})
    """
    code = textwrap.dedent(start) + textwrap.dedent(script)
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_an_old_folder_is_closed_with_all_that_is_private_in_it(tmp_path):
    old = make(tmp_path / "old", 0o2775)
    make(old / "jobs", 0o755)
    for name in ("covey.db", "covey.db-wal", "address"):
        (old / name).touch(0o644)
    with private_files.occupied(old, "another", CONTENTS):
        assert mode(old) == 0o2700
        assert [path.name for path in old.iterdir() if mode(path) & 0o077] == []


@pytest.mark.parametrize("use", ["current", "home", "sticky", "shared", "socket"])
def test_a_folder_with_another_use_stays_as_it_is_and_what_is_inside_is_private(tmp_path, monkeypatch, use):
    folder = make(tmp_path / "folder", before := 0o1777 if use == "sticky" else 0o755)
    monkeypatch.chdir(folder if use == "current" else tmp_path)
    monkeypatch.setenv("HOME", str(folder if use == "home" else tmp_path))
    theirs = make((folder if use == "shared" else tmp_path) / "theirs", 0o755)
    make(folder / "logs", 0o755)
    with home.occupied(folder, "another", folder / "tasks" if use == "socket" else None):
        assert (mode(folder), mode(theirs)) == (before, 0o755)
        assert {mode(folder / name) for name in ("logs", "out", "cache", "work")} == {0o700}


@pytest.mark.parametrize("name", ["apps", "jobs", "work"])
def test_a_node_does_not_take_a_users_files_for_its_own_leftovers(tmp_path, name):
    make(tmp_path / name / "thesis", 0o755)
    with (
        pytest.raises(UsageError, match=f"{name} holds files that are not Covey's"),
        home.occupied(tmp_path, "another"),
    ):
        pass
    assert list(tmp_path.iterdir()) == [tmp_path / name]
    (tmp_path / "node.json").touch()
    with home.occupied(tmp_path, "another"):
        assert mode(tmp_path / name) == 0o700


@pytest.mark.services
def test_a_volume_of_another_user_will_do_but_not_their_journal(open_folder):
    make(open_folder / "volume", 0o2777)
    make(open_folder / "journal", 0o777)
    script = """
        with private_files.occupied(Path("volume"), "another", private_files.FolderContents(("jobs",), ())):
            private_files.private_folder(Path("journal"))
    """
    assert "other users can read journal, and its permissions cannot" in as_plain_user(script, open_folder).stderr
    assert (mode(open_folder / "volume"), mode(open_folder / "volume/jobs") & 0o777) == (0o2777, 0o700)
    os.chown(open_folder, NOBODY, NOBODY)
    open_folder.chmod(0o700)
    assert as_plain_user(script, open_folder).stderr == ""


def test_read_only_folders_are_removed_and_links_out_of_them_are_not_followed(open_folder):
    script = """
        (kept := Path("kept")).mkdir()
        (kept / "file").touch(0o400)
        kept.chmod(0o500)
        for remove in files.remove_tree, lambda job: subprocess.run([*supervisor.REMOVAL, job], check=True):
            (deep := Path("job/closed/read-only")).mkdir(parents=True)
            (deep / "link").symlink_to(kept.absolute())
            (deep / "twin").hardlink_to(kept / "file")
            for folder, mode in (deep, 0o555), (deep.parent, 0), (Path("job"), 0o500):
                folder.chmod(mode)
            remove(Path("job"))
            assert os.listdir() == ["kept"]
    """
    assert as_plain_user(script, open_folder).stderr == ""
    assert (mode(open_folder / "kept"), mode(open_folder / "kept/file")) == (0o500, 0o400)
