"""What a simulated run leaves when it does not finish."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy

from covey.core.errors import Damaged
from covey.core.storage import files
from covey.federated import Result, RoundFailed
from covey.federated.journal.timeline import drop_damaged_lines
from covey.federated.lifecycle.ending import end_stopped_run, model_in
from tests.cluster import outputs
from tests.federated.apps import run_server
from tests.federated.lifecycle.test_report import contents, timeline
from tests.processes import wait_until

APP = Path(__file__).parents[1] / "stopping_app.py"
RUN = ("run", APP, "--clients", 3, "--workers", 0)
ONE, TWO = np.ones(2), np.full(2, 2.0)


@pytest.fixture
def trouble(tmp_path, monkeypatch):
    monkeypatch.setenv("TROUBLE", str(tmp_path / "trouble"))
    return tmp_path / "trouble"


def last_weight(out):
    return safetensors.numpy.load_file(out / "model.safetensors")["w"][0]


def assert_stopped_after(out, rounds, state):
    told, lines = contents(out), (out / "metrics.jsonl").read_text()
    assert (told["state"], told["metrics"], len(lines.splitlines())) == (state, lines, rounds)
    assert f'"w": {last_weight(out)}' in lines.splitlines()[-1]  # and not that of the round under way


@pytest.mark.parametrize(
    ("what", "number", "state", "reason"),
    [
        ("raise", None, "failed", "a slip"),
        ("crash", None, "failed", "killed by SIGKILL"),
        ("hold", signal.SIGTERM, "interrupted", None),
        ("hold", signal.SIGINT, "interrupted", None),
    ],
)
def test_a_run_that_stops_leaves_its_last_model_and_a_true_report(covey, trouble, what, number, state, reason):
    trouble.write_text(f"4 {what}")
    process = covey.start(*RUN, "--set", "bad=2,3", "--out", "out", start_new_session=True)
    if number:
        wait_until(trouble.with_suffix(".met").exists, 60)
        os.killpg(process.pid, number)
    assert process.wait(60)
    assert_stopped_after(out := covey.folder / "out", 3, state)
    assert reason is None or reason in contents(out)["reason"]
    assert contents(out)["left_out"] == [{"name": "client-2", "times": 2, "reason": "sent NaN in 'w'"}]


def test_a_run_that_is_killed_twice_is_resumed_at_once_and_keeps_one_interim_model(covey, trouble):
    covey(*RUN, "--set", "bad=2", "--out", "whole")
    for round in (3, 5):
        trouble.write_text(f"{round} hold")
        process = covey.start(*RUN, "--set", "bad=2", "--out", "out", "--resume", start_new_session=True)
        wait_until(trouble.with_suffix(".met").exists, 60)
        trouble.with_suffix(".met").unlink()
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    out = covey.folder / "out"
    wait_until(lambda: (out / "report.html").exists() and contents(out)["metrics"].count("\n") == 4, 60)
    assert_stopped_after(out, 4, "failed" if contents(out)["reason"] else "interrupted")  # by which died first
    trouble.unlink()
    assert "left out: client-2 (1 time)" in covey(*RUN, "--set", "bad=2", "--out", "out", "--resume").stderr
    assert outputs(out) == outputs(covey.folder / "whole")
    assert last_weight(out) == pytest.approx(1, abs=0.05)
    assert len(list(out.glob("replaced/*"))) == 1


def test_a_run_that_times_out_says_so(covey, trouble):
    trouble.write_text("4 hold")
    for seconds in (1.5, 6, 30):  # the longer ones are for a busy machine
        covey(*RUN, "--out", "out", "--resume", "--timeout", seconds, status=1)
        if trouble.with_suffix(".met").exists():
            break
    assert_stopped_after(covey.folder / "out", 3, "timed_out")


def test_a_script_that_is_killed_leaves_them_too(tmp_path, trouble):
    trouble.write_text("4 hold")
    script = "from stopping_app import app; app.run(clients=3, workers=0, out='out')"
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, env={**os.environ, "PYTHONPATH": APP.parent}
    ) as one:
        try:
            wait_until(trouble.with_suffix(".met").exists, 60)
            wait_until(lambda: "sleep" in [child.name() for child in psutil.Process(one.pid).children(True)], 60)
        finally:
            one.kill()
    wait_until((tmp_path / "out" / "report.html").exists, 60)
    assert_stopped_after(tmp_path / "out", 3, "interrupted")


def count(client, is_broken):
    return Result(np.nan if is_broken else 1.0)


def test_a_failure_in_round_1_is_reported_and_the_same_call_works_after_a_fix(tmp_path):
    broken = [True, False]

    def server(run, count):
        for _ in run.rounds(1):
            run.gather(count.bind(broken.pop(0)))

    with pytest.raises(RoundFailed):
        run_server(server, count, out=tmp_path)
    assert contents(tmp_path)["state"] == "failed"
    assert "sent NaN" in contents(tmp_path)["timeline"]
    run_server(server, count, out=tmp_path)
    assert contents(tmp_path)["state"] == "succeeded"
    assert "sent NaN" not in contents(tmp_path)["timeline"]


def test_a_forced_resume_is_in_the_report_and_a_refused_one_changes_nothing(covey, trouble):
    out = covey.folder / "out"
    covey(*RUN, "--out", "out", "--set", "rounds=2")
    covey(*RUN, "--out", "out", "--set", "rounds=4", "--set", "scale=0.5", "--resume", "--force")
    (first,), report = contents(out)["earlier"], (out / "report.html").read_bytes()
    assert (first["until"], dict(first["settings"])["scale"], dict(contents(out)["settings"])["scale"]) == (
        2,
        "1.0",
        "0.5",
    )
    covey(*RUN, "--out", "out", "--set", "rounds=1", "--resume", "--force", status=2)
    assert (out / "report.html").read_bytes() == report


def test_a_resume_waits_for_the_process_that_ends_the_run(tmp_path, monkeypatch):
    def server(run, count):
        for _ in run.rounds(1):
            run.gather(count.bind(False))

    def end():
        with files.waiting_for_lock(tmp_path / "journal"), files.locked(tmp_path, "the test"):
            begun.set()
            time.sleep(0.3)

    run_server(server, count, out=tmp_path)
    monkeypatch.setattr(files, "_LOCK_WAIT_SECONDS", 0)
    begun = threading.Event()
    threading.Thread(target=end).start()
    begun.wait()
    assert run_server(server, count, out=tmp_path, resume=True).metrics == [{"round": 1}]


@pytest.mark.parametrize(
    ("states", "names"),
    [
        ([{"model": {"w": ONE, "b": 0.5}, "momentum": {"w": TWO}}], ["b", "w"]),
        ([{"model": [ONE, TWO]}], ["0", "1"]),
        ([{"model": ONE, "step": 3}], ["model"]),
        ([{"weights": {"fc": {"w": ONE}}, "losses": [1.0], "best": {"loss": 1.0}}], ["fc.w"]),
        ([{"g": {"w": ONE}, "d": {"w": TWO}, "note": "text"}], ["d.w", "g.w"]),
        ([{"model": {"first": ONE}}, {"model": {"second": TWO}}, {"count": 1}], ["second"]),
        ([{"total": 1.0}], []),
        ([], []),
    ],
)
def test_the_model_is_found_in_the_state(states, names):
    assert sorted(model_in(states)) == names


def test_app_run_says_that_it_simulates_though_a_coordinator_is_named(monkeypatch, caplog):
    monkeypatch.setenv("COVEY_SERVER", "http://127.0.0.1:8642")
    run_server(lambda run, count: None, count)
    assert "simulates its clients on this machine, although COVEY_SERVER is set" in caplog.text


@pytest.mark.parametrize("name", ["metrics.jsonl", "timeline.jsonl"])
@pytest.mark.parametrize("at", [0, 12, -8, -1])
def test_a_bit_that_flips_during_the_run_is_not_in_its_last_files(tmp_path, name, at):
    def server(run, count):
        for round in run.rounds(3):
            if round == 3:
                data = bytearray((run.out / name).read_bytes())
                data[at] ^= 1
                (run.out / name).write_bytes(data)
            run.log(mean=run.gather(count.bind(False)).value)
        run.log(done=True)

    metrics = run_server(server, count, out=tmp_path).metrics
    assert metrics == [*({"round": round, "mean": 1} for round in (1, 2, 3)), {"round": None, "done": True}]
    rounds = {0: [2, 3], 12: [2, 3], -8: [1, 3], -1: [1]}[at] if name == "timeline.jsonl" else [1, 2, 3]
    assert [line["round"] for line in timeline(tmp_path)] == rounds


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_timeline_is_whole(tmp_path, version):
    stored = Path(__file__).parents[2] / "stored" / f"timeline-{version}.jsonl"
    drop_damaged_lines(copy := Path(shutil.copy(stored, tmp_path)))
    assert copy.read_bytes() == stored.read_bytes()


def test_a_report_that_cannot_be_made_true_is_deleted(tmp_path):
    run_server(lambda run, count: list(run.rounds(1)) and None, count, out=tmp_path)
    (tmp_path / "journal" / "journal.db").write_bytes(b"")
    with pytest.raises(Damaged):
        end_stopped_run(tmp_path, "cancelled", None)
    assert not (tmp_path / "report.html").exists()


def test_a_file_that_the_app_puts_in_place_of_the_metrics_is_kept(tmp_path):
    def server(run, count):
        for _ in run.rounds(1):
            run.log(loss=1)
        (run.out / "metrics.jsonl").write_text("a table of my own")

    assert run_server(server, count, out=tmp_path).metrics == [{"round": 1, "loss": 1}]
    assert (tmp_path / "app_metrics.jsonl").read_text() == "a table of my own"


def test_a_report_that_a_full_disk_has_kept_from_being_written_is_written_later(tmp_path):
    def server(run, count):
        run.state(unreturned=np.ones(2))
        for _ in run.rounds(1):
            (run.out / ".report.html.draft").symlink_to("/dev/full")

    run_server(server, count, out=tmp_path)
    assert not (tmp_path / "report.html").exists()
    end_stopped_run(tmp_path, "succeeded", None)
    assert (contents(tmp_path)["state"], (tmp_path / "model.safetensors").exists()) == ("succeeded", False)
