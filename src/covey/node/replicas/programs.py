"""Putting a script, a package or an image in place, and running it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from covey.core.gauge import Gauge
from covey.core.hardware import Accelerator, thread_variables
from covey.node.replicas.log import LogStream
from covey.node.replicas.overwrites import GUARD, SharedFolders
from covey.protocol.replicas import Exit, Launch
from covey.protocol.specs import Container, CustomSpec, Package, Pool
from covey.protocol.states import OUTPUT_FOLDERS
from covey.runtimes import conventions, environment, requirements
from covey.runtimes.choice import check_holds
from covey.runtimes.containers import engine as containers
from covey.runtimes.housing import Command, Housing, NoEngine
from covey.runtimes.launcher import Launcher
from covey.runtimes.seat import Seat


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
    def __init__(self, order: Launch, machine: Machine, launcher: Launcher, log: LogStream) -> None:
        self._order, self._machine, self._launcher, self._log = order, machine, launcher, log
        pool = order.spec.needs()[order.rank]
        self.pool: Pool = pool.model_copy(update={"memory": order.memory or pool.memory})
        self.gauge = Gauge(None if order.spec.is_contained() else self.pool.memory)  # an engine holds it to its limit
        self.entry: str | None = None
        self.exit: Exit | None = None  # if the program has said itself how it ended
        self._code: Path | None = None
        self._imports: list[Path] = []

    @abstractmethod
    def prepare(self, fetch: Callable[[str], Path]) -> None: ...

    @abstractmethod
    def run(self, seat: Seat, gpus: Sequence[str]) -> int: ...

    def signal(self, number: int) -> None:
        """Pass on SIGUSR1 or SIGUSR2."""
        self._launcher.signal(number)

    def _house(self, needs: Sequence[str], ours: Sequence[str] = ()) -> Housing:
        machine, runtime = self._machine, self._order.spec.runtime
        if not runtime:
            return Housing.meeting(needs, ours, machine.environments, self._launcher)
        check_holds(runtime, needs)
        return Housing.of(runtime, machine.engine, machine.environments, self._launcher, self._log.inlet)

    def _identity(self) -> dict[str, str]:
        order, name = self._order, self._order.spec.replica_names()[self._order.rank]
        return {"COVEY_JOB": order.job, "COVEY_REPLICA": name, "COVEY_ATTEMPT": str(order.attempt)}

    def _command(
        self, argv: list[str], defaults: dict[str, str], arranged: dict[str, str], seat: Seat, gpus: Sequence[str]
    ) -> Command:
        order, code = self._order, [self._code] if self._code else []
        is_a_copy = bool(self._code and self._code.is_relative_to(self._machine.folder))
        cwd = self._code or seat.working_folder or seat.scratch
        top = seat.working_top if cwd == seat.working_folder else None
        own = [top or cwd] * (is_a_copy or not self._code)
        return Command(
            argv,
            cwd,
            defaults,
            arranged | self._identity() | order.spec.env,
            order.secrets,
            self._imports,
            self._machine.accelerator,
            gpus,
            order.grace,
            pass_fds=[self._log.outlet],  # so that it can print while it saves, should the node be killed
            readable=[*code, *seat.inputs.values()],
            writable=[*own, seat.scratch, seat.data, *(seat.out / folder for folder in OUTPUT_FOLDERS)],
            cpu=self.pool.cpu,
            memory=self.pool.memory,
        )


class CustomProgram(Program):
    def __init__(
        self, order: Launch, machine: Machine, launcher: Launcher, log: LogStream, shared: SharedFolders | None
    ) -> None:
        assert isinstance(order.spec, CustomSpec)
        super().__init__(order, machine, launcher, log)
        self._spec, self._argv = order.spec, list[str]()
        self._shared = shared

    def prepare(self, fetch: Callable[[str], Path]) -> None:
        program, environments = self._spec.program, self._machine.environments
        if isinstance(program, Container):
            return self._engine().fetch(program.image, self._launcher, self._log.inlet)
        needs = requirements.checked(self._spec.requirements, "the job's requirements")
        if isinstance(program, Package):

            def source() -> Path:
                path = fetch(program.code) / program.entry
                return path.parent if path.suffix in (".toml", ".py") else path

            installed = environment.install_alone(program.code, source, environments, self._launcher)
            self._housing = self._house([*needs, *requirements.of_installed(installed)])
            self._argv, self.entry = [self._housing.python, "-Pm", program.module], program.module
            self._imports = [installed]
        else:
            self._code, self._housing = fetch(program.code), self._house(needs)
            runner = "bash" if program.entry.endswith(".sh") else self._housing.python
            self._argv, self.entry = [runner, str(self._code / program.entry)], program.entry
            self._imports = [self._code] * ("/" in program.entry)  # Python looks only beside the script
        return None

    def run(self, seat: Seat, gpus: Sequence[str]) -> int:
        order, spec, program = self._order, self._spec, self._spec.program
        defaults = {"PYTHONUNBUFFERED": "1", **thread_variables(math.ceil(self.pool.cpu))}
        if isinstance(program, Container):
            arranged = conventions.arrange(seat, in_container=True, as_sagemaker=program.sagemaker)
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
                working_files=seat.working_folder,
            )
            return self._engine().run(container, self._launcher, order.secrets, self._log.inlet, self.gauge.look)
        arranged = conventions.arrange(seat, in_container=False, as_sagemaker=False)
        command = self._command(
            [*self._argv, *spec.args, *arranged.arguments], defaults, arranged.variables, seat, gpus
        )
        if spec.directory and not spec.is_contained():
            command = replace(command, cwd=Path(spec.directory))
        if self._shared:
            command = replace(
                command,
                variables={**command.variables, **self._shared.variables(spec.replica_names()[order.rank])},
                imports=[GUARD, *command.imports],
                writable=[*command.writable, self._shared.versions],
            )
        return self._housing.run(command, self._launcher, self._log.inlet, self.gauge.look)

    def _engine(self) -> containers.ContainerEngine:
        if not self._machine.engine:
            raise NoEngine
        return self._machine.engine
