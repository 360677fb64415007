"""One start of this node's workers, until the last of their processes is gone."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil

from covey.core import linux
from covey.core.errors import CoveyError
from covey.core.gauge import NO_MEMORY
from covey.core.supervisor import describe_exit
from covey.core.terminal import say
from covey.core.tracebacks import is_ours
from covey.core.units import show_seconds
from covey.elastic.channel import Message
from covey.elastic.launching.last_save import may_save
from covey.elastic.launching.nursery import Fork, Nursery
from covey.elastic.launching.settings import worker_variables
from covey.elastic.launching.vault import Mark, Vault
from covey.elastic.launching.worker import DUMP_SIGNAL
from covey.protocol.states import OUT_OF_MEMORY, Cause

_DUMP_SECONDS = 0.3
_NOTICE_SECONDS = 0.1  # before the grace period is over, so that its end is known before the kill is


class Shift:
    """`tell` hears of failures, of the last worker's success, and of requests for shards."""

    def __init__(
        self,
        start: Message,
        count: int,
        nursery: Nursery,
        vault: Vault,
        listener: socket.socket,
        tell: Callable[[Message], None],
        grace: float,
    ) -> None:
        self._grace = grace
        self._start, self._vault, self._tell = start, vault, tell
        self.is_stateful, self._probed, self._saves = False, 0.0, 0
        self._unfinished, self._failed = count, set[int]()
        self._oom_kills = linux.oom_kills()
        self._grants: set[asyncio.Task[None]] = set()
        self._ending: asyncio.Task[None] | None = None
        self._was_killed = self._is_overdue = False
        self._ended: dict[int, list[int] | None] = {}
        self._waiting: list[int] = []  # ranks that have ended, and would save
        self._may_save: bool | None = None
        self._store: Fork | None = None
        with listener:
            if start["node_rank"] == 0 and start["has_store"]:
                self._store = nursery.take()
                self._store.hear = self._hear_store
                self._store.line.send({"task": "store", "port": listener.getsockname()[1]}, [listener.fileno()])
        self.forks = {start["first_rank"] + local: nursery.take() for local in range(count)}
        snapshot = [vault.latest.fd] if vault.latest and start["task"] == "script" else []
        for local, (rank, fork) in enumerate(self.forks.items()):
            fork.hear = partial(self._hear, rank)
            order = {"task": start["task"], "between_failures": start["between_failures"]}
            fork.line.send(order | {"variables": worker_variables(start, local)}, snapshot)

    def readings(self) -> list[Message]:
        return [
            {"rank": rank, "dials": list(fork.board.dials), "frozen": _is_frozen(fork), "exited": fork.has_exited}
            for rank, fork in self.forks.items()
        ]

    async def dump_stacks(self) -> None:
        are_frozen = {rank: _is_frozen(fork) for rank, fork in self.forks.items() if not fork.has_exited}
        for fork in self.forks.values():
            fork.signal(DUMP_SIGNAL, signal.SIGCONT)
        await asyncio.sleep(_DUMP_SECONDS)
        for rank, is_frozen in are_frozen.items():
            stack = _users_frames(os.pread(self.forks[rank].stacks, 1 << 16, 0).decode(errors="replace"))
            say(f"covey: rank {rank} {'was frozen' if is_frozen else 'is'} at:\n{stack or '  (no answer)'}")

    def end(self, *, together: bool) -> "asyncio.Future[None]":
        """Stopped `together`, a State saves first. Otherwise it could not, and only other scripts get a SIGTERM."""
        if not together and self.is_stateful:
            self.kill()
        if self._waiting:
            self.decide_last_save()
        self._ending = self._ending or asyncio.create_task(self._end())
        return asyncio.shield(self._ending)

    def answer_last_save(self, may_save: bool) -> None:
        """Tell the ranks that have ended, and any that end later, whether to save before they exit."""
        self._may_save = may_save
        while self._waiting:
            if not (fork := self.forks[self._waiting.pop()]).has_exited:
                fork.line.send({"save": may_save})

    def decide_last_save(self) -> None:
        """Answer without a leader. Only a node that has all the ranks can say yes."""
        verdict = may_save(self._ended, self._start["world"]) if self._start["nodes"] == 1 else False
        if verdict is not None:
            self.answer_last_save(verdict)

    def kill(self) -> None:
        self._was_killed = True
        for fork in self.forks.values():
            fork.kill()

    async def _end(self) -> None:
        overdue = asyncio.get_running_loop().call_later(max(self._grace - _NOTICE_SECONDS, 0), self._note_overdue)
        await asyncio.gather(*(fork.end() for fork in self.forks.values()))
        overdue.cancel()
        for grant in self._grants:
            grant.cancel()
        if self._store:
            self._store.kill()
            await self._store.end()

    def _note_overdue(self) -> None:
        self._is_overdue = not self._was_killed

    def _hear(self, rank: int, message: Message) -> None:
        if self._is_overdue and message["type"] == "exited" and message["status"] == -signal.SIGKILL:
            say(
                f"covey: rank {rank} was killed, as it was still running {show_seconds(self._grace)} after SIGTERM; "
                "what it was saving is lost. --grace gives it longer"
            )
        match message["type"]:
            case "stateful":
                self.is_stateful = True
            case "reserve":
                self._grants.add(grant := asyncio.create_task(self._grant(self.forks[rank], message)))
                grant.add_done_callback(self._grants.discard)
            case "saved":
                self._saves += 1
                mark = Mark(message["step"], self._start["generation"], self._start["attempt"], self._saves)
                self._vault.commit(mark, message["size"], urgent=message["urgent"])
            case "shard":
                self._tell(message | {"rank": rank})
            case "ended":
                self._waiting.append(rank)
                self._note_end(rank, message["place"])
            case "probed":
                self._probed = max(self._probed, message["seconds"])
            case "stopped":
                self._fail(rank, Cause.SIGNAL, "was stopped by SIGTERM", echo=True)
            case "refused":
                self._fail(rank, Cause.SETUP, f"cannot go on: {message['error']}")
            case "raised":
                cause = Cause.MEMORY if NO_MEMORY.search(message["error"]) else Cause.EXCEPTION
                self._fail(rank, cause, f"failed with {message['error']}", message["echo"], message["traceback"])
            case "exits" | "exited" if status := message["status"]:
                if status == -signal.SIGKILL and linux.oom_kills() > self._oom_kills:
                    self._fail(rank, Cause.MEMORY, f"{OUT_OF_MEMORY}: the kernel killed it")
                else:
                    self._fail(rank, Cause.SIGNAL if status < 0 else Cause.EXIT, describe_exit(status))
            case "exited":
                self._unfinished -= 1
                self._note_end(rank, None)
                if not (self._unfinished or self._failed):
                    self._tell({"type": "finished", "seconds": self._probed})

    def _note_end(self, rank: int, place: list[int] | None) -> None:
        if self._may_save is not None:
            self.answer_last_save(self._may_save)
        elif self._start["task"] == "script":
            self._ended[rank] = place
            self._tell({"type": "ended", "rank": rank, "place": place})

    def _hear_store(self, message: Message) -> None:
        """The ranks would wait for ever for a store that has failed to start."""
        if message["type"] == "exited" and message["status"] > 0 and not self._ending:
            why = f"has no store to meet the others at: it {describe_exit(message['status'])}; try --cold-start"
            self._fail(0, Cause.SETUP, why)

    def _fail(self, rank: int, cause: Cause, detail: str, echo: bool = False, traceback: str = "") -> None:
        """An `echo` is most likely the doing of another rank."""
        if self._ending:  # no leader is listening
            self.answer_last_save(False)
        if rank not in self._failed:
            self._failed.add(rank)
            self._tell(
                {"type": "failed", "rank": rank, "cause": cause, "detail": detail, "echo": echo, "traceback": traceback}
            )

    async def _grant(self, fork: Fork, request: Message) -> None:
        try:
            slot, fd = await self._vault.reserve(request["size"], request["slack"])
            answer: tuple[Message, list[int]] = ({"slot": slot}, [fd])
        except CoveyError as error:
            answer = ({"error": str(error)}, [])
        if not fork.has_exited:
            fork.vault.send(*answer)


def _is_frozen(fork: Fork) -> bool:
    with suppress(psutil.Error):
        return bool(fork.process and not fork.has_exited and fork.process.status() == psutil.STATUS_STOPPED)
    return False


def _users_frames(dump: str) -> str:
    """faulthandler's text, without our frames and the threads that have no others."""
    threads = [
        [line for line in thread.splitlines() if not is_ours(line.strip().removeprefix('File "'))]
        for thread in dump.strip().split("\n\n")
    ]
    own = [thread for thread in threads if any("File" in line and "threading.py" not in line for line in thread)]
    return "\n".join(f"  {line}" for thread in own for line in thread)
