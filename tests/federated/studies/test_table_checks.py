"""What `Tables` makes of columns, what it stops a run for, and what it lets out of a site."""

import hashlib
import json
import math
from functools import wraps
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core.errors import CoveyError, UsageError
from covey.federated import App, Collect, Result, RoundFailed, Run, Tables, read_table
from covey.federated.secure.server import SecureExchange
from covey.federated.studies.tables import scores, spelling, tables, units
from covey.federated.studies.tables.files import codes
from covey.federated.studies.tables.kinds import judge
from covey.federated.transforms.validation import Refused

pytestmark = pytest.mark.services

ROWS = 60
EMPTY = -0.5  # stands for NaN, which a result may not hold


def patients(seed, **columns):
    import pandas

    rng = np.random.default_rng(seed)
    usual = {"age": rng.integers(30, 90, ROWS), "creatinine": rng.lognormal(0, 0.3, ROWS).round(2)}
    return pandas.DataFrame({**usual, "y": np.arange(ROWS) % 2, **columns})


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Saves the sites' tables and agrees on them. Gives the schema and, unless `then` does otherwise, the frames."""
    monkeypatch.chdir(tmp_path)

    def study(frames, then=None, running=None, **options):
        app, schemas = App(), []
        shared = Tables(app)

        @app.task
        def rows(client, schema):
            return Result(
                {
                    name: column.fillna(EMPTY).to_numpy()
                    for name, column in shared.frame(client, schema).iloc[:, :-1].items()
                }
            )

        @app.task
        def predict(client, schema):
            frame = shared.frame(client, schema)
            chance = frame["age"].to_numpy() / 100
            return shared.count_predictions(schema, frame["y"].astype(int), np.transpose([1 - chance, chance]))

        @app.server
        def main(run, rounds=1):
            schemas.append(schema := shared.agree(run, target="y", **options))
            for round in run.rounds(rounds):
                if then == "score":
                    run.log(found=shared.score(run, predict.bind(schema), schema))
                    continue
                run.log(found=[own.value for own in run.gather(rows.bind(schema), aggregate=Collect()).value.values()])
                if then:
                    then(round)

        for name, frame in frames.items():
            if frame is not None:
                frame.to_csv(f"{name}.csv", index=False)
        sites = {name: {"data": f"{name}.csv"} for name in frames}
        outcome = app.run(clients=sites, workers=0, **running or {})
        return schemas[0], outcome.metrics[-1]["found"]

    return study


@pytest.fixture
def heard(monkeypatch):
    """All that the sites have answered to the survey."""
    answers, settle = [], tables.settle
    monkeypatch.setattr(tables, "settle", lambda surveys, order: answers.append(surveys) or settle(surveys, order))
    return answers


@pytest.fixture
def secure_tasks(monkeypatch):
    tasks, gather = [], SecureExchange.gather
    monkeypatch.setattr(SecureExchange, "gather", lambda self: tasks.append(self._call.call.task) or gather(self))
    return tasks


def test_categories_are_used_and_no_rare_level_or_id_leaves_a_site(study, heard, caplog):
    visits = np.repeat(range(10), 6)
    north = patients(
        0,
        smoker=["Yes", " no"] * 27 + ["secret"] * 4 + [None] * 2,
        kids=["0", "1", "3+"] * 20,
        chart=[f"secret{n:04}" for n in visits],
        seen=[f"1999-01-{n + 1:02}" for n in visits],
        ticket=[f"{'PC ' * (n % 4 == 0)}{n * 7919}" for n in range(ROWS)],
    )
    south = patients(1, smoker=["no", "former"] * 30, kids=[0, 1] * 30, chart="secret0010", seen="1999-02-01")
    south["ticket"] = ["PC 5", *range(0, 5900, 100)]
    schema, (first, second) = study({"north": north, "south": south})
    assert schema["categories"] == {"kids": ["0", "1", "3+"], "smoker": ["former", "no", "yes"]}
    assert schema["columns"][:4] == ["age", "creatinine", "kids=0", "kids=1"]
    np.testing.assert_array_equal(first["smoker=yes"], [1, 0] * 27 + [0] * 4 + [EMPTY] * 2)
    assert [sum(second[name]) for name in ("smoker=no", "kids=1", "kids=3+")] == [30, 30, 0]
    assert "secret" not in (said := json.dumps(heard)) + caplog.text
    assert "1999-" not in said
    for warning in ("ids are left out: chart", "dates are left out: seen", "codes are left out: ticket"):
        assert warning in caplog.text
    later = read_table("north.csv", columns=schema["columns"])
    np.testing.assert_array_equal(later.fillna(EMPTY).to_numpy().T, list(first.values()))


