"""Writes a Flower app's metrics.jsonl. The journal has its lines too, so the file can always be made again."""

import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from covey.federated.journal.commits import CommitTracker
from covey.federated.journal.run_folder import RunFolder
from covey.protocol.states import METRICS

_APP_METRICS = "app_metrics.jsonl"


class MetricsFile:
    """Writes lines to the journal and to the file, on the thread that has made it.

    On a coordinator the run's folder is the app's working folder, where it may write a metrics.jsonl of its own. The
    name is then lent to the app until the run ends, as a link to `_APP_METRICS`.
    """

    def __init__(self, folder: RunFolder, commits: CommitTracker) -> None:
        self._folder, self._commits = folder, commits
        self._path = folder.path.resolve() / METRICS
        self._owner, self._lock = threading.get_ident(), threading.Lock()
        self._written = 0  # lines
        self._drafts: list[str] = []
        self._is_whole = True
        folder.prepare_metrics()
        sys.addaudithook(self._lend_if_opened)

    def lacks(self, lines: Sequence[str]) -> bool:
        """Whether some of these lines have not been written yet."""
        return self._written < len(lines)

    def write(self, lines: list[str], drafts: Sequence[str], is_last: bool) -> None:
        """Write the new ones among `lines`, which are all the run's so far.

        `drafts` follow them in the journal only, until the next call.

        After a `DiskError` or Ctrl-C it can be called again.
        """
        with self._lock:
            is_lent = self._path.is_symlink() and not is_last
            is_whole = self._is_whole and not self._path.is_symlink()
            new = lines[self._written :]
            drafts = drafts if is_whole or is_lent else ()
            if is_last or drafts or new != self._drafts:  # or else a round has ended as its draft said
                self._commits.record([*new, *drafts], after=self._written)
            self._drafts = list(drafts)
            self._written, self._is_whole = len(lines), False
            if is_lent:
                return
            if is_whole:
                self._folder.append_metrics(new)
            else:
                self._folder.rewrite_metrics()
            self._is_whole = True

    def _lend_if_opened(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook, called before any file is opened. It redirects the app's own writes to metrics.jsonl."""
        if event != "open" or threading.get_ident() == self._owner:
            return
        name, _, flags = arguments
        if isinstance(name, int) or not flags & (os.O_WRONLY | os.O_RDWR):
            return
        path = Path(os.fsdecode(name))
        if path.name == METRICS and path.parent.resolve() == self._path.parent:
            with self._lock:
                if not self._path.is_symlink():
                    self._path.unlink(missing_ok=True)
                    self._path.symlink_to(_APP_METRICS)
