"""The launcher's handles on its warm parent, and on the processes that are forked from it."""

import asyncio
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from covey.core import linux
from covey.core.console.terminal import say
from covey.core.errors import CoveyError
from covey.core.process.keeper import STOP_SIGNALS
from covey.core.process.supervisor import ForkedTree, ProcessTree, describe_exit, python_command
from covey.elastic.channel import Channel
from covey.elastic.launcher.settings import BARRIER_SOCKET, LauncherSettings
from covey.elastic.messages.workers import (
    ForkRequest,
    ForkStarted,
    FromWarmParent,
    FromWorker,
    ImportsDone,
    UnsharedImport,
    WarmParentSetup,
)
from covey.elastic.progress import ProgressCounters

_LINGER_SECONDS = 60.0
_MOST_KILLS = 5  # in a row, since the kernel may do it each time, for want of memory


@dataclass(frozen=True)
class ForkExited:
    """A forked process has exited. A negative status is the signal that has killed it."""

    status: int


class ForkedProcess:
    """A fork of the warm parent, which waits to be told what to become. `hear` gets its messages, and then its exit."""

    def __init__(self, parent: Channel) -> None:
        self.channel, channel_fd = Channel.pair()
        self.buffer_channel, buffer_fd = Channel.pair()
        self.progress, self.stacks = ProgressCounters(), linux.memory_file("stacks")
        self.hear: Callable[[FromWorker | ForkExited], None] = lambda _: None
        self.process: psutil.Process | None = None
        self._exit = asyncio.Event()
        files = [channel_fd, buffer_fd, self.progress.memory.fd, self.stacks]
        self.tree = ForkedTree(lambda fd: parent.send(ForkRequest(), [fd, *files]))
        os.close(channel_fd)
        os.close(buffer_fd)
        self._loop, self._open = asyncio.get_running_loop(), [self.buffer_channel, self.channel]
        for fd in (self.buffer_channel.fileno(), self.channel.fileno(), self.tree.fileno()):
            self._loop.add_reader(fd, self._listen)

    @property
    def has_exited(self) -> bool:
        """Whether its exit has been noticed."""
        return self._exit.is_set()

    def signal(self, *numbers: int) -> None:
        """Send it these signals, if it is running."""
        if self.process and not self.has_exited:
            with suppress(psutil.Error):
                for number in numbers:
                    self.process.send_signal(number)

    async def end(self) -> None:
        """Stop it, and return when it and all that it has started are gone."""
        self.tree.stop()
        await self._exit.wait()
        await asyncio.to_thread(self.tree.close)
        for channel in self._open:
            self._loop.remove_reader(channel)
        for thing in (self.channel, self.buffer_channel, self.progress.memory):
            thing.close()
        os.close(self.stacks)

    def kill(self) -> None:
        """Send it SIGKILL."""
        self.signal(signal.SIGKILL)

    def _listen(self) -> None:
        status = None if self.has_exited else self.tree.poll()  # first, so that all that it said before is there
        for channel in list(self._open):
            while channel in self._open and channel.is_readable():
                message, _ = channel.receive(FromWorker)
                match message:
                    case None:
                        self._open.remove(channel)
                        self._loop.remove_reader(channel)
                    case ForkStarted(pid):
                        with suppress(psutil.Error):
                            self.process = psutil.Process(pid)
                    case _:
                        self.hear(message)
        if status is not None:
            self._loop.remove_reader(self.tree)
            self._exit.set()
            self.hear(ForkExited(status))