def diagnoses(seed, **rare):
    names = [name for name, rows in rare.items() for _ in range(rows)]
    return patients(seed, y=[*names, *["cold", "flu"] * 30][:ROWS])


def test_a_class_needs_five_rows_in_all_and_the_name_of_a_rarer_one_stays_at_its_site(study, heard, caplog):
    frames = {
        "a": diagnoses(0, gout=2, rabies=2, measles=5),
        "b": diagnoses(1, gout=2, rabies=2, measles=1),
        "c": diagnoses(2, gout=1, leprosy=4),
        "d": diagnoses(3, measles=1),
    }
    frames["d"].loc[58:, "y"] = None
    schema, rows = study(frames, running={"out": "out"})
    assert schema["classes"] == ["cold", "flu", "gout", "measles"]
    assert [len(own["age"]) for own in rows] == [58, 58, 56, 58]
    assert "fewer than 5 rows in all are withheld, and their rows are left out" in caplog.text
    assert "left out: fewer than 5 at d" in caplog.text
    kept = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    everything = kept + (caplog.text + repr(heard) + repr(schema)).encode()
    assert b"gout" in kept
    for name in (b"rabies", b"leprosy"):
        assert name not in everything
        assert hashlib.sha256(name).digest() not in everything
    assert len(study(frames, min_cell=4)[0]["classes"]) == 6
    assert study(frames, min_cell=7)[0]["classes"] == ["cold", "flu", "measles"]


def test_classes_that_no_site_has_five_rows_of_are_all_found(study, caplog):
    schema, rows = study({name: patients(seed)[:4] for seed, name in enumerate("abc")})
    assert (schema["classes"], [len(own["age"]) for own in rows]) == (["0", "1"], [4, 4, 4])
    assert "classes of" not in caplog.text
    with pytest.raises(UsageError, match="needs two classes that have 5 rows or more") as caught:
        study({"a": patients(0, y=["cold"] * 58 + ["rabies"] * 2), "b": patients(1, y="cold")})
    assert "rabies" not in str(caught.value)


def test_the_schema_has_no_mean_of_a_few_rows(study, caplog):
    odd = {"onset": [37.25] * 3 + [None] * 57, "dose": [250] * 3 + [0] * 57, "grade": [2] * 3 + [0, 1, 1] * 19}
    schema, _ = study({"a": patients(0, **odd), "b": patients(1, onset=None, dose=0, grade=[0, 1] * 30)})
    scaling = dict(zip(schema["columns"], zip(schema["mean"], schema["scale"], strict=True), strict=True))
    assert scaling["onset"] == scaling["dose"] == (0, 1e300)
    assert scaling["grade"] == (pytest.approx(0.6, abs=0.1), 0.5)
    assert "dose (mean, scale, so training does not use it), grade (exact scale), onset (mean" in caplog.text


@pytest.mark.parametrize(
    ("sites", "as_category", "as_target"),
    [
        ("m,f | male,female", True, True),
        ("y,n,unknown | yes,no,unknown", True, True),
        ("f | male,female", True, True),
        ("pos.,neg. | positive,negative", True, True),
        ("smoker,non-smoker | smoker,non smoker", True, True),
        ("ja,nein | yes,no", True, False),
        ("rot,blau,gelb | red,blue,yellow | red,blue,yellow", True, False),
        ("a,o | ab,o", False, False),
        ("a+,o+ | a-,o+", False, False),
        ("i,iv | iii,iv", False, False),
        ("1,-1 | 1,11,1.1", False, False),
        ("north | northeast", False, False),
        ("m,male | male", False, False),
        ("oak,elm | ash,fir | yew,box", False, False),
        ("oak,elm,yew | ash,fir", False, False),
    ],
)
def test_other_spellings_are_told_from_other_levels(sites, as_category, as_target):
    held = {str(site): levels.split(",") for site, levels in enumerate(sites.split(" | "))}
    assert bool(spelling.objection("x", held)) == as_category
    assert bool(spelling.objection("x", held, is_target=True)) == as_target


