"""The record of what a job's workers have written on this node. They append to it, and their launcher follows it.

It lies in the run's folder, so a command that is started again still knows which files are the job's.
"""

import os
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from covey.elastic.messages.codec import decode_lines, encode
from covey.elastic.messages.files import JournalEntry, JournalSetup

SETUP_FILE, READS_SOCKET = ".journal-setup", ".reads"  # in the launcher's scratch folder


class WriteJournal:
    """One process's view of the journal."""

    def __init__(self, setup: JournalSetup) -> None:
        self.setup = setup
        self.writes: Counter[str] = Counter()  # how often each name has been made
        self.changed_in: dict[str, int] = {}  # the last attempt that has touched each of those
        self._prefixes = [(name, f"{folder}/") for name, folder in setup.folders.items()]
        self._read, self._turn = 0, threading.Lock()

    def name_of(self, path: str) -> str:
        """Return the name that a full path has on all nodes."""
        for name, prefix in self._prefixes:
            if path.startswith(prefix):
                return f"{name}/{path.removeprefix(prefix)}"
        return path

    def path_of(self, name: str) -> Path:
        """Return where the file of this name lies."""
        folder, _, below = name.partition("/")
        return self.setup.folders[folder] / below if folder in self.setup.folders else Path(name)

    def append(self, entry: JournalEntry) -> None:
        """Add a line, in one write, since other workers do so too."""
        fd = os.open(self.setup.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(fd, encode(entry) + b"\n")
        finally:
            os.close(fd)

    def follow(self) -> list[JournalEntry]:
        """Take in the new lines, and return them, with one for each of the job's files in a folder that has moved."""
        entries = []
        with self._turn, suppress(FileNotFoundError), self.setup.path.open("rb") as lines:
            lines.seek(self._read)
            found, length = decode_lines(lines, JournalEntry)
            self._read += length
            for entry in found:
                entries += self._take(entry)
        return entries

    def _take(self, entry: JournalEntry) -> list[JournalEntry]:
        inside = [name for name in self.writes if name.startswith(f"{entry.source}/")] if entry.source else []
        entries = [entry, *(replace(entry, name=entry.name + name.removeprefix(entry.source)) for name in inside)]
        for one in entries:
            if one.is_made:
                self.writes[one.name] += 1
            if one.name in self.writes:
                self.changed_in[one.name] = one.attempt
        return entries
