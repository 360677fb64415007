"""Bundles: an app's files as one zip, whose bytes depend on names, contents and executable bits alone.

The zip's comment is the manifest, `{"format": 1, "entry": "app.py"}`, so no file name is reserved.
"""

import fcntl
import json
import os
import shutil
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from covey.core.errors import UsageError, sample
from covey.core.storage.files import remove_tree, replacing, sync

FORMAT = 1
MAX_BYTES = 2 << 30
MAX_FILES = 100_000

# zipfile reads a zip's whole index into memory before anything in it can be checked.
_MAX_INDEX_BYTES = 32 << 20
_INDEX_BYTES_PER_FILE = 74  # at most, beside the name
_MAX_NAME_BYTES = 1024
_CHUNK = 1 << 20
_SLIM_DOWN = "include less, list what the app does not need in .gitignore, and keep data on the nodes"
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, UnicodeError, OverflowError)


def pack(root: Path, files: Iterable[Path], entry: Path, target: Path, stand_in: Path | None = None) -> None:
    """Write `files`, which lie under `root`, as a bundle that starts at `entry`, or at `stand_in` under that name."""
    root = root.resolve()
    paths: dict[str, Path] = {}
    for path in files:
        paths[_name_of(path, root)] = path
        if len(paths) > MAX_FILES:
            raise UsageError(f"{root} has more than {MAX_FILES:,} files, the most that a bundle holds; {_SLIM_DOWN}")
    entry_name = _name_of(entry, root)
    if stand_in:
        paths[entry_name] = stand_in
    if entry_name not in paths:
        raise UsageError(
            f"{entry} is not among the files to send; check that it exists and that no .gitignore leaves it out"
        )
    if sum(len(name.encode()) + _INDEX_BYTES_PER_FILE for name in paths) > _MAX_INDEX_BYTES:
        raise UsageError(f"{root} has too many files with long names for a bundle; {_SLIM_DOWN}")
    members = [_describe(name, paths[name]) for name in sorted(paths)]
    _check_size(members, str(root))
    with replacing(target) as draft, zipfile.ZipFile(draft, "w") as bundle:
        bundle.comment = json.dumps({"format": FORMAT, "entry": entry_name}).encode()
        for member in members:
            with paths[member.filename].open("rb") as source, bundle.open(member, "w") as sink:
                shutil.copyfileobj(source, sink, _CHUNK)


def unpack(archive: Path, target: Path, *, durable: bool = True) -> Path:
    """Make `target` hold the bundle's files, all at once, and return the entry's path."""
    with opened(archive) as (bundle, entry):
        if not _is_whole(bundle, target):
            _extract(bundle, target, durable)
    return target / entry


@contextmanager
def opened(archive: Path) -> Iterator[tuple[zipfile.ZipFile, str]]:
    """Give a bundle whose names and sizes have been checked, and its entry's name."""
    with archive.open("rb") as stream:
        try:
            _check_index(stream)
            with zipfile.ZipFile(stream) as bundle:
                entry = _read_manifest(bundle.comment)
                _check_members(bundle.infolist(), entry)
                yield bundle, entry
        except _DAMAGE as error:
            raise _refusal(f"is damaged or is not a zip ({error})") from None


def _name_of(path: Path, root: Path) -> str:
    try:
        name = (path.parent.resolve() / path.name).relative_to(root).as_posix()  # a link keeps its own name
    except ValueError:
        raise UsageError(f"{path} is outside the app's folder, {root}; move it inside") from None
    if not _is_plain(name):
        raise UsageError(f"the name {name!r} is too long or is not UTF-8; rename the file or list it in .gitignore")
    return name


def _describe(name: str, path: Path) -> zipfile.ZipInfo:
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise UsageError(f"{path} is not a file that can be read; mend that or list it in .gitignore")
    status = path.stat()
    # Dated 1980 and not compressed, because what deflate writes differs between builds of zlib.
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFREG | (0o755 if status.st_mode & stat.S_IXUSR else 0o644)) << 16
    member.file_size = status.st_size
    return member


def _is_plain(name: str) -> bool:
    """Whether a name stays inside its folder, has one spelling, and fits any file system."""
    try:
        raw = name.encode()
    except UnicodeError:
        return False
    parts_fit = all(part not in (b"", b".", b"..") and len(part) <= 255 for part in raw.split(b"/"))
    return parts_fit and len(raw) <= _MAX_NAME_BYTES and b"\0" not in raw


def _refusal(fault: str) -> UsageError:
    return UsageError(f"the bundle {fault}; submit the app again with the covey command")


def _check_size(members: list[zipfile.ZipInfo], what: str) -> None:
    size = sum(member.file_size for member in members)
    if size > MAX_BYTES:
        largest = [member.filename for member in sorted(members, key=lambda member: -member.file_size)[:3]]
        raise UsageError(
            f"{what} holds {size:,} bytes, and the limit for a bundle is {MAX_BYTES:,} "
            f"(largest: {sample(largest)}); {_SLIM_DOWN}"
        )