@pytest.mark.parametrize("column", ["sex", "y"])
def test_levels_or_classes_that_are_spelt_differently_stop_the_run(study, column):
    frames = {"a": patients(0, **{column: ["M", "F"] * 30}), "b": patients(1, **{column: ["male", "female"] * 30})}
    with pytest.raises(UsageError, match=f"'{column}' has 'f', 'm' at a, but 'female', 'male' at b.*unchecked="):
        study(frames)
    schema, _ = study(frames, unchecked=[column])
    assert schema["categories"].get(column, schema["classes"]) == ["f", "female", "m", "male"]


def test_numbers_that_are_none_of_another_sites_grades_are_not_lost(study):
    frames = {"a": patients(0, kids=["0", "1", "2+"] * 20), "b": patients(1, kids=[0, 1, 2, 3] * 15)}
    with pytest.raises(CoveyError, match=r"\(b\) has numbers in the column 'kids' that are none of the grades"):
        study(frames)
    assert study(frames, categories=["kids"])[0]["categories"] == {"kids": ["0", "1", "2", "2+", "3"]}


def test_the_app_has_the_last_word_on_columns(study):
    frames = {"a": patients(0, ward_id=[7, 8, 9] * 20, patient_id=range(ROWS))}
    schema, _ = study(frames, categories=["Ward_ID"], exclude=["age"])
    assert schema["columns"] == ["creatinine", "ward_id=7", "ward_id=8", "ward_id=9"]
    assert study(frames, columns=["patient_id"])[0]["columns"] == ["patient_id"]
    with pytest.raises(UsageError, match="exclude= names 'aeg', which is none of the columns"):
        study(frames, exclude=["aeg"])


RNG = np.random.default_rng(0)
SCATTERED = RNG.choice(90_000, 200, replace=False) + 10_000


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("passengerid", SCATTERED, "id"),
        ("case no.", SCATTERED, "id"),
        ("subject", np.repeat(range(20), 10), "id"),
        ("animal_no", np.repeat(range(20), 10), "id"),
        ("x", RNG.permutation([*range(100), *range(5000, 5100)]), "id"),
        ("x", np.sort(SCATTERED), "id"),
        ("x", SCATTERED + 10**7, "id"),
        ("zip code", SCATTERED // 10_000, "code"),
        ("x", SCATTERED, "numbers"),
        ("paid", SCATTERED, "numbers"),
        ("x", np.sort(RNG.normal(1e6, 2e5, 200).round()), "numbers"),
        ("age", range(20, 80), "numbers"),
        ("number of children", RNG.poisson(2, 200), "numbers"),
        ("patient", [0, 1] * 50, "numbers"),
    ],
)
def test_ids_are_told_from_measurements(name, values, kind):
    import pandas

    assert judge(name, pandas.Series(values, dtype=float), False) == (kind, [])


@pytest.mark.parametrize(
    ("others", "odd", "is_code"),
    [
        (range(20, 90), [-999], True),
        (range(20, 90), [999, 998], True),
        (range(-20, 40), [-999], True),
        (np.linspace(17, 45), [99.9], True),
        ([0, 1] * 9, [9] * 5, True),
        ([], [-999] * 9, True),
        (range(20, 90), [99] * 9, False),
        (range(85, 95), [99] * 9, False),
        (range(-1500, 1500, 7), [-999], False),
        (np.geomspace(100, 25_000), [99_999], False),
        (range(50), [-9], False),
        (range(40, 200), [-1] * 5, True),
        (range(30), [-1] * 5, False),
        ([1] * 20, [-1] * 20, False),
        ([4.99, 5.49, 19.99, 29.99] * 5, [99.99] * 5, False),
        ([19, 29, 49] * 5, [999] * 5, False),
        ([19, 29, 49] * 5, [-999] * 5, True),
    ],
)
def test_a_code_is_told_from_a_value(others, odd, is_code):
    assert (codes.find_code(np.array([*others, *odd, np.nan])) in odd) == is_code


