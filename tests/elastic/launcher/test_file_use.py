"""Which of the files that a worker reads have to wait for the other nodes."""

import os

from covey.elastic.launcher.workers.file_use import FileRecorder
from covey.elastic.messages.files import JournalSetup


def test_a_data_set_in_a_folder_called_snapshot_is_not_compared_file_by_file(tmp_path, monkeypatch):
    for name, value in {"RANK": "0", "GROUP_WORLD_SIZE": "2", "TORCHELASTIC_RESTART_COUNT": "0"}.items():
        monkeypatch.setenv(name, value)
    recorder, asked = FileRecorder(JournalSetup({"work": tmp_path}, tmp_path / "journal", tmp_path), tmp_path), []
    monkeypatch.setattr(recorder, "_ask", lambda opened: asked.append(opened.name))
    recorder.begin()
    samples = [f"snapshot/{number}.{ending}" for number in range(100) for ending in ("JPEG", "npy")]
    for name in (*samples, "snapshot/last.pt", "checkpoint-5/trainer_state.json"):
        recorder.hear("open", (tmp_path / name, "r", os.O_RDONLY))
    first = [f"work/snapshot/{number}.npy" for number in range(16)]
    assert asked == [*first, "work/snapshot/last.pt", "work/checkpoint-5/trainer_state.json"]
