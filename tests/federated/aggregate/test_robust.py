import resource
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import threadpoolctl
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from covey.core.errors import CoveyError, UsageError
from covey.federated import Result
from covey.federated.aggregate.collect import Results
from covey.federated.aggregate.reply import Reply
from covey.federated.aggregate.robust import columns
from covey.federated.aggregate.robust.distances import squared_distances
from covey.federated.aggregate.robust.rules import (
    BulyanRule,
    KrumRule,
    Median,
    MultiKrumRule,
    TooFewUpdates,
    TrimmedMean,
)
from covey.federated.aggregate.spool import Spool, put
from tests.federated.apps import gather_once

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
every_aggregate = pytest.mark.parametrize(
    "aggregate", [Median(), TrimmedMean(), KrumRule(1), MultiKrumRule(1), BulyanRule(1)], ids=repr
)


def in_memory(values):
    return {index: Result(value) for index, value in enumerate(values)}


def on_disk(folder, values):
    spool = Spool(folder)
    replies = {at: Reply(at, weight=1, update=put(spool.path, str(at), value)) for at, value in enumerate(values)}
    return Results(replies, spool)


def gathered(aggregate, values):
    return gather_once(lambda client: Result(values[client.index]), count=len(values), aggregate=aggregate).value


def distances_of(rows):
    with columns.UpdateTable(in_memory(rows), range(len(rows))) as table:
        return squared_distances(table)


def scores(rows, faulty):
    nearest = max(len(rows) - faulty - 2, 1)
    return [sum(sorted(((rows - row) ** 2).sum(axis=1))[1 : nearest + 1]) for row in rows]


def reference(aggregate, stack):
    """What each paper describes, one step at a time in float64. Python's sort and min keep the first of equals."""
    rows, n = stack.astype(np.float64).reshape(len(stack), stack[0].size), len(stack)
    match aggregate:
        case Median():
            flat = np.median(rows, axis=0)
        case TrimmedMean(trim):
            flat = np.sort(rows, axis=0)[int(trim * n) : n - int(trim * n)].mean(axis=0)
        case KrumRule(faulty):
            flat = rows[np.argmin(scores(rows, faulty))]
        case MultiKrumRule(faulty, keep):
            flat = rows[sorted(range(n), key=scores(rows, faulty).__getitem__)[: keep or n - faulty]].mean(axis=0)
        case BulyanRule(faulty):
            left = list(range(n))
            while len(left) > 2 * faulty:
                del left[np.argmin(scores(rows[left], faulty))]
            flat = [
                np.mean(sorted(column, key=lambda x: abs(x - np.median(column)))[: n - 4 * faulty])
                for column in np.delete(rows, left, axis=0).T
            ]
    return np.reshape(flat, stack.shape[1:])


