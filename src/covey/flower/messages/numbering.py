"""Working out which round a message belongs to. Flower's messages need not say."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message

SETUP_TYPES = ("get_parameters", "get_properties")  # the messages that legacy strategies send before training


@dataclass(eq=False)
class NumberedRound:
    """A round of a Flower app, which becomes one line of metrics.jsonl."""

    order: int  # among all the rounds of the run
    loop: int  # goes up when the numbers start again
    number: int | None


def round_of(message: Message) -> int | None:
    """The round that a message names. Flower's strategies put it in the config, and its legacy ones in the group."""
    found = [record.get("server-round") for record in message.content.values() if isinstance(record, ConfigRecord)]
    group = message.metadata.group_id
    in_group = int(group) if group.isdecimal() and len(group) < 16 else None
    return next((round for round in found if type(round) is int and round >= 0), in_group)


class RoundNumbering:
    """Gives each message its round.

    Where an app names no rounds, they are counted from 1: the next one begins when a type of message is sent again.
    Where it names some, an unnamed one is round 0 before the others and has no number after them, as in a native app.
    """

    def __init__(self) -> None:
        self.latest = NumberedRound(order=0, loop=1, number=0)
        self._lock = threading.RLock()
        self._highest = 0  # of the numbers in this loop
        self._has_named = False
        self._is_loop_over = False
        self._asked: dict[str, set[int]] = {}  # in the latest round: the nodes, by type of message
        self._arrays: dict[str, list[bytes]] = {}  # and what they were sent

    def end_loop(self) -> None:
        """Make the next named round begin a new loop, whatever its number."""
        self._is_loop_over = self._has_named

    def named(self, number: int) -> NumberedRound:
        """Return the round that the app calls `number`, and begin it if it is new."""
        with self._lock:
            if not self._has_named and self._highest == 1:
                self.latest.number = self._highest = 0
            self._has_named = True
            is_new_loop = self._is_loop_over or number < self._highest
            if is_new_loop or number != self.latest.number:
                self._begin(number, self.latest.loop + is_new_loop)
            self._is_loop_over = False
            return self.latest

    def place(self, messages: Sequence[Message], is_idle: bool) -> list[NumberedRound]:
        """Return the round of each message in a batch. `is_idle` means that all earlier ones have been answered."""
        with self._lock:
            if is_idle and messages and self._is_next(messages[0], len(messages)):
                self._begin_unnamed()
            return [self._place(message) for message in messages]

    def _is_next(self, first: Message, count: int) -> bool:
        """Whether these are the next round's, though their clients may all be new. One alone must bring a new model."""
        kind = first.metadata.message_type
        if kind not in self._asked or round_of(first) is not None:
            return False
        return count > 1 or _arrays_in(first) != self._arrays[kind]

    def _place(self, message: Message) -> NumberedRound:
        kind, node = message.metadata.message_type, message.metadata.dst_node_id
        if kind in SETUP_TYPES:
            return self.latest
        number = round_of(message)
        is_first = not self._has_named and self._highest == 0
        if number is not None:
            self.named(number)
        elif is_first or node in self._asked.get(kind, ()):
            self._begin_unnamed()
        if kind not in self._asked:
            self._asked[kind], self._arrays[kind] = set(), _arrays_in(message)
        self._asked[kind].add(node)
        return self.latest

    def _begin_unnamed(self) -> None:
        self._begin(None if self._has_named else self._highest + 1, self.latest.loop)

    def _begin(self, number: int | None, loop: int) -> None:
        self.latest = NumberedRound(self.latest.order + 1, loop, number)
        self._highest = self._highest if number is None else number
        self._asked.clear()
        self._arrays.clear()


def _arrays_in(message: Message) -> list[bytes]:
    return [array.data for record in message.content.array_records.values() for array in record.values()]
