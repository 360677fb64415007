"""One node's launcher: it takes part in each generation that it is given, until the job ends or it is told to stop."""

import asyncio
import hmac
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import NamedTuple

from covey.core import arguments
from covey.core.complaints import Complaints
from covey.core.errors import CoveyError
from covey.core.files import DiskError
from covey.core.keeper import USER_SIGNALS
from covey.core.supervisor import heeded_stop_signals
from covey.core.terminal import say
from covey.elastic.channel import Message
from covey.elastic.launching.checkpoints import Checkpoints, arguments_in
from covey.elastic.launching.leader import Leader
from covey.elastic.launching.member import Member
from covey.elastic.launching.memory import Memory
from covey.elastic.launching.settings import Settings
from covey.elastic.launching.vault import Vault
from covey.elastic.launching.wire import MAX_LINE_BYTES, SILENCE_SECONDS, Cut, Wire, give_snapshot
from covey.protocol.states import CHECKPOINTS, Cause
from covey.protocol.training import Record

_REPORT_SECONDS = 2.0
_MENDING_SECONDS = 40  # a node's disk may be full only until it has cleared another job away


class Outcome(NamedTuple):
    cause: Cause
    detail: str
    is_final: bool  # the job has ended, and not just this launcher


class Launcher:
    """`report` is for whoever forms the generations, who answers with `offer`, `carried` and `restored`."""

    def __init__(self, settings: Settings, report: Callable[[Message], None]) -> None:
        self._settings, self._report, self._folder = settings, report, settings.out / CHECKPOINTS
        checkpoints = Checkpoints(self._folder, settings.options.keep_checkpoints, settings.earlier)
        self.vault, self._memory = Vault(checkpoints, settings.options.shared_memory), Memory()
        self._member = Member(settings, self.vault, self._memory)
        self._arguments = arguments.recorded(settings.args)
        self._generation: Message = {"number": 0, "members": []}
        self._leader: Leader | None = None
        self._status: Message = {"port": 0, "done_with": 0}
        self._restored = self._carried = 0
        self._changed, self._storing = asyncio.Event(), asyncio.Lock()
        self.stopped_by: int | None = None

    @property
    def record(self) -> Record:
        return self._memory.record

    def offer(self, generation: Message) -> None:
        self._generation = generation
        self._stir()

    def carried(self, number: int) -> None:
        """Some member of that generation was in the one before, and may have the state to hand over."""
        self._carried = number
        self._stir()

    def restored(self, number: int) -> None:
        """The job's files are in place for that generation."""
        self._restored = number
        self._stir()

    def stop(self, number: int) -> None:
        """A second Ctrl-C does not wait for the workers to save."""
        if self.stopped_by == number == signal.SIGINT:
            self._member.kill()
        self.stopped_by = self.stopped_by or number
        self._stir()

    async def run(self, *, has_peers: bool) -> Outcome:
        for number in heeded_stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, self.stop, number)
        for number in USER_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._member.signal_workers, number)
        chores = [asyncio.create_task(self.vault.keep_writing())]
        try:
            if has_peers:
                listener = self._settings.listen(0)
                await asyncio.start_server(self._greet, sock=listener, limit=MAX_LINE_BYTES)
                self._status["port"] = listener.getsockname()[1]
            chores.append(asyncio.create_task(self._keep_reporting()))
            outcome = await self._take_part_in_all()
            self._tell()
            await self._member.rest()
            await self._store(_MENDING_SECONDS if has_peers else 0)
            return outcome
        finally:
            for chore in chores:
                chore.cancel()
            await self._member.rest()
            await self._member.nursery.close()

    async def _take_part_in_all(self) -> Outcome:
        # Warm first, so that a node that joins holds up nobody.
        await self._unless(lambda: False, asyncio.create_task(self._member.nursery.ready()))
        self._status["is_warm"] = True
        self._tell()
        while True:
            await self._until(lambda: self.stopped_by or self._generation["number"] > self._status["done_with"])
            if self.stopped_by:
                return Outcome(Cause.STOPPED, "was stopped", False)
            generation = self._generation
            if any(member["id"] == self._settings.id for member in generation["members"]):
                part = asyncio.create_task(self._take_part(generation))
                if await self._unless(lambda: self._generation is not generation, part) and (outcome := part.result()):  # noqa: B023
                    return outcome
            if not self.stopped_by:
                self._status["done_with"] = generation["number"]
                self._tell()

    async def _take_part(self, generation: Message) -> Outcome | None:
        async def in_place() -> None:
            # A leader that was a member before, but never got as far as a start, may have nothing to hand over.
            number = generation["number"]
            needs_files = leads and self._member.started_in != number - 1
            await self._until(lambda: self._restored >= number or (self._carried >= number and not needs_files))
            for folder in filter(None, (self._folder, self._settings.earlier)):
                self._memory.queues.load(folder)
            await self.vault.check_latest()
            await self.vault.look_on_disk()
            self._check_arguments()

        self._memory.merge(generation)
        first, leading = generation["members"][0], None
        leads, self._leader = first["id"] == self._settings.id, None
        self._status |= {"absent": [], "unfit": {}}
        try:
            if leads:
                leader = self._leader = Leader(generation, self._settings.options, self._memory)
                self._stir()
                ours, theirs = [await Wire.over(end) for end in socket.socketpair()]
                leading = asyncio.create_task(leader.lead(theirs))
            else:
                ours = await Wire.dial(first["host"], first["port"])
            self.vault.writes = leads
            failure = (await self._member.serve(ours, generation, in_place))["failure"]
        except Cut as cut:
            self.vault.writes |= not cut.farewell  # ours may be the last copy
            return None
        finally:
            if leading:
                await leading  # which ends with the wire
                self._status |= {"absent": leader.absent, "unfit": leader.unfit}
        if not failure:
            return Outcome(Cause.FINISHED, "has finished", leads)
        return Outcome(Cause(failure["cause"]), failure["detail"], True)

    def _check_arguments(self) -> None:
        """Refuse another run's checkpoints before the script starts, since it might write over that run's outputs."""
        if not self._settings.options.force:
            latest = self.vault.latest
            before = arguments_in(latest.fd) if latest else self._memory.queues.arguments
            arguments.check_unchanged(before, self._arguments)

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        wire = Wire(reader, writer, SILENCE_SECONDS)
        with suppress(Cut, OSError, KeyError, TypeError, asyncio.CancelledError):
            hello = await wire.receive()
            number = hello.get("generation", 1)
            async with asyncio.timeout(SILENCE_SECONDS):  # the caller may have heard of it before us
                await self._until(lambda: self._generation["number"] >= number)
                if not hmac.compare_digest(hello["key"], self._generation["key"]):
                    raise Cut
                await self._until(lambda: hello["type"] == "fetch" or (self._leader and self._leader.number >= number))
            if hello["type"] == "fetch":
                await give_snapshot(wire, self.vault)
            elif self._leader and self._leader.number == number:
                return self._leader.roll.admit(wire, hello)
        return wire.close()

    async def _keep_reporting(self) -> None:
        complain = Complaints(lambda why: say(f"covey: {why}"))
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            if self._leader and self._leader.number > self._status["done_with"]:
                self._tell()
            try:
                await asyncio.shield(self._store_queues())
            except CoveyError as error:
                complain(error)

    def _tell(self) -> None:
        if self._status.get("is_warm"):
            self._report(self._status | {"record": asdict(self.record)})

    async def _store(self, patience: int) -> None:
        """Write the last save. A disk that fails is tried again each second, for so many."""
        for seconds_left in range(patience, -1, -1):
            try:
                await self.vault.flush()
                return await self._store_queues()
            except DiskError:
                if not seconds_left:
                    raise
            await asyncio.sleep(1)
        return None

    async def _store_queues(self) -> None:
        async with self._storing:
            if self.vault.writes and (dump := self._memory.queues.dump()):
                await asyncio.to_thread(self._memory.queues.store, dump, self._folder, self._arguments)

    async def _unless(self, is_over: Callable[[], object], task: "asyncio.Task[object]") -> bool:
        """Wait for a task, and cancel it if it is over or we are to stop. Return whether it got to its end."""
        task.add_done_callback(lambda _: self._stir())
        await self._until(lambda: task.done() or self.stopped_by or is_over())
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        return not task.cancelled()

    def _stir(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()
