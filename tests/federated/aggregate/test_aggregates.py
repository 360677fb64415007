from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from covey.federated import Collect, Mean, Result, Sum
from covey.federated.aggregate.accumulator import BLOCK
from tests.federated.apps import gather_once, run_server


def combine(results, **options):
    return gather_once(lambda client: results[client.index], count=len(results), **options)


@st.composite
def cohorts(draw, dtypes):
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    shape = draw(hnp.array_shapes(min_dims=0, min_side=0, max_side=3, max_dims=2))
    bounds = {"min_value": -1e4, "max_value": 1e4} if dtype.kind == "f" else None
    stack = draw(hnp.arrays(dtype, (draw(st.sampled_from([1, 2, 7, 31, 32, 45, 150])), *shape), elements=bounds))
    return stack, draw(hnp.arrays(np.int64, len(stack), elements=st.integers(1, 10**5)))


@settings(max_examples=40)
@given(cohorts("efd"))
def test_the_mean_of_floats_matches_float64(cohort):
    stack, weights = cohort
    mean = combine([Result({"a": row}, weight) for row, weight in zip(stack, weights, strict=True)]).value["a"]
    assert (mean.dtype, mean.shape) == (stack.dtype, stack.shape[1:])
    expected = np.tensordot(weights / weights.sum(), stack.astype(np.float64), 1)
    # Groups, which begin at 32 clients, are summed in float32 unless the values are wider.
    working = np.finfo(np.float32 if len(stack) >= 32 and stack.itemsize < 8 else np.float64)
    slack = 32 * working.eps * np.tensordot(weights / weights.sum(), np.abs(stack.astype(np.float64)), 1)
    precision = np.finfo(stack.dtype)
    assert np.all(np.abs(mean - expected) <= precision.eps * np.abs(expected) + slack + precision.tiny)


@settings(max_examples=40)
@given(cohorts("?bBhiI"))
def test_integers_are_rounded_to_nearest_and_summed_exactly(cohort):
    stack, weights = cohort
    results = [Result(row, weight) for row, weight in zip(stack, weights, strict=True)]
    mean, total = combine(results).value, combine(results, aggregate=Sum()).value
    assert (mean.dtype, mean.shape, total.dtype) == (stack.dtype, stack.shape[1:], np.int64)
    for at in np.ndindex(mean.shape):
        column = [int(row[at]) for row in stack]
        exact = Fraction(sum(x * int(w) for x, w in zip(column, weights, strict=True)), int(weights.sum()))
        assert abs(int(mean[at]) - exact) <= 0.5001
        assert total[at] == sum(column)


def test_in_a_small_cohort_a_layer_that_no_client_changes_keeps_its_bits():
    frozen = np.random.default_rng(0).normal(size=2 * BLOCK + 5).astype(np.float32)
    assert combine([Result(frozen, weight=7 + 3 * i) for i in range(25)]).value.tobytes() == frozen.tobytes()


def test_values_nest_and_python_numbers_stay_python_numbers():
    results = [Result({"n": i, "parts": [np.float32(i), (2**53 + 1, None)], "z": np.array([1j * i])}) for i in (1, 2)]
    total = combine(results, aggregate=Sum()).value
    assert repr(total) == "{'n': 3, 'parts': [array(3.), (18014398509481986, None)], 'z': array([0.+3.j])}"
    assert combine([Result(1), Result(2.0)]).value == 1.5


def test_a_sum_is_not_touched_by_later_exchanges():
    def server(run, task):
        return {str(n): run.gather(task.bind(n), aggregate=Sum()).value[1:] for n in (1, 2)}

    model = run_server(server, lambda client, n: Result(np.full(2, n))).model
    assert (model["1"], model["2"]) == (4, 8)


def test_the_order_of_a_dict_does_not_matter():
    mean = combine([Result({"b": 1, "a": 10}), Result({"a": 20, "b": 2})]).value
    assert list(mean.items()) == [("b", 1.5), ("a", 15)]


