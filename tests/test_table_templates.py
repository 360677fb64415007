"""The templates that read tables, simulated and on two nodes whose files differ in format, order and classes."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import covey as package
from covey.federated import Result, RoundFailed
from tests.templates import new, simulate_here

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("table-templates")]  # so that the nodes are started once

TEMPLATES = Path(package.__file__).with_name("templates")


def run(covey, template, *flags, env=None):
    out = covey.folder / "out"
    covey("run", TEMPLATES / template, *flags, "--out", out, env=env)
    return out, [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def simulate(covey, monkeypatch):
    """Runs a template in this process, from the test's folder."""
    monkeypatch.chdir(covey.folder)
    monkeypatch.syspath_prepend(TEMPLATES / "xgboost")  # for its ensemble.py
    yield lambda template, out="out", **options: simulate_here(TEMPLATES / template, out, **options)
    sys.modules.pop("ensemble", None)


@pytest.fixture(scope="module")
def wines():
    from sklearn.datasets import load_wine

    frame = load_wine(as_frame=True).frame.sample(frac=1, random_state=0)
    frame["kind"] = frame.pop("target").map({0: "barolo", 1: "grignolino", 2: "barbera"})
    frame.iloc[::9, 1] = np.nan
    return frame[:140], frame[140:]  # the sites' rows, and rows that none of them has


@pytest.fixture(scope="module")
def nodes(lasting_cluster, wines):
    known, folder = wines[0], lasting_cluster.covey.folder
    is_southern = (np.arange(len(known)) % 2 == 0) & (known["kind"] != "barbera")
    text = known[~is_southern].to_csv(sep=";", decimal=",", index=False)
    (folder / "north.csv").write_text(f"Cellar book\n\n{text}", encoding="utf-8-sig")
    south = known[is_southern].assign(kind=known["kind"].str.upper() + " ").rename(columns=str.title)
    south.iloc[:, ::-1].to_excel(folder / "south.xlsx", index=False)
    lasting_cluster.start_node("north", "--config", "data=north.csv")
    lasting_cluster.start_node("south", "--config", "data=south.xlsx")
    return lasting_cluster.await_nodes()


@pytest.mark.parametrize("template", ["sklearn", "xgboost"])
def test_a_template_learns_its_sample(covey, template):
    out, rounds = run(covey, template, "--clients", 4, "--workers", 1)
    exchanges = [json.loads(line) for line in (out / "timeline.jsonl").read_text().splitlines()]
    in_the_clear = {line["task"] for line in exchanges if line["times"]}
    assert in_the_clear == {"_survey_table", *(["train"] if template == "xgboost" else [])}
    assert len(rounds) == 20
    assert min(line["accuracy"] for line in rounds[10:]) > 0.9  # the commonest class gives 0.63 at most


@pytest.mark.parametrize("template", ["sklearn", "xgboost"])
def test_a_template_learns_from_a_category_and_nothing_from_an_id(covey, simulate, template):
    rng = np.random.default_rng(0)
    ill = np.arange(1500) >= 1350
    for name, smokes in (("noise", rng.random(1500) < 0.5), ("signal", ill)):
        rows = (f"{7000 + n},{rng.normal(60, 9):.1f},{['no', 'yes'][int(smokes[n])]},{ill[n]}\n" for n in range(1500))
        covey.write(f"{name}.csv", "serial,age,smoker,target\n" + "".join(rows))
    noise, signal = (
        simulate(template, name, clients=3, data=f"{name}.csv", rounds=5)[-1] for name in ("noise", "signal")
    )
    assert noise["majority_share"] == pytest.approx(0.9, abs=0.04)
    assert (noise["accuracy"], noise["auc"]) == pytest.approx((noise["majority_share"], 0.5), abs=0.15)
    assert (signal["accuracy"], signal["auc"]) == (1, 1)


