"""A Ray actor with a pool of one worker, which brings it the pool's deadlines, retries and clean-up.

It keeps nothing between batches: the files that the clients have in the run's folder come with each, and go back.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from covey.core.errors import CoveyError
from covey.core.process.supervisor import removal_after_us
from covey.core.storage.files import remove_tree
from covey.federated.aggregate.reply import Reply
from covey.federated.fleet import ExchangeTerms
from covey.federated.fleets.local.batch import ClientBatch, PartialSum
from covey.federated.fleets.local.pool import WorkerPool
from covey.federated.fleets.local.worker import WorkerSetup
from covey.federated.journal.database import CLIENTS, VAULTS
from covey.federated.lifecycle.source import AppFile
from covey.protocol.bundles.bundle import unpack

JOURNAL, OUTS, SPOOL = "journal", "clients", "spool"
Files = Mapping[str, bytes | None]  # by their paths below the run's folder. None deletes one


class BatchResult(NamedTuple):
    """What a Ray worker sends back for one batch."""

    replies: list[Reply]
    partial: PartialSum | None
    files: Files
    task_seconds: float


class RayWorker:
    """The Ray actor. It runs one batch at a time, in a copy of the run's folder."""

    def prepare(self, bundle: bytes, clients: int, threads: int, directory: str) -> None:
        """Unpack the app's bundle and start the worker process, in `directory` if this machine has it."""
        folder = Path(tempfile.mkdtemp(prefix="covey-"))
        self._cleanup = removal_after_us(folder)
        (folder / "bundle").write_bytes(bundle)
        entry, self._run = unpack(folder / "bundle", folder / "app", durable=False), folder / "run"
        self._code = folder / "app"
        self._code_versions = _versions(self._code)
        os.chdir(directory if Path(directory).is_dir() else entry.parent)
        setup = WorkerSetup(AppFile.find(entry), clients, self._run / JOURNAL, self._run / OUTS)
        self._pool, self._exchange = WorkerPool(setup, 1, threads), ""
        self._pool.warm_up()

    def play(
        self, exchange: str, arguments: bytes, terms: ExchangeTerms, batch: ClientBatch, files: Files
    ) -> BatchResult | CoveyError:
        """Run a batch on the clients' `files`.

        An error is returned rather than raised, so that Ray does not wrap it.
        """
        remove_tree(self._run, ignore_errors=True)
        for folder in (CLIENTS, VAULTS):
            (self._run / JOURNAL / folder).mkdir(parents=True)
        write(self._run, files)
        if exchange != self._exchange:
            self._exchange, self._size = exchange, self._pool.share([arguments])
        replies, partial = list[Reply](), None
        try:
            for delivery in self._pool.play(replace(terms, spool=self._run / SPOOL), self._size, iter([batch])):
                replies += delivery.replies
                subtotal = delivery.subtotal
                if subtotal:  # its memory is good until the next batch, and so until it is sent
                    partial = PartialSum(subtotal.layout, *subtotal.take())
        except CoveyError as error:
            return error
        now = dict(read(self._run, self._run))
        changes = {name: now.get(name) for name in {*files, *now} if now.get(name) != files.get(name)}
        changes.update(self._written_beside_code())
        return BatchResult(replies, partial, changes, self._pool.task_seconds.get(terms.task, 0))

    def _written_beside_code(self) -> Iterator[tuple[str, bytes]]:
        """What is new in our copy of the app, which goes when we do. The run's folder keeps it in `app/`."""
        before, self._code_versions = self._code_versions, _versions(self._code)
        for path, version in self._code_versions.items():
            if before.get(path) != version:
                yield str(path.relative_to(self._code.parent)), path.read_bytes()


def _versions(folder: Path) -> dict[Path, tuple[int, int]]:
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths}


def read(root: Path, folder: Path) -> Iterator[tuple[str, bytes]]:
    """Yield each file below `folder`, with its path relative to `root`."""
    for parent, _, names in os.walk(folder):
        for path in filter(Path.is_file, (Path(parent, name) for name in names)):
            yield str(path.relative_to(root)), path.read_bytes()


def write(root: Path, files: Files) -> None:
    """Write files below `root`."""
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data or b"")
