"""Custom jobs: a script, a package or a container, and the `submit()` that they share."""

import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from covey.core import linux
from covey.core.console.terminal import name_from
from covey.core.errors import UsageError
from covey.core.sources import files_of, local_sources
from covey.core.storage import places
from covey.jobs import connection, resuming
from covey.jobs import options as read
from covey.jobs.bundles import JobBundles, temporary_bundles, url_of
from covey.jobs.handle import Job
from covey.jobs.kinds.dependencies import implied_requirements, project_with_credential, requirements_of
from covey.jobs.kinds.replicated import ReplicatedSubmission, choose_out, out_fields
from covey.jobs.options import Place, SubmitOptions
from covey.protocol import parameters
from covey.protocol.bundles.selection import ProgramFiles, select
from covey.protocol.reading import explained, refuse_unknown
from covey.protocol.specs import ContainerProgram, CustomSpec, Script
from covey.protocol.states import EngineName
from covey.runtimes.choice import check_holds, choose
from covey.runtimes.execution import requirements as needs
from covey.runtimes.execution.containers.registry import command_of

_BUILD_FILES = ("pyproject.toml", "setup.py")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_SAGEMAKER_HOSTS = re.compile(rb"\bSM_(HOSTS|CURRENT_HOST|TRAINING_ENV|RESOURCE_CONFIG)")
_SAGEMAKER_FOLDER = re.compile(rb"\bSM_(MODEL_DIR|OUTPUT_)")
_VERTEX_VARIABLE = re.compile(rb"\b(AIP_|CLUSTER_SPEC)")


class _CustomJob(ABC):
    """A program that can be submitted. A subclass says how it is packed."""

    _name: str
    _requirements: Sequence[str] = ()
    _source: Path | None = None

    @abstractmethod
    def _program(self, bundles: JobBundles, in_place: bool, words: Sequence[str]) -> dict[str, Any]:
        """The spec's `program`. `words` are the job's arguments and the like, which may name files."""

    def _is_for_sagemaker(self) -> bool:
        """Whether the program was written for SageMaker.

        That waits for all of a job's hosts, where Vertex AI stops the workers once the primary has finished.
        """
        return False

    def submit(self, **options: Unpack[SubmitOptions]) -> Job:
        """Queue the job on the coordinator that `server` or COVEY_SERVER names, or else run it on this machine.

        docs/jobs.md describes the options. A mistake in them raises ValueError, and then nothing has been queued.
        """
        refuse_unknown(options, SubmitOptions.__annotations__, "a job")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        server = connection.named(given.get("server"))
        name, is_forced = given.get("name", name_from(self._name)), read.is_forced(given)
        scheduling, secrets = read.scheduling_of(given), read.secrets_of(given)
        engine = scheduling.engine
        with temporary_bundles(stays_here=connection.shares_files(server, engine)) as bundles, explained():
            spec = self._spec(given, bundles, secrets, server)
            if engine is EngineName.KUBERNETES:
                spec = _with_command(spec)
            submission = ReplicatedSubmission(name, scheduling, secrets, bundles)
            submission.check(spec)
            if not server:
                connection.start(engine)
            if given.get("resume") and not (server or bundles.stays_here or "://" in str(given.get("out"))):
                raise UsageError(f"the engine {engine} can resume only from an `out` URL")
            out = choose_out(given, name, is_here=not server)
            fields = out_fields(out, given, in_place=bundles.stays_here)
            code = spec.program.code if isinstance(spec.program, Script) else None
            if given.get("resume") and isinstance(out, Path):
                resuming.fetch_awaited(out, server, is_forced=is_forced)
                if server:
                    fields["earlier_files"] = resuming.pack_earlier(out, bundles, code)
            spec = CustomSpec(**dict(spec) | fields)
            job, misfit = submission.submit(spec, given, server, out, code)
        if misfit and not server:
            job.cancel()
            _remove_if_empty(out)
            lacks_cpus = sum(pool.cpu * pool.replicas for pool in spec.pools.values()) > linux.usable_cores()
            raise UsageError(f"the job cannot run here: {misfit}" + "; ask for less, such as --cpu 0.5" * lacks_cpus)
        return job

    def _spec(
        self, given: dict[str, Any], bundles: JobBundles, secret_values: dict[str, str], server: str | None
    ) -> CustomSpec:
        runtime = choose(read.word(given["runtime"], "runtime"), server) if "runtime" in given else None
        if runtime:
            check_holds(runtime, self._requirements)
        in_place = bundles.stays_here and not (runtime and runtime.image)  # an image's user may not read our folders
        inputs = {name: read.word(place, "inputs") for name, place in read.table(given, "inputs").items()}
        args, hyperparameters = read.words(given.get("args", ()), "args"), read.table(given, "hyperparameters")
        env = {name: read.word(value, "env") for name, value in read.table(given, "env").items()}
        words = [*args, *env.values(), *(value for value in hyperparameters.values() if isinstance(value, str))]
        pools = read.pools_of(given)
        return CustomSpec.model_validate(
            {
                "pools": pools,
                "awaits_workers": len(pools) > 1 and self._is_for_sagemaker(),
                "args": args,
                "env": env,
                "secrets": list(secret_values),
                **read.hyperparameter_fields(hyperparameters),
                "directory": str(self._source or Path.cwd()) if in_place else None,
                "runtime": runtime,
                "requirements": self._requirements,
                "program": self._program(bundles, in_place, words),
                "inputs": {name: bundles.input(name, place) for name, place in inputs.items()},
            }
        )


