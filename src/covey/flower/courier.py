"""Carrying the ServerApp's messages to a fleet, and the replies back."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Error, RecordDict
from flwr.common.constant import ErrorCode

from covey.core import codec, linux
from covey.core.terminal import clipped
from covey.federated.deployment.fleet import NodeFleet
from covey.federated.fleet import Delivery, Exchange, Fleet, Flight, Reply, Terms
from covey.federated.folder import RunFolder
from covey.federated.moment import Moment
from covey.federated.perform import MAX_REASON, late
from covey.federated.vetting import Refused
from covey.flower import records
from covey.flower.grid import reply_to
from covey.flower.post import Letter, Post
from covey.flower.rounds import RoundLog
from covey.flower.screening import screen

logger = logging.getLogger("covey")

ANSWER, START = "flower", "flower_start"  # the app's tasks. The second does nothing, once a worker is there to do it
_LOOK_SECONDS = 0.05  # for new messages, and for what else the ServerApp has done
_FIRST_START_SECONDS = 1800.0  # for a node to install what the app needs, and to import it
_RESTART_SECONDS = 300.0  # to import it again. A message that has longer than this does not wait for a worker first
_STARTS_FOR_EACH_CORE = 4  # enough simulated clients to reach every worker


class AppStart(NamedTuple):
    """What holds for all the messages of one start of an app."""

    run_id: int
    seed: int
    start: int
    run_config: Mapping[str, Any]
    factors: Collection[str]  # the metrics that its strategies weigh updates by, as they become known


class Courier:
    """Takes letters from the post until that is closed. It calls `tend` between batches, and while it waits."""

    def __init__(
        self, fleet: Fleet, folder: RunFolder, job: AppStart, post: Post, log: RoundLog, tend: Callable[[], None]
    ) -> None:
        self._fleet, self._folder, self._job = fleet, folder, job
        self._post, self._log, self._tend = post, log, tend
        self._versions: dict[int, bytes] = {}
        self._sent: Counter[int] = Counter()
        self._batches = 0
        self._explained: set[str] = set()

    def start_workers(self) -> None:
        """Wait until the workers have loaded the app, so that none of its clocks counts that time.

        One that cannot is no news yet: it fails at its first message.
        """
        clients = range(len(self._fleet.names))
        if not isinstance(self._fleet, NodeFleet):
            clients = clients[: _STARTS_FOR_EACH_CORE * linux.usable_cores()]
        self._batches += 1
        for _ in self._fleet.exchange(self._start_exchange(clients, _FIRST_START_SECONDS)):
            pass

    def carry(self) -> None:
        """Return when the post is closed."""
        if isinstance(self._fleet, NodeFleet):
            self._serve_nodes(self._fleet)
        else:
            self._serve_simulation()

    def _serve_simulation(self) -> None:
        while not self._post.is_closed:
            fresh = self._post.take((), _LOOK_SECONDS)
            self._tend()
            # All workers see all the arrays, so that messages with different ones can be answered side by side.
            for letters in _grouped(fresh, lambda letter: letter.seconds):
                self._batches += 1
                with closing(self._fleet.exchange(self._exchange(letters, 0))) as deliveries:
                    self._receive(deliveries, {letter.client: letter for letter in letters})

    def _serve_nodes(self, fleet: NodeFleet) -> None:
        out: dict[int, tuple[Letter, Exchange]] = {}
        ready: list[Letter] = []  # whose nodes have just shown that their workers are there
        while not self._post.is_closed:
            for client in [client for client, (letter, _) in out.items() if not self._post.is_awaited(letter)]:
                fleet.recall([client])
                del out[client]
            busy = {*out, *(letter.client for letter in ready)}
            fresh = self._post.take(busy, 0 if busy else _LOOK_SECONDS)
            # A node's deadline runs from the launch, and its worker may have been replaced since its last message.
            pressed = [letter for letter in fresh if letter.seconds < _RESTART_SECONDS]
            ready += (letter for letter in fresh if letter.seconds >= _RESTART_SECONDS)
            if ready or pressed:
                out |= self._launch(fleet, ready, pressed)
                ready.clear()
            self._tend()
            for client in fleet.back(list(out), _LOOK_SECONDS) if out else ():
                letter, exchange = out.pop(client)
                deliveries = list(fleet.land(exchange))
                if exchange.terms.task == START and not deliveries[0].replies[0].failure:
                    ready.append(letter)
                else:
                    self._receive(deliveries, {client: letter})

    def _launch(
        self, fleet: NodeFleet, letters: Sequence[Letter], to_start: Sequence[Letter]
    ) -> dict[int, tuple[Letter, Exchange]]:
        """Send some letters, and for others only have their nodes' workers started."""
        self._batches += 1
        start = self._start_exchange([letter.client for letter in to_start], _RESTART_SECONDS)
        out = {letter.client: (letter, _share(start, letter.client)) for letter in to_start}
        # A node gets no arrays but its own.
        groups = _grouped(letters, lambda letter: (letter.seconds, *map(id, letter.content.arrays)))
        for number, group in enumerate(groups, 1):
            exchange = self._exchange(group, number)
            out |= {letter.client: (letter, _share(exchange, letter.client)) for letter in group}
        fleet.launch([Flight(client, exchange, 0) for client, (_, exchange) in out.items()], self._epoch)
        return out

    @property
    def _epoch(self) -> str:
        return f"{self._job.start}-{self._batches}"

    def _exchange(self, letters: Sequence[Letter], call: int) -> Exchange:
        arrays = {id(array): array for letter in letters for array in letter.content.arrays}
        places = {key: at for at, key in enumerate(arrays)}
        parcels = {}
        for client, metadata, content, *_ in letters:
            seed = self._next_seed(client)
            envelope = {"id": metadata.message_id, "group": metadata.group_id, "type": metadata.message_type}
            inside = {"outline": content.outline, "arrays": [places[id(array)] for array in content.arrays]}
            parcels[client] = b"".join(codec.encode({**envelope, **inside, "ttl": float(metadata.ttl), "seed": seed}))
        terms = self._terms(ANSWER, call, len(letters), letters[0].seconds)
        job = self._job
        arguments: Any = (list(arrays.values()), job.run_id, dict(job.run_config), sorted(job.factors)), {}
        return Exchange(terms, arguments, [[client] for client in parcels], self._versions, 0, self._epoch, parcels)

    def _start_exchange(self, clients: Sequence[int], seconds: float) -> Exchange:
        terms = self._terms(START, 0, len(clients), seconds)
        return Exchange(terms, ((), {}), [[client] for client in clients], self._versions, 0, self._epoch)

    def _terms(self, task: str, call: int, clients: int, seconds: float) -> Terms:
        moment, unused = Moment(self._job.seed, self._job.start, self._batches, call), self._folder.journal.spools
        return Terms(task, moment, clients, None, None, False, seconds, unused, by_hand=True)

    def _next_seed(self, client: int) -> int | None:
        """None for a real node, whose privacy noise we must not be able to predict."""
        if isinstance(self._fleet, NodeFleet):
            return None
        # By the client's own count, since how messages fall into batches depends on the threads' timing.
        self._sent[client] += 1
        return int(np.random.SeedSequence([self._job.seed, client, self._sent[client]]).generate_state(1)[0])

    def _receive(self, deliveries: Iterable[Delivery], letters: Mapping[int, Letter]) -> None:
        for delivery in deliveries:
            for reply in delivery.replies:
                self._answer(letters[reply.client], reply)
            if self._post.is_closed:
                return

    def _answer(self, letter: Letter, reply: Reply) -> None:
        try:
            answer = self._error(reply, letter) if reply.failure else self._content(reply, letter)
        except Refused as refusal:
            # As after an exception, the client goes on from the state that it had before.
            self._fleet.forget(filter(None, [reply.version]))
            reply = Reply(reply.client, str(refusal), seconds=reply.seconds)
            answer = self._error(reply, letter, ErrorCode.UNKNOWN)
        if reply.version:
            self._fleet.forget(filter(None, [self._versions.get(reply.client)]))
            self._versions[reply.client] = reply.version
        is_optional = isinstance(answer, Error) and not reply.failure and reply.value.get("optional") is True
        self._log.add(letter, reply, answer, is_optional)
        if self._log.is_all_answered:  # first, so that a step that the ServerApp has seen to its end is on disk
            self._tend()
        self._post.deliver(letter, None if answer is None else reply_to(letter.metadata, answer))

    def _content(self, reply: Reply, letter: Letter) -> RecordDict | Error:
        value = reply.value
        match value:
            case {"error": (int(code), str() | None as reason)}:
                return Error(code, reason)
            case {"refused": str(reason)}:
                raise Refused(clipped(reason, MAX_REASON))
        try:
            content = records.unpack(**value)
        except (ValueError, TypeError, LookupError, AttributeError, StopIteration, RecursionError):
            raise Refused("sent a reply that is not a Flower message") from None
        if isinstance(self._fleet, NodeFleet):  # its worker has done that, but nothing from a node is believed
            screen(content, letter.metadata.message_type, letter.content.arrays, self._job.factors)
        return content

    def _error(self, reply: Reply, letter: Letter, code: int = ErrorCode.NODE_UNAVAILABLE) -> Error | None:
        """None where the ServerApp's own timeout has passed: Flower gives no reply for that."""
        failure, name = reply.failure or "", self._fleet.names[reply.client]
        is_new = reply.traceback and reply.traceback not in self._explained
        self._explained.add(reply.traceback or "")
        logger.warning("%s %s%s", name, failure, f"\n{reply.traceback}" if is_new else "")
        if failure == late(letter.seconds):
            if letter.seconds < letter.metadata.ttl:
                return None
            code = ErrorCode.MESSAGE_UNAVAILABLE
        elif reply.traceback:
            code = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
        return Error(code, f"{name} {failure}")


def _grouped(letters: Iterable[Letter], key: Callable[[Letter], object]) -> Iterable[list[Letter]]:
    groups: defaultdict[object, list[Letter]] = defaultdict(list)
    for letter in letters:
        groups[key(letter)].append(letter)
    return groups.values()


def _share(exchange: Exchange, client: int) -> Exchange:
    parcels = {client: exchange.parcels[client]} if exchange.parcels else {}
    return replace(exchange, groups=[[client]], parcels=parcels)
