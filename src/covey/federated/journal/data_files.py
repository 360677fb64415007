"""The files and folders that a run's settings and sites name. If one has changed, so has the run.

A setting may just as well name something that the run writes, such as a log or a cache. A file that appears while the
run is going, or that the run itself changes, is not compared from then on. All the others that it began with still are.
"""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

from covey.core.storage import files
from covey.federated.journal.database import Journal
from covey.protocol.job_files import data_listing
from covey.protocol.job_files.data_listing import PAUSE_FACTOR, Listing, listed, named_by

DATA_FILES = "data files"  # their key in the journal
FIRST_FILES = "first data files"  # the key of the data that each name began with, if the run has written files there
_MOST_CHARACTERS = 4096


class DataFiles:
    """Checks that the files and folders named in `values` are the same when a run resumes as when it began."""

    def __init__(self, journal: Journal, values: Iterable[object], *, is_forced: bool) -> None:
        self._journal = journal
        self._run_folder = journal.folder.parent.resolve()
        self._first_files: dict[str, list[str]] = journal.recall(FIRST_FILES) or {}
        listings = {name: self._list(name) for name in sorted(set(_texts(values)))}
        self._listings = {name: listing for name, listing in listings.items() if listing}
        recorded = journal.recall(DATA_FILES)
        self._is_recorded = recorded is not None
        self._recorded: dict[str, str | None] = recorded or {}  # None for what the run writes
        # Where the run has written files of its own, it may have deleted the first ones too.
        empty = sorted(listings.keys() - self._listings.keys() - self._first_files.keys())
        self._gone = [name for name in empty if self._recorded.get(name)]
        if self._is_recorded and journal.checkpoints() and not is_forced:  # the rounds began without these
            self._listings = {name: listing for name, listing in self._listings.items() if name in self._recorded}
        self._listings = {name: listing for name, listing in self._listings.items() if self._is_input(name)}
        self._checksum = cache(files.crc32)  # of each file as it was at the start
        self._digests = {name: self._digest(listing) for name, listing in self._listings.items()}
        paths = {path for listing in self._listings.values() for path, _, _ in listing}
        self._use = None
        if paths:
            from covey.federated.journal.file_use import FileUse

            self._use = FileUse(paths)
        self._due = 0.0

    def close(self) -> None:
        """Stop looking out for the run's own writes."""
        if self._use:
            self._use.close()

    def changed(self) -> list[str]:
        """Return the names whose content differs from what the committed rounds began with."""
        other = [name for name, digest in self._digests.items() if self._recorded.get(name, digest) != digest]
        return [*other, *self._gone]

    def record(self, others: Mapping[str, object] | None = None) -> None:
        """Record the files' digests as the ones to compare with. `others` are recorded in the same commit."""
        if others or self._gone or not self._is_recorded or self._recorded | self._digests != self._recorded:
            while self._gone:
                del self._recorded[self._gone.pop()]
            self._recorded |= self._digests
            self._journal.record_all({**(others or {}), DATA_FILES: self._recorded})
            self._is_recorded = True

    def drop_outputs(self, *, at_once: bool = False) -> None:
        """Stop comparing what the run has written. Call it before each commit, and at the end."""
        began = time.monotonic()
        if not self._use or (began < self._due and not at_once):
            return
        for name in list(self._digests):
            first, now = self._listings[name], self._list(name)
            changed = [path for path, _, _ in set(first) - set(now)]
            outputs = self._use.outputs(changed) if changed else set()
            if outputs:
                self._listings[name] = first = [entry for entry in first if entry[0] not in outputs]
                self._digests[name] = self._digest(first)
            has_gained = not {path for path, _, _ in now} <= {path for path, _, _ in first}
            if first and (outputs or has_gained):
                self._first_files[name] = [str(path) for path, _, _ in first]
                self._journal.record(FIRST_FILES, self._first_files)
        self.record()
        self._digests = {name: digest for name, digest in self._digests.items() if digest}
        self._due = began + (time.monotonic() - began) * PAUSE_FACTOR

    def _digest(self, listing: Listing) -> str | None:
        return data_listing.digest(listing, self._checksum) if listing else None

    def _is_input(self, name: str) -> bool:
        return self._recorded.get(name, "") is not None

    def _list(self, name: str) -> Listing:
        if name in self._first_files:
            return listed(map(Path, self._first_files[name]))
        return listed(named_by(name, self._run_folder))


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
