"""The launcher's hold on its warm parent, and on the forks that it has from there."""

import asyncio
import os
import select
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from covey.core import linux
from covey.core.errors import CoveyError
from covey.core.keeper import STOP_SIGNALS
from covey.core.supervisor import ForkedTree, ProcessTree, describe_exit, python_command
from covey.core.terminal import say
from covey.elastic.channel import Channel, Message
from covey.elastic.launching.settings import Settings
from covey.elastic.tether import Board

_LINGER_SECONDS = 60.0
_MOST_KILLS = 5  # in a row, since the kernel may do it each time, for want of memory


class Fork:
    """A process that waits for an order. `hear` gets all that it says, and last of all its exit."""

    def __init__(self, parent: Channel) -> None:
        (self.line, line), (self.vault, vault) = Channel.pair(), Channel.pair()
        self.board, self.stacks = Board(), linux.memory_file("stacks")
        self.hear: Callable[[Message], None] = lambda _: None
        self.process: psutil.Process | None = None
        self._exit = asyncio.Event()
        self.tree = ForkedTree(lambda fd: parent.send({}, [fd, line, vault, self.board.memory.fd, self.stacks]))
        os.close(line)
        os.close(vault)
        self._loop, self._open = asyncio.get_running_loop(), [self.vault, self.line]
        for fd in (self.vault.fileno(), self.line.fileno(), self.tree.fileno()):
            self._loop.add_reader(fd, self._listen)

    @property
    def has_exited(self) -> bool:
        return self._exit.is_set()

    def signal(self, *numbers: int) -> None:
        if self.process and not self.has_exited:
            with suppress(psutil.Error):
                for number in numbers:
                    self.process.send_signal(number)

    async def end(self) -> None:
        """Return when it and all that it has started are gone."""
        self.tree.stop()
        await self._exit.wait()
        await asyncio.to_thread(self.tree.close)
        for channel in self._open:
            self._loop.remove_reader(channel)
        for thing in (self.line, self.vault, self.board.memory):
            thing.close()
        os.close(self.stacks)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)

    def _listen(self) -> None:
        status = None if self.has_exited else self.tree.poll()  # first, so that all that it said before is there
        for channel in list(self._open):
            while channel in self._open and _is_readable(channel):
                if not (message := channel.receive()[0]):
                    self._open.remove(channel)
                    self._loop.remove_reader(channel)
                elif message["type"] == "born":
                    with suppress(psutil.Error):
                        self.process = psutil.Process(message["pid"])
                else:
                    self.hear(message)
        if status is not None:
            self._loop.remove_reader(self.tree)
            self._exit.set()
            self.hear({"type": "exited", "status": status})


class Nursery:
    def __init__(self, settings: Settings, workers: int) -> None:
        self._settings, self._workers = settings, workers
        self._skip: list[str] = []
        self._spares: list[Fork] = []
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

    def take(self) -> Fork:
        living = next((fork for fork in self._spares if not fork.has_exited), None)
        return self._spares.pop(self._spares.index(living)) if living else Fork(self._parent)

    def stock_up(self) -> None:
        """Fork the next start's processes ahead. They share all their memory with the parent until then."""
        self._spares += [Fork(self._parent) for _ in range(self._workers + self.is_warm - len(self._spares))]

    async def close(self) -> None:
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
        while "module" in (news := await self._persist()):
            say(f"covey: importing {news['module']} {news['because']}, so each worker imports it for itself")
            self._skip.append(news["module"])
        self.is_warm = news["warm"]
        if news["ended_at"]:
            say(f"covey: restarts will be slow: {news['ended_at']} changes the environment before torch is imported")

    async def _persist(self) -> Message:
        """A crash in an import would only happen again, but a kill from outside need not."""
        kills = 0
        while not (news := await self._try()):
            assert self.tree
            status, kills = await asyncio.to_thread(self.tree.poll, None) or 0, kills + 1
            what = f"the process that does the script's imports {describe_exit(status)}"
            if -status not in (signal.SIGKILL, *STOP_SIGNALS):
                raise CoveyError(f"{what}; try --cold-start")
            if kills == _MOST_KILLS:
                raise CoveyError(f"{what}, {kills} times in a row; give it more memory, or try --cold-start")
            say(f"covey: {what}; starting another")
        return news

    async def _try(self) -> Message:
        """Return nothing if the parent dies first."""
        await self._end_parent()
        settings, options = self._settings, self._settings.options
        self._parent, theirs = Channel.pair()
        self.tree = ProcessTree(
            [*python_command("covey.elastic.launching.warm"), settings.entry, *settings.args, str(theirs)],
            env=settings.variables(self._workers),
            pass_fds=[theirs],
            grace=settings.grace + _LINGER_SECONDS,
            in_charge=True,
        )
        os.close(theirs)
        self._parent.send(
            {
                "id": settings.job,
                "run_as": options.run_as,
                "cold": options.cold_start,
                "skip": self._skip,
                "grace": settings.grace,
                "force": options.force,
                "counts_optimiser_steps": bool(options.hang_timeout),
            }
        )
        await _readable([self._parent, self.tree])
        return self._parent.receive()[0] if _is_readable(self._parent) else {}


def _is_readable(channel: Channel) -> bool:
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    return bool(poller.poll(0))


async def _readable(sources: Sequence[Channel | ProcessTree]) -> None:
    loop, ready, fds = asyncio.get_running_loop(), asyncio.Event(), [source.fileno() for source in sources]
    for fd in fds:
        loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        for fd in fds:
            loop.remove_reader(fd)
