"""Nothing that the small-cell rule withholds can be worked out from what it lets through."""

import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey import federated as fed
from covey.federated.studies.analytics import repeats, suppression
from covey.federated.studies.tables import scores
from tests.federated.apps import run_server


def solvable(equations):
    """The unknowns that these linear equations fix, by their index."""
    equations = np.array(equations, float)
    rank = np.linalg.matrix_rank(equations)
    units = np.eye(equations.shape[1])
    return {at for at, unit in enumerate(units) if np.linalg.matrix_rank(np.vstack([equations, unit])) == rank}


@pytest.mark.parametrize(("cells", "min_cell"), [(2, 5), (3, 5), (4, 3)])
def test_one_who_knows_the_rule_and_the_total_cannot_tell_a_withheld_cell(cells, min_cell):
    """Over all tables of a size: those that are published alike differ in each withheld cell."""
    most, alike = 3 * min_cell + 1, defaultdict(list)
    for table in itertools.product(range(most + 1), repeat=cells):
        if sum(table) <= most:
            shown = np.where(suppression.withheld_cells(table, min_cell), -1, table)
            assert not any(0 < count < min_cell for count in shown)
            assert (shown < 0).any() == any(0 < count < min_cell for count in table)
            alike[sum(table), *shown].append(table)
    for (total, *shown), tables in alike.items():
        for cell in np.flatnonzero(np.less(shown, 0)):
            assert len({table[cell] for table in tables}) > 1
        hidden = total - sum(count for count in shown if count > 0)
        assert not 0 < hidden < min(min_cell, total)


def random_counts(most_cells):
    """Tables of counts, many of them small."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, most_cells, 150, endpoint=True)
    return [np.where(rng.random(size) < 0.5, rng.integers(0, 7, size), rng.integers(5, 40, size)) for size in sizes]


def publish(columns, edges):
    """What `describe` and `histogram` give together."""

    def rows(client):
        return fed.Result({name: column[client.index :: 3] for name, column in columns.items()})

    def server(run, rows):
        found.extend([fed.describe(run, rows.bind(), columns), fed.histogram(run, rows.bind(), edges)])

    found = []
    run_server(server, rows, clients=3)
    return found


def test_no_small_cell_follows_from_the_other_cells_the_counts_the_mean_and_the_variance():
    """Each column has the values 0, 1, 2 and so on. Its last cell is that of its missing values."""
    tables = {f"x{at}": cells for at, cells in enumerate(random_counts(8))}
    columns = {name: np.repeat([*range(len(cells) - 1), math.nan], cells) for name, cells in tables.items()}
    summaries, bins = publish(columns, {name: range(len(cells)) for name, cells in tables.items()})
    for name, cells in tables.items():
        summary, values, units = summaries[name], np.arange(len(cells) - 1), np.eye(len(cells))
        shown = np.array([*bins[name], summary["missing"]])
        is_shown = ~np.isnan(shown)
        assert (shown == cells)[is_shown].all()
        assert is_shown.all() == all(count == 0 or count >= 5 for count in cells)
        equations = [np.ones(len(cells)), *units[is_shown]]  # the first is the table's number of rows
        if not math.isnan(summary["count"]):
            equations.append(units[:-1].sum(axis=0))
        if not math.isnan(summary["mean"]):
            equations.append([*(values - summary["mean"]), 0])
        if not math.isnan(summary["variance"]):
            equations.append([*((values - summary["mean"]) ** 2 - summary["variance"]), 0])
        if cells[:-1].any():  # or else the missing values are all of the table
            assert not [cells[at] for at in solvable(equations) if 0 < cells[at] < 5], cells


def test_no_small_level_follows_from_the_other_levels_of_its_category():
    """A category's last level has no column, as when it is too rare to be named."""
    tables = {f"x{at}": counts for at, counts in enumerate(random_counts(5))}
    columns = {
        f"{name}={level}": np.repeat(range(len(counts)), counts) == level
        for name, counts in tables.items()
        for level in range(len(counts) - 1)
    }
    summaries, bins = publish(columns, dict.fromkeys(columns, range(3)))
    for name, counts in tables.items():
        levels = [f"{name}={level}" for level in range(len(counts) - 1)]
        known = [at for at, one in enumerate(levels) if not np.isnan([summaries[one]["mean"], *bins[one]]).all()]
        found = solvable([np.ones(len(counts)), *np.eye(len(counts))[known]])
        assert not [counts[at] for at in found if 0 < counts[at] < 5], counts
        assert len(known) == len(levels) or counts.min() < 5


