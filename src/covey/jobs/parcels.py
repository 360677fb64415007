"""The folders that go with a job, as bundles."""

import os
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

from covey.core import places, remote
from covey.core.blobs import digest_of
from covey.core.errors import UsageError
from covey.core.units import show_size
from covey.protocol import bundle, earlier_files
from covey.protocol.following import patiently
from covey.protocol.link import Link
from covey.protocol.transfers import upload


class Parcels:
    def __init__(self, scratch: Path, *, stays_here: bool) -> None:
        self.stays_here = stays_here  # the job runs on this machine, so folders can be used where they lie
        self._scratch = scratch
        self._archives: dict[str, Path] = {}
        self._contents: dict[str | None, tuple[Path, list[Path]]] = {}

    def pack(self, root: Path, paths: Iterable[Path], entry: Path, stand_in: Path | None = None) -> str:
        paths = list(paths)
        bundle.pack(root, paths, entry, archive := self._scratch / os.urandom(4).hex(), stand_in)
        self._archives[digest := digest_of(archive)[0]] = archive
        self._contents[digest] = (root, paths)
        return digest

    def pack_outputs(self, out: Path, paths: Collection[Path]) -> str:
        """Bundle an earlier job's files, with their times."""
        earlier_files.write_times(out, paths, times := self._scratch / earlier_files.TIMES)
        return self.pack(out, paths, out / earlier_files.TIMES, times)

    def contents(self, digest: str | None) -> dict[Path, Path]:
        """The files of one of these bundles, by their names within it."""
        root, paths = self._contents.get(digest, (Path(), []))
        return {Path(os.path.relpath(path, root)): path for path in paths}

    def root(self, digest: str | None) -> Path:
        """The folder that one of these bundles was made from."""
        return self._contents.get(digest, (Path(), []))[0]

    def input(self, name: str, place: str) -> str:
        """All of a folder goes, whatever git ignores: data is usually among that."""
        if "://" in place and not (self.stays_here and remote.local_path(place)):
            return place
        place = str(remote.local_path(place) or place)
        if not (folder := places.expanded(place)).is_dir():
            problem = "is a file; give its folder" if folder.exists() else "does not exist"
            raise UsageError(f"the input {name!r}: {place} {problem}")
        if self.stays_here:
            return url_of(folder)
        paths, size = [], 0
        for parent, inner, names in os.walk(folder):
            if link := next((name for name in inner if Path(parent, name).is_symlink()), None):
                raise UsageError(f"the input {name!r} holds {link}, a link to a folder; make that an input of its own")
            paths += (found := [Path(parent, name) for name in names])
            size += sum(path.stat().st_size for path in found if path.exists())
            if size > bundle.MAX_BYTES or len(paths) > bundle.MAX_FILES:
                raise UsageError(
                    f"the input {name!r} is more than the {show_size(bundle.MAX_BYTES)} or {bundle.MAX_FILES:,} files "
                    "that can be sent with a job; give a URL, such as file:///data for a folder that the nodes have"
                )
        if not paths:
            raise UsageError(f"the input {name!r}: {place} has no files")
        return self.pack(folder, paths, min(paths))

    def send(self, link: Link) -> None:
        for digest, archive in self._archives.items():
            patiently(partial(upload, link, archive, digest))


def url_of(folder: Path) -> str:
    return f"file://{places.expanded(folder).resolve()}"
