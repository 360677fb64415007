"""Keeping a machine's other users out of Covey's folders, also of those that were there before."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from covey.core.storage import places
from covey.core.storage.files import locked

_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_OTHERS_ENTER = stat.S_IXGRP | stat.S_IXOTH


class FolderContents(NamedTuple):
    """All that a service keeps at the top of its folder."""

    folders: tuple[str, ...]  # which `occupied` makes
    made_private: tuple[str, ...]  # patterns for the rest, which is private from the start, or holds nothing private


@contextmanager
def occupied(folder: Path, holder: str, contents: FolderContents, *, is_shared: bool = False) -> Iterator[None]:
    """Take sole use of a service's folder, and keep other users from its `contents`, old and new.

    The folder itself is closed too, unless it `is_shared` or is plainly not the service's own, as a home folder is.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with locked(folder, holder):
        ours = {path for pattern in (*contents.folders, *contents.made_private) for path in folder.glob(pattern)}
        if not is_shared and _holds_only(folder, ours):
            with suppress(PermissionError):  # as on a volume that is root's; what is inside is private all the same
                make_private(folder)
        for path in filter(Path.exists, ours):
            make_private(path)
        for name in contents.folders:
            if not os.path.lexists(folder / name):
                private_folder(folder / name)
        yield


def _holds_only(folder: Path, ours: set[Path]) -> bool:
    """Whether a folder has no other use than to hold these paths."""
    real = folder.resolve()
    is_common = real.stat().st_mode & stat.S_ISVTX or real in (Path.cwd(), places.expanded("~").resolve())
    return not is_common and ours.issuperset(folder.iterdir())


def private_folder(folder: Path) -> None:
    """Make a folder that is its owner's alone, or make it so if it is there."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    make_private(folder)


def private_file(path: Path) -> None:
    """As `private_folder`, for a file that a library is about to open. SQLite gives its mode to the files beside it."""
    with suppress(FileExistsError):  # one that is there is not opened, since closing it would drop SQLite's locks
        path.touch(0o600, exist_ok=False)
    make_private(path)


def make_private(path: Path) -> None:
    """Take from other users all access to a file or a folder. Raises `PermissionError` if they keep any."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if not mode & _OTHERS:
        return
    with suppress(OSError):  # another user's, or on a file system without modes, which may also say nothing
        path.chmod(mode & ~_OTHERS)
    if path.stat().st_mode & _OTHERS and all(above.stat().st_mode & _OTHERS_ENTER for above in path.resolve().parents):
        problem = f"other users can read {path.name}, and its permissions cannot be changed"
        advice = "Use a folder that you own on another disk, or mount this one for you alone, as with dir_mode=0700"
        raise PermissionError(errno.EPERM, f"{problem}. {advice}", str(path))
