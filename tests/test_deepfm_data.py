import gzip
import importlib
import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.movielens import movielens

pytestmark = pytest.mark.services

EXAMPLE = Path(__file__).parents[1] / "examples/deepfm"
RATINGS = "userId,movieId,rating,timestamp\n7,30,4.0,900\n7,4,3.5,901\n2,30,5.0,902\n10,500,0.5,903\n"
ROWS = RATINGS.split("\n", 1)[1]
HEADER = ",".join(["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]) + "\n"


@pytest.fixture
def example(monkeypatch):
    """Import the example's modules, and forget them afterwards: other examples use the same names."""
    monkeypatch.syspath_prepend(EXAMPLE)
    names = [path.stem for path in EXAMPLE.glob("*.py")]
    for name in names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield importlib.import_module
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def load(example, tmp_path_factory):
    """Write files into a new folder, and read the folder or one of them. Return the columns as lists."""

    def load(files, name=""):
        folder = tmp_path_factory.mktemp("data")
        for file, content in files.items():
            (folder / file).write_bytes(content.encode() if isinstance(content, str) else content)
        return columns_of(example("clicks").ClickFiles([folder / name]))

    return load


def columns_of(files):
    rows = np.concatenate([block for block, _ in files.blocks()])
    return {**dict(zip(["label", *files.fields], rows.T.tolist(), strict=True)), "notes": files.notes}


def criteo(rows):
    """The label follows the size of I1, and whether C1 and C2 agree, which no linear model can see."""
    rng = np.random.default_rng(0)
    counts = rng.lognormal(2, 2, (rows, 13)).astype(int) - 1
    kinds = rng.integers(0, 6, (rows, 26))
    logits = np.where(kinds[:, 0] % 2 == kinds[:, 1] % 2, 2.5, -2.5) + np.where(counts[:, 0] > 6, 1, -1)
    labels = (rng.logistic(size=rows) < logits).astype(int)
    words = np.array([f"{word:08x}" for word in [0xAB12, *rng.integers(0, 2**32, 5)]])
    cells = np.column_stack([labels.astype(str), counts.astype(str), words[kinds]])
    cells[:, 2:14][rng.random((rows, 12)) < 0.2] = ""
    cells[:, 16:][rng.random((rows, 24)) < 0.2] = ""
    return "".join("\t".join(row) + "\n" for row in cells)


SAVED = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "capitals": str.upper,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n"),
    "empty column": lambda text: text.replace("\n", ",\n"),
    "title": lambda text: "Export of 1 May, by Zoë\n\n" + text,
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("saved", SAVED)
def test_files_read_alike_however_they_were_saved(load, saved, header):
    expected = {"label": [1, 0, 1, 0], "user": [7, 7, 2, 10], "movie": [30, 4, 30, 500], "notes": []}
    assert load({"file": SAVED[saved](RATINGS if header else ROWS)}) == expected
    clicks = criteo(20)
    assert load({"file": SAVED[saved](HEADER * header + clicks.replace("\t", ","))}) == load({"file": clicks})


@pytest.mark.parametrize(
    "files",
    [
        {"ratings.dat": ROWS.replace(",", "::"), "tags.dat": "1::2::funny::900\n"},
        {"u.data": ROWS.replace(",", "\t"), "u1.base": "1\t2\t3\t900\n"},
        {"mine.csv": "Rating,Item ID,user_id\n4,30,7\n3.5,4,7\n5,30,2\n.5,500,10\n"},
        {"joined.csv": RATINGS.replace("\n2,", "\nuserId,movieId,rating,timestamp\n2,")},
    ],
)
def test_each_form_of_movielens(load, files):
    assert load(files) == load({"ratings.csv": RATINGS})


@pytest.mark.parametrize("name", ["", "ratings.csv"])
def test_genres_come_from_beside_the_ratings(load, name):
    movies = 'movieId,title,genres\n4,"Up, Again (1999)",Drama\n30,Été (2001),Drama|War\n'
    found = load({"ratings.csv": RATINGS, "movies.csv": movies}, name)
    drama, war = found["genre1"][0], found["genre2"][0]
    assert len({-1, drama, war}) == 3
    assert (found["genre1"], found["genre2"]) == ([drama, drama, drama, -1], [war, -1, war, -1])
    old = "4::Up: Again (1999)::Drama\n30::Été (2001)::Drama|War\n".encode("latin-1")
    assert load({"ratings.csv": RATINGS, "movies.dat": old}, name) == found


def test_criteos_cells(load):
    cells = [("", ""), ("-1", "00ab12cd"), ("0", "AB12CD"), ("2.0", "NA"), ("1000", "68fd1e64"), ("1001", "68fd1e64")]
    text = "".join("\t".join(["1", *[count] * 13, *[word] * 26]) + "\n" for count, word in cells)
    found = load({"day_0": text})
    assert found["I13"] == [-4, -1, 0, 2, 49, 49]
    assert found["C26"] == [-1, 0xAB12CD, 0xAB12CD, -1, 0x68FD1E64, 0x68FD1E64]


def test_a_word_has_one_id_however_its_accents_are_composed_and_shares_it_with_no_other(load):
    words = ["caf\u00e9".encode(), "CAFE\u0301".encode(), b"caf\xe8", b"caf\xea"]
    found = load({"day_0": b"".join(b"\t".join([b"1"] * 14 + [word] * 26) + b"\n" for word in words)})["C1"]
    assert found[0] == found[1]
    assert len(set(found)) == 3


def test_ids_keep_all_their_bits(load):
    users = [2**63 - 1, 2**63 - 2, -(2**63), 0]
    assert load({"file": "".join(f"{user},7.0,4,900\n" for user in users)})["user"] == users


def test_the_stream_gives_each_row_once_and_goes_on_from_any_position(example, tmp_path, monkeypatch):
    rows = [f"{number},1,{number % 2 * 5},900\n" + "\n" * (number % 9 == 0) for number in range(120)]
    (tmp_path / "a.csv").write_text(RATINGS.removesuffix(ROWS) + "".join(rows[:50]))
    (tmp_path / "b.gz").write_bytes(gzip.compress("".join(rows[50:]).encode()))
    monkeypatch.setattr(example("delimited"), "BLOCK_ROWS", 7)
    monkeypatch.setattr(example("stream"), "WINDOW_CELLS", 50)
    monkeypatch.setattr(example("stream"), "TESTED_ROWS", 100)
    stream = example("stream").ClickStream(example("clicks").ClickFiles([tmp_path]), seed=0)
    held_out, first = [user for ids, _ in stream.held_out() for user in ids[:, 0].tolist()], [row[1] for row in stream]
    assert sorted(held_out + first) == list(range(120))
    assert 10 < len(held_out) < 30
    assert max(held_out) < 100
    for count in range(len(first) + 1):
        before, after = iter(stream), iter(stream)
        given = list(itertools.islice(before, count))
        after.load_state_dict(before.state_dict())
        assert [row[1] for row in [*given, *after]] == first
    stream.set_epoch(1)
    second = [row[1] for row in stream]
    assert second != first
    assert sorted(second) == sorted(first)


def test_a_folder_of_shards_is_read_in_order(load, example, monkeypatch):
    rows = criteo(30).splitlines(keepends=True)
    whole = load({"all": "".join(rows)})
    monkeypatch.setattr(example("delimited"), "BLOCK_ROWS", 7)
    shards = {"day_1.gz": gzip.compress("".join(rows[10:]).encode()), "day_0": "".join(rows[:10]), "_SUCCESS": ""}
    assert load(shards) == whole
    [note] = load(shards | {"test.txt": "".join(row[2:] for row in rows)})["notes"]
    assert "test.txt was left out" in note


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "has a header but no rows"),
        ("film,viewer,stars,when\n" + ROWS, "starts with 'film,viewer,stars,when'.* expected .* userId"),
        (RATINGS.encode("utf-16"), "is UTF-16 or not text"),
        (HEADER.replace("C7,", ""), "has no column C7"),
        ("yes" + criteo(2)[1:], "line 1: label is 'yes'"),
        (RATINGS.replace("3.5", "good"), "line 3: rating is 'good', expected a number from 0 to 5"),
        (RATINGS.replace("3.5", ""), "line 3: rating is ''"),
        (RATINGS.replace("3.5", "3,5"), "line 3: expected 4 cells, found 5"),
        (RATINGS.replace("500", "1.000"), "line 5: movieId is '1.000', expected a whole number"),
        (RATINGS.replace("500", "1.23457E+15"), "line 5: movieId .* with all its digits"),
        (RATINGS.replace("500", str(2**63)), "line 5: movieId .* up to 64 bits"),
        (criteo(2) + "1\t5\n", "line 3: expected 40 cells, found 2"),
        (criteo(2) + "2" + "\t" * 39, "line 3: label is '2', expected 0 or 1"),
        (criteo(2) + "1\t0.25" + "\t" * 38, "line 3: I1 is '0.25', expected a whole number"),
        (gzip.compress(criteo(100).encode())[:-20], "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 70 else "file",
)
def test_a_bad_file_is_refused_with_its_cause(load, example, content, message):
    with pytest.raises(example("delimited").DataError, match=message):
        load({"file": content}, "file")


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ({}, "", "has no file of ratings or clicks"),
        ({}, "absent", "absent cannot be read: No such file"),
        ({"a": RATINGS, "b": criteo(2)}, "", "mix MovieLens and Criteo"),
        ({"ratings.csv": RATINGS, "movies.csv": "id,name\n"}, "", "movies.csv is not .* movieId, title, genres"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(load, example, files, name, message):
    with pytest.raises(example("delimited").DataError, match=message):
        load(files, name)


def test_the_script_refuses_in_one_line(tmp_path):
    (tmp_path / "few.csv").write_text(RATINGS)
    done = subprocess.run([sys.executable, EXAMPLE / "train.py", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert "needs both labels" in done.stderr


def test_the_real_movielens_reads_as_in_pandas(example):
    import pandas

    data, frame = columns_of(example("clicks").ClickFiles([movielens()])), pandas.read_csv(movielens() / "ratings.csv")
    assert list(data) == ["label", "user", "movie", "genre1", "genre2", "genre3", "notes"]
    assert np.array_equal(data["label"], frame.rating >= 4)
    assert np.array_equal(data["user"], frame.userId)
    assert np.array_equal(data["movie"], frame.movieId)


@pytest.mark.parametrize("levels", [1, 3, 10**9])
def test_auc_is_scikit_learns(example, levels):
    from sklearn.metrics import roc_auc_score

    rng = np.random.default_rng(0)
    scores = rng.integers(0, levels, 1000) / levels
    labels = (rng.random(1000) < 0.1 + scores / 2).astype(np.float32)
    assert example("network").auc(labels, scores) == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)


def test_training_finds_a_signal_planted_in_criteos_format(covey):
    data = covey.folder / "day_0.gz"
    data.write_bytes(gzip.compress(criteo(10_000).encode()))
    script = [EXAMPLE / "train.py", data, "--epochs", 4, "--batch-size", 256]
    stdout = covey("launch", "--nproc-per-node", 2, "--out", "out", *script).stdout
    assert float(re.search(r"test AUC (0\.\d{4})\n\Z", stdout)[1]) > 0.88
    [factors] = map(load_file, covey.folder.rglob("factors.safetensors"))
    ids = factors["ids"][factors["features"] == 13]  # those of C1
    assert (len(ids), 0xAB12 in ids) == (6, True)
