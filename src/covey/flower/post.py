"""Where the ServerApp's threads leave messages, and find the replies."""

import concurrent.futures.thread
import threading
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from flwr.app import Message, Metadata

from covey.flower.records import Packed

# Flower's older strategies send a round's messages one by one, from many threads. They go out together.
_GATHER_SECONDS = 0.002


class Letter(NamedTuple):
    client: int
    metadata: Metadata
    content: Packed
    seconds: float  # that the client has
    round: tuple[int, int] | None  # and before it the loop, which goes up when the rounds start again


class Post:
    def __init__(self) -> None:
        self.is_closed = False
        lock = threading.RLock()
        self._changed, self._answered = threading.Condition(lock), threading.Condition(lock)
        self._outbox: list[Letter] = []
        self._awaited: set[str] = set()
        self._lacking: list[set[str]] = []  # for each thread that waits, which is woken only when its own is empty
        self._replies: dict[str, Message] = {}
        self._is_last_call = True

    # For the ServerApp.

    def send(self, letters: Iterable[Letter]) -> None:
        letters = list(letters)
        with self._changed:
            self._outbox += letters
            self._awaited.update(letter.metadata.message_id for letter in letters)
            self._is_last_call = len(letters) > 1
            self._changed.notify_all()

    def collect(self, ids: Collection[str], seconds: float | None) -> list[Message]:
        """Wait so long for all these replies, and give those that are there in the order of the ids."""
        with self._changed:
            self._lacking.append(lacking := self._awaited.intersection(ids))
            self._answered.wait_for(lambda: self.is_closed or not lacking, seconds)
            self._lacking = [other for other in self._lacking if other is not lacking]
            # Whatever we raised, a strategy would take it for a client's failure, and save half a round's mean.
            while self.is_closed:
                _spare_at_exit()
                self._answered.wait()
            return [self._replies.pop(id) for id in ids if id in self._replies]

    def give_up(self, ids: Collection[str]) -> None:
        with self._changed:
            self._awaited.difference_update(ids)
            for id in ids:
                self._replies.pop(id, None)

    # For the courier.

    def take(self, busy: Collection[int], wait: bool) -> list[Letter]:
        """The first letter for each client that is not busy."""
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self.is_closed or not wait)
            while self._outbox and not self._is_last_call and not self.is_closed:
                self._is_last_call = True  # unless another single message comes
                self._changed.wait(_GATHER_SECONDS)
            taken, left = dict[int, Letter](), []
            for letter in filter(self.is_awaited, self._outbox):
                if letter.client in busy or taken.setdefault(letter.client, letter) is not letter:
                    left.append(letter)
            self._outbox = left
            return list(taken.values())

    def is_awaited(self, letter: Letter) -> bool:
        return letter.metadata.message_id in self._awaited

    def deliver(self, letter: Letter, reply: Message | None) -> None:
        with self._changed:
            if self.is_awaited(letter):
                self._awaited.remove(id := letter.metadata.message_id)
                if reply:
                    self._replies[id] = reply
                for lacking in self._lacking:
                    lacking.discard(id)
                if not all(self._lacking):
                    self._answered.notify_all()

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            _spare_at_exit()
            self._answered.notify_all()
            self._changed.notify_all()


def _spare_at_exit() -> None:
    """Python waits for a thread pool's workers at exit, even for daemons, and the ServerApp's will never return."""
    joined: Any = concurrent.futures.thread._threads_queues
    for thread in [thread for thread in list(joined) if thread.daemon]:
        joined.pop(thread, None)
