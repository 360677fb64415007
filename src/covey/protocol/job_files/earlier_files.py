"""The files of an earlier job, sent with the job that goes on from them.

They travel as a bundle. A bundle keeps no times, so its entry, `times.json`, has each file's, in nanoseconds.
"""

import json
import stat
from collections.abc import Collection
from functools import partial
from pathlib import Path

from covey.core.errors import UsageError
from covey.core.storage import files
from covey.core.storage.blobs import PIECE_BYTES, BlobStore
from covey.protocol import stored_files
from covey.protocol.bundles import bundle
from covey.protocol.states import KEPT_FOLDERS
from covey.protocol.stored_files import StoredFile

TIMES = "times.json"
_MAX_TIMES_BYTES = 64 << 20


def write_times(out: Path, paths: Collection[Path], target: Path) -> None:
    """Write the bundle's entry for these files, which lie in the folder `out`."""
    target.write_text(json.dumps({path.relative_to(out).as_posix(): path.stat().st_mtime_ns for path in paths}))


def unpack(archive: Path, blobs: BlobStore) -> dict[str, StoredFile]:
    """Store each of the bundle's files as a blob, durably. Raises `UsageError` if it is no such bundle."""
    found = {}
    with bundle.opened(archive) as (zipped, entry):
        with zipped.open(entry) as stream:
            times = _read_times(stream.read(_MAX_TIMES_BYTES))
        for name, modified in times.items():
            try:
                member = zipped.getinfo(name)
            except KeyError:
                raise UsageError(f"the bundle of the earlier job's files lacks {name!r}") from None
            with zipped.open(member) as stream:
                digest = blobs.put(iter(partial(stream.read, PIECE_BYTES), b""))
            is_executable = bool(member.external_attr >> 16 & stat.S_IXUSR)
            found[name] = StoredFile(digest, member.file_size, modified, is_executable)
    if found:
        files.sync(*{blobs.path(file.digest) for file in found.values()}, blobs.folder)
    return found


def is_output(name: str) -> bool:
    """Whether a job can have saved a file under this name."""
    folder, _, rest = stored_files.own_name(name).partition("/")
    return files.stays_inside(name) and folder in KEPT_FOLDERS and bool(rest)


def _read_times(data: bytes) -> dict[str, int]:
    try:
        times = json.loads(data)
    except (ValueError, RecursionError):
        times = None
    if not isinstance(times, dict) or not all(
        is_output(name) and type(modified) is int and abs(modified) < 2**63 for name, modified in times.items()
    ):
        raise UsageError("the bundle of the earlier job's files has no valid list of them")
    return times
