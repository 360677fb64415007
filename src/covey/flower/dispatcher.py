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

from covey.core import linux
from covey.core.console.terminal import clipped
from covey.core.values import codec
from covey.federated.aggregate.reply import Reply
from covey.federated.fleet import Delivery, Exchange, ExchangeTerms, Fleet, Flight
from covey.federated.journal.run_folder import RunFolder
from covey.federated.position import RunPosition
from covey.federated.tasks.runner import late
from covey.federated.transforms.validation import MAX_REASON, Refused
from covey.flower.grid import reply_to
from covey.flower.messages import records
from covey.flower.messages.queue import MessageQueue, QueuedMessage
from covey.flower.messages.screening import screen
from covey.flower.watching.rounds import RoundLog

logger = logging.getLogger("covey")

ANSWER, START = "flower", "flower_start"  # the app's tasks. The second does nothing, once a worker is there to do it
_LOOK_SECONDS = 0.05  # for new messages, and for what else the ServerApp has done
_FIRST_START_SECONDS = 1800.0  # for a node to install what the app needs, and to import it
_RESTART_SECONDS = 300.0  # to import it again. A message that has longer than this does not wait for a worker first
_STARTS_FOR_EACH_CORE = 4  # enough simulated clients to reach every worker


class AppStart(NamedTuple):
    """The values that all messages share, from one start of a ServerApp to its end."""

    run_id: int
    seed: int
    start: int
    run_config: Mapping[str, Any]
    factors: Collection[str]  # the metrics that its strategies weigh updates by, as they become known


