"""Folders behind fsspec URLs. A node runs this as a process of its own, with the job's variables and secrets."""

import errno
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from covey.core.errors import CoveyError, Damaged
from covey.core.secrets.redaction import Redactor
from covey.core.secrets.secret_finder import SecretFinder
from covey.core.storage import files

DISK_FULL_STATUS = errno.ENOSPC
_OBJECT_STORES = {"s3", "gs", "abfs"}  # which have no folders, and replace a file in one step


def local_path(url: str) -> Path | None:
    """The folder that a `file://` URL names, which is used where it lies."""
    return Path("/", url[len("file://") :]) if url.lower().startswith("file://") else None


class RemoteFolder:
    """A folder behind a URL. Its files are named by their paths within it. Get one from `opened`."""

    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs

        self.url, self._local = url.rstrip("/"), local_path(url)
        self._system, root = url_to_fs(str(self._local or url), skip_instance_cache=True)
        self._root = root.rstrip("/")
        protocols = self._system.protocol
        self._is_object_store = bool(_OBJECT_STORES & ({protocols} if isinstance(protocols, str) else {*protocols}))

    def listing(self, folders: Sequence[str]) -> dict[str, str]:
        """The files in these sub-folders ("" for all), each with a text that changes when the file does."""
        found: dict[str, Any] = {}
        for folder in folders:
            found |= self._system.find(self._path(folder), detail=True)
        root = self._root
        named = {path.removeprefix(f"{root}/") if path != root else path.split("/")[-1]: path for path in found}
        return {name: repr(sorted(found[path].items())) for name, path in named.items() if files.stays_inside(name)}

    def holds(self, name: str) -> bool:
        """Whether there is a file of this name, or a folder with files."""
        return bool(self.listing([name]))

    def is_file(self) -> bool:
        """Whether the URL names a single file after all."""
        return bool(self._system.isfile(self._root))

    def get(self, name: str, target: Path) -> None:
        """Copy a file to this machine."""
        self._system.get_file(self._path(name), str(target))

    def put(self, source: Path, name: str) -> None:
        """Copy a file from this machine. On a file system it keeps its time, and appears only when it is whole."""
        self._make_parent(name)
        if self._local:
            if not (self._local / name).is_symlink():
                for folder, _, _ in os.walk(self._local / name, topdown=False):  # one whose files have been deleted
                    Path(folder).rmdir()
            with files.replacing(self._local / name) as draft:
                shutil.copy2(source, draft)
        else:
            self._system.put_file(str(source), self._path(name))

    def delete(self, name: str) -> None:
        """Delete a file, if it is there."""
        with suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))

    def read(self, name: str) -> bytes:
        """The content of a small file."""
        return bytes(self._system.cat_file(self._path(name)))

    def read_all(self, folder: str) -> dict[str, bytes]:
        """The contents of the small files in a sub-folder, by their names within it."""
        self._system.invalidate_cache()
        paths = [path for path in self._system.find(self._path(folder)) if not path.endswith(".draft")]
        return {path.rpartition("/")[2]: bytes(self._system.cat_file(path)) for path in paths}

    def write(self, name: str, content: bytes) -> None:
        """Write a small file, so that no reader sees a part of it."""
        self._make_parent(name)
        if self._is_object_store:
            self._system.pipe_file(self._path(name), content)
        else:
            draft = self._path(f"{name}.{os.urandom(4).hex()}.draft")
            self._system.pipe_file(draft, content)
            if self._local:
                files.sync(Path(draft))
            self._system.mv(draft, self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _make_parent(self, name: str) -> None:
        if not self._is_object_store:  # which would try to make the bucket
            self._system.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)


@contextmanager
def opened(url: str) -> Iterator[RemoteFolder]:
    """Give the folder, and turn whatever its storage raises into a `CoveyError`, except for a full disk."""
    try:
        yield RemoteFolder(url)
    except CoveyError:
        raise
    except Exception as error:  # each kind of storage has errors of its own
        if files.is_disk_full(error):
            raise
        cause = str(error) or type(error).__name__
        extra = ", which is Covey's extra: pip install '.[s3]'" * (
            isinstance(error, ImportError) and "s3fs" in str(error)
        )
        raise CoveyError(_without_password(f"cannot use {url}: {cause}{extra}", url)) from None


def _without_password(message: str, url: str) -> str:
    finder = SecretFinder()
    finder.urls(url)
    return Redactor(finder.found).whole(finder.urls(message))


def fetch_all(url: str, target: str) -> int:
    """Copy all that is at a URL into the folder `target`. Return the number of files."""
    with opened(url) as folder:
        names = list(folder.listing([""]))
        is_file = len(names) == 1 and folder.is_file()
        for name in names:
            Path(target, name).parent.mkdir(parents=True, exist_ok=True)
            folder.get("" if is_file else name, Path(target, name))
        return len(names)


def answer_call(*functions: Callable[..., Any]) -> None:
    """Read a call of one of these functions from the file in our last argument, write the answer over it, and exit."""
    path = Path(sys.argv[-1])
    name, *arguments = json.loads(path.read_bytes())
    try:
        answer = {"value": {function.__name__: function for function in functions}[name](*arguments)}
    except CoveyError as error:
        answer = {"error": str(error), "damaged": isinstance(error, Damaged)}
    except OSError as error:
        if files.is_disk_full(error):
            os._exit(DISK_FULL_STATUS)  # there may be no room for an answer
        answer = {"error": str(error), "damaged": False}
    path.write_text(json.dumps(answer))
    os._exit(0)  # without waiting for the sessions of async file systems


def main() -> None:
    """Answer one call of `fetch_all`, in a process that has the job's variables and secrets."""
    answer_call(fetch_all)
