"""Flipped bits in what a launcher has stored, and a disk that fails it."""

import asyncio
import os
from pathlib import Path

import pytest

from covey.core import linux
from covey.core.errors import CoveyError
from covey.elastic.launching.checkpoints import Checkpoints
from covey.elastic.launching.history import History
from covey.elastic.launching.launcher import Launcher
from covey.elastic.launching.queues import Queues
from covey.elastic.launching.settings import Settings
from covey.elastic.launching.vault import Mark, Vault
from covey.protocol.training import LaunchOptions, Record

STORED = Path(__file__).parents[1] / "stored"


def flips(data):
    for at in range(len(data)):
        for bit in (0, at % 8):
            yield data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def test_no_flipped_bit_changes_which_shards_are_done(tmp_path):
    for damaged in flips((STORED / "shards-2/checkpoints/shards.json").read_bytes()):
        (tmp_path / "shards.json").write_bytes(damaged)
        with pytest.raises(CoveyError, match=r"shards\.json is damaged"):
            Queues().load(tmp_path)


def test_a_damaged_history_gives_no_advice(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (history := History(["a"])).add(Record(peak_memory=1000))
    assert history.runs() == [Record(peak_memory=1000)]
    (path,) = tmp_path.rglob("*.json")
    path.write_bytes(path.read_bytes().replace(b"1000", b"9000", 1))
    assert history.runs() == []


def test_a_checkpoint_that_is_damaged_while_in_use_gives_way_to_the_one_before_and_the_last_is_named(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=2)
    with os.fdopen(linux.memory_file("snapshot"), "wb", buffering=0) as file:
        for step in (1, 2):
            file.write(b"weights")
            checkpoints.write(step, file.fileno(), file.tell(), lambda: None)
    older, newest = sorted(tmp_path.iterdir())

    async def restart_twice():
        await (vault := Vault(checkpoints, None)).look_on_disk()
        await vault.check_latest()
        assert vault.latest.mark.step == 2
        newest.write_bytes(b"Weights" * 2)
        await vault.check_latest()
        assert os.pread(vault.latest.fd, 99, 0) == b"weights"
        older.write_bytes(b"")
        await vault.check_latest()

    with pytest.raises(CoveyError, match=f"is damaged .{older.name}, {newest.name}"):
        asyncio.run(restart_twice())


def test_a_node_waits_for_its_disk_before_it_gives_the_last_save_up(tmp_path):
    settings = Settings("job", "a.py", [], LaunchOptions(), tmp_path, grace=1, cores=1)
    (obstacle := tmp_path / "checkpoints").touch()

    async def store():
        launcher = Launcher(settings, lambda _: None)
        await launcher.vault.reserve(100)
        launcher.vault.commit(Mark(7), 100)
        launcher.vault.writes = True
        with pytest.raises(CoveyError, match="cannot write a checkpoint"):
            await launcher._store(patience=0)
        asyncio.get_running_loop().call_later(0.3, obstacle.unlink)
        await launcher._store(patience=30)

    asyncio.run(store())
    assert len(list(tmp_path.glob("checkpoints/step-0000000007-*"))) == 1
