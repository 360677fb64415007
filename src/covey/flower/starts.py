"""Keeps a Flower app's files on a coordinator, which starts the app over if its process is lost.

A ServerApp keeps its progress in its own variables, so there is nothing to resume from. What the earlier start had
reached may be better than what the next one does, so it is first put aside in a folder `start-N`.
"""

import logging
import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from covey.core.errors import CoveyError
from covey.core.storage import files
from covey.federated.journal.run_folder import RunFolder, writing
from covey.protocol.states import BESIDE_THE_APPS, JOURNAL, LAST_SENT, MODEL, TIMELINE

logger = logging.getLogger("covey")

_MAX_STARTS = 5  # or a ServerApp that always crashes would be started for ever
_STARTS, _BEGAN = "flower starts", "flower began"  # in the journal
_BESIDE_CODE = "app"
_PAUSE_FACTOR = 500
_NOT_FOR_THE_APP = (MODEL, BESIDE_THE_APPS, LAST_SENT, TIMELINE)


class AttemptFiles:
    """Counts the starts of a Flower app, puts the previous one's files aside, and saves those of this one.

    `code` is the app's folder, if that is deleted when the job ends.
    """

    def __init__(self, folder: RunFolder, code: Path | None) -> None:
        self._folder, self._code = folder, code
        journal = folder.journal
        self.number = int(journal.recall(_STARTS) or 0) + 1
        self._began: int = journal.recall(_BEGAN) or time.time_ns()
        self._rescued: dict[Path, tuple[int, int]] = {}  # each with its time and size
        self._rescue_at = 0.0
        if self.number > 1:
            self.rescue_files()
        if self.number > _MAX_STARTS:
            raise CoveyError(f"the Flower app was cut short {_MAX_STARTS} times, and has to start over each time")
        with writing(folder.path):
            if self.number > 1:
                self._put_aside(folder.path / _name_of(self.number - 1))
            journal.record(_BEGAN, self._began)
            journal.record(_STARTS, self.number)

    def rescue_files(self) -> None:
        """Copy the files that the app has written beside its code into the run's folder."""
        if self._code is None:
            return
        with writing(self._folder.path):
            for path in _files_under(self._code):
                with suppress(FileNotFoundError):  # the app has just deleted it
                    status = path.stat()
                    version = status.st_mtime_ns, status.st_size
                    if status.st_mtime_ns >= self._began and self._rescued.get(path) != version:
                        _copy(path, self._folder.path / _BESIDE_CODE / path.relative_to(self._code))
                        self._rescued[path] = version

    def rescue_files_if_due(self) -> None:
        """As `rescue_files`, but seldom enough to cost the run nothing. A cancel leaves no time for it."""
        if time.monotonic() >= self._rescue_at:
            began = time.thread_time()  # which a busy machine does not stretch
            self.rescue_files()
            self._rescue_at = time.monotonic() + (time.thread_time() - began) * _PAUSE_FACTOR

    def _put_aside(self, aside: Path) -> None:
        """The app's own files are copied and not moved, since it may go on from a checkpoint among them."""
        run = self._folder.path
        if not aside.exists():  # or else this was cut short once before
            draft = run / f".{aside.name}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            for path in _files_under(run, but={JOURNAL, *map(_name_of, range(_MAX_STARTS))}):
                _copy(path, draft / path.relative_to(run))
            draft.rename(aside)
            files.sync(run)
        for name in _NOT_FOR_THE_APP:
            (run / name).unlink(missing_ok=True)
        self._folder.journal.rewind(0)
        self._folder.rewrite_metrics()
        logger.warning("a Flower app cannot resume, so it starts over; what it had reached is kept in %s/", aside.name)


def _name_of(start: int) -> str:
    return f"start-{start}"


def _files_under(root: Path, but: Collection[str] = ()) -> Iterator[Path]:
    """Without links, hidden files, Python's caches, and what has one of the names in `but` at the top."""
    for entry in list(os.scandir(root)):
        if entry.name.startswith(".") or entry.name in ("__pycache__", *but):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _files_under(Path(entry))
        elif entry.is_file(follow_symlinks=False):
            yield Path(entry)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(target) as draft:
        shutil.copy2(source, draft)
