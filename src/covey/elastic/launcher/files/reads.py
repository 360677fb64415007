"""Refusing a checkpoint that not all nodes have, as a worker opens it.

Most scripts go on from their checkpoint if it is there, and otherwise start afresh. Their ranks would then differ. The
first node compares what it reads with all others, and those with the first.
"""

import asyncio
import hashlib
import os
import socket
import stat
from contextlib import closing, suppress
from pathlib import Path

from covey.core.storage.files import short_name
from covey.elastic.launcher.files.journal import READS_SOCKET, WriteJournal
from covey.elastic.launcher.peers.connection import PeerConnection, PeerLost
from covey.elastic.launcher.settings import LauncherSettings
from covey.elastic.messages.codec import MalformedMessage, decode
from covey.elastic.messages.files import CheckpointCompared, CheckpointOpened, CheckpointQuery
from covey.elastic.messages.node import GenerationFormed
from covey.elastic.messages.peers import AttemptFailure, MemberAddress, RankFailed
from covey.protocol.states import ExitCause

_PIECE_BYTES, _MOST_PIECES = 64 << 10, 256
_ANSWER_SECONDS = 120.0


class ReadChecker:
    """Holds a worker that opens a checkpoint until the other nodes have said that they have it too."""

    def __init__(self, settings: LauncherSettings) -> None:
        assert settings.sharing
        assert settings.sharing.journal
        self._settings, self._socket = settings, settings.sharing.scratch / READS_SOCKET
        self._journal = WriteJournal(settings.sharing.journal)
        self._server: asyncio.Server | None = None
        self._attempt: int | None = None
        self._refused: list[asyncio.StreamWriter] = []

    async def begin(self, leader: PeerConnection, generation: GenerationFormed, attempt: int) -> None:
        """Check the reads of the workers that are about to start."""
        self._leader, self._generation, self._attempt = leader, generation, attempt
        if not self._server:
            listener = socket.socket(socket.AF_UNIX)
            with short_name(self._socket) as name:
                listener.bind(name)
            self._server = await asyncio.start_unix_server(self._check, sock=listener, backlog=1024)

    def end(self) -> None:
        """Check no more reads, since the workers are about to end. Those that were refused exit."""
        self._attempt = None
        while self._refused:
            self._refused.pop().close()

    async def answer(self, connection: PeerConnection, query: CheckpointQuery) -> None:
        """Tell another launcher whether this node has what one of its workers is about to read."""
        found, writes = await asyncio.to_thread(self._facts, query.name)
        # Where each node saves for itself, the files may differ in its random state, or in its own data.
        is_own_version = writes and (writes == query.writes or not query.is_state)
        is_same = found == query.fingerprint or is_own_version
        connection.send(CheckpointCompared("lacks" if not found else "same" if is_same else "differs"))

    async def _check(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError, MalformedMessage, asyncio.CancelledError):
            opened = decode(await reader.readline(), CheckpointOpened)
            failure = await self._objection(opened) if opened.attempt == self._attempt else None
            if not failure:
                writer.write(b"1")
            elif opened.attempt == self._attempt:
                self._leader.send(RankFailed(opened.rank, failure, is_echo=False))
                self._refused.append(writer)
                return
        writer.close()

    async def _objection(self, opened: CheckpointOpened) -> AttemptFailure | None:
        first, *others = self._generation.members
        found, writes = await asyncio.to_thread(self._facts, opened.name)
        if not found or self._journal.changed_in.get(opened.name) == opened.attempt:
            return None
        query = CheckpointQuery(self._settings.id, opened.name, opened.is_state, found, writes)
        peers = others if first.id == self._settings.id else [first]
        failures = await asyncio.gather(*(self._ask(peer, query) for peer in peers))
        return next(filter(None, failures), None)

    async def _ask(self, peer: MemberAddress, query: CheckpointQuery) -> AttemptFailure | None:
        path, silence = self._journal.path_of(query.name), self._settings.timeouts.silence
        shown = repr(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
        try:
            connection = await PeerConnection.connect(peer.host, peer.port, self._generation.certificate, silence)
            with closing(connection):
                connection.silence = _ANSWER_SECONDS
                connection.send(query)
                verdict = (await connection.receive(CheckpointCompared)).verdict
        except PeerLost:
            return AttemptFailure(ExitCause.EXCEPTION, f"could not ask {peer.node} whether it has {shown} too")
        if verdict == "same":
            return None
        trouble = "lacks it" if verdict == "lacks" else "has another version"
        with_key = "give all nodes a COVEY_RENDEZVOUS_KEY so that Covey copies it, " * (not self._settings.serves_state)
        return AttemptFailure(
            ExitCause.SETUP,
            f"was about to read {shown}, but {peer.node} {trouble}, "
            f"so the ranks could go on from different states. Copy it to all nodes, {with_key * bool(query.writes)}or "
            "keep it in a folder that they share. If that is as the script needs it, add --rdzv-conf "
            "check_checkpoints=false",
        )

    def _facts(self, name: str) -> tuple[str, int]:
        self._journal.follow()
        return _fingerprint(self._journal.path_of(name)), self._journal.writes[name]


def _fingerprint(path: Path) -> str:
    """The digest of a file, or of pieces from all over a large one and its end, where torch keeps its checksums."""
    with suppress(OSError, ValueError), os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            size, digest = status.st_size, hashlib.sha256(str(status.st_size).encode())
            for at in (*range(0, size, max(_PIECE_BYTES, size // _MOST_PIECES)), max(size - _PIECE_BYTES, 0)):
                digest.update(os.pread(file.fileno(), _PIECE_BYTES, at))
            return digest.hexdigest()
    return ""