def aggregates(n):
    by_distance = [
        st.builds(KrumRule, st.integers(0, max(n - 3, 0) // 2)),
        st.builds(MultiKrumRule, st.integers(0, max(n - 3, 0) // 2), st.none() | st.integers(1, n)),
        st.builds(BulyanRule, st.integers(0, max(n - 3, 0) // 4)),
    ]
    return st.one_of(st.just(Median()), st.builds(TrimmedMean, st.floats(0, 0.499)), *by_distance * (n >= 3))


SHAPES = hnp.array_shapes(min_dims=0, min_side=0, max_side=3, max_dims=2)


@settings(max_examples=200)
@given(st.data(), st.integers(1, 16), SHAPES, st.sampled_from([*"?bBhilLefd", ml_dtypes.bfloat16]))
def test_small_whole_numbers_match_the_reference_with_all_their_ties(data, n, shape, dtype):
    lowest = 0 if np.dtype(dtype).kind in "bu" else -4
    stack = data.draw(hnp.arrays(int, (n, *shape), elements=st.integers(lowest, 4), fill=st.nothing())).astype(dtype)
    aggregate = data.draw(aggregates(n))
    value, expected = aggregate(in_memory(map(np.asarray, stack))), reference(aggregate, stack)
    assert (value.dtype, value.shape) == (stack.dtype, shape)
    assert np.array_equal(value, (np.rint(expected) if stack.dtype.kind in "biu" else expected).astype(dtype))


@settings(max_examples=60)
@given(st.data(), st.integers(1, 20), st.sampled_from([1, 7, 300]), st.sampled_from("fd"), st.integers(0, 99))
def test_floats_match_the_reference(data, n, size, dtype, seed):
    stack = np.random.default_rng(seed).normal(3, 1, (n, size)).astype(dtype)
    aggregate = data.draw(aggregates(n))
    np.testing.assert_allclose(aggregate(in_memory(stack)), reference(aggregate, stack), rtol=np.finfo(dtype).eps * 8)


@settings(max_examples=80)
@given(st.data(), st.sampled_from([np.float16, np.float32, np.float64, np.int64, np.uint64]))
def test_any_finite_values_give_a_value_between_them(data, dtype):
    finite = hnp.from_dtype(np.dtype(dtype), allow_nan=False, allow_infinity=False)
    stack = data.draw(hnp.arrays(dtype, (data.draw(st.integers(1, 9)), 3), elements=finite))
    aggregate = data.draw(aggregates(len(stack)))
    with np.errstate(all="raise"):
        value = aggregate(in_memory(stack))
    assert np.all((stack.min(axis=0) <= value) & (value <= stack.max(axis=0)))


@settings(max_examples=60)
@given(hnp.arrays(np.float64, (5, 2), elements=st.floats(allow_nan=False, allow_infinity=False)))
def test_distances_are_accurate_over_the_whole_range_of_float64(rows):
    for (one, other), found in np.ndenumerate(distances_of(rows)):
        exact = sum((Fraction(a) - Fraction(b)) ** 2 for a, b in zip(rows[one], rows[other], strict=True))
        assert abs(Fraction(*found.as_integer_ratio()) - exact) <= exact / 10**9


@pytest.mark.parametrize("count", [9, 70])
@pytest.mark.parametrize("scale", [1e-28, 1, 1e28])
@pytest.mark.parametrize("stray", [0, 3, 1e6])
def test_distances_between_large_and_nearly_equal_models_are_accurate(count, scale, stray):
    rng = np.random.default_rng(0)
    rows = rng.normal(0, 100, 3200) + rng.normal(0, 1e-3, (count, 3200))
    # Two collude, and pass for central in every hundredth column, where the origin is chosen.
    rows[:2] += stray
    rows[:2, ::100] = np.median(rows[2:, ::100], axis=0)
    rows = (rows * scale).astype(np.float32)
    exact = [((rows.astype(np.float64) - row) ** 2).sum(axis=1) for row in rows]
    np.testing.assert_allclose(distances_of(rows), exact, rtol=1e-5)


@every_aggregate
@pytest.mark.parametrize("attacker", [0, 6])
@pytest.mark.parametrize(("dtype", "scale"), [("e", 1), ("f", 1), ("f", 1e30), ("d", 1), ("d", 1e200), ("d", 1e-200)])
def test_the_largest_finite_values_steer_nothing(aggregate, attacker, dtype, scale):
    stack = (np.random.default_rng(1).uniform(1, 2, (7, 1500)) * scale).astype(dtype)
    stack[attacker] = np.finfo(dtype).max
    stack[attacker, ::2] *= -1
    tame = np.clip(stack.astype(np.float64), -1e6 * scale, 1e6 * scale) / scale
    value = aggregate(in_memory(stack)).astype(np.float64)
    np.testing.assert_allclose(value / scale, reference(aggregate, tame), rtol=8 * np.finfo(dtype).eps)


@every_aggregate
def test_integers_beyond_float64_stay_exact(aggregate):
    small = np.random.default_rng(2).integers(0, 50, (8, 5))
    for base in (2**62, -(2**63), 2**63 - 50):
        assert np.array_equal(aggregate(in_memory(small + base)) - base, np.rint(reference(aggregate, small)))


@every_aggregate
def test_nested_values_keep_their_form_whatever_the_order_of_dicts_and_arrays(aggregate, monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_VALUES", 1)
    stack = np.random.default_rng(3).integers(0, 100, (7, 2506)).astype(np.float64)

    def value(row, order="C"):
        return {
            "w": row[:2500].reshape(50, 50).astype(np.float32, order=order),
            "more": [row[2500:2502].astype(ml_dtypes.bfloat16), (np.float32(row[2502]), np.array(row[2503]))],
            "none": None,
            "empty": np.zeros((0, 3), np.int8),
            "loss": float(row[2504]),
            "steps": round(row[2505]),
        }

    values = [value(row, "FC"[at % 2]) for at, row in enumerate(stack)]
    values[0] = dict(reversed(values[0].items()))
    found, expected = gathered(aggregate, values), value(reference(aggregate, stack))
    assert isinstance(aggregate, KrumRule) or list(found) == list(expected)
    assert (found["w"].dtype, found["more"][0].dtype) == (np.float32, ml_dtypes.bfloat16)
    assert (found["empty"].shape, type(found["loss"]), type(found["steps"])) == ((0, 3), float, int)
    np.testing.assert_equal(found, expected)


@every_aggregate
def test_no_value_gives_no_value(aggregate):
    assert gathered(aggregate, [None] * 7) is None


@every_aggregate
def test_a_python_integer_may_be_of_any_size(aggregate):
    assert gathered(aggregate, [10**400, *[5] * 6]) == 5


@every_aggregate
def test_weights_count_for_nothing_unless_they_are_zero(aggregate):
    stack = np.random.default_rng(4).normal(size=(10, 4))
    weights = [0, 1e15, 1, 0, 1e-9, 2, 3, 4, 5, 0]
    outcome = gather_once(
        lambda client: Result(stack[client.index], weights[client.index]), count=10, aggregate=aggregate
    )
    np.testing.assert_allclose(outcome.value, reference(aggregate, stack[np.nonzero(weights)]))
    with pytest.raises(TooFewUpdates, match="got 0, not counting 9 of weight 0"):
        aggregate({index: Result(1.0, weight=0) for index in range(9)})


@pytest.mark.parametrize(
    ("aggregate", "fewest"),
    [
        (Median(), 1),
        (TrimmedMean(0.49), 1),
        (KrumRule(2), 7),
        (MultiKrumRule(2), 7),
        (MultiKrumRule(2, 9), 9),
        (BulyanRule(2), 11),
    ],
)
def test_each_works_on_its_fewest_and_refuses_fewer(aggregate, fewest):
    assert aggregate.fewest == fewest
    assert aggregate(in_memory([0.1] * fewest)) == 0.1
    with pytest.raises(TooFewUpdates, match=f"needs at least {fewest} results? and got {fewest - 1}"):
        aggregate(in_memory([0.1] * (fewest - 1)))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        *((TrimmedMean, [trim]) for trim in (-0.1, 0.5, float("nan"), "0.2", False)),
        *((kind, [faulty]) for kind in (KrumRule, MultiKrumRule, BulyanRule) for faulty in (-1, 1.0, True, None)),
        *((MultiKrumRule, [1, keep]) for keep in (0, 2.5)),
    ],
)
def test_bad_arguments_are_refused(kind, arguments):
    with pytest.raises(UsageError, match=f"not {arguments[-1]!r}"):
        kind(*arguments)


@pytest.mark.parametrize("aggregate", [Median(), KrumRule(1)], ids=repr)
@pytest.mark.parametrize(("leaf", "name"), [("a", "str"), (b"a", "bytes"), (np.ones(2, np.complex64), "complex64")])
def test_what_has_no_order_is_refused(aggregate, leaf, name):
    with pytest.raises(UsageError, match=f"hold {name} in 'odd'"):
        gathered(aggregate, [{"w": np.ones(2), "odd": leaf}] * 7)


def test_layouts_that_differ_are_refused():
    with pytest.raises(CoveyError, match=r"client 1 sent the value with shape \(3,\), expected \(2,\)"):
        Median()(in_memory([np.ones(2), np.ones(3)]))


@pytest.mark.parametrize(("count", "size"), [(50, 40_000), (150, 12_000)])
def test_the_bytes_are_the_same_at_any_thread_count(tmp_path, monkeypatch, count, size):
    results = on_disk(tmp_path, np.random.default_rng(5).random((count, size), np.float32))
    seen = set()
    for threads in (1, 2, 3):
        monkeypatch.setattr(columns.os, "sched_getaffinity", lambda _, threads=threads: range(threads))
        with threadpoolctl.threadpool_limits(threads), columns.UpdateTable(results, range(count)) as table:
            arrays = [squared_distances(table), TrimmedMean()(results), MultiKrumRule(5)(results)]
        seen.add(b"".join(array.tobytes() for array in arrays))
    assert len(seen) == 1


def test_a_cohort_may_outnumber_the_open_files(tmp_path):
    stack = np.random.default_rng(6).random((1100, 3), np.float32)
    results = on_disk(tmp_path, stack)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        for aggregate in (Median(), MultiKrumRule(100)):
            np.testing.assert_allclose(aggregate(results), reference(aggregate, stack), rtol=1e-6)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("aggregate", [Median(), MultiKrumRule(5)], ids=repr)
def test_the_updates_are_never_all_in_memory(tmp_path, aggregate):
    results = on_disk(tmp_path, (np.full(500_000, index % 2, np.float32) for index in range(40)))
    tracemalloc.start()
    try:
        aggregate(results)
        assert tracemalloc.get_traced_memory()[1] < 60e6  # of 80 MB
    finally:
        tracemalloc.stop()
