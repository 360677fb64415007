"""Saving and restoring a job's files, through a real `out` URL."""

import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.errors import CoveyError, Damaged
from covey.node.replicas.job_files import leftovers
from covey.node.replicas.job_files.fallback import files_to_skip
from covey.node.replicas.job_files.mirror import FileStamp, Mirror
from covey.node.replicas.job_files.remote_storage import UrlCaller, UrlStorage
from covey.node.replicas.job_files.working import SkipReason, WorkingLimits, WorkingMirror, within
from covey.protocol import stored_files
from covey.protocol.job_files import url_outputs
from covey.protocol.stored_files import FileUpdate, StoredFile, Writer
from covey.runtimes.execution.command_runner import CommandRunner


class Host:
    """A job's folders on one node."""

    def __init__(self, root, replica="primary", job="job", sent=None, limits=None):
        self.folder, self.job, self.writer = root / os.urandom(4).hex(), job, Writer(replica)
        self.folder.mkdir()
        self.write(sent or {})
        staging = self.folder.with_suffix(".staging")
        self.mirror = WorkingMirror(self.folder, staging, limits) if limits else Mirror(self.folder, staging)
        self.storage = UrlStorage(
            f"file://{root}/out", job, self.folder.name, UrlCaller({}, root, CommandRunner()), None
        )

    def write(self, texts):
        for name, text in texts.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def save(self, texts=None, *, yields=False, **options):
        self.write(texts or {})
        self.mirror.save(self.storage, self.writer._replace(yields=yields), self.mirror.folders, **options)
        return self

    def restore(self):
        return self.mirror.restore(self.storage, self.job, self.writer)


