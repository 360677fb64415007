"""The files that a task writes beside its code, in the copy of the app that is deleted when its worker ends.

They stay at the site, in `out/RUN-app/`, and the run's next worker finds them beside its code again.
"""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from covey.core.errors import CoveyError
from covey.core.storage import files
from covey.protocol.bundles.bundle import opened, unpack

logger = logging.getLogger("covey")


class AppCopy:
    """One worker's copy of an app, in `apps/ID/` of the node's folder."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self.bundle, self.code = scratch / "bundle", scratch / "app"
        self._run = scratch / "run"  # holds the run's id, once the code is in place

    def set_up(self, run: str) -> None:
        """Unpack the bundle, and put back what the run's earlier workers have written."""
        unpack(self.bundle, self.code)
        with files.replacing(self._run) as draft:
            draft.write_text(run)
        kept = self._kept()
        for path in _files_under(kept):
            _move(path, self.code / path.relative_to(kept))

    def clear_away(self) -> None:
        """Keep what has been written, and delete the rest. What cannot be moved stays where it is."""
        files.make_removable(self._scratch)
        try:
            written = self._written() if self._run.exists() else []
            if written:
                kept = self._kept()
                for path in written:
                    _move(path, kept / path.relative_to(self.code))
                logger.info("the files that the app has written beside its code are in %s", kept)
        except OSError as error:
            logger.warning("the files that the app has written beside its code stay in %s: %s", self.code, error)
        else:
            files.remove_tree(self._scratch, ignore_errors=True)

    def _kept(self) -> Path:
        """Not in `out/RUN/`, where a task in a container could put a link to any folder of the host."""
        return self._scratch.parents[1] / "out" / f"{self._run.read_text()}-app"

    def _written(self) -> list[Path]:
        sent = {}
        with suppress(CoveyError, FileNotFoundError), opened(self.bundle) as (bundle, _):  # or else all are kept
            sent = {self.code / member.filename: member.CRC for member in bundle.infolist()}
        return [path for path in _files_under(self.code) if path not in sent or files.crc32(path) != sent[path]]


def _files_under(root: Path) -> Iterator[Path]:
    """The files in a tree, without links and Python's caches."""
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name != "__pycache__"]
        paths = (Path(parent, name) for name in names)
        yield from (path for path in paths if path.is_file() and not path.is_symlink())


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)
