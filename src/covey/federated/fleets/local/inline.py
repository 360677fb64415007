"""The executor of `--workers 0`: tasks run in the calling process, where a debugger can reach them."""

import bdb
from collections.abc import Generator, Iterable
from typing import Any

from covey.core.process.hardware import limited_threads
from covey.core.values import codec
from covey.core.values.memory import private_memory
from covey.federated.definition import AppDefinition
from covey.federated.fleet import Delivery, Exchange
from covey.federated.fleets.local.batch import Answered, GroupSum, plan, read_note, work
from covey.federated.fleets.local.store import ClientStore
from covey.federated.journal.run_folder import RunFolder
from covey.federated.sites import Roster
from covey.federated.tasks import seeding
from covey.federated.tasks.runner import TaskRunner


class InlineExecutor:
    """A `TaskExecutor` that runs one task after another in this process."""

    def __init__(self, app: AppDefinition, roster: Roster, folder: RunFolder, threads: int) -> None:
        self._roster = roster
        self._threads = threads
        self._states = ClientStore(folder.journal.folder)
        self._runner = TaskRunner(
            app._tasks, len(roster), self._states, folder.client_outs, (KeyboardInterrupt, bdb.BdbQuit)
        )

    def exchange(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        # Through the codec, so that the arguments are laid out in memory exactly as a worker's are.
        arguments = codec.decode(b"".join(codec.encode(exchange.arguments)))
        with limited_threads(self._threads), seeding.kept():
            for batch in plan(exchange, self._roster, workers=1):
                notes: list[tuple[Any, ...]] = []
                partial = work(self._runner, exchange.terms, arguments, batch, private_memory, notes.append)
                replies = [note.reply for note in map(read_note, notes) if isinstance(note, Answered)]
                yield Delivery(replies, GroupSum(partial) if partial else None)

    def forget(self, versions: Iterable[bytes]) -> None:
        self._states.forget(versions)
