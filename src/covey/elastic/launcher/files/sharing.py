"""A launcher's part in sharing files: a round before each start of its workers, and one at each of their barriers."""

import asyncio
import socket
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

from covey.core.console.terminal import say
from covey.core.errors import CoveyError, counted
from covey.core.storage.files import short_name
from covey.elastic.launcher.files import kinds
from covey.elastic.launcher.files.index import FileIndex
from covey.elastic.launcher.files.planning import pieces
from covey.elastic.launcher.files.reads import ReadChecker
from covey.elastic.launcher.files.transfer import fetch_files
from covey.elastic.launcher.files.written_index import WrittenIndex
from covey.elastic.launcher.peers.connection import PeerConnection, PeerLost
from covey.elastic.launcher.settings import BARRIER_SOCKET, LauncherSettings
from covey.elastic.messages.codec import MalformedMessage, decode
from covey.elastic.messages.files import (
    AT_END,
    ChosenVersion,
    EntryKind,
    FilesFetched,
    FilesListed,
    FilesPlanned,
    FilesShared,
    FileVersion,
    SharingRound,
)
from covey.elastic.messages.node import GenerationFormed
from covey.elastic.messages.peers import StartWorkers
from covey.elastic.messages.workers import BarrierPassed

_REFRESH_SECONDS = 0.5
_BETWEEN_FILES_SECONDS = 0.25  # of one checkpoint
_BETWEEN_WRITES_SECONDS = 3.0  # to one file


