"""The files and folders that a run's settings and sites name. If one has changed, so has the run.

A setting may just as well name something that the run writes, such as a log or a cache. Those show themselves by
changing or appearing while the run is going, and are not compared from then on. If a folder only gains files, as from
a cache beside the data, those that it began with still are.
"""

import glob
import itertools
import os
import re
import stat
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from covey.core import files
from covey.federated.journal import DATABASE, Journal
from covey.protocol.states import JOURNAL

DATA_FILES = "data files"  # their key in the journal
FIRST_FILES = "first data files"  # the key of the files that each name began with, if the run has added others
_MOST_FILES = 20_000  # of one folder or pattern; later ones in name order are not compared
_MOST_BYTES = 256 << 20  # more than this under one name is compared by sizes and times, without being read
_MOST_CHARACTERS = 4096
_PAUSE_FACTOR = 200  # so that looking for the run's own writes never takes more than half a percent of it
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")  # as in "data/{client}.csv"

Listing = list[tuple[Path, int, int]]  # each file with its size and the time of its last change


class DataFiles:
    """What the text in `values` names on this machine, as it is when the run starts or resumes."""

    def __init__(self, journal: Journal, values: Iterable[object], *, is_forced: bool) -> None:
        self._journal = journal
        self._run_folder = journal.folder.parent.resolve()
        self._first_files: dict[str, list[str]] = journal.recall(FIRST_FILES) or {}
        listings = {name: self._list(name) for name in sorted(set(_texts(values)))}
        self._listings = {name: listing for name, listing in listings.items() if listing}
        recorded = journal.recall(DATA_FILES)
        self._is_recorded = recorded is not None
        self._recorded: dict[str, str | None] = recorded or {}  # None for what the run writes
        if self._is_recorded and journal.checkpoints() and not is_forced:  # the rounds began without these
            self._listings = {name: listing for name, listing in self._listings.items() if name in self._recorded}
        self._digests = {name: _digest(listing) for name, listing in self._listings.items() if self._is_input(name)}
        self._due = 0.0

    def changed(self) -> list[str]:
        """The names whose content is not what the committed rounds began with."""
        return [name for name, digest in self._digests.items() if self._recorded.get(name, digest) != digest]

    def record(self) -> None:
        """Take the files as they are now for the run's."""
        if not self._is_recorded or self._recorded | self._digests != self._recorded:
            self._recorded |= self._digests
            self._journal.record(DATA_FILES, self._recorded)
            self._is_recorded = True

    def drop_outputs(self, *, at_once: bool = False) -> None:
        """Stop comparing what has changed since the start. Call it before each commit, and at the end."""
        began = time.monotonic()
        if not self._digests or (began < self._due and not at_once):
            return
        for name in list(self._digests):
            first, now = self._listings[name], self._list(name)
            if not set(first) <= set(now):
                self._digests[name] = None
            elif first != now:
                self._first_files[name] = [str(path) for path, _, _ in first]
                self._journal.record(FIRST_FILES, self._first_files)
        self.record()
        self._digests = {name: digest for name, digest in self._digests.items() if digest}
        self._due = began + (time.monotonic() - began) * _PAUSE_FACTOR

    def _is_input(self, name: str) -> bool:
        return self._recorded.get(name, "") is not None

    def _list(self, name: str) -> Listing:
        """Empty files are left out: they are marks and locks, and hold no data."""
        listing = []
        paths = map(Path, self._first_files[name]) if name in self._first_files else self._files(name)
        for path in itertools.islice(paths, _MOST_FILES):
            with suppress(OSError):
                status = path.stat()
                if stat.S_ISREG(status.st_mode) and status.st_size:
                    listing.append((path, status.st_size, status.st_mtime_ns))
        return listing

    def _files(self, name: str) -> Iterator[Path]:
        pattern = os.path.expanduser(name)  # noqa: PTH111
        is_pattern = not os.path.lexists(pattern) and Path(_PLACEHOLDER.sub("", pattern).strip("*?")).name
        matches = glob.iglob(_PLACEHOLDER.sub("*", pattern), recursive=True) if is_pattern else [pattern]  # noqa: PTH207
        for match in sorted(itertools.islice(matches, _MOST_FILES)):
            path = Path(match).resolve()
            if path.is_relative_to(self._run_folder) or Path.cwd().is_relative_to(path):
                continue  # a folder such as "." or "/tmp" holds far more than the run's data
            yield Path(match)
            yield from _walk(Path(match))


def _walk(top: Path) -> Iterator[Path]:
    """In name order, without hidden files, Python's caches and the folders of runs."""
    for parent, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if _may_hold_data(Path(parent, name)))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _may_hold_data(folder: Path) -> bool:
    return not (folder.name.startswith((".", "__pycache__")) or os.path.lexists(folder / JOURNAL / DATABASE))


def _texts(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, Mapping):
            yield from _texts(value.values())
        elif isinstance(value, list | tuple):
            yield from _texts(value)
        elif isinstance(value, str | os.PathLike):
            text = os.fsdecode(value)
            if text.isprintable() and 0 < len(text) <= _MOST_CHARACTERS:
                yield text


def _digest(listing: Listing) -> str | None:
    """It has the files' own names but not their folders', so that a run can move together with its data."""
    is_read = sum(size for _, size, _ in listing) <= _MOST_BYTES
    crc = 0
    for path, size, changed in listing:
        crc = zlib.crc32(repr((path.name, size, is_read or changed // 10**9)).encode(), crc)
        if is_read:
            with suppress(OSError):
                crc = files.crc32(path, crc)
    return f"{crc:08x}"
