# /// script
# dependencies = ["covey[tables]", "scikit-learn>=1.5", "xgboost-cpu>=3.0"]
# ///
"""Boost trees on a table at each site: CSV, Excel or Parquet.

    covey run . --clients 4
    covey run . --clients 4 --set data=patients.csv --set target=outcome --set method=cyclic

With `bagging`, every site adds trees in each round; with `cyclic`, they take turns. The run leaves model.json, for
`xgboost.Booster(model_file=...)`, and schema.json, with its columns and classes. Trees need no scaling.

The sample is "Breast Cancer Wisconsin (Diagnostic)", by W. Wolberg, O. Mangasarian, N. Street and W. Street, from the
UCI Machine Learning Repository (CC BY 4.0), as scikit-learn ships it: 30 measurements of 569 tumours.
"""

import logging
from typing import Literal

import ensemble
import xgboost as xgb
from sklearn.datasets import load_breast_cancer

from covey.federated import App, Client, Collect, Result, RoundFailed, Run, Tables

logger = logging.getLogger("covey")
app = App()
tables = Tables(app, sample=lambda: load_breast_cancer(as_frame=True).frame)


@app.server
def main(
    run: Run,
    # YOUR DATA GOES HERE, or in --set. A node reads the file of its own `--config data=FILE`.
    data: str | None = None,  # one file to split among simulated clients
    target: str = "target",  # the column of classes
    columns: list[str] | None = None,  # the features; by default all numbers and categories, but no ids
    site: str | None = "site",  # the column to split by, if there is one
    decimal: str | None = None,
    sheet: str | None = None,
    exclude: list[str] | None = None,  # columns to leave out
    categories: list[str] | None = None,  # columns of numbers that stand for categories
    missing: list[str] | None = None,  # codes for a missing value: -999, or age:99 for one column
    unchecked: list[str] | None = None,  # columns whose odd values, scales or levels are real
    min_clients: int | None = None,  # to go on without some sites
    min_cell: int = 5,  # what rests on fewer rows than this is withheld
    method: Literal["bagging", "cyclic"] = "bagging",
    rounds: int = 20,
    lr: float = 0.3,
    depth: int = 4,
) -> None:
    schema = tables.agree(
        run,
        data,
        target=target,
        columns=columns,
        site=site,
        decimal=decimal,
        sheet=sheet,
        exclude=exclude,
        categories=categories,
        missing=missing,
        unchecked=unchecked,
        min_clients=min_clients,
        min_cell=min_cell,
    )
    holders = list(schema["rows"])
    state = run.state(model=ensemble.empty(len(schema["columns"]), len(schema["classes"])))
    for round in run.rounds(rounds):
        cohort = holders if method == "bagging" else [holders[(round - 1) % len(holders)]]
        call = train.bind(state.model, schema, lr, depth, rows=sum(schema["rows"][name] for name in cohort))
        who = {"min_clients": min_clients} if method == "bagging" else {"clients": cohort}
        results = run.gather(call, aggregate=Collect(), **who).value
        grown = {index: result for index, result in results.items() if result.weight}
        state.model, failures = ensemble.extended(state.model, grown)
        for index, reason in failures.items():
            logger.warning("%s sent %s; its trees were left out of round %d", run.clients[index], reason, round)
        scores = tables.score(run, evaluate.bind(state.model, schema), schema, min_clients=min_clients)
        run.log(trees=ensemble.size(state.model), **scores)
    if not ensemble.size(state.model):
        raise RoundFailed("no client has sent a tree that could be used")
    if not ensemble.has_split(state.model):
        raise RoundFailed(
            f"no site could split its rows into leaves of {min_cell} or more, so the model has learned nothing; "
            "use the sklearn template, which adds up small sites, or a lower --set min_cell"
        )
    (run.out / "model.json").write_bytes(state.model)


@app.task
def train(client: Client, model: bytes, schema: dict, lr: float, depth: int, rows: int) -> Result:
    """Grow one more tree for each class, and send only those."""
    x, y = tables.examples(client, schema, scaled=False)
    if len(y) < schema["min_cell"]:
        return Result(weight=0)
    # All of a round's sites correct the same errors, so they share the step between them by their rows.
    params = {"eta": lr * schema["rows"][client.name] / rows, "max_depth": depth, "seed": client.seed}
    # A row weighs 0.5 at most, so no leaf rests on fewer than `min_cell` rows.
    params["min_child_weight"] = schema["min_cell"] / 2
    booster = xgb.train(params, xgb.DMatrix(x, y), 1, xgb_model=xgb.Booster(model_file=bytearray(model)))
    return Result(bytes(booster[booster.num_boosted_rounds() - 1].save_raw("json")))


@app.task
def evaluate(client: Client, model: bytes, schema: dict) -> Result:
    x, y = tables.examples(client, schema, scaled=False, held_out=True)
    chances = xgb.Booster(model_file=bytearray(model)).predict(xgb.DMatrix(x)) if len(y) else []
    return tables.count_predictions(schema, y, chances)
