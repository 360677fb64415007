"""A full disk costs a log its lines, with a mark in their place, and nothing else."""

import errno
import os
import random
import re
import subprocess
import sys
import tempfile

import pytest

from covey.core.storage import logfile
from covey.node.replicas import log as replica_log
from tests.processes import wait_until

PRINTER = """
import resource, signal, sys
from covey.core.storage import logfile
logfile.guard_output()
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
print("before")
resource.setrlimit(resource.RLIMIT_FSIZE, (10, resource.RLIM_INFINITY))
print("cut short")
print("lost", file=sys.stderr)
sys.stdout.buffer.write(b"lost too\\n")
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
print("after")
"""


def test_printing_goes_on_and_the_gap_is_marked_where_it_is(tmp_path):
    with (tmp_path / "log").open("a") as log:
        subprocess.run([sys.executable, "-c", PRINTER], stdout=log, stderr=log, check=True)
    mark = "[covey: 3 lines were lost here, since the disk was full]"
    assert (tmp_path / "log").read_text().splitlines() == ["before", "cut", mark, "after"]


def test_a_gap_is_marked_though_no_line_follows(tmp_path):
    (path := tmp_path / "log").symlink_to("/dev/full")
    for _ in range(2):
        logfile.at(path).append(b"one\n")
    (tmp_path / "room").touch()
    (tmp_path / "room").replace(path)
    wait_until(lambda: "2 lines were lost" in path.read_text())


def test_a_piece_that_will_be_sent_again_is_in_all_logs_or_in_none(tmp_path):
    (first := tmp_path / "first").write_bytes(b"old")
    with pytest.raises(IsADirectoryError):
        logfile.append_whole({first: b"new", tmp_path: b"new"})
    assert first.read_bytes() == b"old"


@pytest.mark.parametrize("seed", range(20))
def test_each_line_of_a_replica_is_sent_once_and_in_order_or_is_counted_in_a_mark(monkeypatch, seed):
    rng, real_write, room = random.Random(seed), os.pwrite, [0]

    def write(fd, data, offset):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        room[0] -= (written := real_write(fd, data[: room[0]], offset))
        return written

    monkeypatch.setattr(replica_log, "_HELD_BYTES", 30)
    monkeypatch.setattr(os, "pwrite", write)
    with tempfile.TemporaryFile() as file:
        backlog, sent = replica_log.Backlog(file), b""
        for number in range(300):
            backlog.add(b"%d\n" % number)
            room[0] += rng.choice([0] * 30 + [100])
            if rng.random() < 0.1:
                sent += backlog.read(len(sent), rng.randrange(100))
        backlog.add(b"", last=True)
        sent += backlog.read(len(sent), backlog.size)
    expected = 0
    for line in filter(None, sent.decode().splitlines()):
        if mark := re.fullmatch(r"\[covey: (\d+) lines? w\w+ lost here, since the disk was full\]", line):
            expected += int(mark[1])
        else:
            assert int(line) == expected
            expected += 1
    assert expected == 300
