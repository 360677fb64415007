"""Files that go to a federated job's server function alone, each for one setting, in a bundle of its own.

No route serves these bundles: nodes and devices can fetch only the app's bundle and their tasks' arguments.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from covey.core.console.terminal import say
from covey.core.errors import UsageError, sample
from covey.core.storage.blobs import BlobStore
from covey.protocol.bundles import bundle
from covey.protocol.bundles.packing import Listing, Withheld

_FOLDER = ".server-files"  # in the coordinator's copy of the app, which is no output and goes when the job ends


def setting_value(setting: str, path: Path) -> str:
    """Where the server function finds the file, from the folder that it starts in. It is the same for every job."""
    return f"../app/{_FOLDER}/{setting}/{path.name}"


def files_of(path: Path) -> list[Path]:
    """The file, or those in the folder."""
    return _listed(path)[0]


def pack(path: Path, target: Path) -> None:
    """Write a file or a folder as a bundle, and say what of a folder stays."""
    files, staying = _listed(path)
    if staying:
        say(f"not sent of {path}: {sample(staying)}")
    if not files:
        raise UsageError(f"--server-file: {path} has no files to send")
    bundle.pack(path.parent, files, min(files), target)


def unpack(digests: Mapping[str, str], blobs: BlobStore, app: Path) -> None:
    """Put each setting's files where `setting_value` says."""
    for setting, digest in digests.items():
        folder = app / _FOLDER / setting
        bundle.unpack(blobs.verified_path(digest), folder)
        seconds = int(digest[:7], 16)  # a resume compares large files by their times, so those follow from the content
        for path in folder.rglob("*"):
            os.utime(path, (seconds, seconds))


def _listed(path: Path) -> tuple[list[Path], list[str]]:
    """What goes, and the names of what stays. A link to a file goes wherever it leads, as in Hugging Face's cache."""
    if not path.is_dir():
        return [path], []
    listing = Listing(path, uses_gitignore=False)
    links = {name for name, why in listing.withheld.items() if why is Withheld.LINK and (path / name).is_file()}
    return [path / name for name in (*listing.files, *links)], sorted(listing.withheld.keys() - links)
