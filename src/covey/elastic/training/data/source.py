"""What a loop of any kind has to provide, so that it can be saved after any step and go on from there."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from covey.elastic.training.data.order import DataPosition

T = TypeVar("T")


class Bookmark(NamedTuple):
    """A place between two steps of a loop."""

    position: DataPosition = DataPosition()  # the same on all ranks
    cursor: dict[str, Any] | None = None  # whatever else this rank needs in order to go on there. It is never changed


class LoopStep(NamedTuple):
    """One step of a loop on one rank."""

    item: Any  # what the script gets
    start: Bookmark
    end: Bookmark
    samples: int
    is_last: bool


class LoopSource(ABC):
    """Gives the steps of one loop, from any bookmark on. All ranks get equally many."""

    kind: str  # the method of State that makes it
    shape: list[Any]  # the length and the shuffle's key, which must not change in the middle of an epoch
    terms: dict[str, Any]  # what all ranks have to agree on, by the names that an error shows
    start = Bookmark()
    is_slow_to_start = False  # it may read for long before its first step

    def resume(self, bookmark: Bookmark) -> None:
        """Begin at a saved bookmark. Its cursor is rank 0's if this rank is new."""
        self.start = bookmark

    def follow(self, bookmark: Bookmark) -> None:  # noqa: B027
        """Take over from the end of the epoch before, which a restarted script has jumped over."""

    def steps_left(self) -> int | None:
        """Count the steps from `start` on, if that can be known."""
        return None

    @abstractmethod
    def steps(self, first: int) -> Iterator[LoopStep]:
        """Yield the steps from `start` on, each only when it is asked for. The job has completed `first` steps."""


class CountSource(LoopSource):
    """The numbers below a count."""

    kind = "steps"

    def __init__(self, count: int) -> None:
        self._count = count
        self.shape, self.terms = [0, ""], {"the number of steps": count}

    def steps_left(self) -> int:
        """Count the numbers that are left."""
        return max(self._count - self.start.position.offset, 0)

    def steps(self, first: int) -> Iterator[LoopStep]:
        """Yield the numbers that are left. Each counts as one sample."""
        for number in range(self.start.position.offset, self._count):
            start, end = Bookmark(DataPosition(0, number)), Bookmark(DataPosition(0, number + 1))
            yield LoopStep(number, start, end, samples=1, is_last=number + 1 == self._count)


def marking_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Yield each item with whether it is the last, which takes reading one ahead."""
    held: list[T] = []
    for item in items:
        if held:
            yield held.pop(), False
        held.append(item)
    if held:
        yield held.pop(), True
