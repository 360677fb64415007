"""Packing the code, inputs and earlier outputs that go with a job, and uploading them."""

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.core.storage import places, remote
from covey.core.storage.blobs import digest_of
from covey.core.text.units import show_size
from covey.protocol.bundles import bundle
from covey.protocol.client.following import patiently
from covey.protocol.client.link import Link
from covey.protocol.client.transfers import upload
from covey.protocol.job_files import earlier_files


class JobBundles:
    """The bundles of one job, kept in a scratch folder until they are uploaded. Each is known by its digest.

    Attributes:
        stays_here: The job runs on this machine, so folders can be used where they lie.
    """

    def __init__(self, scratch: Path, *, stays_here: bool) -> None:
        self.stays_here = stays_here
        self._scratch = scratch
        self._archives: list[tuple[Path, str, str | None]] = []  # each with its digest, and the line that announces it
        self._contents: dict[str | None, tuple[Path, list[Path]]] = {}

    def new_path(self) -> Path:
        """A path in the scratch folder, for an archive that the caller writes and then adds."""
        return self._scratch / os.urandom(4).hex()

    def add(self, archive: Path, description: str | None = None) -> str:
        """Take a finished archive, and return its digest. With a `description`, its upload is announced."""
        digest, size = digest_of(archive)
        announcement = f"sending {description}, {size / 1e3:,.0f} kB" if description else None
        self._archives.append((archive, digest, announcement))
        return digest

    def pack(self, root: Path, paths: Iterable[Path], entry: Path, stand_in: Path | None = None) -> str:
        """Bundle these files of `root`, and return the digest. The arguments are those of `bundle.pack`."""
        paths, archive = list(paths), self.new_path()
        bundle.pack(root, paths, entry, archive, stand_in)
        digest = self.add(archive)
        self._contents[digest] = (root, paths)
        return digest

    def pack_outputs(self, out: Path, paths: Collection[Path]) -> str:
        """Bundle an earlier job's files, with their times."""
        times = self._scratch / earlier_files.TIMES
        earlier_files.write_times(out, paths, times)
        return self.pack(out, paths, out / earlier_files.TIMES, times)

    def contents(self, digest: str | None) -> dict[Path, Path]:
        """The files of one of these bundles, by their names within it."""
        root, paths = self._contents.get(digest, (Path(), []))
        return {Path(os.path.relpath(path, root)): path for path in paths}

    def root(self, digest: str | None) -> Path:
        """The folder that one of these bundles was made from."""
        return self._contents.get(digest, (Path(), []))[0]

    def input(self, name: str, place: str) -> str:
        """Return what a spec says for an input: a URL, or the digest of a new bundle.

        All of a folder goes, whatever git ignores: data is usually among that.
        """
        if "://" in place and not (self.stays_here and remote.local_path(place)):
            return place
        place = str(remote.local_path(place) or place)
        folder = places.expanded(place)
        if not folder.is_dir():
            problem = "is a file; give its folder" if folder.exists() else "does not exist"
            raise UsageError(f"the input {name!r}: {place} {problem}")
        if self.stays_here:
            return url_of(folder)
        paths, size = [], 0
        for parent, inner, names in os.walk(folder):
            link = next((name for name in inner if Path(parent, name).is_symlink()), None)
            if link:
                raise UsageError(f"the input {name!r} holds {link}, a link to a folder; make that an input of its own")
            found = [Path(parent, name) for name in names]
            paths += found
            size += sum(path.stat().st_size for path in found if path.exists())
            if size > bundle.MAX_BYTES or len(paths) > bundle.MAX_FILES:
                raise UsageError(
                    f"the input {name!r} is more than the {show_size(bundle.MAX_BYTES)} or {bundle.MAX_FILES:,} files "
                    "that can be sent with a job; give a URL, such as file:///data for a folder that the nodes have"
                )
        if not paths:
            raise UsageError(f"the input {name!r}: {place} has no files")
        return self.pack(folder, paths, min(paths))

    def upload(self, link: Link) -> None:
        """Send each bundle that the coordinator does not have yet."""
        for archive, digest, announcement in self._archives:
            if announcement:
                say(announcement)
            patiently(partial(upload, link, archive, digest))


@contextmanager
def temporary_bundles(*, stays_here: bool = False) -> Iterator[JobBundles]:
    """Give an empty set of bundles, whose archives are deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="covey-") as scratch:
        yield JobBundles(Path(scratch), stays_here=stays_here)


def url_of(folder: Path) -> str:
    """The `file://` URL of a folder on this machine."""
    return f"file://{places.expanded(folder).resolve()}"
