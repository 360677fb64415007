"""From a bundle to a running process: fetch, unpack, install, start, and say how it ended."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from covey.core import logfile
from covey.core.errors import CoveyError
from covey.core.files import is_disk_full
from covey.core.hardware import accelerators
from covey.protocol.bundle import unpack
from covey.runtimes.containers.engine import AS_OWNER, ContainerEngine
from covey.runtimes.environment import WORKER_NEEDS
from covey.runtimes.housing import IMAGE_USER, Command, Housing
from covey.runtimes.launcher import Launcher
from covey.runtimes.requirements import declared

if TYPE_CHECKING:
    from covey.protocol.runtimes import Runtime


class Ending(NamedTuple):
    """Exactly one of `status` and `problem` is None."""

    status: int | None  # the process's exit status; None if it never started
    problem: str | None  # why it could not be started: a bad bundle, a failed install, an early `stop`
    disk_full: bool  # the problem was ENOSPC or EDQUOT, so trying later may work


@dataclass(frozen=True)
class Lodging:
    """For an app that runs in a runtime."""

    runtime: "Runtime"
    engine: Callable[[], ContainerEngine | None]
    readable: Sequence[Path]
    writable: Sequence[Path]
    is_server: bool = False  # it shares its files with our process, and can do without an engine


class AppProcess:
    """Runs one of our modules in an app's environment, on a thread of its own.

    The thread starts at once. It calls `ended` exactly once, when no process is left, also after `stop`.
    """

    def __init__(
        self,
        *,
        archive: Callable[[], Path],
        unpack_to: Path,
        environments: Path,
        module: str,
        variables: Mapping[str, str],
        log: Path,
        cwd: Path,
        ended: Callable[[Ending], None],
        lodging: Lodging | None = None,
    ) -> None:
        self._lodging = lodging
        self._archive = archive
        self._unpack_to = unpack_to.absolute()
        self._environments = environments
        self._module = module
        self._variables = dict(variables)
        self._log = log
        self._cwd = cwd
        self._launcher = Launcher()
        self._thread = threading.Thread(target=lambda: ended(self._ending()), name=module, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Begin to end it, from any thread and at any stage, without waiting."""
        self._launcher.stop()

    def join(self) -> None:
        """Wait until no process of it is left and `ended` has returned."""
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _ending(self) -> Ending:
        try:
            return Ending(self._run(), None, False)
        except (CoveyError, OSError) as error:
            return Ending(None, str(error), _stems_from_full_disk(error))
        except Exception as error:  # a bug of ours, which must not leave the owner waiting for ever
            logging.getLogger("covey").exception("could not start %s", self._module)
            return Ending(None, f"{type(error).__name__}: {error}", False)

    def _run(self) -> int:
        archive = self._archive()
        self._launcher.check()
        entry = unpack(archive, self._unpack_to)
        self._log.parent.mkdir(parents=True, exist_ok=True)
        log = os.open(self._log, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            housing = self._house(entry, log)
            return housing.run(self._command(housing, entry), self._launcher, log)
        finally:
            os.close(log)
            logfile.mark_last_gap(self._log)

    def _house(self, entry: Path, log: int) -> Housing:
        if not (lodging := self._lodging):
            return Housing.meeting(declared(entry), WORKER_NEEDS, self._environments, self._launcher)
        engine = lodging.engine() if lodging.runtime.image else None
        if lodging.runtime.image and lodging.is_server and not engine:
            return Housing.meeting(lodging.runtime.pins(), (), self._environments, self._launcher)
        return Housing.of(lodging.runtime, engine, self._environments, self._launcher, log)

    def _command(self, housing: Housing, entry: Path) -> Command:
        argv, lodging = [*housing.main_of(self._module), str(entry)], self._lodging
        command = Command(argv, self._cwd, variables={"PYTHONUNBUFFERED": "1"}, secrets=self._variables)
        if not (lodging and housing.engine):
            return command
        for folder in lodging.writable:
            folder.mkdir(parents=True, exist_ok=True)
        accelerator, gpus = accelerators() if lodging.runtime.cuda else (None, [])
        sees_cwd = any(map(self._cwd.is_relative_to, (*lodging.readable, *lodging.writable)))
        return replace(
            command,
            cwd=self._cwd if sees_cwd else self._unpack_to,
            variables={**command.variables, "COVEY_LOG": str(self._log.absolute())},
            readable=lodging.readable,
            writable=[*lodging.writable, self._unpack_to, self._log],
            user=AS_OWNER if lodging.is_server else IMAGE_USER,
            accelerator=accelerator,
            gpus=gpus,
        )


def _stems_from_full_disk(error: BaseException | None) -> bool:
    return error is not None and (is_disk_full(error) or _stems_from_full_disk(error.__cause__ or error.__context__))
