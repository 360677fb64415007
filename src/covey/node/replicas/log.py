"""A replica's output on its way to the coordinator, with the secrets taken out."""

import codecs
import fcntl
import os
import select
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from covey.core.errors import CoveyError
from covey.core.process.variables import inherited_secrets
from covey.core.secrets.redaction import Redactor
from covey.core.storage.logfile import gap_mark
from covey.protocol.masked_specs import secrets_of_spec
from covey.protocol.rank_output import without_records
from covey.protocol.replicas import LaunchOrder, LogPiece
from covey.protocol.states import MAX_LOG_BYTES, MAX_LOG_CHARACTERS

_TAIL_CHARACTERS = 32 << 10
_PIPE_BYTES = 1 << 20
_HELD_BYTES = 4 << 20
_BATCH_SECONDS = 0.05
_HALF_LINE_SECONDS = 0.5


def secrets_of_replica(order: LaunchOrder) -> set[str]:
    """The job's secrets, and those among the variables that it inherits from the node."""
    return {*order.secrets.values(), *secrets_of_spec(order.spec), *inherited_secrets()}


class Backlog:
    """The text that has yet to be sent: in a file, and while the disk is full in memory.

    What neither can take is lost, and a mark stands in its place.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._lock = file, threading.Lock()
        self._filed = 0  # where the text in memory begins
        self._held = bytearray()
        self._lost: int | None = None  # lines, in the gap that has no mark yet

    @property
    def size(self) -> int:
        """The number of bytes that have been added, sent or not."""
        with self._lock:
            return self._filed + len(self._held)

    def add(self, data: bytes, *, last: bool = False) -> None:
        """Append text, or drop it if there is no room. The `last` is never dropped."""
        with self._lock:
            self._move_to_file()
            if len(self._held) > _HELD_BYTES and not last:
                self._lost = (self._lost or 0) + data.count(b"\n")
                return
            self._mark_gap()
            self._held += data
            self._move_to_file()

    def read(self, start: int, most: int) -> bytes:
        """Up to `most` bytes from `start`. All before that has been sent, and may be freed."""
        with self._lock:
            if start > self._filed:
                del self._held[: start - self._filed]
                self._filed = start
                if len(self._held) <= _HELD_BYTES:
                    self._mark_gap()
            filed = os.pread(self._file.fileno(), min(self._filed - start, most), start)
            return filed + self._held[: most - len(filed)]

    def _mark_gap(self) -> None:
        if self._lost is not None:
            self._held += b"\n" + gap_mark(self._lost or None)
            self._lost = None

    def _move_to_file(self) -> None:
        with suppress(OSError):
            while self._held:
                written = os.pwrite(self._file.fileno(), self._held, self._filed)
                self._filed += written
                del self._held[:written]


class LogStream:
    """A pipe that a program writes to at `inlet`, and the threads that redact its text and send it on.

    The text waits in a file, so that a coordinator that is slow or down never holds the program up.
    """

    def __init__(self, folder: Path, redactor: Redactor, offset: int, send: Callable[[LogPiece], object]) -> None:
        self._tail, self._taking = "", threading.Lock()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._redactor, self._offset, self._send = redactor, offset, send
        self._spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._backlog = Backlog(self._spool)
        self.outlet, self.inlet = os.pipe()
        os.set_blocking(self.outlet, False)
        with suppress(OSError):
            fcntl.fcntl(self.inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._closing, self._news, self._drained = os.eventfd(0), threading.Event(), threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._pump, self._ship)]
        for thread in self._threads:
            thread.start()

    def say(self, line: str) -> None:
        """Add a line of Covey's own to the log."""
        os.write(self.inlet, f"covey: {line}\n".encode(errors="replace"))

    def tail(self) -> str:
        """The end of all that has been written so far."""
        self._take()
        return without_records(self._tail, keeps_hidden=True)

    def close(self) -> None:
        """Wait until it has all been sent, or cannot be."""
        os.eventfd_write(self._closing, 1)
        for thread in self._threads:
            thread.join()
        self._spool.close()
        for fd in (self.inlet, self.outlet, self._closing):
            os.close(fd)

    def _pump(self) -> None:
        poller = select.poll()
        for fd in (self.outlet, self._closing):
            poller.register(fd, select.POLLIN)
        while self._closing not in dict(poller.poll()):
            self._take()
        self._take()
        self._keep(self._redactor.piece(self._decoder.decode(b"", True), last=True))
        self._keep("" if self._tail.endswith("\n") or not self._tail else "\n", last=True)
        self._drained.set()
        self._news.set()

    def _take(self) -> None:
        with self._taking, suppress(BlockingIOError):
            self._keep(self._redactor.piece(self._decoder.decode(os.read(self.outlet, _PIPE_BYTES))))

    def _keep(self, text: str, last: bool = False) -> None:
        self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
        if self._backlog.size <= MAX_LOG_BYTES:
            self._backlog.add(text.encode(), last=last)
        self._news.set()

    def _ship(self) -> None:
        sent, sent_at = 0, time.monotonic()
        while not (self._drained.is_set() and sent == self._backlog.size):
            self._news.clear()
            is_last = self._drained.is_set()
            data = self._backlog.read(sent, MAX_LOG_CHARACTERS)
            is_full = len(data) == MAX_LOG_CHARACTERS
            if b"\n" in data:
                data = data[: data.rindex(b"\n") + 1]
            elif not (data and (is_last or is_full or time.monotonic() - sent_at > _HALF_LINE_SECONDS)):
                if not is_last:
                    self._news.wait(_HALF_LINE_SECONDS if data else None)
                sent_at = sent_at if data else time.monotonic()
                continue
            text, used = codecs.utf_8_decode(data, "replace", is_last and not is_full)
            try:
                self._send(LogPiece(offset=self._offset + sent, text=text))
            except CoveyError:  # the replica has been given up
                return
            sent, sent_at = sent + used, time.monotonic()
            self._drained.wait(0 if is_full else _BATCH_SECONDS)
