import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import federated as fed
from covey.core.errors import CoveyError, UsageError
from covey.federated import Result, RoundFailed
from tests.federated.apps import run_server

numbers = st.floats(-1e12, 1e12).filter(lambda x: x == 0 or abs(x) > 1e-12) | st.just(math.nan)
tables = st.lists(st.lists(numbers, max_size=20), min_size=3, max_size=5)


def ask(query, columns, *args, make=dict, **options):
    answers = []

    def table(client):
        return Result(make({"x": columns[client.index], "name": ["private"] * len(columns[client.index])}))

    run_server(
        lambda run, table: answers.append(query(run, table.bind(), *args, **options)), table, clients=len(columns)
    )
    return answers[0]["x"]


def pooled(columns):
    values = np.concatenate(columns)
    return values[~np.isnan(values)]


@settings(max_examples=25)
@given(tables, st.booleans())
def test_describe_agrees_with_the_pooled_rows(columns, secure):
    found, values = ask(fed.describe, columns, ["x"], secure=secure), pooled(columns)
    assert (found["count"], found["missing"]) == (len(values), sum(map(len, columns)) - len(values))
    slack = 1e-14 * np.abs(values).max(initial=0)
    assert found["mean"] == pytest.approx(values.mean() if len(values) else math.nan, abs=slack, nan_ok=True)
    assert found["std"] == pytest.approx(values.std(ddof=1) if len(values) > 1 else math.nan, abs=slack, nan_ok=True)


def test_a_large_mean_does_not_swallow_a_small_variance():
    found = ask(fed.describe, [[1e15 + 1], [1e15 + 2], [1e15 + 3]], ["x"], secure=True)
    assert (found["mean"], found["variance"]) == (1e15 + 2, 1)


@settings(max_examples=20)
@given(st.lists(st.lists(st.integers(-2, 12), max_size=20), min_size=3, max_size=4), st.booleans())
def test_a_histogram_is_numpys(columns, secure):
    found = ask(fed.histogram, columns, {"x": [0, 1, 5, 10]}, secure=secure)
    assert found.tolist() == np.histogram(pooled(columns), [0, 1, 5, 10])[0].tolist()


@settings(max_examples=25)
@given(tables.filter(lambda columns: len(pooled(columns))), st.lists(st.floats(0.01, 0.99), max_size=3), st.booleans())
def test_quantiles_are_within_a_sliver_of_the_deviation(columns, shares, secure):
    found, values = ask(fed.quantiles, columns, ["x"], shares, secure=secure), pooled(columns)
    slack = 3e-4 * values.std() + 1e-14 * np.abs(values).max() + 1e-300
    np.testing.assert_allclose(found, np.quantile(values, shares, method="inverted_cdf"), atol=slack, rtol=0)


def test_a_private_histogram_has_noise_and_no_other_query_pretends_to():
    privacy = fed.CentralDP(clip=2, epsilon=2, key=bytes(32))
    found = ask(fed.histogram, [[1, 1]] * 200, {"x": range(9)}, privacy=privacy)
    assert 0 < np.abs(found - [0, 400, 0, 0, 0, 0, 0, 0]).max() < 20
    assert found.dtype == np.int64
    with pytest.raises(UsageError, match="only histogram"):
        ask(fed.describe, [[1]] * 3, ["x"], privacy=privacy)


def test_nothing_comes_back_from_too_few_clients():
    with pytest.raises(UsageError, match="min_clients=3 can never be met by a cohort of 2"):
        ask(fed.describe, [[1], [2]], ["x"], min_clients=None)
    with pytest.raises(
        RoundFailed, match=r"succeeded on 2 of 3 clients.*other than numbers in the column 'x'"
    ) as failed:
        ask(fed.describe, [[1], [2], ["secret"]], ["x"], secure=True)
    assert "secret" not in str(failed.value)
    assert ask(fed.describe, [[1], [2]], ["x"], min_clients=2)["mean"] == 1.5


@pytest.mark.parametrize(
    ("query", "args", "options"),
    [
        (fed.describe, [["x"]], {}),
        (fed.quantiles, [["x"]], {"secure": True}),
        (fed.histogram, [{"x": [0, 9]}], {"clients": iter(range(5))}),
        (fed.histogram, [{"x": [0, 9]}], {"privacy": fed.CentralDP(clip=2, epsilon=2)}),
    ],
)
def test_a_query_needs_every_client(query, args, options):
    with pytest.raises(RoundFailed, match="succeeded on 4 of 5 clients, and the minimum is 5"):
        ask(query, [[1], [2], [3], [4], ["text"]], *args, **options)


def test_an_app_can_accept_the_totals_of_fewer_clients():
    assert ask(fed.describe, [[1], [2], [3], [4], ["text"]], ["x"], min_clients=4)["count"] == 4


@settings(max_examples=20)
@given(st.lists(st.integers(0, 1), min_size=1) | st.lists(st.integers(-999, 999).map(lambda n: n / 10), min_size=1))
def test_the_quantiles_of_round_numbers_are_among_them(values):
    found = ask(fed.quantiles, [values, [], []], ["x"])
    assert found == np.quantile(values, [0.25, 0.5, 0.75], method="inverted_cdf").tolist()


@pytest.mark.parametrize(
    ("query", "args", "words"),
    [
        (fed.describe, ["x"], "name the columns in a list"),
        (fed.histogram, [{"x": 10}], "two or more rising numbers"),
        (fed.histogram, [{"x": [2, 1]}], "two or more rising numbers"),
        (fed.quantiles, [["x"], [50]], "a quantile must be"),
    ],
)
def test_a_bad_query_is_refused(query, args, words):
    with pytest.raises(UsageError, match=words):
        ask(query, [[1]] * 3, *args)


@pytest.mark.services
def test_a_data_frame_with_nullable_columns():
    import pandas as pd

    found = ask(fed.describe, [[1, None], [3], []], ["x"], make=lambda table: pd.DataFrame(table).convert_dtypes())
    assert (found["count"], found["missing"], found["mean"]) == (2, 1, 2)


def test_quantiles_notice_a_table_that_changes():
    def sampled(client):
        return Result({"x": client.rng.normal(size=50)})

    with pytest.raises(CoveyError, match="for the same table"):
        run_server(lambda run, sampled: fed.quantiles(run, sampled.bind(), ["x"]), sampled)
