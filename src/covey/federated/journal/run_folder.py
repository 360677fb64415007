"""A run's folder: claiming it, and the files in it that users read."""

import filecmp
import itertools
import logging
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from covey.core.errors import CoveyError, UsageError, sample
from covey.core.storage import files, places, private_files
from covey.core.values.arrays import Arrays
from covey.core.values.nested import UnsupportedValue, plain
from covey.federated.journal.database import CLIENTS, DATABASE, SAVED_MODEL, Journal
from covey.federated.journal.timeline import SECRET_FAILURES
from covey.federated.weights import get_weights
from covey.protocol.states import JOURNAL, METRICS, MODEL, REPLACED, SIGNS_OF_A_RUN

logger = logging.getLogger("covey")

_CLIENT_OUTS = "clients"


class ResumeRefused(UsageError):
    """Raised when a resume would not give the result of an unbroken run. Nothing of the run has been overwritten."""


class SavedModel(NamedTuple):
    """The journal's record of model.safetensors."""

    commit: str  # the run's last when the model was written
    checksum: int
    is_result: bool  # the server function returned it after all its rounds, and the run has not been changed since
    is_interim: bool  # it was taken from the state of a run that stopped early


class RunFolder:
    """The folder of a run that this process has claimed."""

    def __init__(self, path: Path, journal: Journal) -> None:
        self.path = path
        self.journal = journal
        self.client_outs = path / _CLIENT_OUTS
        self.is_forced = False  # the user has said to go on, whatever has changed
        self.outside_state: frozenset[str] = frozenset()  # the variables for which a resume may be refused
        self.before_commit: Callable[[], None] = lambda: None
        self._are_metrics_rewritten = False
        self._model_checksums: dict[tuple[int, int, int], int] = {}  # by the file's inode, size and time of change

    def resume_advice(self) -> str:
        """Return the advice about resuming for the user of a run that stops now."""
        if self.outside_state and not self.is_forced:
            names = sample(sorted(self.outside_state))
            return f"the rounds change {names} outside run.state, so --resume may be refused without --force"
        return "the same command with --resume goes on from the last committed round"

    def rewrite_metrics(self) -> None:
        """Write metrics.jsonl anew from the journal, since a crash may have cut the file short."""
        with writing(self.path):
            if os.path.lexists(self.path / METRICS) or any(self.journal.lines()):
                with files.replacing(self.path / METRICS) as draft, draft.open("w") as file:
                    file.writelines(f"{line}\n" for line in self.journal.lines())
            else:  # there is nothing to lose, and so nothing to sync
                (self.path / METRICS).touch()
        self._are_metrics_rewritten = True

    def prepare_metrics(self) -> None:
        """Rewrite metrics.jsonl, the first time only. Call it before the journal or the file gets new lines."""
        if not self._are_metrics_rewritten:
            self.rewrite_metrics()

    def append_metrics(self, lines: Iterable[str]) -> None:
        """Append lines to metrics.jsonl."""
        self.prepare_metrics()
        with writing(self.path), (self.path / METRICS).open("a") as file:
            file.write("".join(f"{line}\n" for line in lines))

    def saved_model(self) -> SavedModel | None:
        """The record of model.safetensors, if that is still the file that was written after the last commit."""
        saved = self._recorded_model()
        return saved if saved and saved.commit == self.journal.last_commit() and self._is_there(saved) else None

    def has_model_of_last_commit(self) -> bool:
        """Whether a run that stops now has no newer model to write than the one that is there."""
        return self.saved_model() is not None

    def adopt_model(self) -> None:
        """Record a model that format 2 has left. It wrote one only when the server function had returned."""
        path = self.path / MODEL
        if path.is_file() and path.stat().st_mtime >= self.journal.last_commit_time():
            self._record_model(is_result=True, is_interim=False)

    def reopen_result(self) -> None:
        """Let the server function replace the model that it has finished with, since the run has been changed."""
        saved = self.saved_model()
        if saved:
            self.journal.record(SAVED_MODEL, saved._replace(is_result=False))

    def save_model(self, model: Arrays, *, is_result: bool = False, interim: bool = False) -> None:
        """Write model.safetensors. Another model that is there already moves to `replaced/`.

        Only an `interim` model gives way to the next one unkept, so that a run may be stopped any number of times,
        and only if the file is still the one that we wrote.
        """
        path, saved = self.path / MODEL, self._recorded_model()
        with writing(self.path):
            gives_way = interim and saved and saved.is_interim and self._is_there(saved)
            with files.replacing(path) as draft:
                _write_model(model, draft, path)
                draft.chmod((self.path / METRICS).stat().st_mode)  # safetensors ignores the umask
                if path.is_file() and not gives_way and not filecmp.cmp(path, draft, shallow=False):
                    self._keep_replaced(path)
            self._record_model(is_result, interim)

    def load_model(self) -> Arrays:
        """Read model.safetensors."""
        return safetensors.numpy.load_file(self.path / MODEL)

    def _recorded_model(self) -> SavedModel | None:
        record = self.journal.recall(SAVED_MODEL)
        return SavedModel(*record) if record else None

    def _is_there(self, saved: SavedModel) -> bool:
        return (self.path / MODEL).is_file() and self._model_checksum() == saved.checksum

    def _model_checksum(self) -> int:
        """The file is read only once for as long as it stays the same."""
        status = (self.path / MODEL).stat()
        version = status.st_ino, status.st_size, status.st_ctime_ns
        if version not in self._model_checksums:
            self._model_checksums = {version: files.crc32(self.path / MODEL)}
        return self._model_checksums[version]

    def _record_model(self, is_result: bool, is_interim: bool) -> None:
        saved = SavedModel(self.journal.last_commit(), self._model_checksum(), is_result, is_interim)
        self.journal.record(SAVED_MODEL, saved)

    def _keep_replaced(self, path: Path) -> None:
        folder = self.path / REPLACED
        folder.mkdir(exist_ok=True)
        for number in itertools.count(1):
            kept = folder / f"{path.stem}-{number}{path.suffix}"
            if not os.path.lexists(kept):
                with files.replacing(kept) as draft:
                    shutil.copy2(path, draft)
                logger.info("the model that was here before is kept as %s", kept)
                return
            if filecmp.cmp(path, kept, shallow=False):  # a crash came before it was replaced
                return