@pytest.mark.parametrize(("count", "told"), [(5, "holds -99, .*missing='age:-99'"), (4, "holds a number such as")])
def test_a_code_stops_the_run_until_it_is_declared(study, count, told):
    frames = {"a": patients(0), "b": patients(1)}
    frames["b"].loc[3 : 2 + count, "age"] = -99
    with pytest.raises(UsageError, match=f"b: b.csv, line 5, column 'age' {told}"):
        study(frames)
    assert study(frames, missing=["age:-99"])[1][1]["age"].count(EMPTY) == count
    assert min(study(frames, unchecked=["age"])[1][1]["age"]) == -99


def test_a_code_is_no_class(study):
    frames = {"a": patients(0, y=[0, 1] * 29 + [-999] * 2)}
    with pytest.raises(UsageError, match="column 'y' holds a number such as -999"):
        study(frames)
    assert study(frames, missing=-999)[0]["classes"] == ["0", "1"]


@pytest.mark.parametrize(("sites", "odd"), [("ab", "b"), ("abc", "a"), ("abcd", "bc")])
def test_a_column_in_another_unit_stops_the_run(study, sites, odd):
    frames = {name: patients(seed) for seed, name in enumerate(sites)}
    for name in odd:
        frames[name]["creatinine"] *= 88.4
    with pytest.raises(UsageError, match=r"'creatinine' is about \d\d times larger at (.*) than.*unchecked=") as caught:
        study(frames)
    assert sorted(str(caught.value).split(" at ")[1].removesuffix(" than").split(", ")) == list(odd)
    assert "creatinine" in study(frames, unchecked=["creatinine"])[0]["columns"]


def test_two_levels_that_sites_number_differently_stop_the_run(study):
    frames = {"a": patients(0, sex=[0, 1] * 30), "b": patients(1, sex=[1, 2] * 30), "c": patients(2, sex=[0, 1] * 30)}
    with pytest.raises(UsageError, match="'sex' has 1 and 2 at 1 of the 3 sites, and 0 and 1 at the rest"):
        study(frames)
    assert "sex" in study(frames, unchecked=["sex"])[0]["columns"]
    assert "sex" in study(frames | {"c": patients(2, sex=[0, 1, 2] * 20)})[0]["columns"]


def test_a_longitude_is_in_no_other_unit(study):
    rng = np.random.default_rng(0)
    frames = {name: patients(0, longitude=rng.normal(at, at / 50, ROWS)) for name, at in (("a", 0.2), ("b", 13.4))}
    assert "longitude" in study(frames)[0]["columns"]


def test_sites_that_are_alike_give_no_magnitude_of_their_own(study, secure_tasks):
    study({name: patients(seed) for seed, name in enumerate("abc")}, running={"out": "out"})
    asked = [json.loads(line)["task"] for line in Path("out/timeline.jsonl").read_text().splitlines()]
    assert [task for task in asked if task not in secure_tasks] == ["_survey_table", "rows"]


@given(st.integers(0, 10**6), st.integers(2, 8), st.floats(0.05, 0.8), st.sampled_from([1, 1, 1e-3, 18, 88.4]))
def test_another_unit_is_told_from_chance(seed, count, spread, factor):
    rng = np.random.default_rng(seed)
    columns = [rng.lognormal(rng.uniform(-0.2, 0.2), spread, 80) * (1 if site else factor) for site in range(count)]
    sites = {str(site): units.magnitude(column) for site, column in enumerate(columns)}
    centres = {"count": count, "variance": np.var([own.centre for own in sites.values()], ddof=1)}
    assert bool(units.may_differ("x", centres) and units.objections({"x": sites})) == (factor != 1)


