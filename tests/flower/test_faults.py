"""What becomes of a Flower app when its clients or its server fail, or it wants what cannot be had."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.federated.lifecycle.test_report import contents
from tests.processes import wait_until

pytestmark = pytest.mark.services


def faulty(covey, style, more="", imports="", **settings):
    """Write the app, and give the arguments that run it on three clients."""
    settings = {"bad": "", "fault": "", "event": "", "mark": str(covey.folder / "mark")} | settings
    settings = {"available": 2, "cohort": 2, "timeout": 3600, "numbered": False} | settings
    settings = {"strategy": "FedAvg", "rounds": 4} | settings
    lines = [
        '[project]\nname = "faults"\nversion = "1.0.0"\n[tool.flwr.app.components]',
        f'serverapp = "faults:{style}_server"\nclientapp = "faults:{style}_client"\n[tool.flwr.app.config]',
        *(f"{name} = {json.dumps(value)}" for name, value in settings.items()),
        more,
    ]
    covey.write("app/pyproject.toml", "\n".join(lines))
    covey.write("app/faults.py", (Path(__file__).with_name("apps") / "faults.py").read_text() + imports)
    covey.write("sites.toml", "[n0]\n[n1]\n[n2]\n")
    return "run", "app", "--sites", "sites.toml"


def simulate(covey, style, status=0, **settings):
    return covey(*faulty(covey, style, **settings), "--workers", 0, "--out", "out", status=status)


def model(covey, name="out/model.safetensors"):
    (array,) = load_file(covey.folder / name).values()
    return array


def metrics(covey, folder="out"):
    return [json.loads(line) for line in (covey.folder / folder / "metrics.jsonl").open()]


@pytest.mark.parametrize(
    ("style", "settings", "words"),
    [
        ("message", {"available": 4}, "min_available_nodes = 4"),
        ("older", {"available": 4}, "waits for 4 clients"),
        ("older", {"cohort": 4}, "wants 4 clients in a round"),
    ],
)
def test_an_app_that_wants_more_clients_than_there_are_fails(covey, style, settings, words):
    stderr = simulate(covey, style, status=1, **settings).stderr
    assert words in stderr
    assert "the run has 3 clients and no more can come" in stderr


@pytest.mark.parametrize("style", ["message", "secagg"])
def test_an_app_whose_clients_all_fail_to_train_fails_before_it_saves(covey, style):
    stderr = simulate(covey, style, status=1, bad="012", fault="raise").stderr
    assert "every client failed at every 'train' message" in stderr
    assert "raised FileNotFoundError: train.csv" in stderr.splitlines()[-1]
    assert not (covey.folder / "out/model.safetensors").exists()
    assert not (covey.folder / "best.txt").exists()


def test_secagg_does_not_unmask_the_one_client_that_has_examples(covey):
    assert "sum stays closed, since only 1 of" in simulate(covey, "secagg", status=1, fault="empty").stderr
    assert not (covey.folder / "out/model.safetensors").exists()


def test_an_evaluation_that_never_works_fails_the_run_and_keeps_the_model(covey):
    assert "every 'evaluate' message" in simulate(covey, "older", status=1, bad="012", fault="evaluate").stderr
    assert model(covey).tolist() == [3, 3, 3]


@pytest.mark.parametrize("style", ["message", "secagg"])
def test_nan_stays_out_of_the_model_and_a_site_that_never_trained_is_no_success(covey, style):
    stderr = simulate(covey, style, status=1, bad="1", fault="nan").stderr
    assert "n1 (left out 3 times: it sent NaN in the array" in stderr
    assert "min-clients under [tool.covey]" in stderr
    np.testing.assert_allclose(model(covey), 3, atol=1e-3)
    assert [line["round"] for line in metrics(covey)] == [0, 1, 2, 3]
    assert [line["server_level"] for line in metrics(covey)] == pytest.approx([0, 1, 2, 3], abs=1e-3)


@pytest.mark.parametrize("style", ["message", "older"])
def test_a_metric_that_is_nan_at_one_site_spoils_no_mean_and_costs_no_update(covey, style):
    done = simulate(covey, style)
    assert "'precision' is NaN" in done.stderr
    assert "left out" not in done.stdout + done.stderr
    assert (covey.folder / "precision.txt").read_text() == "0.50"


def test_min_clients_lets_an_app_do_without_some_sites_but_not_more(covey):
    done = simulate(covey, "message", more="[tool.covey]\nmin-clients = 2", bad="1", fault="raise")
    assert "n1 (3 times)" in done.stdout + done.stderr
    assert done.stdout.endswith("out/model.safetensors\n")
    again = faulty(covey, "message", more="[tool.covey]\nmin-clients = 2", bad="12", fault="raise")
    assert "only 1 client had a part" in covey(*again, "--workers", 0, "--out", "again", status=1).stderr
    # Client and server see one id, and another run has another.
    first, second = metrics(covey)[-1], metrics(covey, "again")[-1]
    assert first["run"] == first["server_run"] != second["run"]


def test_a_server_that_fails_leaves_its_rounds_and_the_model_with_its_noise(covey):
    assert "ZeroDivisionError" in simulate(covey, "private", status=1, event="raise").stderr
    np.testing.assert_array_equal(model(covey), np.load(covey.folder / "released.npy"))
    assert [line["round"] for line in metrics(covey)] == [1, 2]
    assert contents(covey.folder / "out")["state"] == "failed"


@pytest.mark.parametrize(("style", "number"), [("older", signal.SIGINT), ("message", signal.SIGTERM)])
def test_a_run_that_is_stopped_leaves_its_rounds_and_its_model(covey, style, number):
    process = covey.start(*faulty(covey, style, event="hold"), "--workers", 0, "--out", "out", start_new_session=True)
    wait_until((covey.folder / "mark").exists, 60)
    os.killpg(process.pid, number)  # as a terminal does
    assert process.wait(30) == 128 + number
    assert model(covey).tolist() == [2, 2, 2]
    assert [line["round"] for line in metrics(covey)] == [0, 1, 2]


def test_an_own_loop_has_its_rounds_counted_and_its_last_sent_model_kept_by_that_name(covey):
    simulate(covey, "own")
    assert [line["round"] for line in metrics(covey)] == [1, 2, 3, 4]
    assert model(covey, "out/last_sent.safetensors").tolist() == [3, 3, 3]
    assert not (covey.folder / "out/model.safetensors").exists()


def test_an_own_loop_that_counts_from_0_and_fails_keeps_every_round(covey):
    simulate(covey, "own", status=1, numbered=True, event="raise")
    assert [line["round"] for line in metrics(covey)] == [0, 1, 2]
    assert model(covey).tolist() == [2, 2, 2]


def test_a_loop_whose_training_only_fails_is_stopped_and_closes_its_files(covey):
    assert "every client failed" in simulate(covey, "own", status=1, bad="012", fault="raise", rounds=10**9).stderr
    assert (covey.folder / "log.txt").read_text().split() == [str(round) for round in range(19)]


def test_a_fault_tolerant_strategy_may_do_without_a_site(covey):
    assert "n1 (3 times)" in simulate(covey, "older", strategy="FaultTolerantFedAvg", bad="1", fault="nan").stderr
    assert model(covey).tolist() == [3, 3, 3]


def test_a_strategy_that_gives_up_every_round_is_no_success(covey):
    stderr = simulate(covey, "older", status=1, strategy="FaultTolerantFedAvg", bad="12", fault="raise").stderr
    assert "has aggregated no round" in stderr
    assert not (covey.folder / "out/model.safetensors").exists()