def contents(folder):
    found = (path for path in folder.glob("[!.]*/**/*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in found}


def test_an_old_checkpoint_stays_on_the_storage_until_the_new_one_is_whole(tmp_path):
    Host(tmp_path).save({"checkpoints/1": "one"})
    host = Host(tmp_path)
    assert host.restore().names == ["checkpoints/1"]
    folder = host.folder / "checkpoints"
    with (folder / "2").open("w") as file:
        print("half", end="", file=file, flush=True)
        (folder / "1").unlink()
        os.mkfifo(folder / "pipe")
        host.save()
        assert contents(tmp_path / "out") == {"checkpoints/1": "one"}
        file.write(" and half")
    (folder / "last").symlink_to("2")
    host.save()
    assert contents(tmp_path / "out") == {"checkpoints/2": "half and half", "checkpoints/last": "half and half"}
    assert host.mirror.left_out() == ["checkpoints/pipe"]


def test_a_file_that_stays_open_holds_deletions_up_only_for_a_while(tmp_path, monkeypatch):
    host = Host(tmp_path).save({"checkpoints/1": "one"})
    with (host.folder / "checkpoints/train.log").open("w"):
        (host.folder / "checkpoints/1").rename(host.folder / "checkpoints/2")
        host.save()
        assert len(contents(tmp_path / "out")) == 2
        monkeypatch.setattr("covey.node.replicas.job_files.mirror._WRITING_SECONDS", 0)
        host.save()
    assert contents(tmp_path / "out") == {"checkpoints/2": "one"}


def test_a_restore_brings_what_others_wrote_and_keeps_what_was_written_here(tmp_path):
    other = Host(tmp_path).save({"checkpoints/ours": "old", "checkpoints/theirs": "old"})
    host = Host(tmp_path)
    host.restore()
    host.write({"checkpoints/ours": "written here"})
    other.save({"checkpoints/ours": "newer", "checkpoints/theirs": "newer"})
    host.restore()
    assert contents(host.folder) == {"checkpoints/ours": "written here", "checkpoints/theirs": "newer"}


def test_restored_files_keep_their_times_and_can_still_be_run(tmp_path):
    first = Host(tmp_path)
    first.write({"checkpoints/go.sh": "true"})
    (first.folder / "checkpoints/go.sh").chmod(0o755)
    os.utime(first.folder / "checkpoints/go.sh", ns=(0, 1_234_567_890_123_456_789))
    first.save()
    second = Host(tmp_path)
    second.restore()
    status = (second.folder / "checkpoints/go.sh").stat()
    assert (status.st_mtime_ns, status.st_mode & 0o100) == (1_234_567_890_123_456_789, 0o100)


@pytest.mark.parametrize("primary_first", [True, False])
def test_each_replicas_version_of_a_file_is_kept_and_comes_back_to_it(tmp_path, primary_first):
    for replica in ("primary", "worker-0")[:: 1 if primary_first else -1]:
        Host(tmp_path, replica).save({"data/score": replica, "data/same": "same", f"model/{replica}": "shard"})
    assert contents(tmp_path / "out") == {
        "data/score": "primary",
        "replicas/worker-0/data/score": "worker-0",
        "data/same": "same",
        "model/primary": "shard",
        "model/worker-0": "shard",
    }
    for replica in ("primary", "worker-0"):
        host = Host(tmp_path, replica)
        host.restore()
        assert contents(host.folder)["data/score"] == replica


def test_a_stopped_worker_replaces_its_own_shard_and_no_other_replicas_file(tmp_path):
    Host(tmp_path).save({"model/shard": "of an earlier attempt"})
    stopped = Host(tmp_path, "worker-0")
    stopped.restore()
    Host(tmp_path, "worker-1").save({"model/whole": "whole"})
    stopped.save({"model/shard": "new", "model/whole": "half"}, yields=True, at_rest=True)
    expected = {"model/shard": "new", "model/whole": "whole", "replicas/worker-0/model/whole": "half"}
    assert contents(tmp_path / "out") == expected


@given(st.lists(st.tuples(st.sampled_from(["primary", "worker-0", "worker-1"]), st.booleans(), st.booleans())))
def test_no_order_of_saves_loses_a_replicas_latest_version(saves):
    stored, latest = {}, {}
    for number, (replica, yields, deletes) in enumerate(saves):
        file = None if deletes else StoredFile(str(number), 0, replica=replica)
        writer = Writer(replica, yields and replica != "primary")
        placement = stored_files.place("work/a", FileUpdate(file), writer, stored)
        if placement.moves_aside_to:
            stored[placement.moves_aside_to] = stored["work/a"]
        if placement.target:
            stored[placement.target] = file
        for name in placement.deletes:
            stored.pop(name, None)
        latest[replica] = file
        assert sorted(one.digest for one in stored.values()) == sorted(one.digest for one in latest.values() if one)
        assert latest.get("primary") in (None, stored.get("work/a"))


@pytest.mark.parametrize("is_missing", [False, True])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_or_fails_by_name(tmp_path, is_missing):
    def spoil(name):
        (tmp_path / "out" / name).unlink() if is_missing else (tmp_path / "out" / name).write_text("3")

    Host(tmp_path).save({f"checkpoints/step-{step}/{part}": str(step) for step in (1, 2) for part in ("net", "adam")})
    spoil("checkpoints/step-2/net")
    host = Host(tmp_path)
    assert host.restore().skipped == ["checkpoints/step-2/net", "checkpoints/step-2/adam"]
    assert contents(host.folder) == {"checkpoints/step-1/net": "1", "checkpoints/step-1/adam": "1"}
    spoil("checkpoints/step-1/adam")
    with pytest.raises(Damaged, match="checkpoints/step-1/adam, checkpoints/step-2/net is damaged"):
        Host(tmp_path).restore()


@pytest.mark.parametrize("names", [["model.pt", "adam.pt"], ["shard-1", "shard-0"], ["step-5/rank1", "step-5/rank0"]])
def test_a_part_of_the_only_checkpoint_is_no_checkpoint_before(names):
    names = [f"checkpoints/{name}" for name in names]
    with pytest.raises(Damaged, match=names[0]):
        files_to_skip(names[:1], names)


def test_a_file_saved_just_before_its_writer_was_lost_is_not_taken_for_damaged(tmp_path, monkeypatch):
    host = Host(tmp_path).save({"checkpoints/a": "old", "checkpoints/b": "old"})
    (host.folder / "checkpoints/b").unlink()
    with monkeypatch.context() as patch:
        patch.setattr("covey.core.storage.remote.RemoteFolder.delete", lambda *_: 1 / 0)
        with pytest.raises(CoveyError):
            host.save({"checkpoints/a": "newer"})
    host = Host(tmp_path)
    host.restore()
    assert contents(host.folder)["checkpoints/a"] == "newer"


def test_what_a_save_that_was_cut_short_has_stored_is_deleted_with_its_file(tmp_path, monkeypatch):
    host, store = Host(tmp_path), url_outputs.store
    with monkeypatch.context() as patch:
        patch.setattr(url_outputs, "store", lambda *arguments: (store(*arguments), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            host.save({"checkpoints/a": "1"})
    (host.folder / "checkpoints/a").rename(host.folder / "checkpoints/b")
    host.save()
    assert contents(tmp_path / "out") == {"checkpoints/b": "1"}


def test_a_saved_file_may_become_a_folder_and_a_file_again(tmp_path):
    host = Host(tmp_path).save({"checkpoints/last": "1"})
    (host.folder / "checkpoints/last").unlink()
    host.save({"checkpoints/last/rank/0": "2"})
    assert contents(tmp_path / "out") == {"checkpoints/last/rank/0": "2"}
    shutil.rmtree(host.folder / "checkpoints/last")
    with (host.folder / "checkpoints/open").open("w"):
        host.save({"checkpoints/last": "3"})
    host = Host(tmp_path)
    host.restore()
    assert contents(host.folder) == {"checkpoints/last": "3"}


def test_an_unreadable_folder_is_listed(tmp_path, monkeypatch):
    host, scandir = Host(tmp_path, limits=WorkingLimits(100)), os.scandir
    host.write({"work/locked/a.pt": "", "work/b.pt": ""})

    def refusing(path):  # as file modes do not stop root
        if path == host.folder / "work/locked":
            raise PermissionError
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        survey = host.mirror.survey()
    assert (list(survey.chosen), survey.left_out) == (["work/b.pt"], {SkipReason.SPECIAL: ["work/locked/"]})


def test_any_number_of_ignored_checkpoints_comes_back_but_not_of_ignored_samples(tmp_path):
    host = Host(tmp_path, sent={"work/.gitignore": "*.pt"}, limits=WorkingLimits(100))
    host.write({f"work/{folder}/{number}.pt": "" for folder in ("checkpoints", "samples") for number in range(101)})
    assert sorted(host.mirror.survey().chosen) == sorted(f"work/checkpoints/{number}.pt" for number in range(101))


def test_any_flipped_bit_or_cut_of_a_record_is_noticed(tmp_path):
    Host(tmp_path).save({"model/a": "1"})
    (record,) = (tmp_path / "out/.covey").iterdir()
    whole = record.read_bytes()
    for at in range(len(whole)):
        for spoilt in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]):
            with pytest.raises(Damaged, match="the record is damaged"):
                stored_files.decode_index(spoilt, "the record")


def test_a_url_is_one_jobs_until_another_resumes_it(tmp_path):
    url = f"file://{tmp_path}/out"
    assert [url_outputs.claim(url, job, False, False) for job in ("failed", "job")] == [None, None]
    host = Host(tmp_path).save({"model/a": "1"})
    assert url_outputs.claim(url, "job", False, False) is None
    assert "holds the files of job job; go on from them with --resume" in url_outputs.claim(url, "other", False, True)
    assert url_outputs.claim(url, "other", True, False) is None
    with pytest.raises(CoveyError, match="job other has taken over"):
        host.save({"model/a": "22"})
    assert contents(tmp_path / "out") == {"model/a": "1"}


def test_what_a_job_makes_or_changes_is_chosen_and_the_rest_is_listed(tmp_path):
    sent = {"work/train.py": "", "work/notes": "old", "work/.gitignore": "*.pt\nout/\ndata/\n*.tmp\n!keep.tmp\n"}
    host = Host(tmp_path, sent=sent, limits=WorkingLimits(file_bytes=5))
    back = ["notes", "a/b/c/.metadata", "best.pt", "out/9/adapter.safetensors", "out/9/config.json", "keep.tmp"]
    away = ["data/rows.csv", "x.tmp", "__pycache__/a.pyc", "env/pyvenv.cfg", "hf/models--a/model.bin", ".env"]
    host.write({f"work/{name}": "new!" for name in (*back, *away)} | {"work/a/large.pt": "too large"})
    (host.folder / "work/input").symlink_to(tmp_path)
    host.save(at_rest=True)
    assert contents(tmp_path / "out") == {f"work/{name}": "new!" for name in back}
    survey = host.mirror.survey()
    assert {reason: sorted(names) for reason, names in survey.left_out.items()} == {
        SkipReason.LIMIT: ["work/a/large.pt"],
        SkipReason.IGNORED: ["work/data/rows.csv", "work/x.tmp"],
        SkipReason.CACHE: ["work/env/", "work/hf/models--a/"],
        SkipReason.SECRET: ["work/.env"],
        SkipReason.SPECIAL: ["work/input"],
    }
    kept = tmp_path / "kept/job"
    lines = list(leftovers.settle(host.mirror, survey, kept, "north"))
    assert "as past a limit: a/large.pt" in lines[0]
    assert lines[0].endswith(f"Node north keeps them for 30 days, in {kept}")
    assert contents(kept.parent) == {"job/a/large.pt": "too large", "job/data/rows.csv": "new!", "job/x.tmp": "new!"}
    os.utime(kept, (0, 0))
    leftovers.sweep(kept.parent)
    assert not kept.exists()


@pytest.mark.parametrize(("job", "config"), [("job", "changed"), ("later", "sent")])
def test_a_changed_file_of_the_code_is_restored_only_to_the_job_that_changed_it(tmp_path, job, config):
    options = {"sent": {"work/config": "sent"}, "limits": WorkingLimits(100)}
    Host(tmp_path, **options).save({"work/config": "changed", "work/model.pt": "weights"})
    host = Host(tmp_path, job=job, **options)
    host.restore()
    assert contents(host.folder) == {"work/config": config, "work/model.pt": "weights"}


def test_a_data_set_past_the_limit_is_left_out_whole_and_crowds_nothing_out():
    kept = ["work/runs/1/last.ckpt", "work/runs/scores.json", "work/plot.png"]
    crowds = [f"work/data/train/{kind}/{n}" for kind in range(20) for n in range(3)]
    crowds += [f"work/runs/samples/{n}" for n in range(60)]
    stamps = {name: FileStamp(modified, 1, 0) for modified, name in enumerate([*kept, *crowds])}
    assert sorted(within(WorkingLimits(1, files=50), stamps, kept[:1])) == sorted(kept)


NAMES = [f"work/{folder}{number}" for folder in ("", "a/", "b/", "a/a/", "a/b/", "b/a/a/") for number in range(6)]


@given(
    st.dictionaries(st.sampled_from(NAMES), st.integers(0, 9), max_size=30),
    st.builds(WorkingLimits, st.integers(0, 9), st.integers(0, 30), st.integers(0, 200)),
)
def test_the_limits_hold_and_nothing_within_them_is_left_out(sizes, limits):
    def fit(names):
        found = [sizes[name] for name in names]
        return len(found) <= limits.files and sum(found) <= limits.bytes and max([0, *found]) <= limits.file_bytes

    chosen = within(limits, {name: FileStamp(0, size, 0) for name, size in sizes.items()}, list(sizes)[::3])
    assert fit(chosen)
    assert (chosen.keys() == sizes.keys()) == fit(sizes)
