# /// script
# dependencies = ["covey[tables]", "scikit-learn>=1.5"]
# ///
"""Train a linear classifier on a table at each site: CSV, Excel or Parquet.

    covey run . --clients 4
    covey run . --clients 4 --set data=patients.csv --set target=outcome

Beside the model, schema.json has the columns, scaling and classes that go with it.

The sample is "Wine", by S. Aeberhard and M. Forina, from the UCI Machine Learning Repository (CC BY 4.0), as
scikit-learn ships it: 13 measurements of 178 wines from three cultivars.
"""

import numpy as np
from sklearn.datasets import load_wine
from sklearn.linear_model import SGDClassifier

from covey.federated import (
    App,
    Arrays,
    Client,
    FedAvg,
    Result,
    Run,
    SecureAggregation,
    Tables,
    get_weights,
    set_weights,
)

app = App()
tables = Tables(app, sample=lambda: load_wine(as_frame=True).frame)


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
    rounds: int = 20,
    lr: float = 0.02,
) -> Arrays:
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

    def test(round: int, model: Arrays, metrics: dict) -> None:
        run.log(**tables.score(run, evaluate.bind(model, schema), schema, min_clients=min_clients))

    outputs = len(schema["classes"]) if len(schema["classes"]) > 2 else 1  # two classes share one row of weights
    model = {"coef_": np.zeros((outputs, len(schema["columns"]))), "intercept_": np.zeros(outputs)}
    args = {"schema": schema, "lr": lr}
    # The server sees only the mean of the sites' models. Sites without rows do not count.
    secure = schema["secure"] and SecureAggregation(min_contributors=min_clients or 2)
    options = {"secure": secure, "min_clients": min_clients}
    return FedAvg().fit(run, train, model, rounds=rounds, args=args, on_round=test, **options)


@app.task
def train(client: Client, model: Arrays, schema: dict, lr: float) -> Result:
    """One pass of logistic regression. Unlike `fit`, `partial_fit` copes with a site that lacks a class."""
    x, y = tables.examples(client, schema)
    if not len(y):
        return Result(model, weight=0)
    classifier = SGDClassifier(loss="log_loss", learning_rate="constant", eta0=lr, random_state=client.seed)
    set_weights(classifier, model)
    classifier.partial_fit(x, y, classes=np.arange(len(schema["classes"])))
    return Result(get_weights(classifier), weight=len(y))


@app.task
def evaluate(client: Client, model: Arrays, schema: dict) -> Result:
    x, y = tables.examples(client, schema, held_out=True)
    classifier = SGDClassifier(loss="log_loss")
    set_weights(classifier, model)
    return tables.count_predictions(schema, y, classifier.predict_proba(x) if len(y) else [])
