"""Reaching the coordinator that the user has named, or else a private one that lasts as long as this process."""

import atexit
import os
import re
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from covey.core.errors import CoveyError, UsageError
from covey.core.supervisor import ProcessTree, describe_exit, python_command
from covey.core.terminal import say
from covey.protocol.link import Link, linked, normal_url
from covey.protocol.states import UNFINISHED, EngineName
from covey.runtimes.tools import inherited_variables

# Each replica's own keeper ends it after its own grace period, which this must not cut short.
_GRACE_SECONDS = 2 * 86400
_DISMISSAL_SECONDS = 10.0
_FOR_ENGINES = ("covey.cli.private_engine", "covey.engines.settings")
_SETTING = re.compile("COVEY_(ADVERTISE|KUBERNETES_)")
_starting = threading.Lock()


def named(server: str | None) -> str | None:
    server = server or os.environ.get("COVEY_SERVER")
    return normal_url(server) if server else None


def shares_files(server: str | None, engine: EngineName | None) -> bool:
    """Whether the job sees this machine's folders, as a Slurm job started from a login node does."""
    return not server and engine is not EngineName.KUBERNETES


def start(engine: EngineName | None) -> None:
    """So that an engine that is missing is heard of before any folder is made."""
    if engine:
        _Private.get(engine)


@contextmanager
def connected(server: str | None, engine: EngineName | None = None) -> Iterator[Link]:
    with linked(server) if server else _PrivateLink(_Private.get(engine)) as link:
        if server:
            link.call("GET", "/healthz")  # a wrong address is an error, not something to wait out
        yield link


def reconnected(engine: EngineName | None) -> Link:
    """A link to the private coordinator that was started last. It does not start another if that has ended."""
    return _PrivateLink(_Private._current[engine])


class _Private:
    _current: ClassVar[dict[EngineName | None, "_Private"]] = {}

    @classmethod
    def get(cls, engine: EngineName | None) -> "_Private":
        with _starting:
            if engine not in cls._current or cls._current[engine].tree.poll() is not None:
                cls._current[engine] = cls(engine)
            return cls._current[engine]

    def __init__(self, engine: EngineName | None) -> None:
        folder, (ours, theirs) = Path(tempfile.mkdtemp(prefix="covey-")), socket.socketpair()
        command, cleanup = python_command("covey.cli.private"), ["rm", "-rf", "--"]
        if engine:
            command, cleanup = ([*python_command(name), engine.value] for name in _FOR_ENGINES)
        settings = {name: value for name, value in os.environ.items() if engine and _SETTING.match(name)}
        with ours, ours.makefile() as news:
            with theirs:
                self.tree = ProcessTree(
                    [*command, str(folder), str(theirs.fileno())],
                    env=inherited_variables() | settings,
                    pass_fds=[theirs.fileno()],
                    grace=_GRACE_SECONDS,
                    cleanup=[*cleanup, str(folder)],
                )
            self.url = news.readline().strip()
        if self.url.startswith("error: "):
            self.tree.close()
            raise UsageError(self.url.removeprefix("error: "))
        if not self.url:
            raise CoveyError(f"the private coordinator {describe_exit(self.tree.close())}")
        self._engine, self._folder = engine, folder
        self.token = (folder / "admin.token").read_text().strip()
        atexit.register(self._close, os.getpid())

    def _close(self, owner: int) -> None:
        if os.getpid() != owner:
            return
        with suppress(CoveyError), _PrivateLink(self) as link:
            unfinished = [job for job in link.call("GET", "/v1/jobs?limit=1000") if job["state"] in UNFINISHED]
            for job in unfinished:
                say(f"job {job['id']} ends with this program; call its wait(), or name a coordinator")
            # Pilots that are not dismissed have to be cancelled, and that is what Slurm's accounts would show.
            give_up = time.monotonic() + _DISMISSAL_SECONDS * bool(self._engine and not unfinished)
            while time.monotonic() < give_up and link.call("GET", "/v1/nodes"):
                time.sleep(0.05)
        self.tree.close()
        if (owner_file := self._folder / "owner").exists():
            names = f"names that start with covey-{owner_file.read_text()}"
            say(f"could not clear up on {self._engine}; remove whatever is left there under {names}")
            shutil.rmtree(self._folder, ignore_errors=True)


class _PrivateLink(Link):
    """Nobody would start this coordinator again, so it is not waited for."""

    def __init__(self, private: _Private) -> None:
        super().__init__(private.url, private.token)
        self._tree = private.tree

    def request(self, *args: Any, **options: Any) -> Any:
        if (status := self._tree.poll()) is not None:
            raise CoveyError(f"the private coordinator {describe_exit(status)}; --resume goes on from the checkpoints")
        return super().request(*args, **options)
