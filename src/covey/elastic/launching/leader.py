"""What the first launcher of a generation decides for all: when workers start, from which snapshot, and who failed.

It needs no coordinator for that. When any member is gone, the generation is over.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import asdict

from covey.core.clock import Clock
from covey.core.errors import UsageError, counted
from covey.core.terminal import say
from covey.elastic.channel import Message
from covey.elastic.launching import node_check
from covey.elastic.launching.health import Health
from covey.elastic.launching.last_save import may_save
from covey.elastic.launching.ledger import Ledger, between_failures
from covey.elastic.launching.memory import Memory
from covey.elastic.launching.roll import Roll
from covey.elastic.launching.wire import PULSE_SECONDS, SILENCE_SECONDS, Cut, Wire
from covey.protocol.states import Cause
from covey.protocol.training import MAX_CAUSES, LaunchOptions

_ECHO_SECONDS = 2.0  # how long an echo waits for its cause
_SETTLE_SECONDS = 1.0  # a worker's death may be the first sign of its node's
_PROBE_SECONDS = 120.0
_LOOK_BUSY_SECONDS = 5.0
_LEFT_ALONE_SECONDS = 20.0


class Leader:
    def __init__(self, generation: Message, options: LaunchOptions, memory: Memory) -> None:
        self.roll = Roll(generation["members"])
        self.absent: list[str] = []
        self.unfit: dict[str, str] = {}
        self.number, self._options, self._memory = generation["number"], options, memory
        self._clock = Clock()
        self._workers: dict[int, int] = {}
        self._ready: dict[int, Message] = {}
        self._health = Health(0, 0)
        self._ledger: Ledger | None = None
        self._ended: dict[int, list[int] | None] = {}
        self._has_answered = False  # the ranks that wait to save as they exit

    async def lead(self, own: Wire) -> None:
        beating, farewell = asyncio.create_task(self._beat()), True
        try:
            self.roll.admit(own, await own.receive())
            await self._gather()
            if self._options.node_check and not await self._check_nodes():
                return
            while (failure := await self._attempt()) and await self._restart(failure):
                pass
            self.roll.tell_all("end", failure=failure, record=asdict(self._memory.record))
        except Cut as cut:
            farewell = cut.farewell
        finally:
            beating.cancel()
            self.roll.close(farewell=farewell)

    async def _beat(self) -> None:
        while True:
            looks_busy = self._health.quiet_for(self._clock.now()) > _LOOK_BUSY_SECONDS
            for place, wire in self.roll.wires.items():
                wire.send("beat", looks_busy=looks_busy, **(self._memory.dump() if place else {}))
            await asyncio.sleep(PULSE_SECONDS)

    async def _gather(self) -> None:
        give_up = self._clock.now() + SILENCE_SECONDS
        while len(self._workers) < len(self.roll.members):
            if self._clock.now() > give_up and (absent := self.roll.absent()):
                self.absent = absent
                raise Cut(farewell=True)
            await self._next()

    async def _await_ready(self, places: Sequence[int]) -> dict[int, Message]:
        while not self._ready.keys() >= set(places):
            await self._next()
        return {place: self._ready.pop(place) for place in places}

    async def _attempt(self) -> Message | None:
        """Run the workers until they have all finished, or until the first failure, which is returned."""
        ready = await self._await_ready(places := range(len(self._workers)))
        record, members = self._memory.record, self.roll.members
        mark = max((one["mark"] for one in ready.values() if one["mark"]), default=None)
        holders = [members[place] for place in places if ready[place]["mark"] == mark]
        attempt, world = record.attempts, sum(self._workers.values())
        self._health = Health(self._options.hang_timeout, record.longest_pause)
        self._ledger = Ledger(record, len(members), world, mark[0] if mark else 0, time.time())
        self._memory.queues.take_back()
        restore = {"mark": mark, "holders": holders, "between_failures": between_failures(record)}
        self._start(places, ready, task="script", attempt=attempt, **restore)
        if attempt or mark or len(members) > 1:
            where = f" on {', '.join(member['node'] for member in members)}" * bool(members[0]["node"])
            say(f"covey: starting {counted(world, 'worker')}{where}" + (f" from step {mark[0]:,}" if mark else ""))
        return await self._watch(set(places))

    async def _watch(self, running: set[int]) -> Message | None:
        echo, echoed_at = None, 0.0
        self._ended, self._has_answered = {}, False
        while running:
            place, message = await self._next()
            now = self._clock.now()
            if message["type"] == "finished":
                running.remove(place)
            elif message["type"] == "failed" and not (echo and message["echo"]):
                failure = message | {"detail": f"{self._name(message['rank'])} {message['detail']}"}
                if not message["echo"]:
                    return failure
                echo, echoed_at = failure, now
            if echo and now - echoed_at > _ECHO_SECONDS:
                return echo
            if message["type"] == "ended":
                self._ended[message["rank"]] = message["place"]
            self._answer_last_save(now)
            if message["type"] == "pulse" and not place:
                if hang := self._health.hang(now):
                    return {"cause": Cause.HANG, "detail": hang}
                for rank, how in self._health.stragglers():
                    say(f"covey: {(line := f'{self._name(rank)} {how}')}")
                    self._memory.record.stragglers = [*self._memory.record.stragglers, line][-MAX_CAUSES:]
        return None

    def _answer_last_save(self, now: float) -> None:
        if self._has_answered or not any(self._ended.values()):
            return
        verdict = may_save(self._ended, sum(self._workers.values()))
        # Ranks that are still in their loop may be waiting for one that has left it alone. Its exit will tell them.
        if verdict is None and self._health.idle_for(now) < _LEFT_ALONE_SECONDS:
            return
        self._has_answered = True
        self.roll.tell_all("last_save", may_save=bool(verdict))
        if not verdict:
            say("covey: the ranks have not all left their loop at the same step, so its last steps are not saved")

    async def _restart(self, failure: Message) -> bool:
        """A failure counts only if every member lives to confirm it. Otherwise it is that of a lost node."""
        record, most, places = self._memory.record, self._options.max_restarts, range(len(self._workers))
        self.roll.tell_all("abort", dump=failure["cause"] == Cause.HANG)
        self._ready = await self._await_ready(places)
        settled = self._clock.now() + _SETTLE_SECONDS * (record.restarts >= most and len(places) > 1)
        while self._clock.now() < settled:
            await self._next()
        if failure.get("traceback"):
            say(failure.pop("traceback"))
        if record.restarts >= most or failure["cause"] == Cause.SETUP:  # which a restart would only repeat
            return False
        assert self._ledger
        self._ledger.restart(failure["detail"])
        say(f"covey: {failure['detail']}; restart {record.restarts} of {most}")
        return True

    async def _check_nodes(self) -> bool:
        members, record = self.roll.members, self._memory.record
        if all(member["id"] in record.checked for member in members):
            return True
        results = await self._probe(node_check.first_groups(len(members)))
        usual = node_check.usual_seconds(results)
        if suspects := sorted(node_check.faults(results, usual)):
            results = await self._probe(node_check.second_groups(len(members), suspects))
        bad = {place: why for place, why in node_check.faults(results, usual).items() if place in suspects}
        self.unfit = {members[place]["id"]: f"failed the node check: {why}" for place, why in bad.items()}
        record.checked = [member["id"] for member in members if member["id"] not in self.unfit]
        record.revision += 1
        for place, why in bad.items():
            say(f"covey: {members[place]['node'] or 'this machine'} failed the node check: {why}")
        if not bad:
            say("covey: the node check has passed")
        return not bad

    async def _probe(self, groups: list[list[int]]) -> node_check.Results:
        ready = await self._await_ready([place for group in groups for place in group])
        results: dict[int, float | str] = {}
        for group in groups:
            self._start(group, ready, task="probe", attempt=0, mark=None, between_failures=None)
        give_up = self._clock.now() + _PROBE_SECONDS
        while len(results) < len(ready) and self._clock.now() < give_up:
            place, message = await self._next()
            if message["type"] == "finished":
                results.setdefault(place, message["seconds"])
            elif message["type"] == "failed" and not isinstance(results.get(place), str):
                results |= dict.fromkeys(next(group for group in groups if place in group), f"it {message['detail']}")
        for place in ready:
            self.roll.wires[place].send("abort", dump=False)
        self._ready |= await self._await_ready(list(ready))
        return {place: results.get(place, "it did not finish") for place in ready}

    def _start(self, places: Sequence[int], ready: dict[int, Message], **fields: object) -> None:
        counts, first = [self._workers[place] for place in places], places[0]
        fields |= {"generation": self.number, "world": sum(counts), "nodes": len(places)}
        fields |= {"store": [self.roll.members[first]["host"], ready[first]["port"]], "has_store": ready[first]["warm"]}
        for at, place in enumerate(places):
            self.roll.wires[place].send("start", node_rank=at, first_rank=sum(counts[:at]), **fields)

    async def _next(self) -> tuple[int, Message]:
        """Deal with what needs no decision."""
        place, message = await self.roll.receive(PULSE_SECONDS)
        match message["type"]:
            case "hello":
                self._workers[place] = message["workers"]
                self._memory.merge(message)
            case "ready":
                self._ready[place] = message
            case "shard":
                self._deal(place, message)
            case "pulse" | "last_pulse" if self._ledger:
                self._take_pulse(place, message)
        return place, message

    def _deal(self, place: int, request: Message) -> None:
        queues, wire = self._memory.queues, self.roll.wires[place]
        try:
            queues.finish(request["queue"], request["count"], request["done"])
            if request["more"]:
                wire.send("shard", rank=request["rank"], shard=queues.take(request["queue"]))
        except UsageError as error:
            wire.send("shard", rank=request["rank"], error=str(error))

    def _take_pulse(self, place: int, pulse: Message) -> None:
        assert self._ledger
        record, health, now = self._memory.record, self._health, self._clock.now()
        for reading in pulse["readings"]:
            health.hear(**reading, now=now)
        if pulse["busy"]:
            health.note_busy(now)
        record.stateful |= pulse["stateful"]
        record.peak_memory = max(record.peak_memory, pulse["peak_memory"])
        record.longest_pause = health.longest_pause
        if pulse["readings"] and (not place or pulse["type"] == "last_pulse"):
            self._ledger.post([rank.dials for rank in health.ranks.values()], time.time())

    def _name(self, rank: int) -> str:
        place = next(at for at in range(len(self._workers)) if rank < sum(self._workers[one] for one in range(at + 1)))
        return f"rank {rank}" + (f" on {node}" if (node := self.roll.members[place]["node"]) else "")
