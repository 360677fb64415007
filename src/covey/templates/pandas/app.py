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

from covey.federated import App, Client, Result, Run, Tables, describe, histogram, quantiles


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
    )
    call, names, sites = rows.bind(schema), schema["columns"], schema["sites"]
    # From three sites on, the server sees only totals. Of two, each could work out the other's part anyway.
    options = {"clients": sites, "min_clients": len(sites), "secure": schema["secure"]}

    summary = describe(run, call, names, **options)
    quartiles = quantiles(run, call, names, q=[0.25, 0.5, 0.75], **options)

    edges = {name: np.unique(own["mean"] + np.nan_to_num(own["std"]) * STEPS) for name, own in summary.items()}
    # An open bin at each end counts all other values.
    counts = histogram(run, call, {name: [-np.inf, *own, np.inf] for name, own in edges.items()}, **options)

    for name in names:
        summary[name] |= dict(zip(["25%", "50%", "75%"], quartiles[name], strict=True))
    report = pd.DataFrame.from_dict(summary, orient="index").drop(columns="variance")
    report.to_csv(run.out / "summary.csv", index_label="column")
    print(report.to_string(float_format="{:.4g}".format))
    histograms = {name: {"edges": edges[name], "counts": counts[name]} for name in names}
    run.log(rows=sum(schema["rows"].values()), secure=options["secure"], summary=summary, histograms=histograms)


@app.task
def rows(client: Client, schema: dict) -> Result:
    """The table stays here: each query adds it up first. Filter its rows as you like."""
    return Result(tables.frame(client, schema))
