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
import numpy as np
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
    columns: list[str] | None = None,  # the features; by default every column of numbers
    site: str | None = "site",  # the column to split by, if there is one
    decimal: str | None = None,
    sheet: str | None = None,
    method: Literal["bagging", "cyclic"] = "bagging",
    rounds: int = 20,
    lr: float = 0.3,
    depth: int = 4,
) -> None:
    schema = tables.agree(run, data, target=target, columns=columns, site=site, decimal=decimal, sheet=sheet)
    holders = list(schema["rows"])
    state = run.state(model=ensemble.empty(len(schema["columns"]), len(schema["classes"])))
    for round in run.rounds(rounds):
        cohort = holders if method == "bagging" else [holders[(round - 1) % len(holders)]]
        call = train.bind(state.model, schema, lr, depth, rows=sum(schema["rows"][name] for name in cohort))
        results = run.gather(call, clients=cohort, min_clients=(len(cohort) + 1) // 2, aggregate=Collect()).value
        state.model, failures = ensemble.extended(state.model, results)
        for index, reason in failures.items():
            logger.warning("%s sent %s; its trees were left out of round %d", run.clients[index], reason, round)
        run.log(trees=ensemble.size(state.model), **run.gather(evaluate.bind(state.model, schema)).metrics)
    if not ensemble.size(state.model):
        raise RoundFailed("no client has sent a tree that could be used")
    (run.out / "model.json").write_bytes(state.model)


@app.task
def train(client: Client, model: bytes, schema: dict, lr: float, depth: int, rows: int) -> Result:
    """Grow one more tree for each class, and send only those."""
    x, y = tables.examples(client, schema, scaled=False)
    # All of a round's sites correct the same errors, so they share the step between them by their rows.
    params = {"eta": lr * schema["rows"][client.name] / rows, "max_depth": depth, "seed": client.seed}
    booster = xgb.train(params, xgb.DMatrix(x, y), 1, xgb_model=xgb.Booster(model_file=bytearray(model)))
    return Result(bytes(booster[booster.num_boosted_rounds() - 1].save_raw("json")))


@app.task
def evaluate(client: Client, model: bytes, schema: dict) -> Result:
    x, y = tables.examples(client, schema, scaled=False, held_out=True)
    if not len(y):
        return Result(weight=0)
    chances = xgb.Booster(model_file=bytearray(model)).predict(xgb.DMatrix(x))
    return Result(weight=len(y), metrics={"accuracy": np.mean(chances.argmax(axis=1) == y)})
