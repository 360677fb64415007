"""Making a worker's barriers wait until each node has the files that the others wrote before.

Scripts have one rank download or save something, meet at a barrier, and then read it on every rank.
"""

import functools
import inspect
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from covey.core.import_hook import AfterImport
from covey.core.storage.files import short_name
from covey.elastic.messages.codec import encode
from covey.elastic.messages.workers import BarrierPassed

_MODULE = "torch.distributed.distributed_c10d"
_worker: tuple[int, int, BarrierPassed] | None = None  # its pid, the world size, and what it tells its launcher


def wrap_barriers(launcher: Path) -> None:
    """Wrap torch's barriers as soon as they are defined, before any module can import them by name."""

    def wrap(module: ModuleType) -> None:
        for barrier in ("barrier", "monitored_barrier"):
            setattr(module, barrier, _sharing(getattr(module, barrier), module, launcher))

    sys.meta_path.insert(0, AfterImport({_MODULE}, wrap))


def become_worker() -> None:
    """Have this process's barriers count, if the job has other nodes. Call it once its variables are set."""
    global _worker
    if int(os.environ["GROUP_WORLD_SIZE"]) > 1:
        passed = BarrierPassed(int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["LOCAL_RANK"]))
        _worker = os.getpid(), int(os.environ["WORLD_SIZE"]), passed


def _sharing(barrier: Callable[..., Any], distributed: ModuleType, launcher: Path) -> Callable[..., Any]:
    signature = inspect.signature(barrier)

    @functools.wraps(barrier)
    def wrapped(*args: Any, **options: Any) -> Any:
        result = barrier(*args, **options)
        if not _worker or threading.current_thread() is not threading.main_thread():
            return result
        pid, world, passed = _worker
        given = signature.bind(*args, **options).arguments
        if os.getpid() == pid and distributed.get_world_size(given.get("group")) == world:
            # There is no socket if the launchers share no files.
            with suppress(ConnectionError, FileNotFoundError), socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(None)
                with short_name(launcher) as name:
                    connection.connect(name)
                connection.sendall(encode(passed) + b"\n")
                if not given.get("async_op"):
                    connection.recv(1)
        return result

    return wrapped
