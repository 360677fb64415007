import re
import sys

import ml_dtypes
import numpy as np
import pytest

from covey.federated import Result, RoundFailed, Sum
from tests.federated.apps import gather_once, model, run_server


def changed(**changes):
    return Result({**model(), **changes})


def fail():
    raise ValueError("no such column\nmore detail")


BAD = {
    "sent NaN in 'w'": lambda: changed(w=np.full((2, 3), np.nan, np.float32)),
    "sent infinity in 'w'": lambda: changed(w=np.full((2, 3), -np.inf, np.float32)),
    "sent 'w' with shape (3,), expected (2, 3)": lambda: changed(w=np.ones(3, np.float32)),
    "sent 'w' with dtype float64, expected float32": lambda: changed(w=np.ones((2, 3))),
    "sent 'bias', which was not expected": lambda: changed(bias=np.ones(1)),
    "did not send 'steps'": lambda: Result({"w": model()["w"]}),
    "sent 'W', expected 'w'": lambda: Result({"W": model()["w"], "steps": np.array(0)}),
    "sent no value": Result,
    "sent a set at 'w'": lambda: changed(w={1}),
    "sent the weight -1;": lambda: Result(model(), weight=-1),
    "sent the weight nan;": lambda: Result(model(), weight=np.float32("nan")),
    "sent the weight inf;": lambda: Result(model(), weight=np.inf),
    "sent the weight 1e+300;": lambda: Result(model(), weight=1e300),
    "sent a str as its weight": lambda: Result(model(), weight="3"),
    "sent metrics that are not a dict": lambda: Result(model(), metrics=[1]),
    "returned a dict; a task returns Result": model,
    "returned None; a task returns Result": lambda: None,
    "raised ValueError: no such column": fail,
    "raised SystemExit: 3": lambda: sys.exit(3),
}


@pytest.mark.parametrize("like", [model(), None], ids=["like", "majority"])
@pytest.mark.parametrize("workers", [0, 2])
def test_each_bad_update_is_left_out_by_name(workers, like, caplog):
    makers = list(BAD.values())

    def train(client):
        # Every other client is bad, so that bad ones both start and end the groups that workers add.
        if client.index % 2 == 0 and client.index // 2 < len(makers):
            return makers[client.index // 2]()
        return changed(w=np.full((2, 3), client.index, np.float32))

    gathered = gather_once(train, count=50, workers=workers, like=like)
    assert list(gathered.failures) == list(range(0, 2 * len(BAD), 2))
    for reason, expected in zip(gathered.failures.values(), BAD, strict=True):
        assert reason.startswith(expected)
    assert gathered.clients == sorted(set(range(50)) - set(gathered.failures))
    assert np.all(gathered.value["w"] == np.float32(np.mean(gathered.clients)))
    assert re.search(r"client \d+ sent .*; its update was left out of round 1", caplog.text)
    assert "9 more clients were left out of round 1" in caplog.text


@pytest.mark.parametrize(
    ("good", "bad", "reason"),
    [
        (np.ones(1, ml_dtypes.bfloat16), np.full(1, np.nan, ml_dtypes.bfloat16), "NaN"),
        (np.ones(1), np.full(1, 1e308), "a number too large to add up"),
        (np.ones(1, np.uint64), np.full(1, 2**63, np.uint64), "a number too large to add up"),
        (1, 10**400, "a number too large to add up"),
        (1.0, float("inf"), "infinity"),
        (1.0, "1", "str, which only Collect() can gather"),
    ],
)
def test_what_would_spoil_a_sum_is_refused(good, bad, reason):
    gathered = gather_once(lambda client: Result(bad if client.index == 1 else good), aggregate=Sum())
    assert gathered.failures[1].startswith(f"sent {reason}")
    assert gathered.value == 3


def test_a_total_weight_of_zero_fails_the_round():
    with pytest.raises(RoundFailed, match="round 1 failed: the total weight is zero"):
        gather_once(lambda client: Result(model(), weight=0))
    assert gather_once(lambda client: Result(client.index, weight=client.index == 2)).value == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_too_few_results_carry_the_commonest_error_with_the_users_frames_only(workers):
    def train(client):
        if client.index == 0:
            raise KeyError("rare")
        raise ValueError(f"site {client.index} has no data")

    with pytest.raises(RoundFailed) as failure:
        gather_once(train, workers=workers)
    message = str(failure.value)
    assert "on 0 of 4 clients, and the minimum is 2. Client 1 raised ValueError: site 1 has no data, and 2" in message
    assert message.partition("\n")[0].endswith("failed the same way; client 0 raised KeyError: 'rare'")
    assert re.findall(r'File ".*/(.*)", line \d+, in (.*)', message) == [("test_bad_updates.py", "train")]
    assert len(failure.value.failures) == 4


@pytest.mark.parametrize(
    ("options", "enough"),
    [({}, True), ({"min_clients": 3}, False), ({"clients": ["client-0", "client-3"]}, False)],
)
def test_the_minimum_is_half_the_cohort_or_all_that_are_named(options, enough):
    def train(client):
        return Result(1.0 if client.index < 2 else np.nan)

    if enough:
        assert gather_once(train, **options).clients == [0, 1]
    else:
        with pytest.raises(RoundFailed, match="sent NaN"):
            gather_once(train, **options)


def test_a_tie_of_layouts_goes_to_the_model_that_was_sent_or_else_fails():
    def train(client, given=None):
        return changed(w=np.ones(1)) if client.index == 0 else changed()

    assert gather_once(train, model(), count=2).clients == [1]
    with pytest.raises(RoundFailed, match="none has a majority"):
        gather_once(train, count=2)


def test_a_failed_round_can_be_caught_and_keeps_no_client_state():
    def count(client, works):
        client.state["calls"] = client.state.get("calls", 0) + 1
        return Result(client.state["calls"] if works or client.index == 0 else np.nan)

    def server(run, task):
        for round in run.rounds(3):
            try:
                run.log(calls=run.gather(task.bind(round != 2)).value)
            except RoundFailed:
                run.log(calls=None)

    assert [line["calls"] for line in run_server(server, count, workers=2).metrics] == [1, None, 2]
