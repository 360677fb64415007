"""An app's tables, one at each client: the server agrees on a schema, and tasks get their rows by it."""

import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
from numpy.typing import ArrayLike

from covey.core.errors import UsageError, sample
from covey.core.values.arrays import Array
from covey.federated.aggregate.collect import Collect
from covey.federated.aggregate.gathered import RoundFailed
from covey.federated.aggregate.sums import Sum
from covey.federated.app import App
from covey.federated.client import Client, Result
from covey.federated.exchange.privacy_options import CentralDP
from covey.federated.exchange.secure_options import FEWEST
from covey.federated.run import Run
from covey.federated.strategies.round import cohort_size
from covey.federated.studies.analytics.queries import checked_min_cell, column_totals, secure_sum, warn_of_withheld
from covey.federated.studies.analytics.suppression import MIN_CELL
from covey.federated.studies.analytics.totals import ColumnTotals, of_one_client, with_an_outlier, withheld_statistics
from covey.federated.studies.tables import fingerprints, rare_classes, scores, units
from covey.federated.studies.tables.agreement import Surveys, raise_problems, settle, survey
from covey.federated.studies.tables.files.cells import tidy
from covey.federated.studies.tables.files.errors import TableError
from covey.federated.studies.tables.files.reading import indicator, names_in, with_indicators
from covey.federated.studies.tables.kinds import ColumnKind
from covey.federated.studies.tables.shares import OWN, SAMPLE, SITE, Sample, share_of, source_of
from covey.federated.studies.tables.survey import TableRequest
from covey.federated.task import Call
from covey.federated.transforms.validation import Refused, StopRun

if TYPE_CHECKING:
    from pandas import DataFrame

_SAVED = ("columns", "categories", "missing", "target", "classes", "mean", "scale")
_FIRST = "First of "  # before a column's name. No column is called so, as names are in lower case
_UNUSED_SCALE = 1e300  # of a column whose mean is withheld: it scales all values to 0, and JSON has no infinity
_told_of_scores: WeakSet[Run] = WeakSet()  # the runs that have been warned of withheld scores