def test_a_table_that_changes_on_a_node_stops_the_run(covey, nodes):
    """The last task of round 1 takes a row from the northern table."""
    table = nodes.covey.folder / "north.csv"
    before, app = table.read_bytes(), new(covey, "sklearn") / "app.py"
    shorter = b"".join(before.splitlines(keepends=True)[:-1])
    edit = f"""
    if client.name == "north":
        open({str(table)!r}, "wb").write({shorter!r})
    return tables.count_predictions("""
    app.write_text(app.read_text().replace("\n    return tables.count_predictions(", edit))
    try:
        done = covey("run", app, "--clients", 2, "--set", "target=kind", env=nodes.env, status=1)
    finally:
        table.write_bytes(before)
    assert "(north) has a table that has changed since the run began" in done.stderr


def test_sklearn_on_nodes_leaves_all_that_new_rows_need(covey, nodes, wines):
    out, rounds = run(covey, "sklearn", "--clients", 2, "--set", "target=Kind", "--set", "rounds=10", env=nodes.env)
    schema, model, unseen = (
        json.loads((out / "schema.json").read_text()),
        load_file(out / "model.safetensors"),
        wines[1],
    )
    x = np.nan_to_num((unseen[schema["columns"]] - schema["mean"]) / schema["scale"])
    guesses = np.take(schema["classes"], (x @ model["coef_"].T + model["intercept_"]).argmax(axis=1))
    assert schema["classes"] == ["barbera", "barolo", "grignolino"]
    assert min(rounds[-1]["accuracy"], np.mean(guesses == unseen["kind"])) > 0.85


@pytest.mark.parametrize(("method", "trees"), [("bagging", 60), ("cyclic", 30)])
def test_xgboost_on_nodes_leaves_a_model_that_loads(covey, nodes, wines, method, trees):
    import xgboost

    flags = ["--clients", 2, "--set", "target=kind", "--set", f"method={method}", "--set", "rounds=10"]
    out, rounds = run(covey, "xgboost", *flags, env=nodes.env)
    schema, unseen = json.loads((out / "schema.json").read_text()), wines[1]
    booster = xgboost.Booster(model_file=out / "model.json")
    chances = booster.predict(xgboost.DMatrix(unseen[schema["columns"]].to_numpy()))
    assert len(booster.get_dump()) == trees
    assert min(rounds[-1]["accuracy"], np.mean(np.take(schema["classes"], chances.argmax(1)) == unseen["kind"])) > 0.8


def test_xgboost_cyclic_learns_its_sample_across_a_resume(simulate):
    simulate("xgboost", clients=4, method="cyclic", resume=True, rounds=6)
    rounds = simulate("xgboost", clients=4, method="cyclic", resume=True, rounds=12)
    assert [line["trees"] for line in rounds] == list(range(2, 25, 2))
    assert rounds[-1]["accuracy"] > 0.9


def test_xgboost_names_no_rare_class_and_grows_no_leaf_on_a_few_rows(covey):
    import xgboost

    x = np.random.default_rng(0).normal(size=(100, 2)).round(3)
    kinds = np.where(np.arange(100) < 2, "rabies", np.where(x[:, 0] * x[:, 1] > 0, "cold", "flu"))
    covey.write("t.csv", "a,b,target\n" + "".join(f"{a},{b},{kind}\n" for (a, b), kind in zip(x, kinds, strict=True)))
    out, _ = run(covey, "xgboost", "--clients", 1, "--workers", 0, "--set", "data=t.csv", "--set", "rounds=8")
    assert not [path for path in out.rglob("*") if path.is_file() and b"rabies" in path.read_bytes()]
    leaves = xgboost.Booster(model_file=out / "model.json").predict(xgboost.DMatrix(x[2:]), pred_leaf=True)
    sizes = [np.unique(tree, return_counts=True)[1] for tree in leaves.reshape(98, -1).T]
    assert max(map(len, sizes)) > 2
    assert min(map(min, sizes)) >= 5


