"""Scoring a classifier on the rows of all sites, from counts that can be added up."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from covey.core.values.arrays import Array
from covey.federated.client import Result
from covey.federated.studies.analytics.suppression import is_small
from covey.federated.transforms.validation import Refused

# In log odds. The bins are 0.05 wide at even odds, and wider far out.
_EDGES = 4 * np.sinh(np.linspace(-3.2, 3.2, 511))


def blank_counts(classes: int, is_alone: bool) -> dict[str, Array]:
    """Return zeroed counts: each class's rows, the right predictions, and for an AUC over several sites its bins."""
    counts = {"rows": np.zeros(classes, np.int64), "right": np.zeros((), np.int64)}
    return counts | ({"bins": np.zeros((2, len(_EDGES) + 1), np.int64)} if classes == 2 and not is_alone else {})


def count(y: ArrayLike, probabilities: ArrayLike, classes: int, is_alone: bool) -> Result:
    """Count one site's predictions. A site that is alone has no others to hide its bins among, so it sends its AUC."""
    truths, chances = np.asarray(y, np.int64), np.asarray(probabilities, np.float64)
    counts = blank_counts(classes, is_alone)
    if not len(truths):
        return Result(counts, weight=0)
    if chances.shape != (len(truths), classes) or not ((chances >= 0) & (chances <= 1)).all():
        raise Refused("has predictions that are not a probability for each row and class, as predict_proba gives")
    counts["rows"] += np.bincount(truths, minlength=classes)
    counts["right"] += np.count_nonzero(chances.argmax(axis=1) == truths)
    if classes != 2:
        return Result(counts)
    with np.errstate(divide="ignore", invalid="ignore"):
        places = np.searchsorted(_EDGES, np.log(chances[:, 1]) - np.log(chances[:, 0]))
    bins = np.array([np.bincount(places[truths == truth], minlength=len(_EDGES) + 1) for truth in (0, 1)])
    return Result(counts, metrics={"auc": _auc(bins)}) if is_alone else Result(counts | {"bins": bins})


def of_totals(totals: Mapping[str, Array], metrics: Mapping[str, float]) -> dict[str, float]:
    """The scores, from the sum of what `count` gave at each site. One that is undefined is NaN."""
    rows = int(totals["rows"].sum()) or math.nan
    scores = {"accuracy": int(totals["right"]) / rows, "majority_share": int(totals["rows"].max()) / rows}
    if len(totals["rows"]) == 2:
        scores["auc"] = _auc(totals["bins"]) if "bins" in totals else metrics.get("auc", math.nan)
    return scores


def withheld(totals: Mapping[str, Array], min_cell: int) -> set[str]:
    """The scores that rest on too few rows, or from which the rows of a small class could be counted."""
    rows, commonest = int(totals["rows"].sum()), int(totals["rows"].max())
    if is_small(rows, min_cell):
        return {"accuracy", "majority_share", "auc"}
    if not (is_small(commonest, min_cell) or is_small(rows - commonest, min_cell)):
        return set()
    # A model that always guesses the commonest class has the majority's share as its accuracy.
    return {"majority_share", "auc", *(["accuracy"] if totals["right"] == commonest else [])}


def _auc(bins: Array) -> float:
    """The share of pairs in which the row of the second class is in a higher bin. A tie counts half."""
    first, second = bins.astype(np.float64)
    pairs = first.sum() * second.sum()
    return float(second @ (first.cumsum() - first / 2) / pairs) if pairs else math.nan
