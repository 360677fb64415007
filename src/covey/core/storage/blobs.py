"""Files named by the SHA-256 of their content. One appears under its name only when it is whole."""

import hashlib
import os
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from pathlib import Path

from covey.core import linux
from covey.core.errors import CoveyError, Damaged
from covey.core.storage import files

PIECE_BYTES = 1 << 20
_WRITEBACK_BYTES = 8 << 20


class CorruptTransfer(CoveyError):
    """What has just arrived does not match its digest. The fault may be the link's, so another try may work."""


class DamagedBlob(Damaged):
    """A stored blob no longer matches its digest. Use another copy, or fail: reading this one again will not help."""


class PartialBlob:
    """A file on its way in, hashed as it is written. It goes on from what an earlier try left at `path`.

    One that goes on is hashed from the disk when its digest is asked for, so a try costs only what it adds.
    A first try may write over one of `spares`, whose pages and blocks it then need not wait for.
    """

    def __init__(self, path: Path, spares: "BlobStore | None" = None, *, will_sync: bool = False) -> None:
        self._resting_place = self._path = path
        self._will_sync = will_sync
        # Under another name meanwhile, since its length does not say how much has arrived.
        if spares and not path.exists() and spares.take_spare(path.with_suffix(".reused")):
            self._path = path.with_suffix(".reused")
        self._file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "rb")
        self.size = os.fstat(self._file.fileno()).st_size if self._path == path else 0
        self._hash = None if self.size else hashlib.sha256()

    @property
    def digest(self) -> str:
        """The SHA-256 of all that has been written."""
        if self._hash is None:
            self._trim()
            self._hash = hashlib.file_digest(self._file, "sha256")
        return self._hash.hexdigest()

    def write(self, *pieces: files.Buffer) -> None:
        """Append these bytes."""
        for piece in pieces:
            self.size = files.write_chunks(self._file.fileno(), [piece], self.size)
            if self._hash:
                self._hash.update(piece)
            if self._will_sync and self.size % _WRITEBACK_BYTES < len(piece):
                linux.start_writeback(self._file.fileno())

    def forget_hash(self) -> None:
        """Have the digest taken from the disk, and not from what was written."""
        self._file.seek(0)
        self._hash = None

    def sync(self) -> None:
        """Wait until what has been written is on the disk."""
        self._trim()
        os.fdatasync(self._file.fileno())

    def finish(self, target: Path, digest: str) -> None:
        """Move the file to `target`. If it does not have this digest, delete it and raise `CorruptTransfer`."""
        with self._file:
            if self.digest != digest:
                self._path.unlink()
                raise CorruptTransfer(f"what arrived does not have the hash {digest}")
            self._trim()
            self._path.replace(target)

    def close(self) -> None:
        """Leave what has arrived for the next try."""
        if not self._file.closed:
            with self._file, suppress(FileNotFoundError):
                self._trim()
                self._path.replace(self._resting_place)

    def _trim(self) -> None:
        files.trim(self._file.fileno(), self.size)


class BlobStore:
    """A folder of files that are named by their SHA-256."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, digest: str) -> Path:
        """Where the blob with this digest is, or would be."""
        if not is_digest(digest):
            raise CoveyError(f"{digest[:80]!r} is not a SHA-256 digest")
        return self.folder / digest

    def verified_path(self, digest: str) -> Path:
        """The path of a blob that has just been read in full and found whole. Raises `DamagedBlob` otherwise."""
        verify(self.path(digest), digest)
        return self.path(digest)

    def partial_path(self, digest: str) -> Path:
        """Where the blob is while only a part of it has arrived."""
        return self.path(digest).with_suffix(".partial")

    def put(self, pieces: Iterable[files.Buffer]) -> str:
        """Store what can be made again, so without a sync, and return its digest."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self._new_name(".draft")
        try:
            with closing(PartialBlob(path, self)) as draft:
                for piece in pieces:
                    for at in range(0, len(piece), PIECE_BYTES):  # hashed while it is in the cache
                        draft.write(memoryview(piece)[at : at + PIECE_BYTES])
                draft.finish(self.path(draft.digest), draft.digest)
                return draft.digest
        finally:
            path.unlink(missing_ok=True)

    def sweep(self, keep: Collection[str] = (), older_than: float = 0, *, as_spares: bool = False) -> None:
        """Delete all but the blobs to keep, whole or partial, and whatever has changed in the last so many seconds.

        They lose their names at once; freeing their blocks is slow, and happens on a thread. With
        `as_spares`, large ones stay until the next sweep, for the next round's blobs to be written over.
        """
        doomed = []
        for path in list(self.folder.glob("*")):
            with suppress(FileNotFoundError):
                status = path.stat()
                if path.stem in keep or (older_than and time.time() - status.st_mtime < older_than):
                    continue
                if as_spares and not path.suffix and status.st_nlink == 1 and status.st_size > PIECE_BYTES:
                    path.replace(self._new_name(".spare"))
                else:
                    doomed.append(path.replace(self._new_name(".swept")))
        if doomed:
            threading.Thread(target=_delete, args=(doomed,), daemon=True).start()

    def take_spare(self, target: Path) -> bool:
        """Move a spare file, which `sweep` has left to be written over, to `target`. Return whether there was one."""
        for spare in self.folder.glob("*.spare"):
            with suppress(FileNotFoundError):  # somebody else was quicker
                return bool(spare.replace(target))
        return False

    def _new_name(self, suffix: str) -> Path:
        return self.folder / f"{os.urandom(8).hex()}{suffix}"


def is_digest(text: str) -> bool:
    """Whether this is a SHA-256 in lower-case hex."""
    return len(text) == 64 and not text.strip("0123456789abcdef")


def digest_of(path: Path) -> tuple[str, int]:
    """The file's digest, and the size that it had then."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest(), file.tell()


def verify(path: Path, digest: str) -> None:
    """Raise `DamagedBlob` unless the file has this digest."""
    if digest_of(path)[0] != digest:
        raise DamagedBlob(f"{path} is damaged: it no longer has the SHA-256 that it was stored with")


def _delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # a later sweep has taken it, or will
            path.unlink()