class ScriptJob(_CustomJob):
    """A Python or shell script. It is sent with the modules beside it that it imports, or with the code in `source`.

    `requirements` are packages, or requirements files. They add to those that the script declares.
    `include` has the files, folders and patterns that are sent although they are neither code nor configuration.
    """

    def __init__(
        self,
        script: Place,
        *,
        requirements: Sequence[Place] | Place = (),
        source: Place | None = None,
        include: Sequence[Place] | Place = (),
    ) -> None:
        self._include = _patterns_of(include)
        self._script = places.expanded(read.word(script, "script"))
        self._source = None if source is None else places.expanded(read.word(source, "source")).resolve()
        if self._source and not self._source.is_dir():
            raise UsageError(f"source: there is no folder {source}")
        if self._source and (self._source / self._script).is_file():  # as SageMaker names its entry point
            self._script = self._source / self._script
        if not self._script.is_file():
            raise UsageError(
                f"{script} is a folder; name the script in it"
                if self._script.is_dir()
                else f"there is no script {script}"
            )
        if self._script.suffix not in (".py", ".sh"):
            raise UsageError(f"{script} is neither a .py nor a .sh file")
        self._script, self._name = self._script.resolve(), self._script.stem
        if self._source and not self._script.is_relative_to(self._source):
            raise UsageError(f"{script} is outside its source folder, {source}")
        given = requirements_of(requirements or (), self._source)
        self._needs = [*implied_requirements(requirements, self._source), *project_with_credential(self._script)]
        self._requirements = [*needs.declared(self._script, may_be_dynamic=bool(given)), *given]

    def _is_for_sagemaker(self) -> bool:
        sources = local_sources(self._script, self._source or self._script.parent)
        code = b"\n".join(path.read_bytes() for path in sources)
        return bool(
            _SAGEMAKER_HOSTS.search(code) or (_SAGEMAKER_FOLDER.search(code) and not _VERTEX_VARIABLE.search(code))
        )

    def _program(self, bundles: JobBundles, in_place: bool, words: Sequence[str]) -> dict[str, Any]:
        root = self._source or self._script.parent
        if in_place:
            code = url_of(root)
        else:
            program = ProgramFiles(
                root,
                sources=local_sources(self._script, root) | local_sources(self._script, self._script.parent),
                is_whole_folder=bool(self._source),
                words=words,
                include=self._include,
                needs=self._needs,
                script=self._script,
                directory=root,
                stays_here=bundles.stays_here,
            )
            code = bundles.pack(root, select(program).paths(), self._script)
        return {"type": "script", "code": code, "entry": self._script.relative_to(root).as_posix()}


