"""The folder of a node, a device or a `covey worker`: what Covey keeps in it, and taking it over."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from covey.core.errors import UsageError
from covey.core.storage import private_files

_CONTENTS = private_files.FolderContents(
    folders=("apps", "cache", "environments", "logs", "out", "work"),
    made_private=("jobs", "kept", "device.db*", "device.damaged*", "node.json", "noise.key", "worker.token"),
)
_CLEARED = ("apps", "jobs", "work")  # what a start finds in these, it takes for the leftovers of a crash
_SIGNS_OF_USE = ("node.json", "noise.key", "cache/bundles", "logs/??????????.log")


@contextmanager
def occupied(folder: Path, holder: str, task_socket: Path | None = None) -> Iterator[None]:
    """Take sole use of the folder, and keep other users out. They may still pass through it to `task_socket`."""
    if not any(any(folder.glob(sign)) for sign in _SIGNS_OF_USE):
        for name in _CLEARED:
            if any(folder.glob(f"{name}/*")):
                raise UsageError(
                    f"{folder / name} holds files that are not Covey's, and a node deletes what it finds there; "
                    f"use a new folder, as in --dir {folder / 'covey'}"
                )
    is_shared = task_socket is not None and task_socket.resolve().is_relative_to(folder.resolve())
    with private_files.occupied(folder, holder, _CONTENTS, is_shared=is_shared):
        yield