def test_xgboost_refuses_sites_that_are_too_small_for_any_split(covey, simulate):
    covey.write("t.csv", "a,target\n" + "".join(f"{n * 1.37:.2f},{n // 11}\n" for n in range(22)))
    with pytest.raises(RoundFailed, match="no site could split its rows"):
        simulate("xgboost", data="t.csv", rounds=1)


def test_a_malformed_booster_is_left_out_and_a_good_one_predicts_as_it_did(covey):
    import xgboost

    ensemble = runpy.run_path(new(covey, "xgboost") / "ensemble.py")
    empty, x = ensemble["empty"](2, 2), np.random.default_rng(0).normal(size=(50, 2))
    matrix = xgboost.DMatrix(x, x[:, 0] > x[:, 1])
    booster = xgboost.train({}, matrix, 1, xgb_model=xgboost.Booster(model_file=bytearray(empty)))
    sent = [bytes(booster.save_raw("json")), b"{", None, b"[]", empty]
    for field, value in [("left_children", 0), ("right_children", 99), ("split_indices", 2), ("base_weights", np.nan)]:
        broken = json.loads(sent[0])
        ensemble["forest_of"](broken)["trees"][1][field][0] = value
        sent.append(json.dumps(broken).encode())
    model, failures = ensemble["extended"](empty, dict(enumerate(map(Result, sent))))
    assert list(failures) == list(range(1, len(sent)))
    assert (xgboost.Booster(model_file=bytearray(model)).predict(matrix) == booster.predict(matrix)).all()


def check_statistics(logged, pooled):
    assert logged["summary"].keys() == set(pooled)
    for name, column in pooled.items():
        own, known, bins = logged["summary"][name], column.dropna(), logged["histograms"][name]
        expected = (len(known), column.isna().sum(), known.mean(), known.std())
        assert (own["count"], own["missing"], own["mean"], own["std"]) == pytest.approx(expected)
        assert own["50%"] == pytest.approx(np.quantile(known, 0.5, method="inverted_cdf"), abs=known.std() / 1000)
        counts = np.histogram(known, [-np.inf, *bins["edges"], np.inf])[0]
        shown = np.array([count is not None for count in bins["counts"]])
        assert [count for count in bins["counts"] if count is not None] == counts[shown].tolist()
        assert not set(counts[shown]) & {1, 2, 3, 4}
        assert shown.all() == set(counts).isdisjoint({1, 2, 3, 4})


def test_pandas_gives_the_pooled_statistics_of_its_sample_securely(covey):
    from sklearn.datasets import load_diabetes

    _, [logged] = run(covey, "pandas", "--clients", 4, "--workers", 1)
    assert logged["secure"]
    check_statistics(logged, load_diabetes(as_frame=True, scaled=False).frame)


def test_pandas_publishes_nothing_of_one_patient(covey, simulate):
    rows = (f"{20 + n},{int(n == 3)},{61.75 if n == 3 else ''}\n" for n in range(60))
    covey.write("t.csv", "age,stroke,onset\n" + "".join(rows))
    [logged] = simulate("pandas", data="t.csv")
    summary = (covey.folder / "out/summary.csv").read_text()
    assert summary.splitlines()[2:] == ["onset,,,,,,,", "stroke,60,0,,,0.0,0.0,0.0"]
    assert [name for name, bins in logged["histograms"].items() if bins["counts"]] == ["age"]


def test_pandas_gives_the_pooled_statistics_of_two_nodes(covey, nodes, wines):
    out, [logged] = run(covey, "pandas", "--clients", 2, env=nodes.env)
    kinds = {f"kind={kind}": (wines[0]["kind"] == kind).astype(float) for kind in wines[0]["kind"]}
    check_statistics(logged, wines[0].drop(columns="kind").assign(**kinds))
    assert logged["secure"]
    assert logged["summary"]["kind=barolo"]["50%"] == 0
    assert "\nalcohol,140,0," in (out / "summary.csv").read_text()
