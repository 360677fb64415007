"""A worker's side of `state.log`: it keeps the metrics until they can be passed on in a batch.

Rank 0 sends its own to its launcher a few times a second, so that they show at once. Before each save the ranks also
pool theirs, and every node's launcher gets them all. So whoever holds a snapshot holds the metrics that led to it.
"""

import json
import os
import time
from typing import Any, TypeAlias

from covey.elastic.channel import Channel
from covey.elastic.messages.workers import MetricsLogged
from covey.elastic.training.metric_values import PendingTensor, are_ready
from covey.elastic.training.world import Collectives, StoreCollectives

Rows: TypeAlias = dict[int, dict[str, Any]]  # the metrics of each step

_SEND_SECONDS = 0.25
_POOL_STEPS = 1024  # at most between two poolings, so that little waits in a job that seldom saves
_PIECE_CHARACTERS = 24 << 10  # which fits a message even if each has to be escaped
_ENCODER = json.JSONEncoder(default=PendingTensor.value)


class MetricsBuffer:
    """The metrics that this rank has logged since the ranks last pooled them."""

    def __init__(self, channel: Channel, world: Collectives) -> None:
        self._channel, self._world, self._pid = channel, world, os.getpid()
        self._unpooled: Rows = {}
        self._unsent: Rows = {}  # on rank 0 alone
        self._sent_at = 0.0

    def add(self, step: int, metrics: dict[str, Any]) -> None:
        """Keep these metrics. They replace any of the same name and step."""
        row = self._unpooled.setdefault(step, {})
        row.update(metrics)
        if not self._world.rank:
            self._unsent[step] = row

    @property
    def has_unpooled(self) -> bool:
        """Whether this rank has logged anything since the last pooling."""
        return bool(self._unpooled)

    def discard(self) -> None:
        """Forget what has been logged since the last pooling."""
        self._unpooled, self._unsent = {}, {}

    def after_step(self, step: int) -> None:
        """Pass on what is due after a step. Every rank has to call this."""
        if step % _POOL_STEPS:
            self.show()
        else:
            self.pool()

    def show(self, *, at_once: bool = False) -> None:
        """Send rank 0's new metrics, unless it has just sent some. Those that a GPU has yet to compute wait."""
        if self._unsent and (at_once or time.monotonic() - self._sent_at >= _SEND_SECONDS):
            ready = [step for step, row in list(self._unsent.items()) if are_ready(row)]
            self._send(_lines({step: self._unsent.pop(step) for step in ready}))
            self._sent_at = time.monotonic()

    def pool(self, world: Collectives | StoreCollectives | None = None) -> None:
        """Give all ranks' metrics to every launcher. Every rank has to call this.

        Of the ranks that have logged a name in a step, the lowest counts. So they take turns, while any has more.
        """
        world, ours = world or self._world, self._unpooled
        self.discard()
        while True:
            (claim,) = world.greatest([world.size - world.rank if ours else 0])
            if not claim:
                return
            source = world.size - int(claim)
            lines = world.broadcast(_lines(ours) if world.rank == source else b"", source)
            if os.environ["LOCAL_RANK"] == "0":
                self._send(lines)
            ours = _without(ours, lines) if ours and world.rank != source else {}

    def close(self) -> None:
        """Send what is left as this process exits, which needs no other rank."""
        if os.getpid() == self._pid:
            rows = self._unpooled if self._world.rank else self._unsent
            self.discard()
            self._send(_lines(rows), is_leftover=bool(self._world.rank))

    def _send(self, lines: bytes, *, is_leftover: bool = False) -> None:
        for start in range(0, len(lines), _PIECE_CHARACTERS):
            self._channel.send(MetricsLogged(lines[start : start + _PIECE_CHARACTERS].decode(), is_leftover))


def _lines(rows: Rows) -> bytes:
    return "".join(f"{_ENCODER.encode({'step': step, **row})}\n" for step, row in rows.items()).encode()


def _without(rows: Rows, lines: bytes) -> Rows:
    """Return the metrics that have no value of the same name and step in these lines."""
    taken = {row["step"]: row for row in map(json.loads, lines.splitlines())}
    left = {step: {name: row[name] for name in row if name not in taken.get(step, ())} for step, row in rows.items()}
    return {step: row for step, row in left.items() if row}