class Tables:
    """Gives an app's tasks their clients' tables, with columns that all sites have agreed on.

    Make it beside the app, to which it adds its tasks. `sample` gives a DataFrame for a run without data.
    """

    def __init__(self, app: App, *, sample: Sample | None = None) -> None:
        self._sample = sample
        app.task(self._survey_table)
        app.task(self._training_rows)
        app.task(self._table_centres)
        app.task(self._table_magnitudes)
        for task in rare_classes.RareClassTasks(partial(share_of, sample=sample)).all():
            app.task(task)

    def agree(
        self,
        run: Run,
        data: str | os.PathLike[str] | None = None,
        *,
        target: str | None = None,
        columns: Iterable[str] | None = None,
        site: str | None = SITE,
        decimal: str | None = None,
        sheet: str | None = None,
        exclude: Iterable[str] | None = None,
        categories: Iterable[str] | None = None,
        missing: Iterable[str | float] | None = None,
        unchecked: Iterable[str] | None = None,
        min_clients: int | None = None,
        deadline: float | None = None,
        min_cell: int = MIN_CELL,
    ) -> dict[str, Any]:
        """Ask the clients what they hold, and return the schema that tasks need. It is saved as `schema.json`.

        Args:
            run: The server function's run.
            data: One file to split, for clients that have no `data` in their config.
            target: The column of classes. With it, the schema also has each column's `mean` and `scale`.
            columns: Those to use. By default, all numbers and categories that every site has, but no ids or codes.
            site: The column by which `data` is split. With None, or if there is no column "site", it is at random.
            decimal: As for `read_table`. A client's config overrides it for its own file.
            sheet: The same.
            exclude: Columns to leave out.
            categories: Columns that are categories, though they look like numbers, codes or ids.
            missing: Codes that stand for a missing value: -999 for every column, or "age:99" for one.
            unchecked: Columns in which a number like -999 is real, or whose scale or levels differ between sites.
            min_clients: Go on without the other sites if so many answer. By default, all must.
            deadline: Seconds that a site has for each of its answers.
            min_cell: The fewest rows that a class, a level, a mean or a score may rest on.
        """
        order = TableRequest(
            data=os.fspath(data) if data else None,
            target=tidy(target or "") or None,
            columns=_tidy_names(columns),
            site=tidy(site or "") or None,
            decimal=decimal,
            sheet=sheet,
            exclude=_tidy_names(exclude),
            categories=_tidy_names(categories),
            missing=tuple(names_in(() if missing is None else missing)),
            unchecked=_tidy_names(unchecked),
            min_cell=checked_min_cell(min_cell),
        )
        asked = cohort_size(run, {})
        ask = partial(_survey, run, order, asked if min_clients is None else min_clients, deadline)
        surveys = ask()
        schema = settle(rare_classes.with_common_classes(run, surveys, order, deadline), order)
        schema["order"] = asdict(order)
        schema["secure"] = asked >= FEWEST
        if schema["secure"] and len(surveys) < FEWEST:
            raise RoundFailed(f"only {next(iter(surveys))} has answered, and its sums are never sent unmasked")
        if schema["secure"] and len(schema["rows"]) < FEWEST:
            raise RoundFailed(
                f"only {next(iter(schema['rows']))} has rows, so a sum over the sites would be its own; "
                "give the others their rows, or start a run for that site alone"
            )
        schema["is_open"] = run._fleet.may_grow
        schema["fingerprints"] = fingerprints.in_force(
            run, schema["order"], _fingerprints(surveys), lambda: _fingerprints(surveys | ask())
        )
        if len(schema["rows"]) > 1 and not any(own.get("is_random", True) for own in surveys.values()):
            _check_units(run, schema, order.unchecked, deadline)
        if order.target:
            schema |= _scaling(run, schema, deadline)
        saved = {name: schema[name] for name in _SAVED if name in schema}
        (run.out / "schema.json").write_text(json.dumps(saved, indent=2) + "\n")
        return schema

    def frame(self, client: Client, schema: Mapping[str, Any]) -> "DataFrame":
        """The client's rows: the agreed columns, and then the target if there is one, but no withheld class."""
        order = TableRequest.of(schema["order"])
        # A schema that an earlier release left in `run.state` lacks these.
        schema = {"sites": [client.name], "categories": {}, "fingerprints": {}, **schema}
        if client.name not in schema["sites"] and not schema["is_open"]:
            raise Refused("was not there when the sites agreed on their tables, so its own has not been checked")
        # It may have been restarted since.
        if source_of(client, order) != schema["source"]:
            raise StopRun("does not get its table as the others do; give --config data=FILE to every node or to none")
        try:
            share = share_of(client, order, self._sample)
        except TableError as error:
            raise StopRun(f"can no longer use its table: {error.reason}") from None
        fingerprints.check(client, share.digest, schema["fingerprints"].get(client.name))
        frame = share.frame.dropna(subset=order.target) if order.target else share.frame
        withheld = share.rare_classes(order.min_cell).keys() - schema["classes"]
        if withheld:
            frame = frame[~frame[order.target].isin(withheld)]
        if len(frame):
            lacking = [name for name in _measured(schema) if name not in frame or frame[name].dtype != float]
            lacking = lacking + [name for name in schema["categories"] if name not in frame]
            if lacking:
                raise StopRun(f"has no column {lacking[0]!r} of the kind that the sites have agreed on")
            frame = with_indicators(frame, schema["categories"])
            _check_grades(frame, schema["categories"], share.profile.kinds)
        return frame.reindex(columns=[*schema["columns"], *filter(None, [order.target])]).reset_index(drop=True)

    def examples(
        self, client: Client, schema: Mapping[str, Any], *, held_out: bool = False, scaled: bool = True
    ) -> tuple[Array, Array]:
        """The client's training rows, or the fifth that it holds out: features, and indices into the classes.

        Scaled, numbers have mean 0 and deviation 1 over all sites, and a missing cell is 0. Otherwise it is NaN.
        A category's columns are 0 and 1 either way. A column whose mean was withheld is missing throughout.
        """
        if not schema["target"]:
            raise Refused("has no examples without a target; name it with agree(run, target=...)")
        frame = _part(self.frame(client, schema), held_out)
        indices = frame[schema["target"]].map({name: index for index, name in enumerate(schema["classes"])})
        if indices.isna().any():
            raise StopRun(f"has a class in the column {schema['target']!r} that was not there when the run began")
        x = frame[schema["columns"]].to_numpy(np.float64, copy=True)
        x[:, np.equal(schema["scale"], _UNUSED_SCALE)] = np.nan
        return np.nan_to_num((x - schema["mean"]) / schema["scale"]) if scaled else x, indices.to_numpy(np.int64)

    def count_predictions(self, schema: Mapping[str, Any], y: ArrayLike, probabilities: ArrayLike) -> Result:
        """What a task returns for `score`: counts of its rows, given their classes and each class's probability."""
        return scores.count(y, probabilities, len(schema["classes"]), len(schema["sites"]) == 1)

    def score(self, run: Run, call: Call, schema: Mapping[str, Any], **options: Any) -> dict[str, float]:
        """The `accuracy` over all sites' rows, the `majority_share` that guessing gets, and for two classes the `auc`.

        `call` is of a task that returns `count_predictions(...)`. Sites add their counts under secure aggregation.
        `options` are those of `gather`. Every site must answer, unless `min_clients` is among them. A score that
        would tell of fewer rows than the schema's `min_cell` is NaN.
        """
        is_alone = len(schema["sites"]) == 1
        min_clients, min_cell = options.get("min_clients"), schema.get("min_cell", MIN_CELL)
        if isinstance(options.get("clients"), Iterator):  # it is read more than once
            options["clients"] = list(options["clients"])
        if min_clients is None:
            options |= _everyone(run, schema, options)
        if options.get("secure") is None:
            # The counts of one site's own table are refused rather than sent unmasked.
            options["secure"] = not is_alone and (schema["source"] == OWN or cohort_size(run, options) >= FEWEST)
        options["secure"] = secure_sum(options["secure"], min_clients)
        totals = run.gather(
            call, like=scores.blank_counts(len(schema["classes"]), is_alone), aggregate=Sum(), **options
        )
        found = scores.of_totals(totals.value, totals.metrics)
        withheld = set() if options.get("privacy") else scores.withheld(totals.value, min_cell) & found.keys()
        if withheld and run not in _told_of_scores:
            _told_of_scores.add(run)
            warn_of_withheld({"scores": sorted(withheld)}, min_cell)
        return found | dict.fromkeys(withheld, math.nan)

    def _survey_table(self, client: Client, sent: Mapping[str, Any]) -> Result:
        """Describe the client's table.

        A problem is an answer and not a failure, so that the run stops rather than go on without a site.
        """
        order = TableRequest.of(sent)
        source = source_of(client, order)
        try:
            share = share_of(client, order, self._sample)
            found = survey(share, order)
        except TableError as error:
            return Result({"source": source, "problem": error.reason})
        # A sample is part of the code.
        fingerprint = None if source == SAMPLE else fingerprints.fingerprint(client, share.digest)
        # Where one file is split, each client has counted the rows of all.
        if source == OWN and found["has_rare_classes"]:
            found["public_key"] = rare_classes.public_key(client)
        return Result({"source": source, "fingerprint": fingerprint, **found})

    def _table_magnitudes(self, client: Client, schema: Mapping[str, Any], columns: list[str]) -> Result:
        frame = self.frame(client, schema)
        found = {name: units.magnitude(frame[name].to_numpy(np.float64), schema["min_cell"]) for name in columns}
        return Result({name: list(magnitude) for name, magnitude in found.items() if magnitude})

    def _table_centres(self, client: Client, schema: Mapping[str, Any]) -> Result:
        """A table of one row, to be added up over the sites."""
        columns = _measured(schema)
        found = self._table_magnitudes(client, schema, columns).value
        frame = self.frame(client, schema)
        row = {name: found.get(name, [np.nan])[:1] for name in columns}
        for name in columns:
            row[_FIRST + name] = [units.first_of_two(frame[name].to_numpy(np.float64), schema["min_cell"])]
        return Result(row if len(frame) else {name: [] for name in row})

    def _training_rows(self, client: Client, schema: Mapping[str, Any]) -> Result:
        return Result(_part(self.frame(client, schema), held_out=False))


