"""What a run leaves for people to read. tests/dashboard/ opens it in a browser."""

import json
import re
import time

import numpy as np
import pytest

import covey
from covey.federated import CentralDP, LocalDP, Result, RoundFailed
from covey.federated.lifecycle import report
from covey.federated.privacy import accounting
from tests.federated.apps import model, run_server


def contents(out):
    return json.loads(re.search(r'id="run">(.*?)</script>', (out / "report.html").read_text())[1])


def timeline(out):
    return [json.loads(line) for line in (out / "timeline.jsonl").read_text().splitlines()]


def train(client, weights):
    time.sleep(0.2 * (client.index == 2))
    return Result({**weights, "w": weights["w"] * (np.nan if client.index == 1 else 1)})


def gathering(**options):
    def server(run, train):
        weights = {"w": model()["w"]}
        for round in run.rounds(2):
            run.gather(train.bind(weights), like=weights, **options)
            run.log(loss=1 / round)

    return server


@pytest.mark.parametrize("workers", [0, 2])
def test_the_timeline_names_the_slow_and_the_refused(tmp_path, workers):
    run_server(gathering(), train, out=tmp_path, workers=workers)
    lines = timeline(tmp_path)
    assert [(line["round"], line["task"], line["accepted"], line["left_out"]) for line in lines] == [
        (1, "train", 3, 1),
        (2, "train", 3, 1),
    ]
    assert dict(lines[0]["times"]).keys() == {"client-0", "client-2", "client-3"}
    assert dict(lines[0]["times"])["client-2"] >= 0.2
    assert [(name, why) for name, _, why in lines[0]["refusals"]] == [("client-1", "sent NaN in 'w'")]


def test_a_crowd_makes_a_line_of_bounded_length(tmp_path):
    def half(client, weights):
        return Result(weights if client.index % 2 else None)

    run_server(gathering(), half, out=tmp_path, clients=400)
    line = timeline(tmp_path)[0]
    assert (line["accepted"], line["left_out"]) == (200, 200)
    assert len(dict(line["times"])) == len(line["refusals"]) == 32
    assert [seconds for _, seconds in line["times"]] == sorted(dict(line["times"]).values(), reverse=True)


def test_under_central_privacy_nothing_is_told_of_clients(tmp_path):
    run_server(gathering(privacy=CentralDP(clip=1.0, noise_multiplier=1.0)), train, out=tmp_path)
    assert not (tmp_path / "timeline.jsonl").exists()
    assert contents(tmp_path)["timeline"] == ""
    assert "epsilon" in contents(tmp_path)["metrics"]


def test_the_report_of_a_private_run_that_fails_names_no_client_and_counts_the_failed_round(tmp_path):
    privacy = CentralDP(clip=1.0, noise_multiplier=1.0)

    def server(run, train):
        for round in run.rounds(2):
            weights = {"w": model()["w"]}
            run.gather(train.bind(weights), like=weights, privacy=privacy, clients=[f"client-{round - 1}"])

    with pytest.raises(RoundFailed, match="none is named"):
        run_server(server, train, out=tmp_path)
    assert contents(tmp_path)["state"] == "failed"
    assert not re.search(r"(?i)client.1", json.dumps(contents(tmp_path)))
    two_rounds = accounting.epsilon([accounting.Cost(1.0, 1, None)] * 2, 1e-5)
    assert contents(tmp_path)["spent"] == {"epsilon": two_rounds, "delta": 1e-5}


def test_the_report_counts_a_first_private_round_that_fails(tmp_path):
    def server(run, train):
        for round in run.rounds(2):
            weights, privacy = {"w": model()["w"]}, LocalDP(clip=1.0, noise_multiplier=2.0) if round == 2 else None
            run.gather(train.bind(weights), like=weights, privacy=privacy, clients=[f"client-{round - 1}"])

    with pytest.raises(RoundFailed):
        run_server(server, train, out=tmp_path)
    assert contents(tmp_path)["spent"]["epsilon"] == pytest.approx(4.377, abs=0.001)  # one Gaussian of deviation 1


@pytest.mark.parametrize(
    "options", [{"secure": True}, {"privacy": LocalDP(clip=1.0, noise_multiplier=1.0)}], ids=["secure", "local"]
)
def test_a_client_that_hides_its_update_is_not_timed(tmp_path, options):
    run_server(gathering(**options), train, out=tmp_path, clients=6)
    lines = timeline(tmp_path)
    assert {(name, seconds) for line in lines for name, seconds, _ in line["refusals"]} == {("client-1", None)}
    assert not any(line["times"] or line["median"] for line in lines)


def test_the_report_has_what_it_takes_to_repeat_the_run(covey_run):
    told = contents(covey_run)
    assert {("seed", str(2**62 + 1)), ("clients", "3")} <= set(map(tuple, told["options"]))
    assert {("rounds", "2"), ("lr", "0.25")} <= set(map(tuple, told["settings"]))
    assert dict(told["versions"])["Covey"] == covey.__version__
    assert f"numpy=={np.__version__}" in told["packages"]
    assert (told["state"], told["metrics"]) == ("succeeded", (covey_run / "metrics.jsonl").read_text())


@pytest.fixture
def covey_run(covey):
    covey("new", "app")
    covey("run", "app", "--clients=3", f"--seed={2**62 + 1}", "--set=rounds=2", "--set=lr=0.25", "--out=out")
    return covey.folder / "out"


def test_a_run_has_a_report_while_it_lasts_and_when_it_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_LEAST_PAUSE_SECONDS", 0)
    seen = []

    def server(run, train):
        for round in run.rounds(2):
            seen.extend([contents(tmp_path)["state"]] if round == 2 else [])
            run.gather(train.bind(model()), clients=["client-0"] if round == 1 else ["client-1"])

    with pytest.raises(RoundFailed):
        run_server(server, train, out=tmp_path)
    assert [*seen, contents(tmp_path)["state"]] == ["running", "failed"]
    assert "sent NaN" in contents(tmp_path)["reason"]


def test_an_app_keeps_its_own_files_of_the_same_names(tmp_path, caplog):
    def server(run, train):
        for name in ("report.html", "timeline.jsonl"):
            (run.out / name).write_text("mine")
        gathering()(run, train)

    run_server(server, train, out=tmp_path)
    assert {(tmp_path / name).read_text() for name in ("report.html", "timeline.jsonl")} == {"mine"}
    assert "another file has that name" in caplog.text


def test_an_apps_own_timeline_stays_out_of_the_report(tmp_path):
    run_server(lambda run, train: (run.out / "timeline.jsonl").write_text("mine") and None, train, out=tmp_path)
    assert contents(tmp_path)["timeline"] == ""


def test_a_resumed_run_soon_replaces_the_report_of_its_earlier_end(tmp_path):
    plays, seen = [1, 3], []

    def server(run, train):
        seen.extend(contents(tmp_path)["state"] for round in run.rounds(plays.pop(0)) if round == 3)

    run_server(server, train, out=tmp_path)
    run_server(server, train, out=tmp_path, resume=True)
    assert seen == ["running"]
