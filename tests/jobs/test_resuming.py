"""A job is resumed only with the arguments and data that it began with."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core.errors import UsageError
from covey.protocol.job_files import url_outputs
from covey.protocol.job_files.parameter_record import ParameterRecord
from covey.protocol.parameters import FILE, JobParameters

OPTIONS = {
    "args": ["--lr", "1", "--rows=rows.csv", "--log", "log.txt", "--key", "7351"],
    "hyperparameters": {"depth": 3},
    "env": {"MODE": "fast"},
    "inputs": {"train": "data", "more": "s3://bucket/a"},
}
SECRETS = {"KEY": "7351"}


@pytest.fixture
def out(tmp_path, monkeypatch):
    """The folder of a job that has written to its log, and has put a cache among its inputs."""
    monkeypatch.chdir(tmp_path)
    for folder in ("data", "out"):
        (tmp_path / folder).mkdir()
    for name in ("data/x", "rows.csv", "log.txt"):
        (tmp_path / name).write_text("1")
    record = ParameterRecord(OPTIONS, SECRETS, tmp_path / "out")
    record.parameters.write(tmp_path / "out")
    for name in ("data/cache", "log.txt"):
        (tmp_path / name).write_text("written by the job")
    record.watch(lambda _: True).join()
    return tmp_path / "out"


def test_a_jobs_own_writes_a_moved_input_and_a_new_secret_are_no_change(out):
    (out.parent / "log.txt").write_text("later")
    (out.parent / "data").rename("moved")
    options = OPTIONS | {"args": [*OPTIONS["args"][:-1], "other"], "inputs": OPTIONS["inputs"] | {"train": "moved"}}
    ParameterRecord(options, {"KEY": "other"}, out).check(out)
    assert [text for text in (b'"7351"', b"fast", b"bucket") if text in (out / FILE).read_bytes()] == []


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"args": ["--lr", "5", *OPTIONS["args"][2:]]}, "--lr was 1 and is now 5"),
        ({"hyperparameters": {"depth": 4}}, "the hyperparameter depth was 3 and is now 4"),
        ({"env": {}}, "the variable MODE is gone"),
        ({"inputs": {"train": "data", "more": "s3://bucket/b"}}, "the input more has changed"),
        ("data/x", "the input train has changed"),
        ("data/new", "the input train has changed"),
        ("rows.csv", "rows.csv has changed"),
    ],
)
def test_a_change_is_named(out, change, said):
    if isinstance(change, str):
        (out.parent / change).write_text("2")
    options = OPTIONS if isinstance(change, str) else OPTIONS | change
    with pytest.raises(UsageError, match=f"other arguments or data: {said}. Add --force"):
        ParameterRecord(options, SECRETS, out).check(out)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.data())
def test_a_damaged_record_is_refused(data):
    parameters = JobParameters({"--lr": ["1"]}, {"rows.csv": "0badf00d"})
    stored = bytearray(parameters.encode())
    stored[data.draw(st.integers(0, len(stored) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(UsageError, match=r"is damaged.*Add --force"):
        parameters.check_against(bytes(stored[: data.draw(st.integers(0, len(stored)))]), "out")


def test_an_out_url_is_claimed_with_other_parameters_only_by_force_or_if_it_holds_nothing(tmp_path):
    def claim(job, rate, is_forced=False):
        return url_outputs.claim(
            f"file://{tmp_path}", job, True, False, {"arguments": {"--lr": [rate]}, "data": {}}, is_forced
        )

    assert (claim("a", "9"), claim("b", "1")) == (None, None)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/step").write_text("7")
    assert "--lr was 1 and is now 5" in claim("c", "5")
    assert (claim("d", "1"), claim("e", "5", is_forced=True), claim("f", "5")) == (None, None, None)


def test_a_script_that_keeps_its_own_snapshot_is_not_launched_again_with_other_arguments(covey):
    covey.write("snapshot", "0")
    script = covey.write("train.sh", 'echo "$2" >>"$1"')
    launch = ("launch", "--no-python", "--out=out", "--resume")
    covey(*launch, "sh", script, "snapshot", "1")
    assert "has changed. Add --force" in covey(*launch, "sh", script, "snapshot", "5", status=2).stderr
    covey(*launch, "sh", script, "snapshot", "1")
    assert (covey.folder / "snapshot").read_text() == "01\n1\n"


def test_the_last_writes_of_a_job_that_was_killed_are_no_change_but_its_data_still_is_compared(tmp_path, monkeypatch):
    def run_until_killed(seen, unseen):
        record = ParameterRecord({"args": ["data", "snapshot"]}, {}, out)
        record.check(out)
        record.parameters.write(out)
        for name in seen:
            (tmp_path / name).write_text("seen")
        record._take_in_writes(is_last=False)
        for name in unseen:
            (tmp_path / name).write_text(" ".join(unseen))

    monkeypatch.chdir(tmp_path)
    for folder in (out := tmp_path / "out", tmp_path / "data/cache"):
        folder.mkdir(parents=True)
    (tmp_path / "data/x").write_text("1")
    run_until_killed(["data/cache/x"], ["data/cache/x", "data/2", "snapshot"])
    run_until_killed([], ["data/3", "snapshot"])
    run_until_killed([], ["data/x"])
    with pytest.raises(UsageError, match="data: data has changed"):
        run_until_killed([], [])
