"""Which shards are done, and which is next. Every launcher has a copy, and copies merge."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey.core import arguments
from covey.core.arguments import Arguments
from covey.core.errors import CoveyError, UsageError
from covey.core.files import DiskError
from covey.elastic.launching import records

FORMAT = 2
# A record with "queues": {CALL: {"count": N, "below": N, "done": [N, ...]}} and, since format 2, "arguments".
FILE = "shards.json"


@dataclass
class _Queue:
    count: int
    below: int = 0  # all below this are done
    done: set[int] = field(default_factory=set)  # and these
    cursor: int = 0

    def add(self, below: int, done: list[int]) -> None:
        if below > self.below:
            self.below, self.done = below, {shard for shard in self.done if shard >= below}
        self.done.update(shard for shard in done if shard >= self.below)
        while self.below in self.done:
            self.done.remove(self.below)
            self.below += 1


class Queues:
    def __init__(self) -> None:
        self._queues: dict[str, _Queue] = {}
        self._stored: dict[str, Any] = {}
        self.arguments: Arguments | None = None  # of the script, in the file that was loaded

    def finish(self, call: int, count: int, shard: int | None) -> None:
        if (queue := self._queues.setdefault(str(call), _Queue(count))).count != count:
            raise UsageError(
                f"elastic.shards was given {count:,} shards here, and {queue.count:,} by another rank or earlier; "
                "give it the same work each time, or choose another --out"
            )
        queue.add(0, [] if shard is None else [shard])

    def take(self, call: int) -> int | None:
        queue = self._queues[str(call)]
        queue.cursor = max(queue.cursor, queue.below)
        while queue.cursor in queue.done:
            queue.cursor += 1
        queue.cursor += 1
        return queue.cursor - 1 if queue.cursor <= queue.count else None

    def take_back(self) -> None:
        """The workers are gone, and what they had in hand is to be done again."""
        for queue in self._queues.values():
            queue.cursor = 0

    def dump(self) -> dict[str, Any]:
        return {
            call: {"count": queue.count, "below": queue.below, "done": sorted(queue.done)}
            for call, queue in self._queues.items()
        }

    def merge(self, dump: dict[str, Any]) -> None:
        for call, theirs in dump.items():
            self._queues.setdefault(call, _Queue(theirs["count"])).add(theirs["below"], theirs["done"])

    def load(self, folder: Path) -> None:
        if (path := folder / FILE).exists():
            try:
                stored = records.load(path)
                if stored["format"] not in range(1, FORMAT + 1):
                    raise CoveyError(f"{path} has format {stored['format']}, which needs a newer Covey than this one")
                for queue in stored["queues"].values():
                    if {*map(type, (queue["count"], queue["below"], *queue["done"]))} != {int}:
                        raise TypeError
                self.arguments = arguments.read(stored.get("arguments"))
                self.merge(stored["queues"])
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                raise CoveyError(f"{path} is damaged; delete it to do every shard again") from None

    def store(self, dump: dict[str, Any], folder: Path, given: Arguments) -> None:
        """May run on any thread."""
        if dump != self._stored:
            try:
                records.store(folder / FILE, {"format": FORMAT, "queues": dump, "arguments": given})
            except OSError as error:
                raise DiskError(f"cannot write {folder / FILE}: {error.strerror}") from None
            self._stored = dump
