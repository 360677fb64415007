"""Which shards are done, and which is next. Every launcher has a copy, and copies merge."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from covey.core.errors import CoveyError, UsageError
from covey.core.secrets import arguments
from covey.core.secrets.arguments import Arguments
from covey.core.storage.files import DiskError
from covey.elastic.launcher.storage import records
from covey.elastic.messages.peers import FinishedShards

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


class ShardQueues:
    """The job's queues of shards: one for each call of `elastic.shards`, known by the number of that call."""

    def __init__(self) -> None:
        self._queues: dict[str, _Queue] = {}
        self._stored: dict[str, FinishedShards] = {}
        self.arguments: Arguments | None = None  # of the script, in the file that was loaded

    def finish(self, call: int, count: int, shard: int | None) -> None:
        """Mark a shard as done, if one is given. Makes the queue at first use, and refuses another `count` later."""
        queue = self._queues.setdefault(str(call), _Queue(count))
        if queue.count != count:
            raise UsageError(
                f"elastic.shards was given {count:,} shards here, and {queue.count:,} by another rank or earlier; "
                "give it the same work each time, or choose another --out"
            )
        queue.add(0, [] if shard is None else [shard])

    def take(self, call: int) -> int | None:
        """Hand out the next shard that is not done, or None if there is none."""
        queue = self._queues[str(call)]
        queue.cursor = max(queue.cursor, queue.below)
        while queue.cursor in queue.done:
            queue.cursor += 1
        queue.cursor += 1
        return queue.cursor - 1 if queue.cursor <= queue.count else None

    def take_back(self) -> None:
        """Put back the shards that were handed out and are not done, since their workers are gone."""
        for queue in self._queues.values():
            queue.cursor = 0

    def dump(self) -> dict[str, FinishedShards]:
        """Return which shards are done, to be sent to another launcher or stored."""
        return {
            call: FinishedShards(queue.count, queue.below, sorted(queue.done)) for call, queue in self._queues.items()
        }

    def merge(self, dump: Mapping[str, FinishedShards]) -> None:
        """Mark as done all that another copy's `dump` has as done."""
        for call, theirs in dump.items():
            self._queues.setdefault(call, _Queue(theirs.count)).add(theirs.below, theirs.done)

    def load(self, folder: Path) -> None:
        """Merge in the queues that are stored in this folder, if there are any."""
        path = folder / FILE
        if path.exists():
            try:
                stored = records.load(path)
                if stored["format"] not in range(1, FORMAT + 1):
                    raise CoveyError(f"{path} has format {stored['format']}, which needs a newer Covey than this one")
                queues = {
                    call: FinishedShards(one["count"], one["below"], one["done"])
                    for call, one in stored["queues"].items()
                }
                for queue in queues.values():
                    if {*map(type, (queue.count, queue.below, *queue.done))} != {int}:
                        raise TypeError
                self.arguments = arguments.read(stored.get("arguments"))
                self.merge(queues)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                raise CoveyError(f"{path} is damaged; delete it to do every shard again") from None

    def store(self, dump: dict[str, FinishedShards], folder: Path, given: Arguments) -> None:
        """Write a `dump` with the script's arguments, unless it is unchanged. May run on any thread."""
        if dump != self._stored:
            queues = {call: asdict(queue) for call, queue in dump.items()}
            try:
                records.store(folder / FILE, {"format": FORMAT, "queues": queues, "arguments": given})
            except OSError as error:
                raise DiskError(f"cannot write {folder / FILE}: {error.strerror}") from None
            self._stored = dump
