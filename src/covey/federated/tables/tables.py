"""An app's tables, one at each client: the server agrees on a schema, and tasks get their rows by it."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from covey.core.arrays import Array
from covey.federated.aggregate.collect import Collect
from covey.federated.analytics.queries import describe
from covey.federated.app import App
from covey.federated.client import Client, Result
from covey.federated.run import Run
from covey.federated.tables.agreement import settle, survey
from covey.federated.tables.cells import tidy
from covey.federated.tables.errors import TableError
from covey.federated.tables.reading import names_in
from covey.federated.tables.shares import SITE, Order, Sample, share_of, source_of
from covey.federated.task import Call
from covey.federated.vetting import Refused

if TYPE_CHECKING:
    from pandas import DataFrame

_SAVED = ("columns", "target", "classes", "mean", "scale")
_FEWEST_TO_HIDE = 3  # of two, each learns the other's sums from the total


class Tables:
    """Make it beside the app, to which it adds two tasks. `sample` gives a DataFrame for a run without data."""

    def __init__(self, app: App, *, sample: Sample | None = None) -> None:
        self._sample = sample
        app.task(self._survey_table)
        app.task(self._training_rows)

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
    ) -> dict[str, Any]:
        """Ask the clients what they hold, and return the schema that tasks need. It is saved as `schema.json`.

        Args:
            run: The server function's run.
            data: One file to split, for clients that have no `data` in their config.
            target: The column of classes. With it, the schema also has each column's `mean` and `scale`.
            columns: Those to use. By default, every column of numbers that all sites have.
            site: The column by which `data` is split. With None, or if there is no column "site", it is at random.
            decimal: As for `read_table`. A client's config overrides it for its own file.
            sheet: The same.
        """
        wanted = tuple(dict.fromkeys(map(tidy, names_in(columns or ()))))
        order = Order(_given(data), tidy(target or "") or None, wanted, tidy(site or "") or None, decimal, sheet)
        answers = run.gather(Call("_survey_table", (asdict(order),), {}), aggregate=Collect()).value
        schema = settle({run.clients[index]: answer.value for index, answer in answers.items()}, order)
        schema["order"] = asdict(order)
        if order.target:
            schema |= _scaling(run, schema)
        saved = {name: schema[name] for name in _SAVED if name in schema}
        (run.out / "schema.json").write_text(json.dumps(saved, indent=2) + "\n")
        return schema

    def frame(self, client: Client, schema: Mapping[str, Any]) -> "DataFrame":
        """The client's rows: the agreed columns, and then the target if there is one."""
        order = Order.of(schema["order"])
        # It may have missed the agreement, or have been restarted since.
        if source_of(client, order) != schema["source"]:
            raise Refused("does not get its table as the others do; give --config data=FILE to every node or to none")
        try:
            frame = share_of(client, order, self._sample).frame
        except TableError as error:
            raise Refused(f"cannot use its table: {error.reason}") from None
        frame = frame.dropna(subset=order.target) if order.target else frame
        for name in schema["columns"] if len(frame) else ():
            if name not in frame or frame[name].dtype != float:
                raise Refused(f"has no column {name!r} of numbers, which the others have agreed on")
        return frame.reindex(columns=[*schema["columns"], *filter(None, [order.target])]).reset_index(drop=True)

    def examples(
        self, client: Client, schema: Mapping[str, Any], *, held_out: bool = False, scaled: bool = True
    ) -> tuple[Array, Array]:
        """The client's training rows, or the fifth that it holds out: features, and indices into the classes.

        Scaled features have mean 0 and deviation 1 over all sites, and 0 where a cell is missing. Others have NaN.
        """
        if not schema["target"]:
            raise Refused("has no examples without a target; name it with agree(run, target=...)")
        frame = _part(self.frame(client, schema), held_out)
        indices = frame[schema["target"]].map({name: index for index, name in enumerate(schema["classes"])})
        if indices.isna().any():
            raise Refused(f"has a class in the column {schema['target']!r} that was not there when the run began")
        x = frame[schema["columns"]].to_numpy(np.float64)
        return np.nan_to_num((x - schema["mean"]) / schema["scale"]) if scaled else x, indices.to_numpy(np.int64)

    def _survey_table(self, client: Client, sent: Mapping[str, Any]) -> Result:
        """A problem is an answer and not a failure, so that the run stops rather than go on without a site."""
        order = Order.of(sent)
        try:
            found = survey(share_of(client, order, self._sample), order)
        except TableError as error:
            found = {"problem": error.reason}
        return Result({"source": source_of(client, order), **found})

    def _training_rows(self, client: Client, schema: Mapping[str, Any]) -> Result:
        return Result(_part(self.frame(client, schema), held_out=False))


def _given(data: str | os.PathLike[str] | None) -> str | None:
    return os.fspath(data) if data else None


def _part(frame: "DataFrame", held_out: bool) -> "DataFrame":
    """The same rows in every round and at every seed, so that scores can be compared."""
    shuffled, held = np.random.default_rng(0).permutation(len(frame)), (len(frame) + 2) // 5
    return frame.iloc[np.sort(shuffled[:held] if held_out else shuffled[held:])]


def _scaling(run: Run, schema: Mapping[str, Any]) -> dict[str, list[float]]:
    holders = list(schema["rows"])
    stats = describe(
        run,
        Call("_training_rows", (dict(schema),), {}),
        schema["columns"],
        clients=holders,
        min_clients=min(len(holders), _FEWEST_TO_HIDE),
        secure=len(holders) >= _FEWEST_TO_HIDE,
    ).values()
    # A constant column has a deviation of rounding errors, which must not be blown up.
    return {
        "mean": [own["mean"] if own["count"] else 0.0 for own in stats],
        "scale": [own["std"] if own["std"] > 1e-12 * abs(own["mean"]) else 1.0 for own in stats],
    }
