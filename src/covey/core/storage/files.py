"""Writing files that survive a crash at any moment, locking folders, and deleting them."""

import errno
import fcntl
import json
import os
import shutil
import stat
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from covey.core.errors import CoveyError, Damaged, UsageError

Buffer: TypeAlias = bytes | bytearray | memoryview

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_LEAST_FREE_BYTES = 64 << 10
# A process that has just been killed may need a moment to let go.
_LOCK_WAIT_SECONDS = 2.0
_READ_BYTES = 256 << 10
_CHECKSUM_MARK = b"\0COVEYCK"
_TRAILER_BYTES = len(_CHECKSUM_MARK) + 4


class DiskError(CoveyError):
    """A write failed through no fault of the job, which can go on once the disk is mended."""


class InUse(UsageError):
    """Another process has locked the folder."""


def is_disk_full(error: BaseException | None, place: Path | None = None) -> bool:
    """Whether the system or SQLite has failed for lack of room.

    SQLite says only "disk I/O error" when it has no room for the index of its log. `place`, the database's folder,
    tells that from other failures.
    """
    if isinstance(error, OSError):
        return error.errno in DISK_FULL_ERRNOS
    code = getattr(error, "sqlite_errorname", "")
    return code == "SQLITE_FULL" or bool(code.startswith("SQLITE_IOERR") and place and has_no_room(place))


def has_no_room(place: Path) -> bool:
    """Whether the disk that holds this file or folder is full for our user."""
    try:
        space = os.statvfs(place)
    except OSError:
        return False
    free_blocks = space.f_bfree if os.geteuid() == 0 else space.f_bavail
    return space.f_blocks > 0 and free_blocks * space.f_frsize < _LEAST_FREE_BYTES


def stays_inside(name: str) -> bool:
    """Whether a relative path from another machine is printable, has one spelling, and cannot leave its folder."""
    parts_fit = name.isprintable() and all(
        part not in ("", ".", "..") and len(part.encode()) <= 255 for part in name.split("/")
    )
    return parts_fit and len(name) <= 1024


def write_chunks(fd: int, chunks: Iterable[Buffer], offset: int = 0) -> int:
    """Write in full from `offset`, and return where the writing ended. One call moves 2 GB at most."""
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            written = os.pwrite(fd, rest, offset)
            offset += written
            rest = rest[written:]
    return offset


def write(path: Path, chunks: Iterable[Buffer], *, durable: bool) -> None:
    """Write a file that nothing refers to yet. With `durable`, wait until it is on the disk."""
    with overwriting(path, durable=durable) as fd:
        trim(fd, write_chunks(fd, chunks))


def with_checksum(chunks: Iterable[Buffer]) -> Iterator[Buffer]:
    """The chunks, and then a trailer with their CRC-32, for `verified` to check."""
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk, crc)
        yield chunk
    yield _CHECKSUM_MARK + crc.to_bytes(4, "little")


def checksum_of(chunks: Iterable[Buffer]) -> int:
    """The CRC-32 of the chunks, for keeping apart from them."""
    (trailer,) = deque(with_checksum(chunks), maxlen=1)
    return int.from_bytes(trailer[len(_CHECKSUM_MARK) :], "little")


def verified(stored: Buffer, name: object, *, may_lack: bool = False) -> memoryview:
    """What was given to `with_checksum`, without a copy. Raises `Damaged`, with `name`, if it has changed since.

    `may_lack` lets through what was stored without a trailer. Use it only for a format that knows its own length,
    such as an encoded value, so that a damaged trailer cannot pass for content.
    """
    whole = memoryview(stored)
    content, mark, crc = whole[:-_TRAILER_BYTES], whole[-_TRAILER_BYTES:-4], whole[-4:]
    if may_lack and mark != _CHECKSUM_MARK:
        return whole
    if mark != _CHECKSUM_MARK or zlib.crc32(content) != int.from_bytes(crc, "little"):
        raise _mismatch(name)
    return content


def crc32(path: Path, crc: int = 0) -> int:
    """The CRC-32 of a file, going on from `crc`."""
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def verified_size(file: BinaryIO) -> int:
    """As `verified`, for an open file of any size. Returns the length of its content."""
    size = os.fstat(file.fileno()).st_size - _TRAILER_BYTES
    pieces = (os.pread(file.fileno(), min(size - at, _READ_BYTES), at) for at in range(0, size, _READ_BYTES))
    (trailer,) = deque(with_checksum(pieces), maxlen=1)
    if size < 0 or os.pread(file.fileno(), _TRAILER_BYTES, size) != trailer:
        raise _mismatch(file.name)
    return size


