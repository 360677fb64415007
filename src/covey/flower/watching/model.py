"""Saves a Flower app's latest global model, which Flower itself keeps only in memory."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy
from flwr.app import Message

from covey.core.errors import CoveyError
from covey.core.storage import files
from covey.core.values.arrays import Array
from covey.federated.journal.run_folder import writing
from covey.flower.digests import note_digest
from covey.flower.messages import arrays
from covey.flower.messages.screening import is_finite
from covey.protocol.states import BESIDE_THE_APPS, LAST_SENT, MODEL

logger = logging.getLogger("covey")

_STORED_TYPES = {np.dtype(code) for code in "?bBhHiIlLefd"}

Encoded = dict[str, bytes]  # a model's arrays by name, as Flower holds them


class GlobalModel:
    """Writes each new model at once, since a cancel or a kill gives no notice. Any thread may use it.

    A strategy says which model that is. In an app that has a loop of its own, it is the one last sent to the clients.
    A thread of its own does the writing, while the clients are at their next step. With `keeps_digests`, the run's
    journal gets each file's digest.
    """

    def __init__(self, folder: Path, keeps_digests: bool = False) -> None:
        self.is_trained = False  # or else there is only the initial model, which is not worth keeping
        self.has_strategy = False  # one is at work, so what is sent to clients need not be looked at
        self._path = folder / MODEL
        self._keeps_digests = keeps_digests
        self._lock = threading.RLock()
        self._writer = ThreadPoolExecutor(1, "model writer")
        self._writing: Future[None] | None = None
        self._unwritten: Encoded | None = None
        self._written: tuple[int, int] | None = None  # the file's size and time
        self._is_outdated = False  # clients have trained since the newest model that we know
        self._is_from_strategy = False
        self._has_nan = False

    def trained(self) -> None:
        """Note that a client's update has reached the ServerApp."""
        self.is_trained = self._is_outdated = True

    def aggregated(self, model: Encoded) -> None:
        """Save the new global model that a strategy has made."""
        self._take(model, is_from_strategy=True)

    def sent(self, messages: Sequence[Message]) -> None:
        """Save the model in these outgoing messages, if no strategy reports one and all clients get the same arrays."""
        if self.has_strategy or not (self._is_outdated and messages):
            return
        first = _model_in(messages[0])
        if all(_model_in(message) == first for message in messages[1:]):
            self._take(first, is_from_strategy=False)

    def write(self) -> None:
        """Write the newest model, unless it is on disk or has NaN."""
        with self._lock, writing(self._path.parent):
            if self._unwritten is None:
                return
            model = {name: _stored(data) for name, data in self._unwritten.items()}
            self._has_nan = any(not is_finite(array) and np.isnan(array).any() for array in model.values())
            if not self._has_nan:
                self._write(safetensors.numpy.save(model))
            self._unwritten = None

    def write_if_possible(self) -> None:
        """As `write`, but a full disk only puts it off: the app would have to start over if the run ended."""
        with suppress(files.DiskError):
            self.write()

    def wait_until_written(self) -> None:
        """Return once the newest model is on disk, or has been put off."""
        if self._writing:
            self._writing.result()

    def conclude(self) -> None:
        """Check the model once the ServerApp has returned and it is written.

        Raise if it has NaN. Rename the file if it holds only the last model that was sent, and not the final one.
        """
        if self._has_nan:
            kept = f"; {self._path.name} is the last one that was written without" if self._is_ours() else ""
            raise CoveyError(f"the Flower app's global model has NaN, though no client's update had{kept}")
        if self._is_outdated and not self._is_from_strategy and self._is_ours():
            with writing(self._path.parent):
                self._path.rename(self._path.with_name(LAST_SENT))
            logger.info("the app made its final model by itself; %s is the last that it sent to clients", LAST_SENT)

    def _take(self, model: Encoded, is_from_strategy: bool) -> None:
        if not (model and self.is_trained):
            return
        self.wait_until_written()  # so that the file is never more than one model behind
        with self._lock:
            self._unwritten, self._is_outdated, self._is_from_strategy = model, False, is_from_strategy
            self._writing = self._writer.submit(self.write_if_possible)

    def _write(self, data: bytes) -> None:
        folder = self._path.parent
        draft = folder / f".{MODEL}.draft"
        try:
            draft.write_bytes(data)
            if self._keeps_digests:
                note_digest(folder, draft, data)
            files.sync(draft)
            written = _size_and_time(draft)
            # Only now, as the app runs meanwhile. On a coordinator, the run's folder is also its working folder.
            if self._path.exists() and not self._is_ours():
                self._path = folder / BESIDE_THE_APPS
            draft.replace(self._path)
            self._written = written
            files.sync(folder)
        finally:
            draft.unlink(missing_ok=True)

    def _is_ours(self) -> bool:
        return self._path.exists() and _size_and_time(self._path) == self._written


def _model_in(message: Message) -> Encoded:
    records = message.content.array_records
    return {
        f"{record}.{name}" if len(records) > 1 else name: array.data
        for record, arrays_by_name in records.items()
        for name, array in arrays_by_name.items()
    }


def _stored(data: bytes) -> Array:
    """What safetensors has no type for, such as XGBoost's trees, is kept as its bytes."""
    array = arrays.view(data)
    if array is None or array.dtype not in _STORED_TYPES:
        return np.frombuffer(data, np.uint8)
    return np.asarray(array, order="C")


def _size_and_time(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