class FileSharer:
    """Keeps this node's folders the same as its peers'. It does nothing if the settings name no folders to share."""

    def __init__(self, settings: LauncherSettings, workers: int) -> None:
        self._setup, self._workers, self._silence = settings.sharing, workers, settings.timeouts.silence
        self.index: FileIndex | None = None
        if self._setup and settings.serves_state:
            self.index = (WrittenIndex if self._setup.journal else FileIndex)(self._setup, settings.id)
        self.reads = ReadChecker(settings) if self._setup and self._setup.journal else None
        self._disk = ThreadPoolExecutor(1)  # so that work on the index is done in turn, even if its caller is cancelled
        self._server: asyncio.Server | None = None
        self._attempt: int | None = None  # of the workers whose barriers count
        self._passed: Counter[int] = Counter()  # how many barriers, by local rank
        self._waiting: list[tuple[int, asyncio.StreamWriter]] = []  # the workers, each with its barrier
        self._barriers: asyncio.Queue[SharingRound] = asyncio.Queue()
        self._answers: asyncio.Queue[FilesPlanned | FilesShared] = asyncio.Queue()
        self._sharing: asyncio.Task[None] | None = None
        self._then: Callable[[], None] = lambda: None
        self._is_new = True  # the leader has heard of none of our files

    def join(self, leader: PeerConnection, generation: GenerationFormed) -> None:
        """Begin a generation."""
        self._leader, self._generation, self._is_new = leader, generation, True
        self._answers, self._barriers = asyncio.Queue(), asyncio.Queue()

    def hear(self, message: FilesPlanned | FilesShared) -> None:
        """Take a message from the leader."""
        self._answers.put_nowait(message)

    async def before_start(self, start: StartWorkers) -> None:
        """Return once every member has the same files."""
        if self.reads:
            await self.reads.begin(self._leader, self._generation, start.attempt)
        if not (self.index and self._setup):
            return
        index, members = self.index, self._generation.members
        if self._is_new:
            await self._on_disk(index.send_all)
        count = await self._share(SharingRound(start.attempt, 0))
        if count:
            say(f"covey: has {counted(count, 'file')} that the script wrote on other nodes")
        if self._is_new and start.node_rank == 0:
            await self._on_disk(lambda: index.adopt({member.id for member in members}))
        if not self._server:
            listener = socket.socket(socket.AF_UNIX)
            with short_name(self._setup.scratch / BARRIER_SOCKET) as name:
                listener.bind(name)
            self._server = await asyncio.start_unix_server(self._meet, sock=listener, backlog=1024)
        self._attempt, self._passed, self._is_new = start.attempt, Counter(), False

    async def serve_barriers(self) -> NoReturn:
        """Share files at each barrier that all of this node's workers have passed, for as long as the generation lasts.

        In between it keeps the index fresh, so that a restart has little to look at.
        """
        while True:
            try:
                async with asyncio.timeout(_REFRESH_SECONDS if self.index else None):
                    round = await self._barriers.get()
            except TimeoutError:
                if self.index and self._attempt is not None and self.index.watch.is_complete:
                    await self._on_disk(self.index.refresh)
                continue
            if round.attempt == self._attempt:
                sharing = self._sharing = asyncio.create_task(self._share_at_barrier(round))
                await asyncio.wait([sharing])
                if not sharing.cancelled():
                    sharing.result()

    async def await_checkpoint(self, most_seconds: float) -> None:
        """Let a worker finish the checkpoint that it is writing, as another's failure would otherwise tear it."""
        give_up = time.monotonic() + most_seconds
        while self.index and time.monotonic() < give_up:
            await self._on_disk(self.index.refresh)
            is_open = any(map(kinds.is_checkpoint, list(self.index.open)))
            patience = _BETWEEN_WRITES_SECONDS if is_open else _BETWEEN_FILES_SECONDS
            if abs(time.time() - self.index.saved_at) > patience:
                return
            await asyncio.sleep(0.05)

    def finish(self, then: Callable[[], None]) -> None:
        """Note that this node's workers have finished. Call `then` once all nodes' have, and deletions are shared."""
        if self._attempt is None:
            then()
        else:
            self._then = then
            self._barriers.put_nowait(SharingRound(self._attempt, AT_END))

    def release_workers(self) -> None:
        """Hold the workers at no more barriers, since they are about to end."""
        self._attempt = None
        if self.reads:
            self.reads.end()
        if self._sharing:
            self._sharing.cancel()
        while self._waiting:
            self._waiting.pop()[1].close()

    async def _meet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A worker has passed a barrier. It goes on when its connection is closed."""
        with suppress(OSError, ValueError, MalformedMessage, asyncio.CancelledError):
            passed = decode(await reader.readline(), BarrierPassed)
            if passed.attempt == self._attempt:
                self._passed[passed.local_rank] += 1
                barrier = self._passed[passed.local_rank]
                self._waiting.append((barrier, writer))
                if all(self._passed[rank] >= barrier for rank in range(self._workers)):
                    self._barriers.put_nowait(SharingRound(passed.attempt, barrier))
                return
        writer.close()

    async def _share_at_barrier(self, round: SharingRound) -> None:
        await self._share(round)
        if round.barrier == AT_END:
            self._then()
        for barrier, writer in self._waiting:
            if barrier == round.barrier:
                writer.close()
        self._waiting = [one for one in self._waiting if one[0] != round.barrier]

    async def _share(self, round: SharingRound) -> int:
        """Take part in one round, and return how many files have been fetched."""
        assert self.index
        index = self.index
        await self._on_disk(index.refresh)
        news = [index.versions[index.unsent.pop()] for _ in range(len(index.unsent))]
        for piece, is_last in pieces(news):
            self._leader.send(FilesListed(round, piece, is_last))
        plan: list[ChosenVersion] = []
        while True:
            answer = await self._answers.get()
            if isinstance(answer, FilesPlanned) and answer.round == round:
                plan += answer.chosen
                if answer.is_last:
                    break
        if not plan:
            return 0
        try:
            count = await self._carry_out(plan)
        except OSError as error:
            raise CoveyError(f"cannot keep the files that the script wrote on other nodes: {error}") from None
        self._leader.send(FilesFetched(round))
        while await self._answers.get() != FilesShared(round):
            pass
        return count

    async def _carry_out(self, plan: list[ChosenVersion]) -> int:
        """Fetch all files before any is put in place, so that a peer's loss leaves no half of a checkpoint here."""
        assert self.index
        assert self._setup
        index, members = self.index, self._generation.members
        if any(not 0 <= one.holder < len(members) for one in plan):
            raise PeerLost
        plan = [one for one in plan if one.version.name.partition("/")[0] in self._setup.folders]
        wanted: defaultdict[int, list[FileVersion]] = defaultdict(list)
        for one in plan:
            if one.version.kind is EntryKind.FILE and index.versions.get(one.version.name) != one.version:
                wanted[one.holder].append(one.version)
        staging = tempfile.TemporaryDirectory(prefix=".covey-", dir=index.staging, ignore_cleanup_errors=True)
        fetched: dict[str, Path | None] = {}
        try:
            for holder, versions in wanted.items():
                peer, folder = members[holder], Path(tempfile.mkdtemp(dir=staging.name))
                opened = await PeerConnection.connect(peer.host, peer.port, self._generation.certificate, self._silence)
                with closing(opened):
                    fetched |= await fetch_files(opened, versions, index, folder)
            await self._on_disk(lambda: index.install([one.version for one in plan], fetched))
        finally:
            self._disk.submit(staging.cleanup)
        return sum(map(bool, fetched.values()))

    async def _on_disk(self, work: Callable[[], None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._disk, work)