@pytest.mark.parametrize(
    ("name", "one", "other", "is_unit"),
    [
        ("weight", RNG.normal(75, 13, 99), RNG.normal(75, 13, 99) * 2.2, True),
        ("body_temp", RNG.normal(37, 0.6, 99), RNG.normal(98.6, 1, 99), True),
        ("weight", RNG.normal(75, 13, 99), RNG.uniform(8, 60, 99), False),
        ("age", RNG.normal(65, 12, 99), RNG.uniform(1, 17, 99), False),
    ],
)
def test_imperial_units_are_told_from_a_childrens_hospital(name, one, other, is_unit):
    assert bool(units.objections({name: {"a": units.magnitude(one), "b": units.magnitude(other)}})) == is_unit


def adults(seed):
    rng = np.random.default_rng(seed)
    usual = {"gewicht": (76, 0.17), "taille": (170, 0.055), "fieber": (37, 0.015), "room_temp": (20, 0.1)}
    usual |= {"hb": (13.8, 0.11), "calcium": (2.35, 0.06), "pco2": (5.3, 0.15), "pulse": (72, 0.15)}
    return patients(seed, **{name: mean * rng.lognormal(0, spread, ROWS) for name, (mean, spread) in usual.items()})


def test_a_known_conversion_stops_the_run_whatever_the_column_is_called(study):
    odd = adults(2)
    factors = {"gewicht": 2.2046, "taille": 1 / 2.54, "hb": 0.6206, "calcium": 4.008, "pco2": 7.5}
    odd[list(factors)] *= list(factors.values())
    odd[["fieber", "room_temp"]] = odd[["fieber", "room_temp"]] * 1.8 + 32
    with pytest.raises(UsageError, match="another unit") as caught:
        study({"a": adults(0), "b": adults(1), "c": odd})
    named = {line.split("'")[1] for line in str(caught.value).splitlines() if " at c than " in line}
    assert named == {*factors, "fieber", "room_temp"}


def test_children_who_weigh_what_adults_do_in_kilograms_per_pound_pass(study):
    children = adults(2)
    children["age"] = np.random.default_rng(0).integers(8, 13, ROWS)
    children[["gewicht", "taille"]] *= [1 / 2.2046, 0.82]
    assert "gewicht" in study({"a": adults(0), "b": adults(1), "c": children})[0]["columns"]


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_a_public_table_passes_even_with_one_class_at_each_site(study, name):
    from sklearn import datasets

    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame.rename(columns={"target": "y"})
    schema, _ = study({f"site{label}": rows for label, rows in frame.groupby("y") if label < 4})
    assert len(schema["columns"]) == frame.shape[1] - 1


def silence(monkeypatch, *names):
    share_of = tables.share_of

    def unless_silent(client, *rest):
        if client.name in names:
            raise Refused("fell silent")
        return share_of(client, *rest)

    monkeypatch.setattr(tables, "share_of", unless_silent)


def test_agreeing_needs_every_site_and_never_drops_its_masks(study, monkeypatch, secure_tasks):
    frames = {name: patients(seed) for seed, name in enumerate("abc")}
    study(frames | {"c": patients(2)[:0]})
    assert secure_tasks.pop() == "_training_rows"
    with pytest.raises(RoundFailed, match="only a has rows, so a sum over the sites would be its own"):
        study(frames | {"b": patients(1)[:0], "c": patients(2)[:0]})
    silence(monkeypatch, "c")
    with pytest.raises(RoundFailed, match=r"\(c\) fell silent"):
        study(frames)
    with pytest.raises(CoveyError, match=r"without any part from c .*was not there when the sites agreed"):
        study(frames, min_clients=2)
    assert secure_tasks.pop() == "_training_rows"
    silence(monkeypatch, "b")
    with pytest.raises(RoundFailed, match="only a has answered, and its sums are never sent unmasked"):
        study(frames, min_clients=1)


def test_a_score_needs_every_site_that_has_agreed(study, monkeypatch):
    frames = {name: patients(seed) for seed, name in enumerate("abc")}
    count = Tables.count_predictions
    calls = iter(range(99))

    def fails_once(*args):
        if next(calls) == 1:
            raise Refused("fell silent")
        return count(*args)

    monkeypatch.setattr(Tables, "count_predictions", fails_once)
    with pytest.raises(RoundFailed, match=r"minimum is 3.*\(b\) fell silent"):
        study(frames, "score", {"settings": {"rounds": 2}})
    silence(monkeypatch, "c")
    assert study(frames, "score", min_clients=2)[1] == study({"a": frames["a"], "b": frames["b"]}, "score")[1]


