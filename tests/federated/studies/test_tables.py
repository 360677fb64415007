import csv
import gzip
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.federated import App, Collect, Result, Tables, read_table

pytestmark = pytest.mark.services

NAMES = ["age", "net income", "outcome"]


def workbook(path, **sheets):
    import openpyxl

    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)


def plain(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return plain(read_table(tmp_path / "t.csv", **options))

    return read


cents = st.none() | st.integers(-(10**9), 10**9).map(lambda cents: cents / 100)
tables = st.lists(st.tuples(st.integers(20, 39), cents, st.sampled_from(["yes", "no", "so, so; so"])), max_size=8)


@settings(max_examples=200)
@given(rows=tables, data=st.data())
def test_a_table_reads_the_same_however_it_was_saved(tmp_path_factory, rows, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    kind, decimal, missing = pick(",", ";", "\t", "|", "xlsx", "parquet"), pick(".", ","), pick("", "NA", "n/a", "-")
    thousands = pick("", "," if decimal == "." else ".", "\N{NO-BREAK SPACE}", "'")
    as_text, spell = kind not in ("xlsx", "parquet") or pick(False, True), pick(str, str.upper, " {} ".format)

    def amount(number):
        if not as_text:
            return number
        return missing if number is None else f"{number:,.2f}".translate({44: thousands, 46: decimal})

    order = data.draw(st.permutations(range(3)))
    cells = [list(map(spell, NAMES)), *([age, amount(income), spell(outcome)] for age, income, outcome in rows)]
    header, *body = ([row[at] for at in order] for row in cells)
    path = tmp_path_factory.getbasetemp() / pick("saved.csv", "saved.xlsx", "saved")
    if kind == "parquet":
        import pandas

        pandas.DataFrame(body, columns=header).to_parquet(path)
    else:
        above = pick([], [["Patients of 2024"]], [["Export"], ["Site:", "North"], []])
        below = pick([], [[]], [[], ["Source: the ward's records"]], [["Total", 1, 2]]) if rows else []
        margin, padding = pick([], [""]), pick(0, 5)
        lines = [*above, header, *body[:1], *pick([], [[]]), *body[1:], *below]
        lines = [margin + line + [""] * (padding - len(line)) for line in lines]
        if kind == "xlsx":
            workbook(path, **pick({}, {"about": [["Ask the ward"]]}) if rows else {}, data=lines)
        else:
            text = io.StringIO()
            text.write(pick("", f"sep={kind}\r\n"))
            style = {"lineterminator": pick("\n", "\r\n"), "quoting": pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)}
            csv.writer(text, delimiter=kind, **style).writerows(lines)
            path.write_bytes(text.getvalue().encode(pick("utf-8", "utf-8-sig")))
    expected = {name: [row[at] for row in rows] for at, name in enumerate(NAMES)}
    assert plain(read_table(path, columns=NAMES, labels=["outcome"])) == expected


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a,b\n1.234,2\n", {}, {"a": [1.234], "b": [2]}),
        ("a;b\n1.234;2,5\n", {}, {"a": [1234], "b": [2.5]}),
        ("a;b\n1,234;2\n", {"decimal": ","}, {"a": [1.234], "b": [2]}),
        ("a;b\n1,234;2\n", {"decimal": "."}, {"a": [1234], "b": [2]}),
        (",a,b\n0,5,TRUE\n1,6,false\n", {}, {"a": [5, 6], "b": [1, 0]}),
        ("a,b\n1,none\n2,-\n3,mild\n", {}, {"a": [1, 2, 3], "b": ["none", "-", "mild"]}),
        ("y,x\naverage,1\ngood,2\naverage,4\n", {"columns": ["X"]}, {"X": [1, 2, 4]}),
        ("y;x\n Yes;\n1.0;\n01;\n1,0;\n", {"columns": [], "labels": "y"}, {"y": ["yes", "1", "1", "1"]}),
        ("land,2023,2024\nx,1,5\n", {}, {"land": ["x"], "2023": [1], "2024": [5]}),
        ("a,b\n,-\n---,---\n0,0\n", {}, {"a": [0], "b": [0]}),
        ("a,b,b\n1,2,3\n", {"columns": ["a"]}, {"a": [1]}),
        ('"","a"\n"Fiat 128",5\n"Volvo",6\n', {}, {"a": [5, 6]}),
        ('"","a","b"\n"7",5,1\n"7.1",6,1\n', {}, {"a": [5, 6], "b": [1, 1]}),
        ('"a"\t"b"\n"Fiat"\t5\t1\n"Volvo"\t6\t2\n', {}, {"a": [5, 6], "b": [1, 2]}),
        ("a,b\n-999.0,99\n99,n.d.\n", {"missing": [-999, "A:99", "n.d."]}, {"a": [None, None], "b": [99, None]}),
        ("a,b\nYes,1\nno,1\n,1\nrare,1\n", {"columns": ["A=yes"]}, {"A=yes": [1, 0, None, 0]}),
        ("a,b\n1.0,1\n2,1\n", {"columns": ["a=1", "a"]}, {"a=1": [1, 0], "a": [1, 2]}),
        ("a\n1\n2\n3\nV45\nE849\nPC 17\n", {}, {"a": ["1", "2", "3", "V45", "E849", "PC 17"]}),
    ],
)
def test_what_can_be_read_one_way_is(read, content, options, expected):
    assert read(content, **options) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1;7\n2;7.654\n", "line 3, column 'b' has a mark before three digits.*decimal="),
        ('a,b\n1,"7,654"\n', "line 2, column 'b' has a mark before three digits"),
        ("a;b\n1;2,5\n2;765.4\n", "line 3, column 'b' does not have the decimal mark ','"),
        ("Title\n\na,b\n1,2\n3,765 kg\n", "line 5, column 'b' has text among numbers"),
        ("a,b\n1,765e999\n", "line 2, column 'b' is infinite"),
        ("a,b\n1,2\n3,765,4\n5,6\n", "line 3 has more cells than the header"),
        ("a,b,c\n1,2,3\n4,765\n", "line 3 has 2 of the header's 3 cells"),
        ('a,b\n1,"765\n3,4\n', "line 2 has a quote that does not close"),
        ("a, A\n1,2\n", "more than one column 'a'"),
        ("a,,c\n1,765,3\n", "line 2 has a value in column 2"),
        (",b,c\n76.5,1,3\n80.1,2,4\n", "line 2 has a value in column 1"),
        ("name,weight\nann,765,5\nbob,80,2\n", "line 2 has (more cells|numbers)"),
        ("765,2.5,x\n3,4.5,y\n", "line 1 has numbers where the header should be"),
        ("a,b,c\nx,1,2\ny,3,4\nz,5,6\nYhteensä,9,12\n", "line 5 holds the sums"),
        ("a,b\ncafé,1\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16"), "save the file as UTF-8"),
        ("\n,,\n", "is empty"),
        (b"PK\x03\x04 cut short", "is damaged"),
        (b"PAR1\x15 cut short", "is damaged"),
        (b"\xd0\xcf\x11\xe0", "old .xls"),
        (gzip.compress(b"a,b\n1,2\n", mtime=0), "Unpack a compressed file"),
        ('[{"a": 765, "b": 2}]', "JSON"),
        ("<html><table><tr><td>765</td></tr></table></html>", "a web page"),
        ("a,b\n1,765\0\0\0", "binary data"),
    ],
)
def test_anything_else_is_refused_by_file_and_place(read, content, message):
    with pytest.raises(ValueError, match=f"t.csv.*{message}") as caught:
        read(content)
    assert "765" not in caught.value.reason.partition("t.csv")[2]