def _tidy_names(given: Iterable[str] | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(tidy, names_in(given or ()))))


def _survey(run: Run, order: TableRequest, min_clients: int, deadline: float | None) -> dict[str, Any]:
    """Each site's answer, by its name."""
    _ = run._sender.secret  # on disk before a simulation's workers key their fingerprints with it
    call = Call("_survey_table", (asdict(order),), {})
    answers = run.gather(call, aggregate=Collect(), min_clients=min_clients, deadline=deadline).value
    return {run.clients[index]: answer.value for index, answer in answers.items()}


def _fingerprints(surveys: Surveys) -> fingerprints.Fingerprints:
    raise_problems(surveys, OWN)
    return {name: own.get("fingerprint") for name, own in surveys.items()}


def _part(frame: "DataFrame", held_out: bool) -> "DataFrame":
    """The same rows in every round and at every seed, so that scores can be compared."""
    shuffled, held = np.random.default_rng(0).permutation(len(frame)), (len(frame) + 2) // 5
    return frame.iloc[np.sort(shuffled[:held] if held_out else shuffled[held:])]


def _everyone(run: Run, schema: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with which all who are asked must answer. By default those are the sites that have agreed."""
    if options.get("fraction") is not None and isinstance(options.get("privacy"), CentralDP):
        return {}  # the cohort's size is a secret
    clients = options.get("clients")
    if clients is None and options.get("fraction") is None and not schema.get("is_open"):
        clients = schema["sites"]
    return {"clients": clients, "min_clients": cohort_size(run, {**options, "clients": clients})}


def _totals(
    run: Run, schema: Mapping[str, Any], call: Call, columns: list[str], deadline: float | None
) -> dict[str, ColumnTotals]:
    """Over all sites that have agreed. One without rows takes part too, though it does not count."""
    options = {"clients": schema["sites"], "min_clients": len(schema["sites"]), "deadline": deadline}
    options["secure"] = secure_sum(schema["secure"], None)
    return column_totals(run, call, columns, options)[0] if columns else {}


def _measured(schema: Mapping[str, Any]) -> list[str]:
    """The columns that are not a category's."""
    indicators = {indicator(name, level) for name, levels in schema["categories"].items() for level in levels}
    return [name for name in schema["columns"] if name not in indicators]


def _check_grades(frame: "DataFrame", categories: Mapping[str, list[str]], kinds: Mapping[str, str]) -> None:
    """A site that has plain numbers where another has grades has named no levels, so its own may be lacking."""
    for name, levels in categories.items():
        if kinds.get(name) in (ColumnKind.NUMBERS, ColumnKind.MIXED):
            has_no_level = (frame[[indicator(name, level) for level in levels]] == 0).all(axis=1)
            if has_no_level.sum() >= MIN_CELL:
                raise StopRun(
                    f"has numbers in the column {name!r} that are none of the grades at other sites "
                    f"({sample(levels)}); write it alike at every site, or name it in categories= or exclude="
                )


def _check_units(run: Run, schema: Mapping[str, Any], unchecked: Collection[str], deadline: float | None) -> None:
    """Totals show which columns can be in different units at all. Only for those does each site give its magnitude."""
    columns = [name for name in _measured(schema) if name not in unchecked]
    call = Call("_table_centres", (dict(schema),), {})
    summed = _totals(run, schema, call, [*columns, *(_FIRST + name for name in columns)], deadline)
    totals = {name: own.statistics for name, own in summed.items()}
    _raise_any(units.objection_to_coding(name, totals[_FIRST + name], len(schema["rows"])) for name in columns)
    doubtful = [name for name in columns if units.may_differ(name, totals[name])]
    if not doubtful:
        return
    call = Call("_table_magnitudes", (dict(schema), doubtful), {})
    sites = schema["sites"]
    answers = run.gather(call, clients=sites, min_clients=len(sites), deadline=deadline, aggregate=Collect()).value
    by_site = {run.clients[index]: answer.value for index, answer in answers.items()}
    magnitudes = {
        name: {site: units.Magnitude(*own[name]) for site, own in by_site.items() if name in own} for name in doubtful
    }
    _raise_any(units.objections(magnitudes))


def _raise_any(objections: Iterable[str | None]) -> None:
    told = list(filter(None, objections))
    if told:
        raise UsageError("\n".join(told[:10]))


def _scaling(run: Run, schema: Mapping[str, Any], deadline: float | None) -> dict[str, list[float]]:
    """A category's columns stay 0 and 1: scaled, a rare level would outweigh all else."""
    means, scales = dict.fromkeys(schema["columns"], 0.0), dict.fromkeys(schema["columns"], 1.0)
    call = Call("_training_rows", (dict(schema),), {})
    totals = _totals(run, schema, call, _measured(schema), deadline)
    min_cell, told = schema["min_cell"], {}
    withheld = withheld_statistics(totals, min_cell)
    coarse = of_one_client(totals, schema["secure"], min_cell) | with_an_outlier(totals, min_cell)
    for name, own in totals.items():
        if "mean" in withheld[name]:
            scales[name], told[name] = _UNUSED_SCALE, ["mean", "scale", "so training does not use it"]
            continue
        rounded = own.rounded(min_cell)
        if own.known:
            means[name] = rounded.mean
        # A constant column has a deviation of rounding errors, which must not be blown up.
        if own.std > 1e-12 * abs(own.mean):
            scales[name] = rounded.std
            if "std" in withheld[name] or name in coarse or math.isnan(rounded.std):
                scales[name], told[name] = 2.0 ** round(math.log2(own.std)), ["exact scale"]
            if name in coarse:
                means[name] = round(own.mean / scales[name]) * scales[name]
                told[name].append("exact mean")
    warn_of_withheld(told, min_cell)
    return {"mean": list(means.values()), "scale": list(scales.values())}
