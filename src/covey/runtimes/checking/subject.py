"""The build under test, and running a probe inside it."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from covey.core.errors import CoveyError
from covey.core.process.supervisor import describe_exit
from covey.core.storage import places
from covey.protocol.runtimes import Build, Runtime
from covey.runtimes.catalogue import TRAINERS, Recipe
from covey.runtimes.execution import tools
from covey.runtimes.execution.command_runner import CommandRunner, Stopped
from covey.runtimes.execution.containers.engine import ContainerRefused, find
from covey.runtimes.execution.containers.registry import RegistryError
from covey.runtimes.execution.execution_environment import Command, ExecutionEnvironment, NoEngine
from covey.runtimes.runtime_job import Runner

PROBES = TRAINERS.parent
PATIENCE_SECONDS = 900


class CheckFailed(Exception):
    """A check has found a fault in the build."""


class CheckSkipped(Exception):
    """A check cannot tell, through no fault of the build's."""


class CheckPassed(NamedTuple):
    """What a check that passes has found, and when that expires, if ever."""

    detail: str
    until: datetime | None = None


@dataclass
class BuildUnderTest:
    """A build, and the ways to run things in it. `here` runs a job on this machine, and `on_nodes` on a cluster."""

    recipe: Recipe
    build: Build
    runtime: Runtime
    here: Runner
    on_nodes: Runner | None
    advisories: str | None

    def execution(self) -> ExecutionEnvironment:
        """The build's environment on this machine. Raises `CheckSkipped` if its image cannot be had."""
        if isinstance(self._execution_or_error, Exception):
            raise self._execution_or_error
        return self._execution_or_error

    @cached_property
    def _execution_or_error(self) -> ExecutionEnvironment | CheckSkipped | CheckFailed:
        with tools.memory_output() as output:
            try:
                engine = find() if self.runtime.image else None
                return ExecutionEnvironment.of(
                    self.runtime, engine, places.environments(), CommandRunner(), output.fileno()
                )
            except (NoEngine, RegistryError) as error:
                return CheckSkipped(str(error))
            except ContainerRefused as error:
                return CheckFailed(str(error))

    @cached_property
    def inventory(self) -> Any:
        """What is installed or left in the build.

        It is listed as root, since other users' folders have to be searched.
        """
        return self.probe("inventory", "/" if self.runtime.image else "", user="0:0")

    @contextmanager
    def probe_folder(self) -> Iterator[Path]:
        """A folder with all the probes, and this framework's trainer."""
        with tempfile.TemporaryDirectory(prefix="covey-") as scratch:
            folder = Path(scratch, "probes")
            folder.mkdir()
            for path in PROBES.glob("*.py"):
                shutil.copyfile(path, folder / path.name)
            if self.recipe.trainer_file.is_file():
                shutil.copyfile(self.recipe.trainer_file, folder / "trainer.py")
            yield folder

    def probe(self, name: str, *arguments: str, **options: Any) -> Any:
        """Run one of the scripts in `probes/` inside the build, and return its answer. Raises `CheckFailed`."""
        execution, runner = self.execution(), CommandRunner()
        with self.probe_folder() as folder, tools.memory_output() as output, runner.limited(PATIENCE_SECONDS):
            argv = [execution.python, "-B", f"{name}.py", *arguments]
            try:
                status = execution.run(Command(argv, folder, writable=[folder], **options), runner, output.fileno())
                runner.check()
            except Stopped:
                raise CheckFailed(f"it has not finished in {PATIENCE_SECONDS} s") from None
            except CoveyError as error:
                raise CheckFailed(str(error)) from None
            if status or not (folder / "found.json").exists():
                raise CheckFailed(f"it {describe_exit(status)}:\n{tools.last_lines(tools.text_of(output), 8)}")
            return json.loads((folder / "found.json").read_bytes())