class ForkServer:
    """Keeps a warm parent alive, and hands out forks of it."""

    def __init__(self, settings: LauncherSettings, workers: int) -> None:
        self._settings, self._workers = settings, workers
        self._skip: list[str] = []
        self._spares: list[ForkedProcess] = []
        self._starting: asyncio.Task[None] | None = None
        self.tree: ProcessTree | None = None
        self.is_warm = False

    async def ready(self) -> None:
        """Start the parent, or a new one if it has died."""
        if not self._starting or (self._starting.done() and self.tree and self.tree.poll() is not None):
            self._starting = asyncio.create_task(self._start())
        await asyncio.shield(self._starting)
        for fork in [fork for fork in self._spares if fork.has_exited]:
            self._spares.remove(fork)
            await fork.end()

    def take(self) -> ForkedProcess:
        """Return a spare fork, or a new one if there is none."""
        living = next((fork for fork in self._spares if not fork.has_exited), None)
        return self._spares.pop(self._spares.index(living)) if living else ForkedProcess(self._parent)

    def fork_spares(self) -> None:
        """Fork the next start's processes ahead. They share all their memory with the parent until then."""
        self._spares += [ForkedProcess(self._parent) for _ in range(self._workers + self.is_warm - len(self._spares))]

    async def close(self) -> None:
        """End the warm parent and the spare forks."""
        if self._starting:
            self._starting.cancel()
            await asyncio.wait([self._starting])
        await self._end_parent()

    async def _end_parent(self) -> None:
        spares, self._spares, tree, self.tree = self._spares, [], self.tree, None
        if tree:
            self._parent.close()
            with suppress(psutil.Error):
                for keeper in psutil.Process(tree.pid).children():
                    for parent in keeper.children():  # which may be deep in an import
                        parent.kill()
            await asyncio.to_thread(tree.close)
        await asyncio.gather(*(fork.end() for fork in spares))

    async def _start(self) -> None:
        while True:
            match await self._start_despite_kills():
                case UnsharedImport(module, reason):
                    say(f"covey: importing {module} {reason}, so each worker imports it for itself")
                    self._skip.append(module)
                case ImportsDone(is_warm, ended_at):
                    self.is_warm = is_warm
                    if ended_at:
                        why = f"{ended_at} changes the environment before torch is imported"
                        say(f"covey: restarts will be slow: {why}")
                    return

    async def _start_despite_kills(self) -> FromWarmParent:
        """A crash in an import would only happen again, but a kill from outside need not."""
        kills = 0
        while True:
            answer = await self._start_once()
            if answer:
                return answer
            assert self.tree
            status, kills = await asyncio.to_thread(self.tree.poll, None) or 0, kills + 1
            what = f"the process that does the script's imports {describe_exit(status)}"
            if -status not in (signal.SIGKILL, *STOP_SIGNALS):
                raise CoveyError(f"{what}; try --cold-start")
            if kills == _MOST_KILLS:
                raise CoveyError(f"{what}, {kills} times in a row; give it more memory, or try --cold-start")
            say(f"covey: {what}; starting another")

    async def _start_once(self) -> FromWarmParent | None:
        """Start a warm parent and return its answer, or None if it dies first."""
        await self._end_parent()
        settings, options = self._settings, self._settings.options
        self._parent, theirs = Channel.pair()
        self.tree = ProcessTree(
            [*python_command("covey.elastic.launcher.workers.warm"), settings.entry, *settings.args, str(theirs)],
            env=settings.variables(self._workers),
            pass_fds=[theirs],
            grace=settings.grace + _LINGER_SECONDS,
            in_charge=True,
        )
        os.close(theirs)
        setup = WarmParentSetup(
            job=f"{settings.job}.{settings.resumes}" if settings.resumes else settings.job,  # a resume is no restart
            run_as=options.run_as,
            cold_start=options.cold_start,
            skip=self._skip,
            grace=settings.grace,
            force=options.force,
            counts_optimiser_steps=bool(options.hang_timeout),
            barrier_socket=str(settings.sharing.scratch / BARRIER_SOCKET) if settings.sharing else "",
        )
        self._parent.send(setup)
        await _readable([self._parent, self.tree])
        return self._parent.receive(FromWarmParent)[0] if self._parent.is_readable() else None


async def _readable(sources: Sequence[Channel | ProcessTree]) -> None:
    loop, ready, fds = asyncio.get_running_loop(), asyncio.Event(), [source.fileno() for source in sources]
    for fd in fds:
        loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        for fd in fds:
            loop.remove_reader(fd)
