"""A launcher's part in each generation: start and stop this node's workers as the leader says, and tell how they do."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from covey.core.activity import Activity
from covey.core.errors import UsageError
from covey.core.gauge import Gauge
from covey.core.terminal import say
from covey.elastic.channel import Message
from covey.elastic.launching.memory import Memory
from covey.elastic.launching.nursery import Nursery
from covey.elastic.launching.settings import Settings
from covey.elastic.launching.shift import Shift
from covey.elastic.launching.vault import Mark, Vault
from covey.elastic.launching.wire import PULSE_SECONDS, Cut, Wire, fetch_snapshot

_STOCK_UP_SECONDS = 1.0  # after a start, which has better uses for the processors
_GAUGE_REST_FACTOR = 500


class Member:
    def __init__(self, settings: Settings, vault: Vault, memory: Memory) -> None:
        self._settings, self._vault, self._memory = settings, vault, memory
        self._count = settings.count_workers()
        self.nursery = Nursery(settings, self._count)
        self.started_in = 0  # the last generation whose state it has had
        self._gauge = Gauge(None, _GAUGE_REST_FACTOR)
        self._shift: Shift | None = None
        self._wire: Wire | None = None
        self._listener: socket.socket | None = None
        self._asking: set[int] = set()  # ranks that wait for a shard
        self._looks_busy = False
        self._activity = Activity()

    async def serve(self, wire: Wire, generation: Message, in_place: Callable[[], Awaitable[None]]) -> Message:
        """Return the leader's last word if the job ends, and raise `Cut` if only the generation does."""
        hello = {"key": generation["key"], "generation": generation["number"], "id": self._settings.id}
        wire.send("hello", workers=self._count, **hello, **self._memory.dump())
        orders: asyncio.Queue[Message] = asyncio.Queue()
        tasks = [
            asyncio.create_task(work)
            for work in (
                self._listen(wire, orders),
                self._obey(wire, orders, generation, in_place),
                self._pulse(wire),
            )
        ]
        together = True
        try:
            return (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0].pop().result()
        except Cut as cut:
            together = cut.farewell
            raise
        finally:
            for task in tasks:
                task.cancel()
            if self._wire:
                self._send_pulse(wire, "last_pulse")
            wire.close(farewell=together)
            self._wire = None
            self._answer_shards_with_stop()
            if self._shift:
                self._shift.end(together=together)

    async def rest(self) -> None:
        """Wait until the last generation's workers are gone."""
        if self._shift:
            await self._shift.end(together=True)
            self._shift = None

    def kill(self) -> None:
        if self._shift:
            self._shift.kill()

    def signal_workers(self, number: int) -> None:
        """Pass a signal on to this node's workers, if any are running."""
        for fork in self._shift.forks.values() if self._shift else ():
            fork.signal(number)

    async def _listen(self, wire: Wire, orders: asyncio.Queue[Message]) -> Message:
        while (message := await wire.receive())["type"] != "end":
            if message["type"] == "beat":
                self._memory.merge(message)
                self._looks_busy = message["looks_busy"]
            elif message["type"] == "shard":
                self._answer_shard(message["rank"], message)
            elif message["type"] == "last_save":
                if self._shift:
                    self._shift.answer_last_save(message["may_save"])
            else:
                orders.put_nowait(message)
        self._memory.merge(message)
        return message

    async def _obey(
        self, wire: Wire, orders: asyncio.Queue[Message], generation: Message, in_place: Callable[[], Awaitable[None]]
    ) -> Message:
        await self.rest()
        await asyncio.gather(self.nursery.ready(), in_place())
        while True:
            await self.nursery.ready()
            mark = self._vault.latest and self._vault.latest.mark
            listener = self._listen_for_store(is_first=generation["members"][0]["id"] == self._settings.id)
            wire.send("ready", port=listener.getsockname()[1], mark=mark, warm=self.nursery.is_warm)
            start = await orders.get()
            if start["mark"] and Mark(*start["mark"]) != mark:
                holder = start["holders"][start["node_rank"] % len(start["holders"])]
                await fetch_snapshot(holder, generation["key"], Mark(*start["mark"]), self._vault)
                say(f"covey: has the state of step {start['mark'][0]:,} from {holder['node']}")
            if start["task"] == "script":
                self.started_in = generation["number"]
            self._wire, self._asking = wire, set()
            self._shift = Shift(
                start, self._count, self.nursery, self._vault, listener, self._tell, self._settings.grace
            )
            try:
                abort = await asyncio.wait_for(orders.get(), _STOCK_UP_SECONDS)
            except TimeoutError:
                if self._settings.options.max_restarts or self._settings.id != Settings.id:
                    self.nursery.stock_up()
                abort = await orders.get()
            self._send_pulse(wire, "last_pulse")
            self._wire = None
            if abort["dump"]:
                await self._shift.dump_stacks()
            await self._shift.end(together=False)
            self._shift = None
            await self._vault.check_latest()

    async def _pulse(self, wire: Wire) -> Message:
        looking: asyncio.Task[None] | None = None
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            self._send_pulse(wire, "pulse")
            if self._wire and (tree := self.nursery.tree) and (not looking or looking.done()):
                looking = asyncio.create_task(asyncio.to_thread(self._gauge.look, tree.pid))

    def _send_pulse(self, wire: Wire, type: str) -> None:
        shift = self._shift if self._wire else None
        readings, stateful = (shift.readings(), shift.is_stateful) if shift else ([], False)
        busy = self._looks_busy and self._is_busy()
        wire.send(type, readings=readings, stateful=stateful, busy=busy, peak_memory=self._gauge.peak)

    def _is_busy(self) -> bool:
        return self._activity.is_busy(self.nursery.tree.pid if self.nursery.tree else None, PULSE_SECONDS)

    def _tell(self, message: Message) -> None:
        if message["type"] == "shard":
            with suppress(UsageError):  # the leader says so
                self._memory.queues.finish(message["queue"], message["count"], message["done"])
            if message["more"]:
                self._asking.add(message["rank"])
        if not self._wire:
            if message["type"] == "ended" and self._shift:
                self._shift.decide_last_save()
            return self._answer_shards_with_stop()
        if message["type"] == "finished":
            self._send_pulse(self._wire, "last_pulse")
        return self._wire.send(message["type"], **message)

    def _answer_shard(self, rank: int, answer: Message) -> None:
        if self._shift and rank in self._asking and not (fork := self._shift.forks[rank]).has_exited:
            fork.line.send(answer)
        self._asking.discard(rank)

    def _answer_shards_with_stop(self) -> None:
        for rank in list(self._asking):
            self._answer_shard(rank, {"stop": True})

    def _listen_for_store(self, *, is_first: bool) -> socket.socket:
        """Each start has a store of its own, so that no rank can read what an earlier start has left."""
        if self._listener:
            self._listener.close()
        self._listener = self._settings.listen(self._settings.options.master_port if is_first else 0)
        return self._listener
