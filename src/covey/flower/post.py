"""Where the ServerApp's threads leave messages, and find the replies."""

import concurrent.futures.thread
import threading
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, NoReturn

from flwr.app import Message, Metadata

from covey.core.errors import CoveyError
from covey.flower.numbering import Round
from covey.flower.records import Packed

# Flower's older strategies send a round's messages one by one, from many threads. They go out together.
_GATHER_SECONDS = 0.002


class ServerAppStopped(BaseException):
    """Raised in the ServerApp when the run is over, so that it closes its files as it would after Ctrl-C."""


class Letter(NamedTuple):
    """A message of the ServerApp's, on its way to a client."""

    client: int
    metadata: Metadata
    content: Packed
    seconds: float  # that the client has
    round: Round


class Post:
    """The messages that have yet to be sent, and the replies that have yet to be fetched. Any thread may use it."""

    def __init__(self) -> None:
        self.is_closed = False
        self.failure: CoveyError | None = None  # why it was closed while the ServerApp ran
        self.app_thread: threading.Thread | None = None  # the ServerApp's own, as against those that it starts
        self.is_app_waiting = False
        lock = threading.RLock()
        self._changed, self._answered = threading.Condition(lock), threading.Condition(lock)
        self._outbox: list[Letter] = []
        self._awaited: set[str] = set()
        self._under_way: set[str] = set()  # those of the awaited that the courier has taken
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

    @property
    def is_idle(self) -> bool:
        """Whether every message so far has been answered or given up."""
        return not self._awaited

    def collect(self, ids: Collection[str], seconds: float | None, *, to_the_end: bool = False) -> list[Message]:
        """Wait so long for all these replies, and give those that are there in the order of the ids.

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
        """Nobody will fetch the replies to these."""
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
        if threading.current_thread() is self.app_thread:
            raise ServerAppStopped
        # Whatever we raised, a strategy would take it for a client's failure, and save half a round's mean.
        while True:
            _spare_at_exit()
            self._answered.wait()

    # For the courier.

    def take(self, busy: Collection[int], seconds: float) -> list[Letter]:
        """The first letter for each client that is not busy. With no letters at all, it waits so long for one."""
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self.is_closed, seconds)
            while self._outbox and not self._is_last_call and not self.is_closed:
                self._is_last_call = True  # unless another single message comes
                self._changed.wait(_GATHER_SECONDS)
            taken, left = dict[int, Letter](), []
            for letter in filter(self.is_awaited, self._outbox):
                if letter.client in busy or taken.setdefault(letter.client, letter) is not letter:
                    left.append(letter)
            self._outbox = left
            self._under_way.update(letter.metadata.message_id for letter in taken.values())
            return list(taken.values())

    def is_awaited(self, letter: Letter) -> bool:
        return letter.metadata.message_id in self._awaited

    def deliver(self, letter: Letter, reply: Message | None) -> None:
        with self._changed:
            if self.is_awaited(letter):
                self._awaited.remove(id := letter.metadata.message_id)
                self._under_way.discard(id)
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
