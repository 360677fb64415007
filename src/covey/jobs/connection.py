"""Reaching the coordinator that the user has named, or else a private one that lasts as long as this process."""

import atexit
import json
import os
import re
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from covey.core.console.terminal import say
from covey.core.errors import CoveyError, UsageError
from covey.core.process import variables
from covey.core.process.supervisor import REMOVAL, ProcessTree, describe_exit, python_command
from covey.core.storage.files import remove_tree
from covey.protocol.client.link import Link, linked, normal_url
from covey.protocol.states import UNFINISHED, EngineName

# Each replica's own keeper ends it after its own grace period, which this must not cut short.
_GRACE_SECONDS = 2 * 86400
_DISMISSAL_SECONDS = 10.0
# The modules that start, and that clear up after, a private coordinator for an engine.
_FOR_ENGINES = ("covey.local.engine_coordinator", "covey.engines.settings")
_SETTING = re.compile("COVEY_(ADVERTISE|KUBERNETES_)")
_starting = threading.Lock()


class StartReport(NamedTuple):
    """What a private coordinator tells the command that started it: its address, or why it cannot start."""

    url: str | None = None
    refusal: str | None = None

    def send(self, descriptor: int) -> None:
        """Write it to the socket that the command has passed down, as one line of JSON."""
        os.write(descriptor, f"{json.dumps(self._asdict())}\n".encode())


def named(server: str | None) -> str | None:
    """The coordinator's URL, from the argument or from COVEY_SERVER. None if the user has named none."""
    server = server or os.environ.get("COVEY_SERVER")
    return normal_url(server) if server else None


def shares_files(server: str | None, engine: EngineName | None) -> bool:
    """Whether the job sees this machine's folders, as a Slurm job started from a login node does."""
    return not server and engine is not EngineName.KUBERNETES


def start(engine: EngineName | None) -> None:
    """Start an engine's private coordinator early, so that a missing engine is heard of before any folder is made."""
    if engine:
        _PrivateCoordinator.get(engine)


@contextmanager
def connected(server: str | None, engine: EngineName | None = None) -> Iterator[Link]:
    """Give a link to that coordinator. With None, to the private one for this engine, which is started if need be."""
    with linked(server) if server else _PrivateLink(_PrivateCoordinator.get(engine)) as link:
        if server:
            link.call("GET", "/healthz")  # a wrong address is an error, not something to wait out
        yield link


def reconnected(engine: EngineName | None) -> Link:
    """A link to the private coordinator that was started last. It does not start another if that has ended."""
    return _PrivateLink(_PrivateCoordinator._current[engine])


class _PrivateCoordinator:
    """A coordinator in a child process, with a temporary folder. There is at most one for each engine."""

    _current: ClassVar[dict[EngineName | None, "_PrivateCoordinator"]] = {}

    @classmethod
    def get(cls, engine: EngineName | None) -> "_PrivateCoordinator":
        with _starting:
            if engine not in cls._current or cls._current[engine].tree.poll() is not None:
                cls._current[engine] = cls(engine)
            return cls._current[engine]

    def __init__(self, engine: EngineName | None) -> None:
        folder, (ours, theirs) = Path(tempfile.mkdtemp(prefix="covey-")), socket.socketpair()
        command, cleanup = python_command("covey.local.private_coordinator"), list(REMOVAL)
        if engine:
            command, cleanup = ([*python_command(name), engine.value] for name in _FOR_ENGINES)
        settings = {name: value for name, value in os.environ.items() if engine and _SETTING.match(name)}
        with ours, ours.makefile() as reports:
            with theirs:
                self.tree = ProcessTree(
                    [*command, str(folder), str(theirs.fileno())],
                    env=variables.inherited() | settings,
                    pass_fds=[theirs.fileno()],
                    grace=_GRACE_SECONDS,
                    cleanup=[*cleanup, str(folder)],
                )
            report = StartReport(**json.loads(reports.readline() or "{}"))
        if report.refusal is not None:
            self.tree.close()
            raise UsageError(report.refusal)
        if not report.url:
            raise CoveyError(f"the private coordinator {describe_exit(self.tree.close())}")
        self.url = report.url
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
        owner_file = self._folder / "owner"
        if owner_file.exists():
            names = f"names that start with covey-{owner_file.read_text()}"
            say(f"could not clear up on {self._engine}; remove whatever is left there under {names}")
            remove_tree(self._folder, ignore_errors=True)


class _PrivateLink(Link):
    """A link to a private coordinator. Nobody would start that again, so it is not waited for."""

    def __init__(self, private: _PrivateCoordinator) -> None:
        super().__init__(private.url, private.token)
        self._tree = private.tree

    def request(self, *args: Any, **options: Any) -> Any:
        status = self._tree.poll()
        if status is not None:
            raise CoveyError(f"the private coordinator {describe_exit(status)}; --resume goes on from the checkpoints")
        return super().request(*args, **options)
