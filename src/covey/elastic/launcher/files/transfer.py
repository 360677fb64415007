"""Copying a script's files from one launcher to another."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from covey.core.storage.blobs import digest_of
from covey.elastic.launcher.files.index import FileIndex
from covey.elastic.launcher.peers.connection import PeerConnection, PeerLost
from covey.elastic.messages.files import EntryKind, FileAnswer, FilesRequest, FileVersion, FileWanted

_PIECE_BYTES = 1 << 20
_STALL_SECONDS = 60.0  # for a piece, which may wait for either side's disk


async def give_files(connection: PeerConnection, index: FileIndex) -> None:
    """Answer a peer's requests until it hangs up, which raises `PeerLost`."""
    connection.silence = None  # it may be computing a digest
    while True:
        wanted = await connection.receive(FileWanted)
        version, file = wanted.version, None
        if version.kind is EntryKind.FILE and index.versions.get(version.name) == version:
            file = _open_unchanged(index, version)
        if not file:
            connection.send(FileAnswer("changed"))
            continue
        with file:
            if not (wanted.digest and wanted.digest == await _digest(index.path_of(version.name))):
                connection.send(FileAnswer("follows"))
                await _send(connection, file, version.size)
            connection.send(FileAnswer("same" if index.is_unchanged(version, file.fileno()) else "changed"))


async def fetch_files(
    connection: PeerConnection, versions: Sequence[FileVersion], index: FileIndex, folder: Path
) -> dict[str, Path | None]:
    """Fetch files into `folder`, for `FileIndex.install`. Those that the peer has changed meanwhile are left out."""
    connection.send(FilesRequest())
    fetched: dict[str, Path | None] = {}
    for number, version in enumerate(versions):
        if index.has(version):
            fetched[version.name] = None
            continue
        own = index.versions.get(version.name)
        may_be_same = own and own.kind is EntryKind.FILE and own.size == version.size > _PIECE_BYTES
        digest = await _digest(index.path_of(version.name)) if may_be_same else ""
        connection.silence = None if digest else _STALL_SECONDS
        connection.send(FileWanted(version, digest))
        answer, content = await connection.receive(FileAnswer), None
        if answer.status == "follows":
            content = folder / str(number)
            await _receive(connection, content, version.size)
            answer = await connection.receive(FileAnswer)
        if answer.status == "same":
            fetched[version.name] = content
    return fetched


def _open_unchanged(index: FileIndex, version: FileVersion) -> BinaryIO | None:
    """Not a byte is sent of what has taken the file's place, such as a link to elsewhere. A pipe would block."""
    with suppress(OSError):
        fd = os.open(index.path_of(version.name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        if index.is_unchanged(version, fd):
            return os.fdopen(fd, "rb")
        os.close(fd)
    return None


async def _digest(path: Path) -> str:
    with suppress(OSError):
        return (await asyncio.to_thread(digest_of, path))[0]
    return ""


async def _send(connection: PeerConnection, file: BinaryIO, size: int) -> None:
    for at in range(0, size, _PIECE_BYTES):
        length = min(_PIECE_BYTES, size - at)
        piece = await asyncio.to_thread(file.read, length)
        connection.writer.write(piece.ljust(length, b"\0"))  # if it has shrunk, the second answer says so
        async with asyncio.timeout(_STALL_SECONDS):
            await connection.writer.drain()


async def _receive(connection: PeerConnection, path: Path, size: int) -> None:
    with path.open("wb") as file:
        for at in range(0, size, _PIECE_BYTES):
            try:
                async with asyncio.timeout(_STALL_SECONDS):
                    piece = await connection.reader.readexactly(min(_PIECE_BYTES, size - at))
            except (OSError, EOFError):
                raise PeerLost from None
            await asyncio.to_thread(file.write, piece)
