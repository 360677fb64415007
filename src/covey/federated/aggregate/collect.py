"""Results one by one, which wait on disk until they are looked at."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from covey.core.values import codec
from covey.federated.aggregate.reply import Reply
from covey.federated.aggregate.spool import Spool, check
from covey.federated.client import Result


class Results(Mapping[int, Result]):
    """Each accepted client's result by its index, in rising order. Every look-up reads it anew."""

    def __init__(self, replies: Mapping[int, Reply], spool: Spool) -> None:
        self.replies = replies
        self.spool = spool

    def __getitem__(self, index: int) -> Result:
        reply = self.replies[index]
        value = None
        path = self.file(index)
        if path:
            value = codec.load(path)
            check(path, reply.checksum)
        return Result(value, reply.weight, dict(reply.metrics))

    def check_files(self) -> None:
        """Raise `Damaged` if a file has changed since it was written. For a caller that has read the files itself."""
        for index, reply in self.replies.items():
            path = self.file(index)
            if path:
                check(path, reply.checksum)

    def file(self, index: int) -> Path | None:
        """Where this client's value waits, encoded, unless it is None."""
        update = self.replies[index].update
        return self.spool.path / update if update else None

    def __contains__(self, index: object) -> bool:
        return index in self.replies

    def __iter__(self) -> Iterator[int]:
        return iter(self.replies)

    def __len__(self) -> int:
        return len(self.replies)

    def __repr__(self) -> str:
        return f"<Results of {len(self)} clients>"


@dataclass(frozen=True)
class Collect:
    """Combine nothing: give each client's `Result` by its index, whatever its shape."""

    def __call__(self, results: Mapping[int, Result]) -> Mapping[int, Result]:
        return results