def _write_model(model: Arrays, draft: Path, path: Path) -> None:
    try:
        # No metadata: safetensors writes it in random order, which would change the bytes.
        safetensors.numpy.save_file(model, draft)
    except safetensors.SafetensorError as error:
        kind = files.DiskError if "I/O error" in str(error) else CoveyError
        raise kind(f"cannot write {path}: {error}") from None


def as_model(returned: object) -> Arrays:
    """Convert the server function's result to a flat dict of arrays, or raise an error that says what to return."""
    advice = "return a flat dict of arrays, or None. The rounds are kept: mend it, then use --resume --force"
    if not isinstance(returned, Mapping | list | tuple | np.ndarray):
        with suppress(UsageError):
            return get_weights(returned)
    if not isinstance(returned, Mapping):
        raise CoveyError(f"the server function returned a {type(returned).__name__}; {advice}")
    try:
        model = plain(returned)
    except UnsupportedValue as error:
        raise CoveyError(f"the server function returned {error}") from None
    for name, array in model.items():
        if not (isinstance(name, str) and isinstance(array, np.ndarray | np.generic | int | float)):
            raise CoveyError(f"the server function returned a {type(array).__name__} as {name!r}; {advice}")
    return {name: np.asarray(array, order="C") for name, array in model.items()}


@contextmanager
def claim(path: Path, resume: bool) -> Iterator[RunFolder]:
    """Lock a run's folder and open its journal.

    Resuming where there is no run starts one: the kill may have come first.
    """
    path = places.expanded(path).absolute()
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            with files.waiting_for_lock(path / JOURNAL):  # held by a process that ends the run after a kill
                stack.enter_context(files.locked(path, "a run that is still going"))
            has_run = (path / JOURNAL / DATABASE).exists() or (path / JOURNAL / CLIENTS).exists()
            if not has_run:
                if (path / JOURNAL).is_dir():  # a run that failed with nothing to keep may have left this
                    (path / JOURNAL / SECRET_FAILURES).unlink(missing_ok=True)
                for name in SIGNS_OF_A_RUN:
                    if (path / name).is_file() or any((path / name).glob("*")):
                        raise UsageError(f"{path} holds a {name} but no run to resume; choose another --out")
            elif not resume:
                raise UsageError(f"{path} holds a run; go on with it using --resume, or choose another --out")
            private_files.private_folder(path / JOURNAL)
            if has_run and _holds_only_folders(path / _CLIENT_OUTS):
                private_files.make_private(path / _CLIENT_OUTS)
            journal = Journal(path / JOURNAL, is_expected=(path / METRICS).exists())
        except FileExistsError:
            raise UsageError(f"{path} is a file; --out takes a folder") from None
        except (OSError, sqlite3.Error) as error:
            if files.is_disk_full(error, path):
                raise files.DiskError(f"cannot write to {path}: {_cause(error)}") from None
            raise UsageError(f"cannot use {path} as the run's folder: {_cause(error)}") from None
        stack.callback(journal.close)
        yield RunFolder(path, journal)


def _holds_only_folders(folder: Path) -> bool:
    """Covey puts no file beside the clients' own folders, so a `clients` that has one is the user's."""
    return folder.is_dir() and all(path.is_dir() for path in folder.glob("[!.]*"))


def make_client_out(folder: Path) -> None:
    """Make a simulated client's own folder. The one above it may be the user's, as with `--out .`, and then stays."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    private_files.private_folder(folder)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full or failing disk into a message."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise files.DiskError(f"cannot write to {path}: {_cause(error)}. The committed rounds are safe") from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