def test_one_of_several_sheets_has_to_be_named(tmp_path):
    workbook(path := tmp_path / "t.xlsx", North=[["a", "b"], [1, 2]], South=[["a", "b"], [3, "4,5"]])
    with pytest.raises(ValueError, match="several sheets; name one of 'North', 'South'"):
        read_table(path)
    assert plain(read_table(path, sheet="south")) == {"a": [3], "b": [4.5]}


def test_limits_and_missing_things_are_named(read, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"absent\.csv: No such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(ValueError, match="no column 'c'; it has: a, b"):
        read("a,b\n1,2\n", columns=["c"])
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ValueError, match="pip install pandas"):
        read("a,b\n1,2\n")
    monkeypatch.setattr("covey.federated.studies.tables.files.grid.MAX_CELLS", 3)
    with pytest.raises(ValueError, match="over 3 cells"):
        read("a,b\n1,2\n")


def test_pandas_is_not_imported_before_it_is_needed():
    code = "import sys, covey.federated; print('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.fixture
def agree(tmp_path, monkeypatch):
    """Gives the saved schema and each client's training and held-out examples. Clients are a count, or their files."""
    monkeypatch.chdir(tmp_path)

    def agree(clients, data=None, workers=0, min_cell=1, **options):
        app, found = App(), {}
        tables = Tables(app)

        @app.task
        def examples(client, schema):
            return Result([tables.examples(client, schema, held_out=held_out) for held_out in (False, True)])

        @app.server
        def main(run):
            schema = tables.agree(run, data and "all.csv", target="Y", min_cell=min_cell, **options)
            found["saved"] = json.loads((run.out / "schema.json").read_text())
            found["examples"] = [
                own.value for own in run.gather(examples.bind(schema), aggregate=Collect()).value.values()
            ]

        files = {"all": data} | (clients if isinstance(clients, dict) else {})
        for name, text in files.items():
            (tmp_path / f"{name}.csv").write_text(text or "")
        if isinstance(clients, dict):
            clients = {name: {"data": f"{name}.csv"} if text else {} for name, text in clients.items()}
        app.run(clients=clients, workers=workers)
        return found["saved"], found["examples"]

    return agree


