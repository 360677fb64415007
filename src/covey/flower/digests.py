"""Records the SHA-256 of each model file as it is written, so that damage is noticed later. It needs no Flower.

The app may move, copy or replace such a file, so it is known by its size and its time, and not by its name.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from covey.core.storage import files
from covey.protocol.states import JOURNAL
from covey.protocol.stored_files import StoredFile

_LIST = Path(JOURNAL, "model-digests.jsonl")


def note_digest(run: Path, draft: Path, data: bytes) -> None:
    """Record that `draft` holds `data`. Call it before the draft takes the model's name."""
    record = {"format": 1, "size": len(data), "time": draft.stat().st_mtime_ns}
    record = files.with_json_checksum({**record, "digest": hashlib.sha256(data).hexdigest()})
    with (run / _LIST).open("a") as file:
        # Twice, or damage here would hide damage to the model. The empty lines keep a spoilt line from the next.
        file.write(f"\n\n{json.dumps(record)}" * 2)


def damaged_models(run: Path, found: Mapping[str, StoredFile]) -> dict[str, str]:
    """Return the model files that do not match their recorded digests, each with the digest that it should have."""
    written = defaultdict(list)
    with suppress(FileNotFoundError), (run / _LIST).open("rb") as file:
        for line in file:
            with suppress(ValueError):
                record = json.loads(line)
                if files.is_whole_json(record, since=1):
                    written[record["size"], record["time"]].append(record["digest"])
    damaged = {}
    for name, stored in found.items():
        digests = written.get((stored.size, stored.modified))
        if name.endswith(".safetensors") and digests and stored.digest not in digests:
            damaged[name] = digests[-1]
    return damaged