class PackageJob(_CustomJob):
    """A project's folder, a wheel or a source archive. It is installed, and `module` is run as by `python -m`.

    Of a folder, the code and the configuration are sent, and the files, folders and patterns in `include`.
    """

    def __init__(
        self,
        package: Place,
        module: str,
        *,
        requirements: Sequence[Place] | Place = (),
        include: Sequence[Place] | Place = (),
    ) -> None:
        self._include = _patterns_of(include)
        self._package = places.expanded(read.word(package, "package")).absolute()
        if not self._package.exists():
            raise UsageError(f"there is no package {package}")
        entries = [self._package / name for name in _BUILD_FILES if (self._package / name).is_file()]
        if not entries and not (self._package.is_file() and self._package.name.endswith(_ARCHIVES)):
            raise UsageError(
                f"{package} is not a wheel, a source archive, or a folder with a pyproject.toml or setup.py"
            )
        if self._include and not entries:
            raise UsageError(f"include goes with a project's folder; {package} is sent as it is")
        self._entry = entries[0] if entries else self._package
        self._name = self._module = read.word(module, "module")
        self._requirements = requirements_of(requirements)

    def _program(self, bundles: JobBundles, in_place: bool, words: Sequence[str]) -> dict[str, Any]:
        paths = [self._package]
        if self._package.is_dir():
            root = self._package.resolve()
            entries = [
                (path, top) for top in (root, root / "src") for path in files_of(f"{self._module}.__main__", top)
            ]
            program = ProgramFiles(
                root,
                sources={source for entry, top in entries for source in local_sources(entry, top)},
                is_whole_folder=True,
                words=words,
                include=self._include,
                needs=[root / name for name in _BUILD_FILES if (root / name).is_file()],
                script=entries[-1][0] if entries else None,
                stays_here=bundles.stays_here,
            )
            paths = select(program).paths()
        code = bundles.pack(self._entry.parent, paths, self._entry)
        return {"type": "package", "code": code, "entry": self._entry.name, "module": self._module}


class ContainerJob(_CustomJob):
    """An image, run under podman or Docker. `command` replaces its entrypoint; `sagemaker` gives it `train`."""

    def __init__(self, image: str, *, command: Sequence[str] = (), sagemaker: bool = False) -> None:
        self._image, self._command = read.word(image, "image"), read.words(command, "command")
        self._sagemaker = sagemaker
        self._name = self._image.partition("@")[0].rpartition("/")[2].partition(":")[0] or "container"

    def _is_for_sagemaker(self) -> bool:
        return self._sagemaker

    def _program(self, bundles: JobBundles, in_place: bool, words: Sequence[str]) -> dict[str, Any]:
        return {"type": "container", "image": self._image, "command": self._command, "sagemaker": self._sagemaker}


def _patterns_of(given: object) -> list[str]:
    """The value of `include`, which may be one pattern or several."""
    return read.words(given if isinstance(given, list | tuple) else [given], "include")


def _with_command(spec: CustomSpec) -> CustomSpec:
    """Fill in an image's own command. In a pod our loop replaces the entrypoint, so it must be told what to run."""
    program = spec.program
    if not isinstance(program, ContainerProgram) or program.command:
        return spec
    first, *rest = command_of(program.image, [*["train"] * program.sagemaker, *spec.args])
    program = program.model_copy(update={"command": [first], "sagemaker": False})
    return spec.model_copy(update={"program": program, "args": rest})


def _remove_if_empty(out: Path | str | None) -> None:
    if isinstance(out, Path) and {path.name for path in out.iterdir()} <= {parameters.FILE}:
        shutil.rmtree(out)
