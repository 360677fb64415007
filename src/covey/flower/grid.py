"""The `Grid` that a ServerApp is given."""

import copy
import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from covey.flower import records
from covey.flower.post import Letter, Post
from covey.flower.rounds import round_of

RUN_ID = 1
SERVER = 1  # the node that Flower takes its ServerApp for


def node_id(client: int) -> int:
    return client + SERVER + 1


def reply_to(sent: Metadata, answer: RecordDict | Error) -> Message:
    metadata = Metadata(
        run_id=RUN_ID,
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
    def __init__(self, post: Post, names: Sequence[str], overrides: dict[str, Any]) -> None:
        self._post = post
        self._nodes = range(node_id(0), node_id(len(names)))
        self._run = replace(Run.create_empty(RUN_ID), override_config=overrides)
        self._latest = (1, 0)
        self._ids = map(str, itertools.count(1))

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
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._push(messages, None)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        # A moment's wait, so that an app that polls in a tight loop does not starve the courier.
        return self._post.collect(list(message_ids), 0.001)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        ids = self._push(messages, timeout)
        try:
            return self._post.collect(ids, timeout)
        finally:
            self._post.give_up(ids)

    def _push(self, messages: Iterable[Message], timeout: float | None) -> list[str]:
        letters = []
        for message in messages:
            metadata = message.metadata
            if metadata.dst_node_id not in self._nodes:
                raise ValueError(
                    f"there is no node {metadata.dst_node_id}; grid.get_node_ids() gives those that there are"
                )
            vars(metadata)["_message_id"] = next(self._ids)  # Flower's own grids set it so
            client, seconds = self._nodes.index(metadata.dst_node_id), min(metadata.ttl, timeout or metadata.ttl)
            letters.append(
                Letter(client, copy.copy(metadata), records.pack(message.content), seconds, self._place(message))
            )
        self._post.send(letters)
        return [letter.metadata.message_id for letter in letters]

    def _place(self, message: Message) -> tuple[int, int] | None:
        if not (round := round_of(message)):
            return None
        self._latest = self._latest[0] + (round < self._latest[1]), round
        return self._latest