@pytest.mark.parametrize("weights", [[1e15, 1e-300, 0], [2.0**32, 2.0**-16, 1]])
@pytest.mark.parametrize("size", [1.5e19, 3e38])
def test_extreme_weights_and_values_in_groups_do_not_overflow(weights, size):
    rows = np.array([[size, -size, index] for index in range(128)], np.float32)
    weights = np.resize(weights, len(rows))
    mean = combine([Result(row, weight) for row, weight in zip(rows, weights, strict=True)]).value
    np.testing.assert_allclose(mean, np.average(rows.astype(np.float64), 0, weights), rtol=1e-6)


def test_the_largest_values_do_not_overflow():
    extremes = {"f": np.finfo(np.float32).max, "i": np.int64(2**63 - 1), "h": np.float16(65504)}
    mean = combine([Result(extremes, weight=1e15)] * 3).value
    assert (mean["f"], mean["h"]) == (extremes["f"], extremes["h"])
    assert mean["i"] >= 2**63 - 1024


def test_metrics_are_weighted_over_the_clients_that_have_them():
    gathered = combine(
        [
            Result(weight=1, metrics={"loss": 1.0, "auc": np.nan, "site": "north"}),
            Result(weight=3, metrics={"loss": np.float32(5), "auc": 0.75}),
        ]
    )
    assert (gathered.value, gathered.metrics) == (None, {"loss": 4.0, "auc": 0.75})
    assert gathered.metrics_by_client[0]["site"] == "north"


@pytest.mark.parametrize("workers", [0, 2])
def test_collect_gives_each_result_whatever_its_shape(workers):
    def describe(client):
        return Result({"rows": np.arange(client.index), "tree": b"x" * client.index}, client.index, {"m": 1})

    def server(run, task):
        for _ in run.rounds(2):
            results = run.gather(task.bind(), aggregate=Collect()).value
        run.log(seen=[[i, r.value["rows"], len(r.value["tree"]), r.weight] for i, r in results.items()])

    seen = run_server(server, describe, clients=3, workers=workers).metrics[-1]["seen"]
    assert seen == [[0, [], 0, 0], [1, [0], 1, 1], [2, [0, 1], 2, 2]]


def test_a_users_own_aggregate_sees_only_good_results():
    results = [Result(np.array([x])) for x in (1.0, np.nan, 5.0, 2.0)] + [Result(np.zeros(2))]
    gathered = combine(results, aggregate=lambda results: np.median([r.value for r in results.values()], axis=0))
    assert (gathered.value.tolist(), list(gathered.failures)) == ([2.0], [1, 4])


def test_dtypes_and_shapes_reach_the_saved_model(tmp_path):
    start = {
        "half": np.ones(3, ml_dtypes.bfloat16),
        "count": np.array(4),
        "flag": np.array([True]),
        "t": np.eye(2, 3).T,
    }

    def step(client, model):
        return Result({**model, "half": model["half"] + model["half"], "count": model["count"] + client.index})

    def server(run, task):
        return {**run.gather(task.bind(start), like=start).value, "t": start["t"]}

    run_server(server, step, clients=3, workers=2, out=tmp_path)
    saved = dict(safetensors.deserialize((tmp_path / "model.safetensors").read_bytes()))
    assert {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in saved.items()} == {
        "half": ("BF16", [3], np.full(3, 2, ml_dtypes.bfloat16).tobytes()),
        "count": ("I64", [], np.int64(5).tobytes()),
        "flag": ("BOOL", [1], b"\1"),
        "t": ("F64", [3, 2], np.eye(3, 2).tobytes()),
    }


@pytest.mark.services
@pytest.mark.timeout(600)
def test_an_array_over_2_gb_is_averaged_journaled_and_saved(tmp_path):
    size = 2**28 + 1000

    def shift(client, model):
        model["w"][-1] += client.index + 1
        return Result(model)

    def server(run, task):
        state = run.state(model={"w": np.zeros(size)})
        for _ in run.rounds(1):
            state.model = run.gather(task.bind(state.model), like=state.model, aggregate=Mean()).value
        return state.model

    for resume in (False, True):
        model = run_server(server, shift, clients=2, workers=1, out=tmp_path, resume=resume).model
        assert (model["w"].shape, model["w"][-2:].tolist()) == ((size,), [0, 1.5])
        del model
        with safetensors.safe_open(tmp_path / "model.safetensors", "np") as file:
            assert file.get_slice("w")[size - 2 :].tolist() == [0, 1.5]
    for path in tmp_path.rglob("*"):
        if path.is_file():
            path.unlink()
