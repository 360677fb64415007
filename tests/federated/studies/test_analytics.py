import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import federated as fed
from covey.core.errors import CoveyError, UsageError
from covey.federated import Result, RoundFailed
from covey.federated.secure.server import SecureExchange
from tests.federated.apps import run_server

numbers = st.floats(-1e12, 1e12).filter(lambda x: x == 0 or abs(x) > 1e-12) | st.just(math.nan)
tables = st.lists(st.lists(numbers, min_size=1, max_size=20), min_size=3, max_size=5)


def ask(query, columns, *args, make=dict, min_cell=1, **options):
    """By default nothing is withheld, so that a few rows do for a test of the sums."""
    answers, options = [], options | ({"min_cell": min_cell} if min_cell else {})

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
@given(st.lists(st.lists(st.integers(-2, 12), min_size=1, max_size=20), min_size=3, max_size=4), st.booleans())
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
    found = ask(fed.histogram, [[1, 1]] * 20, {"x": range(9)}, privacy=privacy, min_cell=None)
    assert 0 < np.abs(found - [0, 40, 0, 0, 0, 0, 0, 0]).max() < 20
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
    with pytest.raises(RoundFailed, match=r"succeeded on (4 of 5|too few) clients, and the minimum is 5"):
        ask(query, [[1], [2], [3], [4], ["text"]], *args, **options)


def test_an_app_can_accept_the_totals_of_fewer_clients():
    assert ask(fed.describe, [[1], [2], [3], [4], ["text"]], ["x"], min_clients=4)["count"] == 4


@settings(max_examples=20)
@given(st.lists(st.integers(0, 1), min_size=1) | st.lists(st.integers(-999, 999).map(lambda n: n / 10), min_size=1))
def test_the_quantiles_of_round_numbers_are_among_them(values):
    found = ask(fed.quantiles, [values, [], []], ["x"], secure=False)
    assert found == np.quantile(values, [0.25, 0.5, 0.75], method="inverted_cdf").tolist()


@pytest.mark.parametrize(
    ("query", "args", "words"),
    [
        (fed.describe, ["x"], "name the columns in a list"),
        (fed.histogram, [{"x": 10}], "two or more rising numbers"),
        (fed.histogram, [{"x": [2, 1]}], "two or more rising numbers"),
        (fed.quantiles, [["x"], [50]], "a quantile must be"),
        (fed.histogram, [{"x": [math.nan, 1]}], "as a mean that was withheld"),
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


QUERIES = [(fed.describe, ["x"]), (fed.quantiles, ["x"]), (fed.histogram, {"x": [0, 9]})]


@pytest.mark.parametrize(("query", "columns"), QUERIES)
def test_a_query_is_secure_unless_one_client_is_asked_and_never_opens_one_table(monkeypatch, query, columns):
    secure, gather = [], SecureExchange.gather
    monkeypatch.setattr(SecureExchange, "gather", lambda self: secure.append(self) or gather(self))
    ask(query, [[1], [2], []], columns, clients=1, min_clients=1)
    assert not secure
    ask(query, [[1], [2], []], columns)
    assert len(secure) == (3 if query is fed.quantiles else 1)
    with pytest.raises(RoundFailed, match="sum stays closed, since only 1 of"):
        ask(query, [[1], [], []], columns)
    with pytest.raises(RoundFailed, match=r"only 2 of .* the minimum is 3"):
        ask(query, [[1], [2], []], columns, min_clients=3)
    with pytest.raises(RoundFailed, match="the minimum is 2"):
        ask(query, [[1], ["text"], ["text"]], columns, min_clients=1)


def dealt(values):
    return [list(values)[start::3] for start in range(3)]


SPREAD = {"variance", "std"}


@pytest.mark.parametrize(
    ("values", "withheld"),
    [
        ([3, 1, 4, 15, 9], set()),
        ([7] * 20, set()),
        ([0] * 20 + [1] * 5, set()),
        ([3, 1, 4, 15] + [math.nan] * 20, {"count", "missing", "mean", *SPREAD}),
        ([*range(20), math.nan], {"count", "missing"}),
        ([0, 1] * 10 + [math.nan], {"count", "missing", *SPREAD}),
        ([0] * 20 + [1] * 4, {"mean", *SPREAD}),
        ([1, 1, 1, 2, 2, 2], {"mean", *SPREAD}),
        ([0.0, -0.0] * 10 + [37.25, 12, -3], {"mean", *SPREAD}),
        ([0, 1] * 10 + [2], SPREAD),
        ([*range(100), 987_654], {"mean", *SPREAD}),
        ([1e15 + n for n in (*range(8), -500)], {"mean", *SPREAD}),
        ([*range(100), 300], set()),
        ([1e29 * n for n in range(8)], set()),
    ],
)
def test_describe_withholds_what_tells_of_a_few_rows_and_says_so(caplog, values, withheld):
    found = ask(fed.describe, dealt(values), ["x"], min_cell=None)
    assert {name for name, number in found.items() if math.isnan(number)} == withheld
    assert (f"fewer than 5 rows: x ({', '.join(sorted(withheld))})" in caplog.text) == bool(withheld)


@pytest.mark.parametrize(
    ("counts", "others", "published"),
    [
        ([20, 0, 5, 9], [], [20, 0, 5, 9]),
        ([20, 1, 7, 9], [], [20, None, None, 9]),
        ([20, 2, 3, 9], [], [20, None, None, 9]),
        ([20, 6, 7, 9], [math.nan], [20, None, 7, 9]),
        ([20, 6, 7, 9], [-1], [20, None, 7, 9]),
        ([20, 1, 7, 9], [math.nan] * 6, [20, None, None, 9]),
    ],
)
def test_a_histogram_withholds_small_cells_and_those_that_give_them_away(caplog, counts, others, published):
    values = [*(at + row / 100 for at, count in enumerate(counts) for row in range(count)), *others]
    found = ask(fed.histogram, dealt(values), {"x": range(5)}, min_cell=None)
    assert [None if math.isnan(count) else count for count in found] == published
    assert (f"x ({published.count(None)} of its bins)" in caplog.text) == (None in published)


def test_quantiles_keep_five_rows_from_either_end_and_from_each_other():
    found = ask(fed.quantiles, dealt(range(1, 101)), ["x"], [0.04, 0.05, 0.5, 0.52, 0.96, 0.97], min_cell=None)
    np.testing.assert_array_equal(found, [math.nan, 5, 50, math.nan, 96, math.nan])
    with pytest.raises(UsageError, match="min_cell"):
        ask(fed.quantiles, dealt(range(9)), ["x"], min_cell=-1)


@pytest.mark.parametrize(("query", "columns"), QUERIES)
def test_a_secure_query_withholds_a_column_that_one_client_fills(query, columns):
    def is_withheld(second, **options):
        found = ask(query, [[1, 2, 3, 4, 5] * 10, [second] * 5, [math.nan] * 5], columns, min_cell=None, **options)
        return np.isnan(list(found.values()) if isinstance(found, dict) else found).all()

    assert is_withheld(math.nan)
    assert not is_withheld(math.nan, secure=False)
    assert not is_withheld(3)
