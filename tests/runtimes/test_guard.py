"""The guard between replicas that share a folder leaves alone the files that they share on purpose."""

import os
import stat
import subprocess
import sys

import pytest

from covey.node.replicas.job_files.overwrites import GUARD, SharedFolders


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "work").mkdir()
    return SharedFolders(tmp_path / "versions", tmp_path / "out", tmp_path / "work", tmp_path / "work", tmp_path / "n")


@pytest.fixture
def run(shared, tmp_path):
    def run(replica, code):
        env = {"PYTHONPATH": str(GUARD), **shared.variables(replica)}
        subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path / "work", check=True, timeout=60)

    return run


def test_a_lock_and_a_pipe_stay_the_same_file(run, tmp_path):
    os.mkfifo(tmp_path / "work/pipe")
    code = "import os\nos.open('pipe', os.O_RDWR)\nfor name in ('data.lock', 'pipe'): open(name, 'w').write('1')"
    run("primary", code)
    with (tmp_path / "work/data.lock").open() as lock:
        run("worker-0", code)
        assert os.fstat(lock.fileno()).st_ino == (tmp_path / "work/data.lock").stat().st_ino
    assert (tmp_path / "work/pipe").is_fifo()


def test_a_table_that_all_begin_and_then_add_to_keeps_its_rows(run, shared, tmp_path):
    for mode, text in (("w", "name"), ("a", "row")):
        for replica in ("primary", "worker-0"):
            run(replica, f"open('scores.csv', '{mode}').write('{text},')")
    assert list(shared.settle("primary", lambda _: True)) == ["replicas/primary/work/scores.csv"]
    assert (tmp_path / "work/scores.csv").read_text() == "name,row,row,"


def test_a_file_that_is_written_over_is_never_missing_and_keeps_its_mode(run, tmp_path):
    run("primary", "import os; open('key', 'w').write('1'); os.chmod('key', 0o600)")
    look = "sys.addaudithook(lambda event, given: event == 'open' and given[0] == 'key' and os.stat('key'))"
    run("worker-0", f"import os, sys; {look}; open('key', 'w').write('2')")
    assert stat.S_IMODE((tmp_path / "work/key").stat().st_mode) == 0o600
