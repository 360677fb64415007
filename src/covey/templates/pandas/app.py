# /// script
# dependencies = ["covey[tables]", "scikit-learn>=1.5"]
# ///
"""Statistics over the rows of every site's table, as if they were one. Only sums leave a site.

    covey run . --clients 4
    covey run . --clients 4 --set data=patients.csv --set columns=age,weight

The sample is the diabetes study of B. Efron, T. Hastie, I. Johnstone and R. Tibshirani, "Least Angle Regression"
(2004), as scikit-learn ships it: 442 patients. scikit-learn is needed for nothing else.
"""

import numpy as np
import pandas as pd

from covey.federated import App, Client, Result, Run, SecureAggregation, Tables, describe, histogram, quantiles


def diabetes() -> pd.DataFrame:
    from sklearn.datasets import load_diabetes

    return load_diabetes(as_frame=True, scaled=False).frame


app = App()
tables = Tables(app, sample=diabetes)

STEPS = np.linspace(-2, 2, 9)  # the edges of the histograms, in deviations from the mean


@app.server
def main(
    run: Run,
    # YOUR DATA GOES HERE, or in --set. A node reads the file of its own `--config data=FILE`.
    data: str | None = None,  # one file to split among simulated clients
    columns: list[str] | None = None,  # by default all numbers and categories, but no ids
    site: str | None = "site",  # the column to split by, if there is one
    decimal: str | None = None,
    sheet: str | None = None,
    exclude: list[str] | None = None,  # columns to leave out
    categories: list[str] | None = None,  # columns of numbers that stand for categories
    missing: list[str] | None = None,  # codes for a missing value: -999, or age:99 for one column
    unchecked: list[str] | None = None,  # columns whose odd values, scales or levels are real
    min_clients: int | None = None,  # to go on without some sites
    min_cell: int = 5,  # what rests on fewer rows than this is withheld
) -> None:
    schema = tables.agree(
        run,
        data,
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
    call, names, sites = rows.bind(schema), schema["columns"], schema["sites"]
    # The server sees only totals. Every site has to answer, and those without rows do not count.
    secure = schema["secure"] and SecureAggregation(min_contributors=min_clients or 2)
    options = {"clients": sites, "min_clients": len(sites), "secure": secure, "min_cell": min_cell}

    # What is withheld comes as NaN.
    summary = describe(run, call, names, **options)
    quartiles = quantiles(run, call, names, q=[0.25, 0.5, 0.75], **options)

    edges = {name: np.unique(own["mean"] + own["std"] * STEPS) for name, own in summary.items() if own["std"] >= 0}
    # An open bin at each end counts all other values.
    bins = {name: [-np.inf, *own, np.inf] for name, own in edges.items()}
    counts = histogram(run, call, bins, **options) if bins else {}

    for name in names:
        summary[name] |= dict(zip(["25%", "50%", "75%"], quartiles[name], strict=True))
    report = pd.DataFrame.from_dict(summary, orient="index").drop(columns="variance")
    report = report.astype({"count": "Int64", "missing": "Int64"})
    report.to_csv(run.out / "summary.csv", index_label="column")
    print(report.to_string(float_format="{:.4g}".format))
    histograms = {name: {"edges": edges.get(name), "counts": counts.get(name)} for name in names}
    total = sum(schema["rows"].values())
    run.log(rows=total if total >= min_cell else None, secure=schema["secure"], summary=summary, histograms=histograms)


@app.task
def rows(client: Client, schema: dict) -> Result:
    """The table stays here: each query adds it up first. Filter its rows as you like."""
    return Result(tables.frame(client, schema))