def _check_index(stream: BinaryIO) -> None:
    """Refuse an outsize index from the records that end the zip, without reading it."""
    stream.seek(max(stream.seek(0, os.SEEK_END) - (1 << 17), 0))
    tail = stream.read()
    end = tail.rfind(b"PK\5\6")
    if end < 0:
        raise zipfile.BadZipFile("it has no index")
    count, size = struct.unpack_from("<HI", tail, end + 10)
    if end >= 76 and tail.startswith(b"PK\6\7", end - 20):  # zip64 has the true figures in a record before
        if not tail.startswith(b"PK\6\6", end - 76):
            raise zipfile.BadZipFile("its zip64 record is out of place")
        count, size = struct.unpack_from("<QQ", tail, end - 44)
    if count > MAX_FILES or size > _MAX_INDEX_BYTES:
        raise _too_many_files()


def _too_many_files() -> UsageError:
    return UsageError(f"the bundle lists too many files (the limit is {MAX_FILES:,}); {_SLIM_DOWN}")


def _read_manifest(comment: bytes) -> str:
    try:
        manifest = json.loads(comment)
    except (ValueError, RecursionError):
        manifest = None
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise _refusal("has no valid manifest")
    if version > FORMAT:
        raise UsageError(f"the bundle has format {version}, and this Covey reads up to {FORMAT}; upgrade Covey here")
    entry = manifest.get("entry")
    if not isinstance(entry, str):
        raise _refusal("has a manifest that names no entry")
    return entry


def _check_members(members: list[zipfile.ZipInfo], entry: str) -> None:
    if len(members) > MAX_FILES:
        raise _too_many_files()
    _check_size(members, "the bundle")
    names: set[str] = set()
    for member in members:
        name = member.filename
        if not _is_plain(name) or name != member.orig_filename:
            raise _refusal(f"holds {member.orig_filename[:200]!r}, which is not a plain name inside its folder")
        if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG):
            raise _refusal(f"holds {name!r}, which is a link or a special file")
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _refusal(f"holds {name!r} encrypted, or compressed in an unknown way")
        if not 0 <= member.header_offset <= 2 * MAX_BYTES:
            raise zipfile.BadZipFile(f"{name!r} lies outside it")
        if name in names:
            raise _refusal(f"holds {name!r} twice")
        names.add(name)
    clashes = names & _folders(names)
    if clashes:
        raise _refusal(f"holds {min(clashes)!r} both as a file and as a folder")
    if entry not in names:
        raise _refusal(f"starts at {entry[:200]!r}, which is not one of its files")


def _folders(names: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for name in names:
        folder = name.rpartition("/")[0]
        while folder and folder not in folders:
            folders.add(folder)
            folder = folder.rpartition("/")[0]
            if len(folders) > MAX_FILES:
                raise _refusal(f"has more than {MAX_FILES:,} folders")
    return folders


def _is_whole(bundle: zipfile.ZipFile, target: Path) -> bool:
    return all((target / name).is_file() for name in bundle.namelist())


def _extract(bundle: zipfile.ZipFile, target: Path, durable: bool) -> None:
    with _drafting(target) as draft:
        if _is_whole(bundle, target):  # another process did the work while we waited
            return
        folders = [draft / name for name in sorted(_folders(bundle.namelist()))]
        for folder in folders:
            folder.mkdir()
        for member in bundle.infolist():
            mode = 0o755 if member.external_attr >> 16 & stat.S_IXUSR else 0o644
            fd = os.open(draft / member.filename, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            # zipfile yields no more than the size that the index declares, so the limit holds here too.
            with os.fdopen(fd, "wb") as sink, bundle.open(member) as source:
                shutil.copyfileobj(source, sink, _CHUNK)
                if durable:
                    sink.flush()
                    os.fsync(fd)
        if durable:
            sync(*folders, draft)
        with suppress(FileNotFoundError):
            remove_tree(target)
        draft.rename(target)
        if durable:
            sync(target.parent)


@contextmanager
def _drafting(target: Path) -> Iterator[Path]:
    """Give sole use of an empty folder beside `target`. Its name is fixed, so what a crash left gets cleared."""
    draft = target.with_name(f".{target.name}.draft")
    while True:
        draft.mkdir(parents=True, exist_ok=True)
        try:
            fd = os.open(draft, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            if _is_at(fd, draft) and not any(draft.iterdir()):
                yield draft
                return
        finally:
            try:
                if _is_at(fd, draft):
                    remove_tree(draft)
            finally:
                os.close(fd)


def _is_at(fd: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), path.stat())
    except FileNotFoundError:
        return False
