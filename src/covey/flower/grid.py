"""The `Grid` that a ServerApp is given."""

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

from covey.flower import records
from covey.flower.model import GlobalModel
from covey.flower.numbering import Numbering
from covey.flower.post import Letter, Post
from covey.flower.rounds import RoundLog
from covey.flower.undefined import fill_in_replies
from covey.flower.waiting import WaitWatch

SERVER = 1  # the node that Flower takes its ServerApp for


def node_id(client: int) -> int:
    return client + SERVER + 1


def become(run_id: int, node: int) -> None:
    """Say whose messages this process makes from now on. Flower makes none until it knows."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run_id, node


def reply_to(sent: Metadata, answer: RecordDict | Error) -> Message:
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
    """Leaves the ServerApp's messages in the post, for the courier to take to a fixed number of nodes."""

    def __init__(
        self,
        post: Post,
        numbering: Numbering,
        log: RoundLog,
        model: GlobalModel,
        run_id: int,
        nodes: int,
        overrides: dict[str, Any],
        weights: Collection[str] = (),
    ) -> None:
        """`weights` are the metrics that the app's strategies weigh clients by, as they become known."""
        self._weights = weights
        self._post, self._numbering, self._log, self._model = post, numbering, log, model
        self._nodes = range(node_id(0), node_id(nodes))
        self._run = replace(Run.create_empty(run_id), override_config=overrides)
        self._waits = WaitWatch(nodes)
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
        error = self._waits.asked(sys._getframe()) if threading.current_thread() is self._post.app_thread else None
        if error:
            self._post.fail(error)
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return [letter.metadata.message_id for letter in self._push(messages, None)]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._waits.reset()
        # A moment's wait, so that an app that polls in a tight loop does not starve the courier.
        replies = self._post.collect(list(message_ids), 0.001)
        fill_in_replies(replies, self._weights)
        return replies

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        letters = self._push(messages, timeout)
        ids = [letter.metadata.message_id for letter in letters]
        replies = self._post.collect(ids, timeout, to_the_end=bool(timeout))
        self._post.give_up(ids)
        if len(replies) < len(letters):
            self._log.give_up(letters, "was still at an earlier message when the time was up")
        fill_in_replies(replies, self._weights)
        return replies

    def _push(self, given: Iterable[Message], timeout: float | None) -> list[Letter]:
        messages = list(given)
        for message in messages:
            if (node := message.metadata.dst_node_id) not in self._nodes:
                raise ValueError(f"there is no node {node}; grid.get_node_ids() gives those that there are")
        self._waits.reset()
        self._model.sent(messages)
        with self._sending:
            letters = []
            for message, round in zip(messages, self._numbering.place(messages, self._post.is_idle), strict=True):
                metadata = message.metadata
                vars(metadata)["_message_id"] = next(self._ids)  # Flower's own grids set it so
                client, seconds = self._nodes.index(metadata.dst_node_id), min(metadata.ttl, timeout or metadata.ttl)
                letters.append(Letter(client, copy.copy(metadata), records.pack(message.content), seconds, round))
            self._log.sent(letters)
            self._post.send(letters)
        return letters
