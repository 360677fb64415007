"""Bringing the privacy ledger of a journal in format 2 up to date, so that it tells what was really spent."""

import json
import math
import sqlite3
from contextlib import suppress
from pathlib import Path

from covey.core.values import codec

# Format 2 paid for a move of 1/2 in adaptive clipping's count, which one client can move by 1. The count's deviation
# was 1.6 noise multipliers, or more in a large cohort, whose size was not recorded.
_EXCESS = math.sqrt(1 + (1 - 0.5**2) / 1.6**2)


def charge_for_adaptive_clipping(db: sqlite3.Connection, seals: Path) -> None:
    """Raise the cost of each charge that may have been made with `clip_quantile`."""
    has_noted_clip = db.execute("SELECT 1 FROM notes WHERE key LIKE 'clip/%'").fetchone()
    if not (has_noted_clip or any(map(_holds_next_clip, seals.glob("[!.]*")))):
        return
    fixed = {place for place, line in _rounds(db).items() if "clip" not in line}
    for number, loop, round, text in db.execute("SELECT number, loop, round, charge FROM charges").fetchall():
        if (loop, round) not in fixed:
            charge = [*json.loads(text)[:7], None, None, False, _EXCESS]  # the fields of `Charge`
            db.execute("UPDATE charges SET charge = ? WHERE number = ?", (json.dumps(charge), number))


def has_charges(db: sqlite3.Connection) -> bool:
    """Whether the run has had a private exchange."""
    return bool(db.execute("SELECT 1 FROM charges").fetchone())


def has_rounds_without_charge(db: sqlite3.Connection) -> bool:
    """Whether the run has committed a round with no private exchange. Whom that asked was not recorded."""
    return bool(_rounds(db).keys() - set(db.execute("SELECT loop, round FROM charges")))


def _rounds(db: sqlite3.Connection) -> dict[tuple[int, int], dict[str, object]]:
    lines = ((loop, json.loads(line)) for loop, line in db.execute("SELECT loop, line FROM metrics"))
    return {(loop, line["round"]): line for loop, line in lines if line.get("round")}


def _holds_next_clip(seal: Path) -> bool:
    """An exchange that has not committed has left its value, the next clip and the clients' states in a seal."""
    with suppress(codec.Undecodable):  # which is told when the seal is needed
        match codec.load(seal):
            case [[_, float(), dict()], _]:
                return True
    return False