class MessageDispatcher:
    """Sends the messages of the queue to the fleet, and delivers the replies.

    It calls `housekeeping` between batches, and while it waits.
    """

    def __init__(
        self,
        fleet: Fleet,
        folder: RunFolder,
        job: AppStart,
        queue: MessageQueue,
        log: RoundLog,
        housekeeping: Callable[[], None],
    ) -> None:
        assert fleet.caller
        self._fleet, self._caller, self._folder, self._job = fleet, fleet.caller, folder, job
        self._queue, self._log, self._housekeeping = queue, log, housekeeping
        self._versions: dict[int, bytes] = {}
        self._sent: Counter[int] = Counter()
        self._batches = 0
        self._explained: set[str] = set()

    def start_workers(self) -> None:
        """Wait until the workers have loaded the app, so that none of its clocks counts that time.

        One that cannot is no news yet: it fails at its first message.
        """
        clients = range(len(self._fleet.names))
        if not self._fleet.is_remote:
            clients = clients[: _STARTS_FOR_EACH_CORE * linux.usable_cores()]
        self._batches += 1
        for _ in self._caller.exchange(self._start_exchange(clients, _FIRST_START_SECONDS)):
            pass

    def carry(self) -> None:
        """Dispatch messages until the queue is closed."""
        if self._fleet.is_remote:
            self._serve_nodes()
        else:
            self._serve_simulation()

    def _serve_simulation(self) -> None:
        while not self._queue.is_closed:
            fresh = self._queue.take((), _LOOK_SECONDS)
            self._housekeeping()
            # All workers see all the arrays, so that messages with different ones can be answered side by side.
            for messages in _grouped(fresh, lambda message: message.seconds):
                self._batches += 1
                with closing(self._caller.exchange(self._exchange(messages, 0))) as deliveries:
                    self._receive(deliveries, {message.client: message for message in messages})

    def _serve_nodes(self) -> None:
        out: dict[int, tuple[QueuedMessage, Exchange]] = {}
        ready: list[QueuedMessage] = []  # whose nodes have just shown that their workers are there
        while not self._queue.is_closed:
            for client in [client for client, (message, _) in out.items() if not self._queue.is_awaited(message)]:
                self._caller.recall([client])
                del out[client]
            busy = {*out, *(message.client for message in ready)}
            fresh = self._queue.take(busy, 0 if busy else _LOOK_SECONDS)
            # A node's deadline runs from the launch, and its worker may have been replaced since its last message.
            pressed = [message for message in fresh if message.seconds < _RESTART_SECONDS]
            ready += (message for message in fresh if message.seconds >= _RESTART_SECONDS)
            if ready or pressed:
                out |= self._launch(ready, pressed)
                ready.clear()
            self._housekeeping()
            for client in self._caller.poll(list(out), _LOOK_SECONDS) if out else ():
                message, exchange = out.pop(client)
                deliveries = list(self._caller.land(exchange))
                if exchange.terms.task == START and not deliveries[0].replies[0].failure:
                    ready.append(message)
                else:
                    self._receive(deliveries, {client: message})

    def _launch(
        self, messages: Sequence[QueuedMessage], to_start: Sequence[QueuedMessage]
    ) -> dict[int, tuple[QueuedMessage, Exchange]]:
        """Send some messages, and for others only have their nodes' workers started."""
        self._batches += 1
        start = self._start_exchange([message.client for message in to_start], _RESTART_SECONDS)
        out = {message.client: (message, _share(start, message.client)) for message in to_start}
        # A node gets no arrays but its own.
        groups = _grouped(messages, lambda message: (message.seconds, *map(id, message.content.arrays)))
        for number, group in enumerate(groups, 1):
            exchange = self._exchange(group, number)
            out |= {message.client: (message, _share(exchange, message.client)) for message in group}
        self._caller.launch([Flight(client, exchange, 0) for client, (_, exchange) in out.items()], self._commit_id)
        return out

    @property
    def _commit_id(self) -> str:
        return f"{self._job.start}-{self._batches}"

    def _exchange(self, messages: Sequence[QueuedMessage], call: int) -> Exchange:
        arrays = {id(array): array for message in messages for array in message.content.arrays}
        places = {key: at for at, key in enumerate(arrays)}
        parcels = {}
        for client, metadata, content, *_ in messages:
            seed = self._next_seed(client)
            envelope = {"id": metadata.message_id, "group": metadata.group_id, "type": metadata.message_type}
            inside = {"outline": content.outline, "arrays": [places[id(array)] for array in content.arrays]}
            parcels[client] = b"".join(codec.encode({**envelope, **inside, "ttl": float(metadata.ttl), "seed": seed}))
        terms = self._terms(ANSWER, call, len(messages), messages[0].seconds)
        job = self._job
        arguments: Any = (list(arrays.values()), job.run_id, dict(job.run_config), sorted(job.factors)), {}
        return Exchange(terms, arguments, [[client] for client in parcels], self._versions, 0, self._commit_id, parcels)

    def _start_exchange(self, clients: Sequence[int], seconds: float) -> Exchange:
        terms = self._terms(START, 0, len(clients), seconds)
        return Exchange(terms, ((), {}), [[client] for client in clients], self._versions, 0, self._commit_id)

    def _terms(self, task: str, call: int, clients: int, seconds: float) -> ExchangeTerms:
        position, unused = (
            RunPosition(self._job.seed, self._job.start, self._batches, call),
            self._folder.journal.spools,
        )
        return ExchangeTerms(task, position, clients, None, None, False, seconds, unused, by_hand=True)

    def _next_seed(self, client: int) -> int:
        """For the client's global generators. A real node ignores it, unless its owner has chosen public seeding."""
        # By the client's own count, since how messages fall into batches depends on the threads' timing.
        self._sent[client] += 1
        return int(np.random.SeedSequence([self._job.seed, client, self._sent[client]]).generate_state(1)[0])

    def _receive(self, deliveries: Iterable[Delivery], messages: Mapping[int, QueuedMessage]) -> None:
        for delivery in deliveries:
            for reply in delivery.replies:
                self._answer(messages[reply.client], reply)
            if self._queue.is_closed:
                return

    def _answer(self, message: QueuedMessage, reply: Reply) -> None:
        try:
            answer = self._error(reply, message) if reply.failure else self._content(reply, message)
        except Refused as refusal:
            # As after an exception, the client goes on from the state that it had before.
            self._fleet.forget(filter(None, [reply.version]))
            reply = Reply(reply.client, str(refusal), seconds=reply.seconds)
            answer = self._error(reply, message, ErrorCode.UNKNOWN)
        if reply.version:
            self._fleet.forget(filter(None, [self._versions.get(reply.client)]))
            self._versions[reply.client] = reply.version
        is_optional = isinstance(answer, Error) and not reply.failure and reply.value.get("optional") is True
        self._log.add(message, reply, answer, is_optional)
        if self._log.is_all_answered:  # first, so that a step that the ServerApp has seen to its end is on disk
            self._housekeeping()
        self._queue.deliver(message, None if answer is None else reply_to(message.metadata, answer))

    def _content(self, reply: Reply, message: QueuedMessage) -> RecordDict | Error:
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
        if self._fleet.is_remote:  # its worker has done that, but nothing from a node is believed
            screen(content, message.metadata.message_type, message.content.arrays, self._job.factors)
        return content

    def _error(self, reply: Reply, message: QueuedMessage, code: int = ErrorCode.NODE_UNAVAILABLE) -> Error | None:
        """The error to reply with.

        None where the ServerApp's own timeout has passed: Flower gives no reply for that.
        """
        failure, name = reply.failure or "", self._fleet.names[reply.client]
        is_new = reply.traceback and reply.traceback not in self._explained
        self._explained.add(reply.traceback or "")
        logger.warning("%s %s%s", name, failure, f"\n{reply.traceback}" if is_new else "")
        if failure == late(message.seconds):
            if message.seconds < message.metadata.ttl:
                return None
            code = ErrorCode.MESSAGE_UNAVAILABLE
        elif reply.traceback:
            code = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
        return Error(code, f"{name} {failure}")


def _grouped(
    messages: Iterable[QueuedMessage], key: Callable[[QueuedMessage], object]
) -> Iterable[list[QueuedMessage]]:
    groups: defaultdict[object, list[QueuedMessage]] = defaultdict(list)
    for message in messages:
        groups[key(message)].append(message)
    return groups.values()


def _share(exchange: Exchange, client: int) -> Exchange:
    parcels = {client: exchange.parcels[client]} if exchange.parcels else {}
    return replace(exchange, groups=[[client]], parcels=parcels)
