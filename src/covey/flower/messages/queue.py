"""The message queue between the ServerApp's threads and the dispatcher."""

import concurrent.futures.thread
import threading
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, NoReturn

from flwr.app import Message, Metadata

from covey.core.errors import CoveyError
from covey.flower.messages.numbering import NumberedRound
from covey.flower.messages.records import PackedRecords

# Flower's legacy strategies send a round's messages one by one, from many threads. They go out together.
_GATHER_SECONDS = 0.002


class ServerAppStopped(BaseException):
    """Raised in the ServerApp when the run is over, so that it closes its files as it would after Ctrl-C."""


class QueuedMessage(NamedTuple):
    """A message of the ServerApp's, on its way to a client."""

    client: int
    metadata: Metadata
    content: PackedRecords
    seconds: float  # the time that the client has to answer
    round: NumberedRound


class MessageQueue:
    """The messages that have yet to be sent, and the replies that have yet to be fetched. Any thread may use it."""

    def __init__(self) -> None:
        self.is_closed = False
        self.failure: CoveyError | None = None  # why it was closed while the ServerApp ran
        self.app_thread: threading.Thread | None = None  # the ServerApp's own, as against those that it starts
        self.is_app_waiting = False
        lock = threading.RLock()
        self._changed, self._answered = threading.Condition(lock), threading.Condition(lock)
        self._outbox: list[QueuedMessage] = []
        self._awaited: set[str] = set()
        self._under_way: set[str] = set()  # those of the awaited that the dispatcher has taken
        self._lacking: list[set[str]] = []  # for each thread that waits, which is woken only when its own is empty
        self._replies: dict[str, Message] = {}
        self._is_batch_complete = True

    # For the ServerApp.

    def send(self, messages: Iterable[QueuedMessage]) -> None:
        """Queue messages for the dispatcher, and start to await their replies."""
        messages = list(messages)
        with self._changed:
            self._outbox += messages
            self._awaited.update(message.metadata.message_id for message in messages)
            self._is_batch_complete = len(messages) > 1
            self._changed.notify_all()

    @property
    def is_idle(self) -> bool:
        """Whether every message so far has been answered or given up."""
        return not self._awaited

    def collect(self, ids: Collection[str], seconds: float | None, *, to_the_end: bool = False) -> list[Message]:
        """Wait up to `seconds` for all these replies, and return those that have come, in the order of the ids.

        With `to_the_end`, also wait for those that are under way by then. The fleet holds each to its own deadline,
        which runs only while a client works on it.
        """
        is_app = threading.current_thread() is self.app_thread
        with self._changed:
            self.is_app_waiting |= is_app
            lacking = self._awaited.intersection(ids)
            self._wait_for(lacking, seconds)
            if to_the_end and lacking:
                self._awaited -= lacking - self._under_way
                self._wait_for(lacking & self._under_way, None)
            if self.is_closed:
                self._halt()
            self.is_app_waiting &= not is_app
            return [self._replies.pop(id) for id in ids if id in self._replies]

    def fail(self, error: CoveyError) -> NoReturn:
        """End the run with this error, whatever the ServerApp catches."""
        with self._changed:
            self.failure = self.failure or error
            self.is_app_waiting |= threading.current_thread() is self.app_thread
            self.close()
            self._halt()

    def give_up(self, ids: Collection[str]) -> None:
        """Stop awaiting these messages, and drop any replies to them."""
        with self._changed:
            self._awaited.difference_update(ids)
            self._under_way.difference_update(ids)
            for id in ids:
                self._replies.pop(id, None)

    def _wait_for(self, lacking: set[str], seconds: float | None) -> None:
        self._lacking.append(lacking)
        self._answered.wait_for(lambda: self.is_closed or not lacking, seconds)
        self._lacking = [other for other in self._lacking if other is not lacking]

    def _halt(self) -> NoReturn:
        """Stop the calling thread, since the run is over: raise in the ServerApp's own, and block any other."""
        if threading.current_thread() is self.app_thread:
            raise ServerAppStopped
        # Whatever we raised, a strategy would take it for a client's failure, and save half a round's mean.
        while True:
            _skip_join_at_exit()
            self._answered.wait()

    # For the dispatcher.

    def take(self, busy: Collection[int], seconds: float) -> list[QueuedMessage]:
        """Remove and return the first message for each client that is not busy.

        If the queue is empty, wait up to `seconds` for a message.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self.is_closed, seconds)
            while self._outbox and not self._is_batch_complete and not self.is_closed:
                self._is_batch_complete = True  # unless another single message comes
                self._changed.wait(_GATHER_SECONDS)
            taken, left = dict[int, QueuedMessage](), []
            for message in filter(self.is_awaited, self._outbox):
                if message.client in busy or taken.setdefault(message.client, message) is not message:
                    left.append(message)
            self._outbox = left
            self._under_way.update(message.metadata.message_id for message in taken.values())
            return list(taken.values())

    def is_awaited(self, message: QueuedMessage) -> bool:
        """Whether the ServerApp still wants the reply to this message."""
        return message.metadata.message_id in self._awaited

    def deliver(self, message: QueuedMessage, reply: Message | None) -> None:
        """Mark a message as answered, and wake whoever has all their replies. `reply` is None if its time ran out."""
        with self._changed:
            if self.is_awaited(message):
                id = message.metadata.message_id
                self._awaited.remove(id)
                self._under_way.discard(id)
                if reply:
                    self._replies[id] = reply
                for lacking in self._lacking:
                    lacking.discard(id)
                if not all(self._lacking):
                    self._answered.notify_all()

    def close(self) -> None:
        """End the run: wake all waiting threads, and stop each that collects replies from now on."""
        with self._changed:
            self.is_closed = True
            _skip_join_at_exit()
            self._answered.notify_all()
            self._changed.notify_all()


def _skip_join_at_exit() -> None:
    """Let the process exit without joining the workers of the ServerApp's thread pools, which `_halt` blocks for good.

    Python joins a pool's workers at exit, even daemons, and has no public way to opt out, so this edits a private table
    of `concurrent.futures`. A safe default rests on it: a worker that was released instead would look like a failed
    client, and the app could save the mean of half a round over its checkpoint. `os._exit` would avoid the join too,
    but skips the app's exit handlers and leaves its open files unflushed.
    """
    joined: Any = concurrent.futures.thread._threads_queues
    for thread in [thread for thread in list(joined) if thread.daemon]:
        joined.pop(thread, None)
