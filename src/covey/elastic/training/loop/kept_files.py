"""Keeping a script's files as they were while it repeats the code between finished loops, with a later model.

Each file is copied just before the script changes it, and put back once the script has caught up. The copy lies beside
the file, so that if the worker dies meanwhile, the next one finds it.
"""

import os
import shutil
import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

# What writes files from native code, unseen by Python's audit events: a module, its function, and the path's place.
_NATIVE_WRITERS = [
    ("torch.serialization", "_open_zipfile_writer", 0),
    ("safetensors.torch", "serialize_file", 1),
    ("safetensors.numpy", "serialize_file", 1),
]


class KeptFiles:
    """Keeps the files that this thread overwrites, appends to or replaces, from now until `put_back`."""

    def __init__(self, restart: str, rank: int, began: float) -> None:
        """`restart` names the job and its snapshot, so that a copy that was left from an earlier one is never used.

        A file that has changed since the time `began` is the restarted script's own work, and is left alone.
        """
        self._suffix, self._rank = f"covey-{zlib.crc32(restart.encode()):08x}", rank
        self._began = began
        self._copies: dict[Path, Path | None] = {}  # None for a file that is not kept
        self._thread: int | None = threading.get_ident()
        self._patches = ExitStack()
        sys.addaudithook(self._hear)
        for module, name, place in _NATIVE_WRITERS:
            writer = getattr(sys.modules.get(module), name, None)
            if writer:
                setattr(sys.modules[module], name, self._keeping(writer, place))
                self._patches.callback(setattr, sys.modules[module], name, writer)

    def put_back(self) -> None:
        """Put the files back, but for those that the script still has open."""
        self._thread = None
        self._patches.close()
        in_use = {Path(os.path.realpath(link)) for link in Path("/proc/self/fd").iterdir()}
        for path, copy in self._copies.items():
            with suppress(FileNotFoundError):  # another rank has done it
                if copy and path in in_use:
                    copy.unlink()
                elif copy:
                    copy.replace(path)

    def let_go(self) -> None:
        """Leave the files as they are now, and remove the copies."""
        self._thread = None
        self._patches.close()
        for copy in filter(None, self._copies.values()):
            copy.unlink(missing_ok=True)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._thread is None:
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._keep(arguments[0])
        elif event == "os.rename":
            self._keep(arguments[0])
            self._keep(arguments[1])

    def _keeping(self, writer: Callable[..., Any], place: int) -> Callable[..., Any]:
        def write(*arguments: Any, **options: Any) -> Any:
            self._keep(arguments[place] if place < len(arguments) else None)
            return writer(*arguments, **options)

        return write

    def _keep(self, name: Any) -> None:
        if self._thread != threading.get_ident() or not isinstance(name, str | bytes | os.PathLike):
            return
        path = Path(os.path.realpath(os.fsdecode(name)))
        if path in self._copies or self._suffix in path.name or path.parts[1:2] in (("proc",), ("sys",), ("dev",)):
            return
        copy = path.with_name(f".{path.name}.{self._suffix}")
        partial = copy.with_name(f"{copy.name}.{self._rank}")
        self._copies[path] = None
        with suppress(OSError):  # the script's own write may still succeed
            try:
                if path.is_file() and path.stat().st_mtime < self._began and not copy.exists():
                    shutil.copy2(path, partial)
                    if not copy.exists():  # or another rank has made it, and may have changed the file since
                        partial.replace(copy)
                self._copies[path] = copy if copy.exists() else None
            finally:
                partial.unlink(missing_ok=True)
