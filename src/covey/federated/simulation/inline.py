"""The workforce of `--workers 0`: tasks run in the calling process, where a debugger can reach them."""

import bdb
from collections.abc import Generator, Iterable
from typing import Any

from covey.core import codec
from covey.core.hardware import limited_threads
from covey.core.memory import private_memory
from covey.federated import seeding
from covey.federated.app import App
from covey.federated.fleet import Delivery, Exchange
from covey.federated.folder import RunFolder
from covey.federated.perform import Stage
from covey.federated.simulation.batch import Answered, GroupSum, plan, read_note, work
from covey.federated.simulation.store import ClientStore
from covey.federated.sites import Roster


class Inline:
    def __init__(self, app: App, roster: Roster, folder: RunFolder, threads: int) -> None:
        self._roster = roster
        self._threads = threads
        self._states = ClientStore(folder.journal.folder)
        self._stage = Stage(app._tasks, len(roster), self._states, folder.client_outs, (KeyboardInterrupt, bdb.BdbQuit))

    def exchange(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        # Through the codec, so that the arguments are laid out in memory exactly as a worker's are.
        arguments = codec.decode(b"".join(codec.encode(exchange.arguments)))
        with limited_threads(self._threads), seeding.kept():
            for batch in plan(exchange, self._roster, workers=1):
                notes: list[tuple[Any, ...]] = []
                partial = work(self._stage, exchange.terms, arguments, batch, private_memory, notes.append)
                replies = [note.reply for note in map(read_note, notes) if isinstance(note, Answered)]
                yield Delivery(replies, GroupSum(partial) if partial else None)

    def forget(self, versions: Iterable[bytes]) -> None:
        self._states.forget(versions)
