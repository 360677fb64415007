"""The score that ends a run is that of the model which it has saved."""

import numpy as np
import pytest

from covey import federated as fed
from covey.federated import Result
from covey.federated.journal.summary import final_summary
from covey.jobs.progress import print_result
from tests.federated.apps import run_server
from tests.federated.lifecycle.test_report import contents


def step(client, model):
    return Result({"w": model["w"] + 1})


def fit(run, step, scores, **options):
    def score(round, model, metrics):
        run.log(score=scores[round - 1])

    return fed.FedAvg().fit(run, step, {"w": np.zeros(1)}, rounds=len(scores), on_round=score, **options)


@pytest.mark.parametrize(
    ("goal", "round", "said"),
    [
        ({"minimize": "score"}, 2, "kept the model of round 2, the best of 5:  score=1"),
        ({"maximize": "score"}, 4, "kept the model of round 4, the best of 5:  score=9"),
        ({"minimize": "score", "patience": 1}, 2, "kept the model of round 2, the best of 3:  score=1"),
    ],
)
def test_the_summary_and_the_report_give_the_best_round(tmp_path, capsys, goal, round, said):
    for resume in (False, True):
        outcome = run_server(lambda *given: fit(*given, [5, 1, 3, 9, 4], **goal), step, out=tmp_path, resume=resume)
        print_result(tmp_path, outcome.metrics, outcome.left_out)
        assert outcome.model["w"] == round
        assert capsys.readouterr().out.splitlines()[0] == contents(tmp_path)["best"] == said


@pytest.mark.parametrize(
    ("goal", "said"),
    [({}, "score=8"), ({"minimize": "score"}, "kept the model of round 2, the best of 3:  score=6")],
)
def test_only_the_last_loop_counts(goal, said):
    def server(run, step):
        fit(run, step, [3, 1, 2], minimize="score")
        return fit(run, step, [7, 6, 8], **goal)

    assert final_summary(run_server(server, step).metrics) == said


def test_epsilon_is_the_whole_runs_and_later_metrics_follow():
    def server(run, step):
        fit(run, step, [1, 2, 3], minimize="score", privacy=fed.CentralDP(clip=1, noise_multiplier=1))
        run.log(test=0.5)

    lines = run_server(server, step).metrics
    best, after = final_summary(lines).splitlines()
    assert best.startswith(f"kept the model of round 1, the best of 3:  epsilon={lines[2]['epsilon']:.4g}  ")
    assert after == "test=0.5"
