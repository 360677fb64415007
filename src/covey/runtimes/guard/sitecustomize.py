"""Keeps a replica from writing over a file that another replica on its node has written.

Python runs this as it starts, in jobs with several replicas, so it uses the standard library alone. Before a file in a
shared folder is truncated or replaced, the other replica's version is set aside. When the replicas have ended,
`node/replicas/job_files/overwrites.py` makes those versions outputs.

Each path that has been written has a record in the folder of versions: its last writer, and where the others' are.
"""

from __future__ import annotations  # a program may start any Python that the machine has

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

_OPENING_SECONDS = 1.0  # the longest wait for a replica that has said that it will write, and has yet to begin
_LOCK = re.compile(r"((?<![bc])lock|lck|mutex|\.pid$)[^/]*$", re.IGNORECASE)  # it works only while it is one file


class OverwriteGuard:
    """`folders` say of each prefix of a path whether its files are guarded. The first that matches counts.

    `named` are the prefixes of which each node has a copy, by names that are the same on all.
    """

    def __init__(self, replica: str, versions: str, folders: list[tuple[str, bool]], named: dict[str, str]) -> None:
        self._replica, self._versions, self._folders = replica, versions, folders
        self._read: dict[str, list[int] | None] = {}  # the version of a recorded file that this process has last read
        self._copies = _load("runtimes/guard/covey_stale_copies.py").StaleCopyGuard(named)
        self._busy: set[int] = set()  # threads in `_take_over`, whose own calls or signal handlers would wait for it
        _hook("compiled_opens", before_open=self._before)

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """The audit hook. `os.open` has no mode, and its path may start from any folder."""
        if event == "open" and arguments[1] and not isinstance(arguments[0], int):
            self._before(arguments[0], arguments[2])
        elif event == "os.rename" and arguments[3] == -1:
            self._before(arguments[1], os.O_CREAT | os.O_TRUNC, is_renaming=True)

    def _before(self, given: Any, flags: int, *, is_renaming: bool = False) -> None:
        self._copies.before_open(given, flags)
        with suppress(OSError, ValueError):  # the program's own call says what is wrong with its path
            is_writing = flags & os.O_CREAT
            path = (os.path.realpath if is_writing else os.path.abspath)(os.fsdecode(given))
            if not self._is_guarded(path) or _LOCK.search(path) or threading.get_ident() in self._busy:
                return
            record = f"{self._versions}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}.json"
            if is_writing and (os.path.isfile(path) or not os.path.exists(path)):  # noqa: PTH110, PTH113
                set_aside = (os.link if is_renaming else _move_out) if flags & os.O_TRUNC else None
                self._busy.add(threading.get_ident())
                try:
                    self._take_over(path, record, set_aside)
                finally:
                    self._busy.discard(threading.get_ident())
            elif os.access(record, os.F_OK):
                self._read[path] = _stamp(path)

    def _is_guarded(self, path: str) -> bool:
        for prefix, is_guarded in self._folders:
            if path.startswith(prefix):
                return is_guarded and "/." not in path[len(prefix) - 1 :] and "/__pycache__/" not in path
        return False

    def _take_over(self, path: str, record_path: str, set_aside: Callable[[str, str], None] | None) -> None:
        """Become the file's last writer. A version that this process has read, and so builds on, is not kept."""
        with os.fdopen(os.open(record_path, os.O_RDWR | os.O_CREAT, 0o666), "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            record = json.loads(file.read() or "{}")
            other, kept = record.get("writer", self._replica), record.get("kept", {})
            if set_aside and other != self._replica:
                while _stamp(path) == record["before"] and 0 <= time.time() - record["time"] < _OPENING_SECONDS:
                    time.sleep(0.002)
                if _stamp(path) not in (None, self._read.get(path)):
                    kept[other] = _set_aside(path, f"{record_path[: -len('.json')]}-{other}", set_aside)
            outdated = kept.pop(self._replica, None) if set_aside else None
            if outdated:
                Path(outdated).unlink(missing_ok=True)
            is_joint = not set_aside and (self._replica in kept or record.get("is_joint", False))  # several add to it
            record = {"path": path, "writer": self._replica, "kept": kept, "before": _stamp(path), "time": time.time()}
            file.seek(0)
            file.write(json.dumps({**record, "is_joint": is_joint}))
            file.truncate()


def _set_aside(path: str, target: str, move: Callable[[str, str], None]) -> str:
    """It is never copied, since its writer may still have it open. So it has to stay on its own file system."""
    beside = Path(path).with_name(f".covey-{Path(target).name}")
    for earlier in (Path(target), beside):
        earlier.unlink(missing_ok=True)
    try:
        move(path, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        target = str(beside)
        move(path, target)
    return target


def _move_out(path: str, target: str) -> None:
    """Leave an empty file in its place, as truncating would, so that a reader never misses it."""
    os.link(path, target)
    empty = Path(f"{target}.empty")
    empty.touch()
    shutil.copymode(path, empty)
    empty.replace(path)


def _stamp(path: str) -> list[int] | None:
    with suppress(FileNotFoundError):
        status = Path(path).stat()
        return [status.st_ino, status.st_mtime_ns, status.st_size]
    return None


def _load(name: str) -> Any:
    """Load one of Covey's files, though this Python may be unable to import the package."""
    path = Path(__file__).parents[2] / name
    spec: Any = spec_from_file_location(path.stem, path)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _hook(name: str, **settings: Any) -> None:
    """Install one of `core/hooks`."""
    hook = _load(f"core/hooks/{name}.py")
    _load("core/import_hook.py").AfterImport(hook.MODULES, partial(hook.wrap, **settings)).install()


def _join_lightning_replicas() -> None:
    """The variable is set for a script that leaves its ranks to Lightning. A launcher's workers see to themselves."""
    nodes = os.environ.get("PL_TRAINER_NUM_NODES", "")
    if nodes.isdecimal() and int(nodes) > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        _hook("lightning", nodes=int(nodes), workers=int(nodes), local=None, error=RuntimeError)


def _start() -> None:
    """Install the guard, and run the `sitecustomize` that this one hides."""
    settings = os.environ.get("COVEY_SHARED_FOLDERS")
    if settings:
        guard = OverwriteGuard(**json.loads(settings))

        def hear(event: str, arguments: tuple[Any, ...]) -> None:  # Python calls a function much faster than a method
            if event in ("open", "os.rename"):
                guard.hear(event, arguments)

        sys.addaudithook(hear)
        _hook("best_model")
    _join_lightning_replicas()
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    spec = PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    _start()
