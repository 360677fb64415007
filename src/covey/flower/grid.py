"""Covey's implementation of Flower's `Grid`, through which a ServerApp sends messages and gets replies."""

import copy
import itertools
import sys
import threading
import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from covey.flower.messages import records
from covey.flower.messages.numbering import RoundNumbering
from covey.flower.messages.queue import MessageQueue, QueuedMessage
from covey.flower.watching.model import GlobalModel
from covey.flower.watching.rounds import RoundLog
from covey.flower.watching.undefined import fill_in_replies
from covey.flower.watching.unmasking import UnmaskingGuard
from covey.flower.watching.waiting import WaitWatch

SERVER = 1  # the node that Flower takes its ServerApp for


def node_id(client: int) -> int:
    """Return Flower's node id for a client's index. The ids start after the server's."""
    return client + SERVER + 1


def become(run_id: int, node: int) -> None:
    """Set the run and the node that Flower stamps on this process's new messages. It makes none until these are set."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run_id, node


def reply_to(sent: Metadata, answer: RecordDict | Error) -> Message:
    """Build the reply to a message, from a client's records or an error."""
    metadata = Metadata(
        run_id=sent.run_id,
        message_id=f"re-{sent.message_id}",
        src_node_id=sent.dst_node_id,
        dst_node_id=SERVER,
        reply_to_message_id=sent.message_id,
        group_id=sent.group_id,
        created_at=time.time(),
        ttl=sent.ttl,
        message_type=sent.message_type,
    )
    return records.message(metadata, answer)


class CoveyGrid(Grid):
    """The `Grid` of a ServerApp. It puts messages on the queue, for the dispatcher to take to a fixed set of nodes."""

    def __init__(
        self,
        queue: MessageQueue,
        numbering: RoundNumbering,
        log: RoundLog,
        model: GlobalModel,
        run_id: int,
        nodes: int,
        overrides: dict[str, Any],
        weights: Collection[str] = (),
    ) -> None:
        """`weights` are the metrics that the app's strategies weigh clients by, as they become known."""
        self._weights = weights
        self._queue, self._numbering, self._log, self._model = queue, numbering, log, model
        self._nodes = range(node_id(0), node_id(nodes))
        self._run = replace(Run.create_empty(run_id), override_config=overrides)
        self._waits = WaitWatch(nodes)
        self._unmasking = UnmaskingGuard()
        self._ids = map(str, itertools.count(1))
        self._sending = threading.Lock()

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        # Other threads may keep an eye on the nodes for as long as they like, as Flower's own does.
        error = self._waits.asked(sys._getframe()) if threading.current_thread() is self._queue.app_thread else None
        if error:
            self._queue.fail(error)
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return [queued.metadata.message_id for queued in self._push(messages, None)]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._waits.reset()
        # A moment's wait, so that an app that polls in a tight loop does not starve the dispatcher.
        replies = self._queue.collect(list(message_ids), 0.001)
        self._unmasking.received(replies)
        fill_in_replies(replies, self._weights)
        return replies

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        batch = self._push(messages, timeout)
        ids = [queued.metadata.message_id for queued in batch]
        replies = self._queue.collect(ids, timeout, to_the_end=bool(timeout))
        self._queue.give_up(ids)
        if len(replies) < len(batch):
            self._log.give_up(batch, "was still at an earlier message when the time was up")
        self._unmasking.received(replies)
        fill_in_replies(replies, self._weights)
        return replies

    def _push(self, given: Iterable[Message], timeout: float | None) -> list[QueuedMessage]:
        messages = list(given)
        for message in messages:
            node = message.metadata.dst_node_id
            if node not in self._nodes:
                raise ValueError(f"there is no node {node}; grid.get_node_ids() gives those that there are")
        error = self._unmasking.objection(messages)
        if error:
            self._queue.fail(error)
        self._waits.reset()
        self._model.sent(messages)
        with self._sending:
            batch = []
            for message, round in zip(messages, self._numbering.place(messages, self._queue.is_idle), strict=True):
                metadata = message.metadata
                vars(metadata)["_message_id"] = next(self._ids)  # it has no setter; Flower's own grids do the same
                client, seconds = self._nodes.index(metadata.dst_node_id), min(metadata.ttl, timeout or metadata.ttl)
                batch.append(QueuedMessage(client, copy.copy(metadata), records.pack(message.content), seconds, round))
            self._log.sent(batch)
            self._queue.send(batch)
        return batch