def test_the_deadline_holds_for_every_exchange_of_the_agreement(study, monkeypatch):
    deadlines, gather = {}, Run.gather

    @wraps(gather)
    def noting(run, call, **options):
        deadlines[call.task] = options.get("deadline")
        return gather(run, call, **options)

    monkeypatch.setattr(Run, "gather", noting)
    study({"a": patients(0), "b": patients(1, age=np.arange(ROWS) % 9 + 8)}, deadline=77)
    ours = ("_survey_table", "_table_centres", "_table_magnitudes", "_training_rows")
    assert deadlines == {**dict.fromkeys(ours, 77), "rows": None}


@pytest.mark.parametrize("sites", ["a", "ab"])
def test_scores_are_those_of_the_pooled_rows(study, secure_tasks, sites):
    from sklearn.metrics import roc_auc_score

    frames = {name: patients(seed) for seed, name in enumerate(sites)}
    for shift, frame in enumerate(frames.values()):
        frame["y"] = (frame["age"] + 40 * frame["creatinine"] > 110 - 60 * shift).astype(int)
    age, y = (np.concatenate([frame[name] for frame in frames.values()]) for name in ("age", "y"))
    expected = {"accuracy": np.mean((age > 50) == y), "majority_share": max(y.mean(), 1 - y.mean())}
    assert study(frames, "score")[1] == pytest.approx(expected | {"auc": roc_auc_score(y, age)}, abs=0.003)
    assert ("predict" in secure_tasks) == ("_training_rows" in secure_tasks) == (len(sites) > 1)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 10)), max_size=20))
def test_the_auc_counts_pairs(rows):
    y, chance = np.reshape(rows, (-1, 2)).T / [[1], [10]]
    result = scores.count(y, np.transpose([1 - chance, chance]), 2, is_alone=False)
    wins = (np.sign(np.subtract.outer(chance[y == 1], chance[y == 0])) + 1) / 2
    assert scores.of_totals(result.value, {})["auc"] == pytest.approx(
        wins.mean() if wins.size else math.nan, nan_ok=True
    )


def test_a_table_that_changes_stops_the_run_and_one_that_is_saved_again_does_not(study):
    def save_again(round):
        frame = patients(1)
        frame.loc[7, "age"] += round == 2
        frame.iloc[:, ::-1].to_csv("b.csv", sep=";", index=False)
        played.append(round)

    played = []
    with pytest.raises(CoveyError, match=r"\(b\) has a table that has changed"):
        study({"a": patients(0), "b": patients(1)}, save_again, {"settings": {"rounds": 3}})
    assert played == [1, 2]


def test_a_resumed_run_holds_to_its_tables_until_it_is_forced(study, monkeypatch):
    """As on nodes, where the server cannot look at the files."""
    monkeypatch.setattr("covey.federated.journal.data_files.DataFiles.changed", lambda self: [])

    def resume(rounds, seed, force=False):
        running = {"out": "out", "resume": True, "force": force, "settings": {"rounds": rounds}}
        return study({"a": patients(0), "b": patients(seed)}, running=running)

    first, _ = resume(1, 1)
    for rounds, seed in ((2, 2), (4, 3)):
        with pytest.raises(CoveyError, match=r"\(b\) has a table that has changed.*--force"):
            resume(rounds, seed)
        resume(rounds, seed, force=True)
        schema, (_, rows) = resume(rounds + 1, seed)
        assert (schema["mean"], list(rows["age"])) == (first["mean"], list(patients(seed)["age"]))


def test_a_fingerprint_cannot_be_matched_without_the_sites_secret(study):
    frames = {"a": patients(0), "b": patients(0)}
    prints = [own[1] for _ in range(2) for own in study(frames)[0]["fingerprints"].values()]
    assert len(set(prints)) == 4