def test_sites_agree_on_columns_classes_and_scaling(agree, caplog):
    sites = {
        "a": "x,z,y,who\n1,7,1,ann\n2,7,2,bob\n,7,2,cy\n9,7,,di\n",
        "b": "Y;Z;X;who;extra\n1,0;7;3,5;ed;1\n10;7;4;flo;2\n",
        "c": "y,x,z\n",
        "d": "z,y,x,who\n7,2.0,50,gus\n",
    }
    saved, examples = agree(sites, workers=1, exclude=["who"])
    assert (saved["columns"], saved["classes"], saved["scale"][1]) == (["x", "z"], ["1", "2", "10"], 1)
    assert [sorted([*train[1], *held[1]]) for train, held in examples] == [[0, 1, 1], [0, 2], [], [1]]
    x = np.concatenate([train[0] for train, _ in examples])
    known = x[x[:, 0] != 0, 0]
    assert (known.mean(), known.std(ddof=1), abs(x[:, 1]).max()) == pytest.approx((0, 1, 0))
    for warning in (
        "are left out: 1 at a",
        "no rows are held by c",
        "'extra' is left out",
    ):
        assert warning in caplog.text


ONE_FILE = "Site,x,y\nNorth,1,a\n north,2,b\nSouth,3,a\nNORTH ,5,b\n"


@pytest.mark.parametrize(
    ("clients", "site", "sizes"), [(2, "site", [3, 1]), (2, None, [2, 2]), (5, None, [1] * 4 + [0])]
)
def test_one_file_is_split_and_no_row_is_lost(agree, clients, site, sizes):
    _, examples = agree(clients, ONE_FILE, site=site)
    assert [len(train[1]) + len(held[1]) for train, held in examples] == sizes


@pytest.mark.parametrize(
    ("clients", "data", "message"),
    [
        (3, ONE_FILE, "2 sites in the column 'site', and the run has 3 clients; use --clients 2"),
        (2, ONE_FILE + ",6,a\n", "line 6, column 'site' names no site"),
        (2, None, "no table was given; start each node"),
        (1, "x,y\n" + "".join(f"1,secret{n}\n" for n in range(30)), "30 different values"),
        ({"a": ONE_FILE, "b": None}, ONE_FILE, "no table was given to b, though other"),
        ({"a": ONE_FILE, "b": "x,y\n1,a\nsecret,b\n"}, None, "b: b.csv, line 3, column 'x' has text among numbers"),
        ({"a": ONE_FILE, "b": "x,y\nsecret,a\n"}, None, "'x' has text, not numbers, at b"),
        ({"a": ONE_FILE, "b": "x,y\n1,0\n"}, None, "numbers at b and words at a"),
        ({"a": "x,y\n", "b": "x,y\n"}, None, "no client has any rows"),
    ],
)
def test_a_run_stops_rather_than_train_on_the_wrong_rows(agree, clients, data, message):
    with pytest.raises(ValueError, match=message) as caught:
        agree(clients, data)
    assert "secret" not in str(caught.value)
