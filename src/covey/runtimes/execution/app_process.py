"""From a bundle to a running process: fetch, unpack, install, start, and say how it ended."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from covey.core.errors import CoveyError
from covey.core.process.hardware import accelerators
from covey.core.process.variables import WITHHELD, withheld
from covey.core.storage import logfile
from covey.core.storage.files import is_disk_full
from covey.protocol.bundles.bundle import unpack
from covey.runtimes.execution.command_runner import CommandRunner
from covey.runtimes.execution.containers.engine import AS_OWNER, ContainerEngine
from covey.runtimes.execution.environment import WORKER_NEEDS
from covey.runtimes.execution.execution_environment import IMAGE_USER, Command, ExecutionEnvironment
from covey.runtimes.execution.requirements import declared

if TYPE_CHECKING:
    from covey.protocol.runtimes import Runtime


class ProcessEnding(NamedTuple):
    """How an `AppProcess` has ended. Exactly one of `status` and `problem` is None."""

    status: int | None  # the process's exit status; None if it never started
    problem: str | None  # why it could not be started: a bad bundle, a failed install, an early `stop`
    disk_full: bool  # the problem was ENOSPC or EDQUOT, so trying later may work


@dataclass(frozen=True)
class RuntimeAccess:
    """The runtime that an app runs in, and the files that its container may see."""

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
        ended: Callable[[ProcessEnding], None],
        access: RuntimeAccess | None = None,
    ) -> None:
        self._access = access
        self._archive = archive
        self._unpack_to = unpack_to.absolute()
        self._environments = environments
        self._module = module
        self._variables = {**variables, WITHHELD: " ".join(withheld())}
        self._log = log
        self._cwd = cwd
        self._runner = CommandRunner()
        self._thread = threading.Thread(target=lambda: ended(self._ending()), name=module, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Begin to end the process, from any thread and at any stage, without waiting."""
        self._runner.stop()

    def join(self) -> None:
        """Wait until no process of it is left and `ended` has returned."""
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _ending(self) -> ProcessEnding:
        try:
            return ProcessEnding(self._run(), None, False)
        except (CoveyError, OSError) as error:
            return ProcessEnding(None, str(error), _stems_from_full_disk(error))
        except Exception as error:  # a bug of ours, which must not leave the owner waiting for ever
            logging.getLogger("covey").exception("could not start %s", self._module)
            return ProcessEnding(None, f"{type(error).__name__}: {error}", False)

    def _run(self) -> int:
        archive = self._archive()
        self._runner.check()
        entry = unpack(archive, self._unpack_to)
        self._log.parent.mkdir(parents=True, exist_ok=True)
        log = os.open(self._log, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            execution = self._execution(entry, log)
            return execution.run(self._command(execution, entry), self._runner, log)
        finally:
            os.close(log)
            logfile.mark_last_gap(self._log)

    def _execution(self, entry: Path, log: int) -> ExecutionEnvironment:
        access = self._access
        if not access:
            return ExecutionEnvironment.meeting(declared(entry), WORKER_NEEDS, self._environments, self._runner)
        engine = access.engine() if access.runtime.image else None
        if access.runtime.image and access.is_server and not engine:
            return ExecutionEnvironment.meeting(access.runtime.pins(), (), self._environments, self._runner)
        return ExecutionEnvironment.of(access.runtime, engine, self._environments, self._runner, log)

    def _command(self, execution: ExecutionEnvironment, entry: Path) -> Command:
        argv, access = [*execution.main_of(self._module), str(entry)], self._access
        command = Command(argv, self._cwd, variables={"PYTHONUNBUFFERED": "1"}, secrets=self._variables)
        if not (access and execution.engine):
            return command
        for folder in access.writable:
            folder.mkdir(parents=True, exist_ok=True)
        accelerator, gpus = accelerators() if access.runtime.cuda else (None, [])
        sees_cwd = any(map(self._cwd.is_relative_to, (*access.readable, *access.writable)))
        return replace(
            command,
            cwd=self._cwd if sees_cwd else self._unpack_to,
            variables={**command.variables, "COVEY_LOG": str(self._log.absolute())},
            readable=access.readable,
            writable=[*access.writable, self._unpack_to, self._log],
            user=AS_OWNER if access.is_server else IMAGE_USER,
            accelerator=accelerator,
            gpus=gpus,
        )


def _stems_from_full_disk(error: BaseException | None) -> bool:
    return error is not None and (is_disk_full(error) or _stems_from_full_disk(error.__cause__ or error.__context__))
