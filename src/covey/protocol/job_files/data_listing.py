"""Listing the data files that a setting or an argument names, and telling whether their content has changed."""

import glob
import itertools
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from covey.core.storage import files
from covey.protocol.states import JOURNAL

PAUSE_FACTOR = 200  # so that looking for a run's own writes never takes more than half a percent of it
_MOST_FILES = 20_000  # of one folder or pattern; later ones in name order are not compared
_MOST_BYTES = 256 << 20  # more than this under one name is compared by sizes and times, without being read
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")  # as in "data/{client}.csv"

Listing = list[tuple[Path, int, int]]  # each file with its size and the time of its last change


def listed(paths: Iterable[Path]) -> Listing:
    """The size and time of each of these files. Empty ones are left out: they are marks and locks, and hold no data."""
    listing = []
    for path in itertools.islice(paths, _MOST_FILES):
        with suppress(OSError):
            status = path.stat()
            if stat.S_ISREG(status.st_mode) and status.st_size:
                listing.append((path, status.st_size, status.st_mtime_ns))
    return listing


def named_by(name: str, out: Path | None) -> Iterator[Path]:
    """What a file's name, a folder's or a pattern stands for, unless that is within the run's own folder `out`."""
    pattern = os.path.expanduser(name)  # noqa: PTH111
    is_pattern = not os.path.lexists(pattern) and Path(_PLACEHOLDER.sub("", pattern).strip("*?")).name
    matches = glob.iglob(_PLACEHOLDER.sub("*", pattern), recursive=True) if is_pattern else [pattern]  # noqa: PTH207
    for match in sorted(itertools.islice(matches, _MOST_FILES)):
        path = Path(match).resolve()
        if (out and path.is_relative_to(out)) or Path.cwd().is_relative_to(path):
            continue  # a folder such as "." or "/tmp" holds far more than the run's data
        yield Path(match)
        yield from walk(Path(match))


def walk(top: Path) -> Iterator[Path]:
    """The files below a folder, in name order, without hidden files, Python's caches and federated runs' folders."""
    for parent, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if _may_hold_data(Path(parent, name)))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def digest(listing: Listing, checksum: Callable[[Path], int] = files.crc32) -> str:
    """A checksum of a listing. It has the files' names but not their folders', so that a run can move with its data."""
    is_read = sum(size for _, size, _ in listing) <= _MOST_BYTES
    crc = 0
    for path, size, changed in listing:
        crc = zlib.crc32(repr((path.name, size, is_read or changed // 10**9)).encode(), crc)
        if is_read:
            with suppress(OSError):
                crc = zlib.crc32(checksum(path).to_bytes(4), crc)
    return f"{crc:08x}"


def _may_hold_data(folder: Path) -> bool:
    return not (folder.name.startswith((".", "__pycache__")) or os.path.lexists(folder / JOURNAL / "journal.db"))