@pytest.mark.parametrize(
    ("sizes", "order", "withheld"),
    [
        ([40, 3], "*ab", "ab"),
        ([40, 3], "ab*", "b*"),
        ([40, 20, 2], "*cab", "cb"),
        ([40, 20, 2], "abc*", "c*"),
        ([40, 42, 10], "*abc*", ""),
    ],
)
def test_a_small_groups_mean_does_not_follow_from_the_overall_mean(sizes, order, withheld):
    """The groups are a, b and c, and * is all of them."""
    groups, rng = np.repeat(list("abc")[: len(sizes)], sizes), np.random.default_rng(0)
    table = {"age": rng.integers(20, 90, len(groups)), "ill": np.arange(len(groups)) % 2}

    def rows(client, group):
        is_mine = (np.arange(len(groups)) % 3 == client.index) & ((groups == group) | (group == "*"))
        return fed.Result({name: column[is_mine] for name, column in table.items()})

    def server(run, rows):
        found.extend(fed.describe(run, rows.bind(group), table) for group in order)

    found = []
    run_server(server, rows, clients=3)
    for name in table:
        means = zip(order, (summary[name]["mean"] for summary in found), strict=True)
        assert "".join(group for group, mean in means if math.isnan(mean)) == withheld


@given(st.dictionaries(st.floats(-1e6, 1e6) | st.integers(0, 9).map(float), st.integers(1, 50), max_size=3))
def test_the_sketch_tells_a_few_values_apart(rows):
    column = np.repeat([*rows, math.nan], [*rows.values(), 2])
    summed = repeats.sketch(column[::2]) + repeats.sketch(column[1::2])
    assert sorted(repeats.value_counts(summed)) == sorted(rows.values())


@pytest.mark.parametrize(
    ("rows", "right", "withheld"),
    [
        ([20, 5], 24, set()),
        ([20, 0], 20, set()),
        ([20, 4], 22, {"majority_share", "auc"}),
        ([20, 4], 20, {"majority_share", "auc", "accuracy"}),
        ([2, 2], 3, {"majority_share", "auc", "accuracy"}),
    ],
)
def test_scores_do_not_count_a_small_class(rows, right, withheld):
    assert scores.withheld({"rows": np.array(rows), "right": np.array(right)}, 5) == withheld


@pytest.mark.parametrize("spacing", [1, 0.1, 0.25, 5])
def test_the_digits_of_a_mean_and_a_variance_do_not_show_how_many_values_are_missing(spacing):
    """Each count that it may be has a sum, and a sum of squares, that would have been published alike."""
    rng, columns = np.random.default_rng(0), {}
    for points, missing in itertools.product([2, 4, 70, 5000], range(1, 5)):
        columns[f"{points}-{missing}"] = np.append(rng.integers(0, points, 200 - missing), [math.nan] * missing)
    summaries, _ = publish({name: own * spacing for name, own in columns.items()}, {"2-1": [0, 9]})
    for name, own in columns.items():
        mean, variance = summaries[name]["mean"], summaries[name]["variance"]
        repeated = repeats.value_counts(repeats.sketch(own * spacing))
        assert mean == pytest.approx(np.nanmean(own) * spacing, abs=np.nanstd(own) * spacing / 25)
        assert math.isnan(variance) or variance == pytest.approx(np.nanvar(own, ddof=1) * spacing**2, rel=0.02)
        exact = np.nanvar(own * spacing, ddof=1)
        for count in range(196, 200):
            nearest = round(mean / spacing * count) * spacing / count
            assert suppression.rounded_moments(nearest, exact, repeated, 5)[0] == pytest.approx(mean)
        assert variance != pytest.approx(exact, rel=1e-9)


def histograms_of(values, *all_edges):
    def rows(client):
        return fed.Result({"x": values[client.index :: 3]})

    def server(run, rows):
        found.extend(fed.histogram(run, rows.bind(), {"x": edges}, secure=False)["x"] for edges in all_edges)

    found = []
    run_server(server, rows, clients=3)
    return found


def test_a_second_histogram_keeps_the_bins_that_give_nothing_away():
    first, shifted, again = histograms_of(np.arange(200.0), *([0, 20, edge, 150, 200] for edge in (50, 51, 50)))
    np.testing.assert_array_equal(shifted, [20, math.nan, math.nan, 50])
    assert first.tolist() == again.tolist() == [20, 30, 100, 50]


@pytest.mark.parametrize("seed", range(20))
def test_no_small_range_follows_from_several_histograms_of_a_column(seed):
    rng = np.random.default_rng(seed)
    cells = np.where(rng.random(12) < 0.25, rng.integers(0, 5, 12), rng.integers(5, 20, 12))
    values = np.repeat(range(12), cells) + rng.random(cells.sum())
    all_edges = [np.sort(rng.choice(13, rng.integers(2, 9), replace=False)) for _ in range(4)]
    ranges = {pair: np.isin(range(12), range(*pair)) for pair in itertools.combinations(range(13), 2)}
    equations = [np.ones(12)]
    for edges, counts in zip(all_edges, histograms_of(values, *all_edges), strict=True):
        equations += [ranges[pair] for pair, count in zip(itertools.pairwise(edges), counts, strict=True) if count >= 0]
    small = [inside for inside in ranges.values() if 0 < cells[inside].sum() < 5]
    assert all(np.linalg.matrix_rank([*equations, inside]) > np.linalg.matrix_rank(equations) for inside in small)
