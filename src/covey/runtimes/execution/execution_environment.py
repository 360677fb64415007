"""Where a job's programs run on this machine: under some Python here, or in a runtime's image."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import covey
from covey.core.errors import CoveyError
from covey.core.process.hardware import VISIBLE_DEVICES, Accelerator
from covey.core.process.supervisor import GRACE_SECONDS, python_command
from covey.core.process.variables import inherited
from covey.runtimes.execution import conventions, environment, own_copy, requirements
from covey.runtimes.execution.command_runner import CommandRunner
from covey.runtimes.execution.containers.engine import Container, ContainerEngine
from covey.runtimes.execution.environment import PythonEnvironment
from covey.runtimes.execution.own_copy import IMAGE_ROOT, IMAGE_SOURCE
from covey.runtimes.execution.replica_context import Mount

if TYPE_CHECKING:
    from covey.protocol.runtimes import Runtime

IMAGE_USER = "10001:10001"
RUNTIME_VARIABLE = "COVEY_RUNTIME"
# With no umask, we can delete what it makes, whichever user it runs as.
_COMPILE = f"import compileall, os; os.umask(0); compileall.compile_dir('{IMAGE_SOURCE}', quiet=2)"


class NoEngine(CoveyError):
    """The job needs a container, and this machine cannot run one."""

    def __init__(self) -> None:
        super().__init__("this machine has neither podman nor Docker")


@dataclass(frozen=True)
class Command:
    """A program to run, with its variables, devices and limits, and the files that it needs."""

    argv: Sequence[str]
    cwd: Path
    defaults: Mapping[str, str] = field(default_factory=dict)  # variables that yield to this process's own
    variables: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict)  # variables that no command line may show
    imports: Sequence[Path] = ()
    accelerator: Accelerator | None = None
    gpus: Sequence[str] = ()
    grace: float = GRACE_SECONDS
    # Only for a plain process.
    pass_fds: Sequence[int] = ()
    in_charge: bool = False
    # Only for a container, which sees these files and no others, each at its own path.
    readable: Sequence[Path] = ()
    writable: Sequence[Path] = ()
    user: str = IMAGE_USER  # whatever the image says
    offline: bool = False
    cpu: float = 1
    memory: int | None = None


@dataclass(frozen=True)
class ExecutionEnvironment:
    """A place to run commands: Covey's own Python, a virtual environment, or the containers of a runtime's image."""

    environment: PythonEnvironment
    runtime: "Runtime | None" = None
    engine: ContainerEngine | None = None  # only for an image
    owner: str = ""  # labels its containers, for `ContainerEngine.sweep`
    own_covey: Path | None = None  # this machine's copy of Covey, which a container sees in place of the image's

    @classmethod
    def meeting(cls, needs: Sequence[str], ours: Sequence[str], environments: Path, runner: CommandRunner) -> Self:
        """An environment that meets `needs`: Covey's own if it does, or else one with `needs` and `ours` installed.

        Using Covey's own spares a second copy of a framework, often of gigabytes.
        """
        if requirements.missing(needs):
            return cls(environment.prepare([*needs, *ours], environments, runner))
        return cls(PythonEnvironment(Path(sys.executable), Path(covey.__file__).parents[1]))

    @classmethod
    def of(
        cls,
        runtime: "Runtime",
        engine: ContainerEngine | None,
        environments: Path,
        runner: CommandRunner,
        output: int,
    ) -> Self:
        """The environment of a runtime, which is pulled or installed unless it is here."""
        if not runtime.image:
            return cls(environment.locked(runtime.python, runtime.lock, environments, runner), runtime)
        if not engine:
            raise NoEngine
        engine.fetch(runtime.image, runner, output)
        inside = PythonEnvironment(IMAGE_ROOT / "venv/bin/python", IMAGE_SOURCE)
        bare = cls(inside, runtime, engine, str(environments.parent))
        # The image's own Covey may be of any earlier release, with other modules and without later fixes.
        source = environment.covey_for(
            runtime.image, lambda source: bare._compile(source, runner, output), environments, runner
        )
        return replace(bare, own_covey=source)

    def _compile(self, source: Path, runner: CommandRunner, output: int) -> None:
        """Add bytecode to a copy of Covey, since the containers that use it cannot. A failure only costs them time."""
        assert self.engine
        if self.engine.serves_one_job:  # it would take longer than it saves
            return
        command = Command([self.python, "-I", "-S", "-c", _COMPILE], Path("/"), offline=True)
        container = replace(self._container(command, {}), mounts=[Mount(source, str(IMAGE_SOURCE), True)])
        self.engine.run(container, runner, {}, output)
        runner.check()

    @property
    def python(self) -> str:
        """The path of its Python, as a command sees it."""
        return str(self.environment.python)

    def main_of(self, module: str) -> list[str]:
        """The command line that runs `main()` of one of Covey's modules here."""
        return python_command(module, *self.environment)

    def run(
        self, command: Command, runner: CommandRunner, output: int | None, watch: Callable[[int], None] | None = None
    ) -> int:
        """Run a command to its end, and return its exit status. `output` and `watch` are as for `CommandRunner.run`."""
        variables = dict(command.defaults) | ({} if self.engine else variables_for_jobs())
        if self.runtime:
            variables.pop("PYTHONPATH", None)  # this machine's packages are no part of it
            variables[RUNTIME_VARIABLE] = f"{self.runtime.name}@{self.runtime.digest}"
        variables |= command.variables
        if self.engine:
            _prepend(variables, "PYTHONPATH", list(map(own_copy.inside_image, command.imports)))
            return self.engine.run(self._container(command, variables), runner, command.secrets, output, watch)
        _prepend(variables, "PYTHONPATH", command.imports)
        variables |= command.secrets
        _prepend(variables, "PATH", [self.environment.python.parent])
        if command.accelerator:
            variables[VISIBLE_DEVICES[command.accelerator]] = ",".join(command.gpus)
        return runner.run(
            command.argv,
            env=variables,
            cwd=command.cwd,
            output=output,
            pass_fds=command.pass_fds,
            grace=command.grace,
            in_charge=command.in_charge,
            watch=watch,
        )

    def _container(self, command: Command, variables: Mapping[str, str]) -> Container:
        assert self.runtime
        writable = {path.absolute() for path in command.writable}
        imports = [path for path in command.imports if not path.is_relative_to(own_copy.PACKAGE)]
        readable = {path.absolute() for path in (*command.readable, *imports)}
        paths = sorted(writable | {path for path in readable if not any(map(path.is_relative_to, writable))})
        if Path("/") in paths:
            raise CoveyError("a runtime's container cannot be shown all of /; start in another folder")
        mounts = [Mount(path, str(path), path in writable) for path in paths]
        if self.own_covey:
            mounts.append(Mount(self.own_covey, str(IMAGE_SOURCE), False))
        return Container(
            name=f"covey-{os.urandom(8).hex()}",
            owner=self.owner,
            image=str(self.runtime.image),
            command=command.argv,
            arguments=(),
            variables=variables,
            secrets=list(command.secrets),
            mounts=mounts,
            hosts={},
            cpu=command.cpu,
            memory=command.memory,
            accelerator=command.accelerator,
            gpus=command.gpus,
            grace=command.grace,
            user=command.user,
            directory=command.cwd.absolute(),
            offline=command.offline,
        )


def variables_for_jobs() -> dict[str, str]:
    """The variables that a job inherits, less those of a job that this process is itself running in."""
    return {name: value for name, value in inherited().items() if not conventions.is_never_inherited(name)}


def _prepend(variables: dict[str, str], name: str, paths: Sequence[Path]) -> None:
    if paths:
        variables[name] = os.pathsep.join([*map(str, paths), *filter(None, [variables.get(name)])])
