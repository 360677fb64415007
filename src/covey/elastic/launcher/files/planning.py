"""The leader's part in sharing files: which version of each all members are to have."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from covey.elastic.launcher.files.kinds import is_checkpoint, is_log
from covey.elastic.messages.files import (
    AT_END,
    ChosenVersion,
    EntryKind,
    FilesFetched,
    FilesListed,
    FilesPlanned,
    FilesShared,
    FileVersion,
    SharingRound,
)
from covey.elastic.messages.peers import FromLeader

_PIECE = 2000  # versions in one message

Item = TypeVar("Item")


def pieces(items: list[Item]) -> Iterator[tuple[list[Item], bool]]:
    """Cut a list into at least one piece, each with whether it is the last."""
    for at in range(0, len(items) or 1, _PIECE):
        yield items[at : at + _PIECE], at + _PIECE >= len(items)


def choose_before_start(held: dict[int, FileVersion], writers: set[int]) -> int | None:
    """Return the member whose version all are to start from: the newest that is whole. Nodes keep their own logs."""
    written = [held[index] for index in writers if held[index].kind is EntryKind.FILE]
    if len(written) > 1 and _is_each_nodes_own(written):
        return None
    return max(held, key=lambda index: (not held[index].is_torn, held[index].order, -index))


def _is_each_nodes_own(versions: Collection[FileVersion]) -> bool:
    """On their own disks, nodes may well make different files of one name, each from its own data."""
    return all(is_log(one.name) or one.is_state is False for one in versions)


def choose_at_barrier(held: dict[int, FileVersion], writers: set[int]) -> int | None:
    """Return the one member that has written a file. If several have, or it is still open, each keeps what it has."""
    kinds = {held[index].kind for index in writers}
    is_clear = len(writers) == 1 or kinds in ({EntryKind.FOLDER}, {EntryKind.DELETED})
    if not is_clear or any(held[index].is_open for index in writers):
        return None
    return max(writers, key=lambda index: (held[index].order, -index))


class FilePlanner:
    """Knows what each member of a generation has, and answers each round once all have got there."""

    def __init__(self, ids: Sequence[str], tell_all: Callable[[FromLeader], None]) -> None:
        self._ids, self._tell_all = ids, tell_all
        self._held: defaultdict[str, dict[int, FileVersion]] = defaultdict(dict)
        self._writers: defaultdict[str, set[int]] = defaultdict(set)  # since a version was last chosen
        self._since_start: set[str] = set()  # names
        self._since_round: defaultdict[str, set[int]] = defaultdict(set)  # the writers, by name
        self._arrived: defaultdict[FilesFetched | SharingRound, set[int]] = defaultdict(set)

    def hear(self, index: int, message: FilesListed | FilesFetched) -> None:
        """Take a member's message, and answer all if it was the last to be waited for."""
        if isinstance(message, FilesFetched):
            if self._is_last(index, message):
                self._tell_all(FilesShared(message.round))
            return
        for version in message.versions:
            self._held[version.name][index] = version
            self._since_start.add(version.name)
            if version.writer == self._ids[index]:
                self._writers[version.name].add(index)
                self._since_round[version.name].add(index)
        if message.is_last and self._is_last(index, message.round):
            for piece, is_last in pieces(self._plan(message.round)):
                self._tell_all(FilesPlanned(message.round, piece, is_last))

    def _is_last(self, index: int, stage: FilesFetched | SharingRound) -> bool:
        self._arrived[stage].add(index)
        return len(self._arrived[stage]) == len(self._ids) and bool(self._arrived.pop(stage))

    def _plan(self, round: SharingRound) -> list[ChosenVersion]:
        names = set(self._since_round) if round.barrier else self._since_start
        choose = choose_at_barrier if round.barrier else choose_before_start
        plan = []
        for name in names:
            held = self._held[name]
            is_settled = len(held) == len(self._ids) and len(set(held.values())) == 1
            writers = self._writers[name]
            if round.barrier and is_checkpoint(name) and not _is_each_nodes_own(held.values()):
                writers = self._since_round[name]  # what others wrote before the last barrier is an older version
            holder = None if is_settled else choose(held, writers)
            if holder is not None:
                plan.append(ChosenVersion(held[holder], holder))
            if is_settled or holder is not None:
                self._writers.pop(name, None)
        self._since_round.clear()
        if not round.barrier:  # what is planned counts as done only once the members have listed it
            self._since_start = {one.version.name for one in plan}
        if round.barrier != AT_END:
            return plan
        # In a user's own folders, the next job may go on from a checkpoint.
        return [one for one in plan if one.version.kind is EntryKind.DELETED or one.version.is_state]
