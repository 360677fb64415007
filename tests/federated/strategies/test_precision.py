"""A model that clients train in 16 bits moves as one in float32 does."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16, finfo
from safetensors.numpy import load_file

from covey import federated as fed
from covey.core.errors import CoveyError, UsageError
from covey.federated import Result, RoundFailed
from covey.federated.aggregate.layout import Layout
from covey.federated.transforms.round_trip import undo_cast
from tests.federated import stored_half_app
from tests.federated.apps import run_server

ROUNDS = 12


def nudge(client, model, step):
    """Two of seven clients raise each weight by one step, which rounding to nearest would take off their mean."""
    client.correct({name: np.zeros_like(weight) for name, weight in model.items()}, model)
    moved = {name: (weight + step * (client.index < 2)).astype(weight.dtype) for name, weight in model.items()}
    return Result(moved, metrics={"loss": 1.0})


def train(strategy, dtype, *, rounds=ROUNDS, run=None, task=nudge, **options):
    def server(run, task):
        model = {"half": np.ones(4, dtype), "scalar": np.ones((), dtype), "single": np.ones(4, np.float32)}
        return strategy.fit(run, task, model, rounds=rounds, args={"step": float(finfo(dtype).eps)}, **options)

    return run_server(server, task, clients=7, **run or {}).model


QUIET = {"clip": 0.1, "noise_multiplier": 0.001}


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (fed.FedAvg(), {}),
        (fed.FedAvg(), {"max_weight": 5, "run": {"workers": 1}}),
        (fed.FedAvg(), {"compress": fed.Quantize()}),
        (fed.FedAvg(), {"compress": fed.TopK(0.7)}),
        (fed.FedAvg(), {"secure": True}),
        (fed.FedAvg(), {"privacy": fed.CentralDP(**QUIET, key=bytes(16)), "secure": True}),
        (fed.FedAvg(), {"privacy": fed.LocalDP(clip=0.03, noise_multiplier=0.001), "compress": fed.Quantize()}),
        (fed.FedAvgM(0.2, 0.5), {}),
        (fed.FedAdam(lr=3, tau=1), {}),
        (fed.FedProx(), {}),
        (fed.Scaffold(), {"compress": fed.Quantize()}),
        (fed.QFedAvg(client_lr=1), {}),
        (fed.FaultTolerantFedAvg(), {}),
        (fed.FedTrimmedAvg(0.15), {}),
        (fed.FedBuff(concurrency=7), {"clients": 5}),
    ],
    ids=lambda given: "-".join(given) if isinstance(given, dict) else type(given).__name__,
)
def test_small_updates_add_up(strategy, options, dtype):
    model, step = train(strategy, dtype, **options), float(finfo(dtype).eps)
    assert [array.dtype for array in model.values()] == [dtype, dtype, np.float32]
    half, scalar, single = ((array.astype(float).mean() - 1) / step for array in model.values())
    assert single > 1
    assert (half, scalar) == pytest.approx((single, single), abs=0.8)


@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(0, 99))
def test_the_model_is_the_rounded_sum_of_all_updates(count, seed):
    total = np.ones(8)

    def wander(client, model):
        moved = (model["w"] + client.rng.normal(0, 0.005, 8)).astype(bfloat16)
        total[...] += (moved.astype(float) - model["w"].astype(float)) / count
        return Result({"w": moved})

    def server(run, wander):
        return fed.FedAvg().fit(run, wander, {"w": np.ones(8, bfloat16)}, rounds=6)

    found = run_server(server, wander, clients=count, seed=seed).model["w"]
    np.testing.assert_allclose(found.astype(float), total, rtol=2**-8 + 1e-5)


@pytest.mark.parametrize("strategy", [fed.FedAvg(), fed.FedAvgM(0.3)], ids=repr)
def test_the_remainder_outlasts_a_resume(tmp_path, strategy):
    for rounds in range(1, 7):
        found = train(strategy, bfloat16, rounds=rounds, run={"out": tmp_path, "resume": True})
    assert found["half"].tolist() == train(strategy, bfloat16, rounds=6)["half"].tolist() != [1] * 4


def own_loop(task, model, *, rounds=20, run=None, **options):
    def server(run, task):
        state = run.state(model=model)
        for _ in run.rounds(rounds):
            state.model = run.gather(task.bind(state.model), **options).value
        return state.model

    return run_server(server, task, clients=7, **run or {}).model


def raise_by_a_step(client, model):
    step = float(finfo(model["w"].dtype).eps) * (client.index < 2)
    return Result({**model, "w": (model["w"] + step).astype(model["w"].dtype)})


@pytest.mark.parametrize(
    ("options", "share", "dtype"),
    [
        ({"run": {"workers": 1}}, 2 / 7, bfloat16),
        ({"like": True}, 2 / 7, np.float16),
        ({"secure": True, "rounds": 5}, 2 / 7, np.float16),
        ({"privacy": fed.CentralDP(**QUIET), "like": True, "rounds": 5}, 2 / 7, bfloat16),
        ({"aggregate": fed.TrimmedMean(0.15)}, 1 / 5, bfloat16),
    ],
    ids=["plain", "like", "secure", "private", "robust"],
)
def test_small_updates_add_up_in_a_loop_of_the_apps_own(options, share, dtype):
    first = {"w": np.ones(50, dtype), "still": np.linspace(1, 3, 999).astype(dtype), "scalar": np.ones((), dtype)}
    model = own_loop(raise_by_a_step, first, **options | {"like": first if "like" in options else None})
    assert {array.dtype for array in model.values()} == {np.dtype(dtype)}
    steps = (model["w"].astype(float) - 1) / float(finfo(dtype).eps)
    np.testing.assert_allclose(steps, share * options.get("rounds", 20), atol=2)
    assert steps.mean() == pytest.approx(share * options.get("rounds", 20), abs=0.3)
    assert "privacy" in options or np.array_equal(model["still"], first["still"])


@pytest.mark.parametrize("kept", [bfloat16, np.float32])
@pytest.mark.parametrize("aggregate", [fed.Mean(), fed.Collect()], ids=repr)
def test_arithmetic_of_the_apps_own_that_loses_its_updates_is_refused(kept, aggregate):
    def gradient(client, model):
        return Result({"w": np.full(50, -1, bfloat16)})

    def server(run, gradient):
        state = run.state(model={"w": np.ones(50, kept)})
        for _ in run.rounds(10):
            found = run.gather(gradient.bind({"w": state.model["w"].astype(bfloat16)}), aggregate=aggregate).value
            mean = found if aggregate == fed.Mean() else found[0].value
            state.model["w"] -= mean["w"].astype(kept) * kept(2**-13)
        return state.model

    if kept is bfloat16:
        with pytest.raises(UsageError, match=r"have not moved.*arithmetic in bfloat16.*float32"):
            run_server(server, gradient)
    else:
        assert run_server(server, gradient).model["w"][0] == 1 + 10 * 2**-13


def test_an_own_loop_resumes_to_the_same_bits(tmp_path):
    first = {"w": np.ones(50, bfloat16)}
    own_loop(raise_by_a_step, first, rounds=3, run={"out": tmp_path})
    resumed = own_loop(raise_by_a_step, first, rounds=6, run={"out": tmp_path, "resume": True})
    assert resumed["w"].tolist() == own_loop(raise_by_a_step, first, rounds=6)["w"].tolist()


@pytest.mark.parametrize(
    ("options", "dtype"), [({}, bfloat16), ({}, np.float16), ({"compress": fed.Quantize()}, bfloat16)], ids=str
)
@pytest.mark.parametrize("first", [np.ones(9), np.linspace(1.1, 1.5, 300)], ids=["ones", "various"])
def test_small_updates_outlast_a_task_that_casts_the_model_down_and_back(first, options, dtype):
    step = float(finfo(dtype).eps)

    def cast(client, model):
        model["w"][...] = raise_by_a_step(client, {"w": model["w"].astype(dtype)}).value["w"]
        return Result(model)

    def server(run, cast):
        return fed.FedAvg().fit(run, cast, {"w": first.astype(np.float32)}, rounds=ROUNDS, **options)

    steps = (run_server(server, cast, clients=7).model["w"] - first) / step
    np.testing.assert_allclose(steps, ROUNDS * 2 / 7, atol=0.6)


@pytest.mark.parametrize("options", [{"relative": False}, {"aggregate": fed.Sum()}], ids=str)
def test_rounding_that_is_meant_is_left_as_it_is(options):
    weights = np.linspace(1.1, 1.5, 300, dtype=np.float32)

    def quantize(client, model):
        return Result(model.astype(np.float16).astype(np.float32))

    def server(run, quantize):
        for _ in run.rounds(1):
            rounded = run.gather(quantize.bind(weights), **options).value
        return {"w": rounded}

    assert run_server(server, quantize, clients=1).model["w"].tolist() == weights.astype(np.float16).tolist()


def test_a_cast_is_undone_only_where_it_is_certain():
    silent = eval("lambda: None")  # it has no source that could name a dtype

    def undone(returned, sent):
        result = undo_cast(Result({"w": np.float32(returned)}), lambda: (({"w": np.float32(sent)},), {}), silent)
        return result.value["w"].tolist()

    weights = np.random.default_rng(0).normal(0, 1, 200).astype(np.float32)
    assert undone(weights.astype(bfloat16), weights) == weights.tolist()
    gradients = (weights / 3).astype(bfloat16).astype(np.float32)
    assert undone(gradients, weights) == gradients.tolist()
    assert undone([1] * 200, [0.999] * 200) == [1] * 200  # an optimum that the server has nearly reached


def test_a_result_in_another_dtype_is_refused_by_the_models():
    def other(client, model, step):
        return Result({**model, "half": model["half"].astype(np.float16)})

    with pytest.raises(RoundFailed, match="'half' with dtype float16, expected bfloat16"):
        train(fed.FedAvg(), bfloat16, task=other)


def test_a_weight_beyond_float16_is_an_error():
    with pytest.raises(CoveyError, match="'half' has grown too large for the model's dtype, float16"):
        train(fed.FedAvgM(lr=1e9), np.float16, rounds=1)


def test_a_remainder_never_takes_a_variance_below_zero():
    def collapse(client, model):
        return Result({"running_var": np.array(1 - 2**-8 * (client.index == 0) if client.round == 1 else 0, bfloat16)})

    def server(run, collapse):
        return fed.FedAvg().fit(run, collapse, {"running_var": np.ones((), bfloat16)}, rounds=2)

    assert run_server(server, collapse).model["running_var"] == 0


def test_a_widened_layout_travels():
    narrow = Layout({"a": np.ones((2, 3), bfloat16), "b": [1, None, np.ones(2)]})
    arrived = Layout.outlined(narrow.widened().outline(), "int64")
    assert (arrived, arrived.narrow) == (Layout({"a": np.ones((2, 3), np.float32), "b": [1, None, np.ones(2)]}), narrow)
    assert Layout(arrived.blank()) == arrived


def test_a_stored_run_without_a_remainder_goes_on(tmp_path):
    """The folder is what `stored_half_app` left when it crashed. Never make it anew."""
    out = shutil.copytree(Path(__file__).parents[2] / "stored/run-2-half", tmp_path / "stored")
    found = stored_half_app.app.run(clients=4, workers=0, out=out, resume=True, force=True)
    assert (found.model["w"].dtype, found.model["w"].tolist()) == (bfloat16, [2] * 3)
    assert found.metrics == stored_half_app.app.run(clients=4, workers=0).metrics


def test_a_cast_in_a_module_beside_the_app_is_undone_with_no_framework_loaded(covey):
    covey.write("narrow.py", "def trained(w):\n    return w.astype('f2').astype(w.dtype)")
    covey.write(
        "app.py",
        """
        import numpy as np, narrow
        from covey.federated import App, FedAvg, Result
        app = App()

        @app.task
        def train(client, model):
            return Result({"w": narrow.trained(model["w"])})

        @app.server
        def main(run):
            return FedAvg().fit(run, train, {"w": np.linspace(1.1, 1.5, 300, dtype="f4")}, rounds=1)
        """,
    )
    assert "relative=False" in covey("run", "app.py", "--clients=1", "--workers=0", "--out=out").stderr
    assert (
        load_file(covey.folder / "out/model.safetensors")["w"].tolist()
        == np.linspace(1.1, 1.5, 300, dtype="f4").tolist()
    )
