"""The launcher's JSON files: {"format": N, ..., "checksum": CRC-32 of the rest}. Format 1 had no checksum."""

import json
from pathlib import Path
from typing import Any

from covey.core.storage import files


def store(path: Path, record: dict[str, Any]) -> None:
    """Write a record with its checksum, in one durable step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    as_read = json.loads(json.dumps(record))  # whose keys are all text, and so sort as they will when it is checked
    with files.replacing(path) as draft:
        draft.write_text(json.dumps(files.with_json_checksum(as_read)))


def load(path: Path) -> dict[str, Any]:
    """Read a record. Raises `ValueError` if it is not as it was written."""
    record = json.loads(path.read_bytes())
    if not (files.is_whole_json(record, since=2) and "format" in record):
        raise ValueError("it does not match its checksum")
    return {key: value for key, value in record.items() if key != "checksum"}
