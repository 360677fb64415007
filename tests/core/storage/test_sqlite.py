"""Damage to a database is noticed before anything is written, and what a crash leaves is not taken for damage."""

import random
import re
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from covey.core.errors import Damaged
from covey.core.storage import files, sqlite, wal

FRAME = 24 + 4096


def connect(path):
    db = sqlite3.connect(path)
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA foreign_keys = ON")
    with db:
        db.execute("BEGIN")
        db.execute("CREATE TABLE rows (id INTEGER PRIMARY KEY, name TEXT UNIQUE, number REAL, data BLOB)")
        db.execute("CREATE TABLE parts (id INTEGER PRIMARY KEY REFERENCES rows ON DELETE CASCADE, n) WITHOUT ROWID")
        sqlite.start_checksum(db)
    sqlite.track(db)
    return db


@pytest.fixture
def crashed(tmp_path):
    """The files as a kill after 12 commits leaves them, with the last 6 only in the log."""
    (tmp_path / "live").mkdir()
    path = tmp_path / "live" / "a.db"
    count = sqlite.CountFile(path)
    with closing(connect(path)) as db:
        for number in range(12):
            with db:
                db.execute("INSERT INTO rows VALUES (NULL, ?, ?, ?)", (f"row {number}", number / 7, bytes(300)))
            count.record(db)
            if number == 5:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        shutil.copytree(path.parent, tmp_path / "odd ?#% name")
    return tmp_path / "odd ?#% name" / "a.db"


def beside(path, ending):
    return Path(f"{path}-{ending}")


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def verdict(path, is_expected=False):
    before = {one: one.read_bytes() for one in path.parent.iterdir()}
    refusal = None
    try:
        sqlite.check(path, is_expected=is_expected, advice="restore it")
    except Damaged as error:
        refusal = str(error)
    assert {one: one.read_bytes() for one in path.parent.iterdir()} == before
    assert refusal is None or re.search("a.db.*damaged.*; restore it$", refusal)
    return refusal


def rows(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT * FROM rows").fetchall()


def test_a_killed_database_is_whole_also_after_another_program_has_read_it(crashed):
    assert verdict(crashed, is_expected=True) is None
    assert len(rows(crashed)) == 12
    assert verdict(crashed, is_expected=True) is None


def test_no_database_is_a_new_start_only_where_nothing_shows_that_there_was_one(tmp_path):
    path = tmp_path / "a.db"
    assert verdict(path) is None
    assert "missing" in verdict(path, is_expected=True)
    path.touch()
    assert verdict(path) is None
    assert "empty" in verdict(path, is_expected=True)
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
    assert verdict(path) is None
    assert "empty" in verdict(path, is_expected=True)


@pytest.mark.parametrize("lost", ["wal", "count"])
def test_an_emptied_database_is_told_by_either_file_beside_it(crashed, lost):
    crashed.write_bytes(b"")
    beside(crashed, lost).unlink()
    assert "empty" in verdict(crashed)


def test_a_log_that_is_cut_flipped_or_deleted_has_lost_commits(crashed):
    log, rng = beside(crashed, "wal"), random.Random(0)
    whole = log.read_bytes()
    for at in [*range(32), len(whole) - FRAME, len(whole) - 1, *rng.sample(range(len(whole)), 20)]:
        for spoiled in (whole[:at], flipped(whole, at, rng.randrange(8))):
            log.write_bytes(spoiled)
            assert verdict(crashed), at
    log.unlink()
    assert "lost commits" in verdict(crashed)


def test_without_the_count_the_log_itself_tells_damage_from_a_torn_end(crashed):
    log = beside(crashed, "wal")
    whole = log.read_bytes()
    beside(crashed, "count").write_bytes(bytes(20))  # as after a power cut
    for at in (0, 9, 17, 30, 40, 32 + 4 * FRAME + 100):
        log.write_bytes(flipped(whole, at))
        assert "a.db-wal is damaged" in verdict(crashed)
    for torn in (whole[:-100], whole[:-FRAME], flipped(whole, len(whole) - FRAME - 100)):
        log.write_bytes(torn)
        assert verdict(crashed, is_expected=True) is None
    assert len(rows(crashed)) == 11


def test_a_flipped_bit_in_a_page_is_refused_or_changes_no_row(crashed):
    expected, rng = rows(crashed), random.Random(1)
    whole = crashed.read_bytes()
    refused = 0
    for at in [*range(100), *rng.sample([at for at, byte in enumerate(whole) if byte], 300)]:
        for ending in ("wal", "shm"):
            beside(crashed, ending).unlink(missing_ok=True)
        crashed.write_bytes(flipped(whole, at, rng.randrange(8)))
        if verdict(crashed):
            refused += 1
        else:
            with suppress(sqlite3.DatabaseError):  # SQLite's own refusal of a header
                assert rows(crashed) == expected, at
    assert refused > 250


@pytest.mark.parametrize("seed", range(3))
def test_the_checksum_follows_every_kind_of_change(tmp_path, seed):
    rng = random.Random(seed)
    values = [None, 0, 1, -0.0, 2.0, 0.1, 1e300, float("inf"), float("nan"), 2**63 - 1, "", "7", "é\0x", b"", b"\0\1"]
    statements = [
        "INSERT INTO rows VALUES (:id, :a, :b, :c), (:id + 1, :b, :c, :a)",
        "REPLACE INTO rows VALUES (:id, :a, :b, :c)",
        "INSERT INTO rows VALUES (:id, :a, :b, :c) ON CONFLICT DO UPDATE SET number = :c",
        "INSERT OR IGNORE INTO parts SELECT id, :a FROM rows",
        "UPDATE rows SET number = :a, data = :b WHERE id > :id",
        "DELETE FROM rows WHERE id = :id",
        "DELETE FROM parts",
    ]
    with closing(connect(tmp_path / "a.db")) as db:
        for _ in range(400):
            with suppress(sqlite3.IntegrityError):
                a, b, c = rng.choices(values, k=3)
                db.execute(rng.choice(statements), {"id": rng.randrange(9), "a": a, "b": b, "c": c})
            rng.choice([db.commit, db.rollback, lambda: None])()
            if not db.in_transaction and rng.random() < 0.1:
                assert verdict(tmp_path / "a.db") is None
    assert verdict(tmp_path / "a.db") is None


def test_any_bytes_can_be_surveyed_as_a_log(crashed):
    log, rng = beside(crashed, "wal"), random.Random(2)
    whole = log.read_bytes()
    for _ in range(100):
        log.write_bytes(whole[: rng.randrange(40)] + rng.randbytes(rng.randrange(3 * FRAME)))
        assert not wal.survey(log).has_commits


def test_a_trailer_notices_every_flipped_bit_and_every_cut():
    stored = b"".join(files.with_checksum([b"some", memoryview(b" bytes")]))
    assert files.verified(stored, "it") == b"some bytes"
    assert files.verified(b"older bytes", "it", may_lack=True) == b"older bytes"
    for at in range(len(stored)):
        for spoiled in (stored[:at], *(flipped(stored, at, bit) for bit in range(8))):
            with pytest.raises(Damaged, match="it is damaged"):
                files.verified(spoiled, "it")
