"""The launcher's JSON files: {"format": N, ..., "checksum": SHA-256 of the rest}. Format 1 had no checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

from covey.core import files


def store(path: Path, record: dict[str, Any]) -> None:
    """Write a record with its checksum, in one durable step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as draft:
        draft.write_text(json.dumps({**record, "checksum": _checksum(record)}))


def load(path: Path) -> dict[str, Any]:
    """Read a record. Raises `ValueError` if it is not as it was written."""
    record = json.loads(path.read_bytes())
    if not isinstance(record, dict):
        raise ValueError("it is no record")
    checksum = record.pop("checksum", None)
    is_unchecked = checksum is None and record.get("format") == 1
    if not is_unchecked and checksum != _checksum(record):
        raise ValueError("it does not match its checksum")
    return record


def _checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record).encode()).hexdigest()
