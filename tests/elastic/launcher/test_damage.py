"""Flipped bits in what a launcher has stored, and a disk that fails it."""

import asyncio
import os
from pathlib import Path

import pytest

from covey.core.errors import CoveyError
from covey.elastic.launcher.launcher import Launcher
from covey.elastic.launcher.settings import LauncherSettings
from covey.elastic.launcher.storage.checkpoints import CheckpointFolder
from covey.elastic.launcher.storage.history import RunHistory
from covey.elastic.launcher.storage.queues import ShardQueues
from covey.elastic.launcher.storage.snapshot_buffers import SnapshotBuffers
from covey.elastic.messages.peers import SnapshotId
from covey.protocol.training import LaunchOptions, TrainingRecord

STORED = Path(__file__).parents[2] / "stored"


def flips(data):
    for at in range(len(data)):
        for bit in (0, at % 8):
            yield data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def test_no_flipped_bit_changes_which_shards_are_done(tmp_path):
    for damaged in flips((STORED / "shards-2/checkpoints/shards.json").read_bytes()):
        (tmp_path / "shards.json").write_bytes(damaged)
        with pytest.raises(CoveyError, match=r"shards\.json is damaged"):
            ShardQueues().load(tmp_path)


def test_a_damaged_history_gives_no_advice(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    history = RunHistory(["a"])
    history.add(TrainingRecord(peak_memory=1000))
    assert history.runs() == [TrainingRecord(peak_memory=1000)]
    (path,) = tmp_path.rglob("*.json")
    path.write_bytes(path.read_bytes().replace(b"1000", b"9000", 1))
    assert history.runs() == []


def test_a_checkpoint_that_is_damaged_while_in_use_gives_way_to_the_one_before_and_the_last_is_named(tmp_path):
    checkpoints = CheckpointFolder(tmp_path, keep=2)
    checkpoints.write(1, lambda fd: os.write(fd, b"weights"))
    checkpoints.write(2, lambda fd: os.write(fd, b"weights" * 2))
    older, newest = sorted(tmp_path.iterdir())

    async def restart_twice():
        buffers = SnapshotBuffers(checkpoints, None)
        await buffers.look_on_disk()
        await buffers.check_latest()
        assert buffers.latest.id.step == 2
        newest.write_bytes(b"Weights" * 2)
        await buffers.check_latest()
        assert os.pread(buffers.latest.fd, 99, 0) == b"weights"
        older.write_bytes(b"")
        await buffers.check_latest()

    with pytest.raises(CoveyError, match=f"is damaged .{older.name}, {newest.name}"):
        asyncio.run(restart_twice())


def test_a_node_waits_for_its_disk_before_it_gives_the_last_save_up(tmp_path):
    settings = LauncherSettings("job", "a.py", [], LaunchOptions(), tmp_path, grace=1, cores=1)
    obstacle = tmp_path / "checkpoints"
    obstacle.touch()

    async def store():
        launcher = Launcher(settings, lambda _: None)
        await launcher.buffers.reserve(100)
        launcher.buffers.commit(SnapshotId(7), 100)
        launcher.buffers.writes = True
        with pytest.raises(CoveyError, match="cannot write a checkpoint"):
            await launcher._store(patience=0)
        asyncio.get_running_loop().call_later(0.3, obstacle.unlink)
        await launcher._store(patience=30)

    asyncio.run(store())
    assert len(list(tmp_path.glob("checkpoints/step-0000000007-*"))) == 1