def _mismatch(name: object) -> Damaged:
    return Damaged(f"{name} is damaged: it does not match the checksum that it was written with")


def with_json_checksum(record: dict[str, Any]) -> dict[str, Any]:
    """The record, which has a `format`, with the CRC-32 of all its fields in one more."""
    return {**record, "checksum": zlib.crc32(json.dumps(record, sort_keys=True).encode())}


def is_whole_json(record: object, since: int) -> bool:
    """Whether a record is as `with_json_checksum` gave it. One whose `format` is below `since` may lack the field."""
    if not isinstance(record, dict):
        return False
    if "checksum" not in record:
        return record.get("format", 1) in range(1, since)
    return record == with_json_checksum({key: value for key, value in record.items() if key != "checksum"})


def trim(fd: int, size: int) -> None:
    """Cut an open file down to `size`, if it is longer."""
    if os.fstat(fd).st_size > size:
        os.ftruncate(fd, size)


@contextmanager
def overwriting(path: Path, *, durable: bool) -> Iterator[int]:
    """Open a file that nothing refers to yet. Its old blocks are reused, which spares a sync of metadata."""
    is_new = durable and not path.exists()
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        yield fd
        if durable:
            os.fdatasync(fd)
    finally:
        os.close(fd)
    if is_new:
        sync(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to, which then takes the place of `path` in one durable step."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def short_name(path: Path) -> Iterator[str]:
    """A short path to the same place, for a socket, whose address has room for about 100 bytes."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def sync(*paths: Path) -> None:
    """Wait until these files or folders are on the disk."""
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def empty_each(parent: Path) -> None:
    """Delete what is in each of its folders, and leave those, which may be mounted elsewhere."""
    for path in list(parent.glob("*/*")):
        if path.is_dir() and not path.is_symlink():
            remove_tree(path, ignore_errors=True)
        else:
            path.unlink()


def remove_tree(folder: Path, *, ignore_errors: bool = False) -> None:
    """As `shutil.rmtree`, for what a job has made, which may hold folders that are read-only even to their owner."""
    try:
        shutil.rmtree(folder)
    except OSError:
        make_removable(folder)
        shutil.rmtree(folder, ignore_errors=ignore_errors)


def make_removable(top: Path) -> None:
    """Let the owner list and change every folder of a tree. Links are not followed, and files stay as they are."""
    folders = [top]
    while folders:
        folder = folders.pop()
        with suppress(OSError):
            mode = folder.lstat().st_mode
            if stat.S_ISDIR(mode):
                if ~mode & stat.S_IRWXU:
                    folder.chmod(stat.S_IMODE(mode) | stat.S_IRWXU)
                folders += [Path(entry) for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)]


@contextmanager
def using(place: Path) -> Iterator[None]:
    """Turn an error of the system in the block into a `UsageError`, for a place that the user has named."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot use {error.filename or place}: {error.strerror or error}") from None


def write_secret(path: Path, text: str) -> None:
    """Write a file that only its owner can read, at any moment."""
    with replacing(path) as draft:
        draft.unlink(missing_ok=True)
        draft.touch(0o600)
        draft.write_text(text)


def try_lock(fd: int) -> bool:
    """Lock an open file or folder without waiting, and return whether that has worked."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def waiting_for_lock(folder: Path) -> Iterator[None]:
    """As `locked`, but wait for as long as another holds it. A folder that is not there needs no lock."""
    with ExitStack() as stack:
        with suppress(FileNotFoundError, NotADirectoryError):
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield


@contextmanager
def locked(path: Path, holder: str) -> Iterator[None]:
    """Take sole use of a folder, which the kernel gives up for us if we die."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        give_up = time.monotonic() + _LOCK_WAIT_SECONDS
        while not try_lock(fd):
            if time.monotonic() > give_up:
                raise InUse(f"{path} is in use by {holder}")
            time.sleep(0.02)
        try:
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # closing would not do: the app may have forked
    finally:
        os.close(fd)
