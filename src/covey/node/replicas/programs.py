"""Putting a script, a package or an image in place, and running it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from covey.core.process.hardware import Accelerator, thread_variables, without_accelerator
from covey.core.process.memory_limit import LIMIT_VARIABLE, MemoryLimit
from covey.node.replicas.job_files.overwrites import GUARD, SharedFolders
from covey.node.replicas.log import LogStream
from covey.protocol.replicas import LaunchOrder, ReplicaExit
from covey.protocol.specs import ContainerProgram, CustomSpec, Package, ReplicaPool
from covey.protocol.states import OUTPUT_FOLDERS
from covey.runtimes.choice import check_holds
from covey.runtimes.execution import conventions, environment, requirements
from covey.runtimes.execution.command_runner import CommandRunner
from covey.runtimes.execution.containers import engine as containers
from covey.runtimes.execution.conventions import pytorch
from covey.runtimes.execution.execution_environment import Command, ExecutionEnvironment, NoEngine
from covey.runtimes.execution.replica_context import ReplicaContext


@dataclass(frozen=True)
class Machine:
    """What all the replicas on a node have in common."""

    name: str
    folder: Path
    environments: Path
    accelerator: Accelerator | None
    engine: containers.ContainerEngine | None
    address: str | None
    shared_gpus: Sequence[str] = ()  # those that other coordinators hand out too
    is_pilot: bool = False
    out: Path | None = None


class Program(ABC):
    """What a replica runs: a custom job's own program, or an elastic job's launcher."""

    def __init__(self, order: LaunchOrder, machine: Machine, runner: CommandRunner, log: LogStream) -> None:
        self._order, self._machine, self._runner, self._log = order, machine, runner, log
        pool = order.spec.needs()[order.rank]
        self.pool: ReplicaPool = pool.model_copy(update={"memory": order.memory or pool.memory})
        # A container is held to its limit by its engine.
        self.gauge = MemoryLimit(None if order.spec.is_contained() else self.pool.memory)
        self.entry: str | None = None
        self.exit: ReplicaExit | None = None  # if the program has said itself how it ended
        self._code: Path | None = None
        self._imports: list[Path] = []

    @abstractmethod
    def prepare(self, fetch: Callable[[str], Path]) -> None:
        """Fetch and install what the program needs.

        `fetch` gives the folder for a bundle's digest or a URL.
        """

    @abstractmethod
    def run(self, context: ReplicaContext, gpus: Sequence[str]) -> int:
        """Run the program to its end on these GPUs, and return its exit status."""

    def signal(self, number: int) -> None:
        """Pass on SIGUSR1 or SIGUSR2."""
        self._runner.signal(number)

    def _prepare_environment(self, needs: Sequence[str], ours: Sequence[str] = ()) -> ExecutionEnvironment:
        machine, runtime = self._machine, self._order.spec.runtime
        if not runtime:
            return ExecutionEnvironment.meeting(needs, ours, machine.environments, self._runner)
        check_holds(runtime, needs)
        return ExecutionEnvironment.of(runtime, machine.engine, machine.environments, self._runner, self._log.inlet)

    def _identity(self) -> dict[str, str]:
        order, name = self._order, self._order.spec.replica_names()[self._order.rank]
        return {"COVEY_JOB": order.job, "COVEY_REPLICA": name, "COVEY_ATTEMPT": str(order.attempt)}

    def _command(
        self,
        argv: list[str],
        defaults: dict[str, str],
        arranged: dict[str, str],
        context: ReplicaContext,
        gpus: Sequence[str],
    ) -> Command:
        order, code = self._order, [self._code] if self._code else []
        is_a_copy = bool(self._code and self._code.is_relative_to(self._machine.folder))
        cwd = self._code or context.working_folder or context.scratch
        top = context.working_top if cwd == context.working_folder else None
        own = [top or cwd] * (is_a_copy or not self._code)
        has_asked = order.spec.needs()[order.rank].memory
        limit = {LIMIT_VARIABLE: str(self.pool.memory)} if has_asked else {}
        return Command(
            argv,
            cwd,
            defaults,
            arranged | self._identity() | limit | order.spec.env,
            order.secrets,
            self._imports,
            self._machine.accelerator,
            gpus,
            order.grace,
            pass_fds=[self._log.outlet],  # so that it can print while it saves, should the node be killed
            readable=[*code, *context.inputs.values()],
            writable=[*own, context.scratch, context.data, *(context.out / folder for folder in OUTPUT_FOLDERS)],
            cpu=self.pool.cpu,
            memory=self.pool.memory,
        )


class CustomProgram(Program):
    """A custom job's script, package or image, told about its job in Vertex AI's, SageMaker's and PyTorch's ways."""

    def __init__(
        self,
        order: LaunchOrder,
        machine: Machine,
        runner: CommandRunner,
        log: LogStream,
        shared: SharedFolders | None,
    ) -> None:
        assert isinstance(order.spec, CustomSpec)
        super().__init__(order, machine, runner, log)
        self._spec, self._argv = order.spec, list[str]()
        self._shared = shared

    def prepare(self, fetch: Callable[[str], Path]) -> None:
        program, environments = self._spec.program, self._machine.environments
        if isinstance(program, ContainerProgram):
            return self._engine().fetch(program.image, self._runner, self._log.inlet)
        needs = requirements.checked(self._spec.requirements, "the job's requirements")
        if isinstance(program, Package):

            def source() -> Path:
                path = fetch(program.code) / program.entry
                return path.parent if path.suffix in (".toml", ".py") else path

            installed = environment.install_alone(program.code, source, environments, self._runner)
            self._execution = self._prepare_environment([*needs, *requirements.of_installed(installed)])
            self._argv, self.entry = [self._execution.python, "-Pm", program.module], program.module
            self._imports = [installed]
        else:
            self._code, self._execution = fetch(program.code), self._prepare_environment(needs)
            interpreter = "bash" if program.entry.endswith(".sh") else self._execution.python
            self._argv, self.entry = [interpreter, str(self._code / program.entry)], program.entry
            self._imports = [self._code] * ("/" in program.entry)  # Python looks only beside the script
        return None

    def run(self, context: ReplicaContext, gpus: Sequence[str]) -> int:
        order, spec, program = self._order, self._spec, self._spec.program
        defaults = {"PYTHONUNBUFFERED": "1", **thread_variables(math.ceil(self.pool.cpu))}
        if len(context.members) > 1 and not gpus:
            defaults |= without_accelerator()
        if isinstance(program, ContainerProgram):
            arranged = conventions.arrange(context, in_container=True, as_sagemaker=program.sagemaker)
            container = containers.Container(
                name=f"covey-{order.id}",
                owner=str(self._machine.folder),
                image=program.image,
                command=program.command,
                arguments=[*arranged.arguments, *spec.args],
                variables=defaults | arranged.variables | self._identity() | spec.env,
                secrets=spec.secrets,
                mounts=arranged.mounts,
                hosts=arranged.hosts,
                cpu=self.pool.cpu,
                memory=self.pool.memory,
                accelerator=self._machine.accelerator,
                gpus=gpus,
                grace=order.grace,
                working_files=context.working_folder,
            )
            return self._engine().run(container, self._runner, order.secrets, self._log.inlet, self.gauge.look)
        arranged = conventions.arrange(context, in_container=False, as_sagemaker=False)
        variables = arranged.variables
        if self._code and self.entry:
            variables = pytorch.for_lightning(variables, self._code, self.entry)
        command = self._command([*self._argv, *spec.args, *arranged.arguments], defaults, variables, context, gpus)
        if spec.directory and not spec.is_contained():
            command = replace(command, cwd=Path(spec.directory))
        if self._shared:
            command = replace(
                command,
                variables={**command.variables, **self._shared.variables(spec.replica_names()[order.rank])},
                imports=[GUARD, *command.imports],
                writable=[*command.writable, self._shared.versions],
            )
        return self._execution.run(command, self._runner, self._log.inlet, self.gauge.look)

    def _engine(self) -> containers.ContainerEngine:
        if not self._machine.engine:
            raise NoEngine
        return self._machine.engine
