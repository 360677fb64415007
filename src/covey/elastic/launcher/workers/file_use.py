"""Following which files a worker writes, and which checkpoints it reads, where it runs in the user's own folders."""

import os
import re
import socket
import sys
import threading
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from covey.core.hooks import best_model, compiled_opens
from covey.core.import_hook import AfterImport
from covey.core.storage.files import short_name
from covey.elastic.launcher.files import kinds
from covey.elastic.launcher.files.journal import READS_SOCKET, SETUP_FILE, WriteJournal
from covey.elastic.messages.codec import decode, encode
from covey.elastic.messages.files import CheckpointOpened, JournalEntry, JournalSetup

# By audit event: the positions of the path and of its folder's descriptor, and whether the path is made.
_CHANGES = {
    "os.mkdir": (0, 2, True),
    "os.symlink": (1, 2, True),
    "os.link": (1, 3, True),
    "os.remove": (0, 1, False),
    "os.rmdir": (0, 1, False),
}
_EVENTS = {"open", "os.rename", *_CHANGES}
_NO_STATE = re.compile(
    r"\.(pyc?|so|lock)$|^/(dev|proc|sys)/|/((site|dist)-packages|\.cache|hub/checkpoints|(models|datasets)--[^/]*)/"
)
_SAMPLES = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".wav", ".flac", ".mp3", ".mp4", ".parquet", ".arrow")
_MOST_PEEKS = 16  # in vain, into one folder's files. One with more is a data set
_recorder: "FileRecorder | None" = None


def follow(scratch: Path) -> None:
    """Install the hooks, if the launcher keeps a journal. Call it before the script's imports."""
    global _recorder
    if (scratch / SETUP_FILE).exists():
        _recorder = FileRecorder(decode((scratch / SETUP_FILE).read_bytes(), JournalSetup), scratch / READS_SOCKET)
        sys.addaudithook(_hear)
        wrap = partial(compiled_opens.wrap, before_open=lambda path, flags: _hear("open", (path, None, flags)))
        AfterImport(compiled_opens.MODULES, wrap).install()
        AfterImport(best_model.MODULES, best_model.wrap).install()


def become_worker() -> None:
    """Have this process's files count. Call it once its variables are set."""
    if _recorder:
        _recorder.begin()


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    """The audit hook. Each `id()` calls it, and Python calls a function much faster than a method."""
    if event in _EVENTS and _recorder:
        _recorder.hear(event, arguments)


class FileRecorder:
    """Notes each change in the journal, and asks the launcher before each checkpoint is read."""

    def __init__(self, setup: JournalSetup, launcher: Path) -> None:
        self._journal, self._launcher = WriteJournal(setup), launcher
        self._attempt: int | None = None
        self._peeks: Counter[str] = Counter()
        self._busy: set[int] = set()  # the threads whose events are our own

    def begin(self) -> None:
        """Begin to record, as a worker."""
        self._journal.follow()
        self._rank, self._has_peers = int(os.environ["RANK"]), int(os.environ["GROUP_WORLD_SIZE"]) > 1
        self._attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Take one of the audit events for files."""
        if self._attempt is not None and threading.get_ident() not in self._busy:
            self._busy.add(threading.get_ident())
            try:
                with suppress(OSError, ValueError, TypeError):  # the script's own call says what is wrong with a path
                    self._take(self._attempt, event, arguments)
            finally:
                self._busy.discard(threading.get_ident())

    def _take(self, attempt: int, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename":
            source = _full(arguments[0], arguments[2])
            self._note(attempt, source, is_made=False)
            if os.path.lexists(source):
                moved = self._journal.name_of(source) if Path(source).is_dir() else ""
                self._note(attempt, _full(arguments[1], arguments[3]), is_made=True, source=moved)
        elif event != "open":
            at, folder_at, is_made = _CHANGES[event]
            path = _full(arguments[at], arguments[folder_at])
            if os.path.lexists(path) != is_made:
                self._note(attempt, path, is_made=is_made)
        elif not isinstance(arguments[0], int):
            given, flags = os.fsdecode(arguments[0]), arguments[2]
            if flags & os.O_ACCMODE == os.O_RDONLY:
                if self._has_peers and not given.lower().endswith(_SAMPLES):
                    self._before_reading(attempt, _full(given))
                return
            path = _full(given)
            if not path.startswith(("/dev/", "/proc/")):
                is_there = os.path.lexists(path)
                is_made = bool(flags & os.O_TRUNC and os.access(path, os.W_OK) if is_there else flags & os.O_CREAT)
                self._note(attempt, path, is_made=is_made)

    def _note(self, attempt: int, path: str, *, is_made: bool, source: str = "") -> None:
        if "/__pycache__" not in path:
            self._journal.append(JournalEntry(attempt, self._journal.name_of(path), is_made, source))

    def _before_reading(self, attempt: int, path: str) -> None:
        name = self._journal.name_of(path)
        ending = "/".join(name.split("/")[-3:]) if name == path else name.partition("/")[2]
        is_in_checkpoints = name != path and kinds.is_named_as_state(name)
        is_earlier = name in self._journal.writes and not kinds.is_log(name)
        if not (is_earlier or is_in_checkpoints or kinds.is_checkpoint(ending)):
            return
        if _NO_STATE.search(path) or kinds.is_of_one_rank(name):
            return
        folder, _, base = name.rpartition("/")
        is_state = is_in_checkpoints or kinds.is_named_as_state(ending)
        if not (is_state and kinds.is_checkpoint(base)):  # a data set's folder may be called `snapshot` too
            if self._peeks[folder] >= _MOST_PEEKS:
                return
            holds_state = not is_state and kinds.is_state(ending, Path(path))
            self._peeks[folder] += not holds_state
            is_state |= holds_state
        if is_state or is_earlier:
            self._ask(CheckpointOpened(attempt, self._rank, name, is_state))

    def _ask(self, opened: CheckpointOpened) -> None:
        """A refusal is no exception, which many a script would take for a missing checkpoint, and start afresh."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(None)
            with short_name(self._launcher) as name:
                connection.connect(name)
            connection.sendall(encode(opened) + b"\n")
            if not connection.recv(1):
                os._exit(1)


def _full(path: Any, folder: int | None = None) -> str:
    start = Path(f"/proc/self/fd/{folder}").readlink() if folder not in (None, -1) else ""
    return os.path.abspath(os.path.join(start, os.fsdecode(path)))  # noqa: PTH100, PTH118
