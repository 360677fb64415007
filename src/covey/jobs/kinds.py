"""The three kinds of custom job, and the `submit()` that they share."""

import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from covey.core import files, linux, places, runs
from covey.core.errors import UsageError
from covey.core.sources import local_sources
from covey.core.terminal import name_from, say
from covey.jobs import options as read
from covey.jobs import resuming, venue
from covey.jobs.handle import Job
from covey.jobs.options import Options, Place
from covey.jobs.parcels import Parcels, url_of
from covey.jobs.sending import Envelope
from covey.protocol import packing, parameters, pulling
from covey.protocol.configs import config_files
from covey.protocol.reading import explained, refuse_unknown
from covey.protocol.specs import Container, CustomSpec, Script
from covey.protocol.states import KEPT_FOLDERS, NEVER_FITS, EngineName
from covey.runtimes import requirements as needs
from covey.runtimes.choice import check_holds, choose
from covey.runtimes.registry import command_of

_BUILD_FILES = ("pyproject.toml", "setup.py")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_SAGEMAKER_HOSTS = re.compile(rb"\bSM_(HOSTS|CURRENT_HOST|TRAINING_ENV|RESOURCE_CONFIG)")
_SAGEMAKER_FOLDER = re.compile(rb"\bSM_(MODEL_DIR|OUTPUT_)")
_VERTEX_VARIABLE = re.compile(rb"\b(AIP_|CLUSTER_SPEC)")


class _CustomJob(ABC):
    _name: str
    _requirements: Sequence[str] = ()
    _source: Path | None = None

    @abstractmethod
    def _program(self, parcels: Parcels, in_place: bool, words: Sequence[str]) -> dict[str, Any]:
        """The spec's `program`. `words` are the job's arguments and the like, which may name files."""

    def _is_for_sagemaker(self) -> bool:
        """SageMaker waits for all of a job's hosts, where Vertex AI stops the workers once the primary has finished."""
        return False

    def submit(self, **options: Unpack[Options]) -> Job:
        """Queue the job on the coordinator that `server` or COVEY_SERVER names, or else run it on this machine.

        docs/jobs.md describes the options. A mistake in them raises ValueError, and then nothing has been queued.
        """
        refuse_unknown(options, Options.__annotations__, "a job")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        server = venue.named(given.get("server"))
        name, is_forced = given.get("name", name_from(self._name)), read.is_forced(given)
        with tempfile.TemporaryDirectory(prefix="covey-") as scratch, explained():
            scheduling, values = read.scheduling_of(given), read.secrets_of(given)
            parcels = Parcels(Path(scratch), stays_here=venue.shares_files(server, engine := scheduling.engine))
            spec = self._spec(given, parcels, values, server)
            spec = _with_command(spec) if engine is EngineName.KUBERNETES else spec
            (envelope := Envelope(name, scheduling, values, parcels)).check(spec)
            if not server:
                venue.start(engine)
            if given.get("resume") and not (server or parcels.stays_here or "://" in str(given.get("out"))):
                raise UsageError(f"the engine {engine} can resume only from an `out` URL")
            out = choose_out(given, name, is_here=not server)
            fields = out_fields(out, given, in_place=parcels.stays_here)
            code = spec.program.code if isinstance(spec.program, Script) else None
            if given.get("resume") and isinstance(out, Path):
                resuming.fetch_awaited(out, server, is_forced=is_forced)
                if server:
                    fields["earlier_files"] = resuming.pack_earlier(out, parcels, code)
            spec = CustomSpec(**dict(spec) | fields)
            job, reason = envelope.submit(spec, given, server, out, code)
        if not server and NEVER_FITS in reason:
            job.cancel()
            _remove_if_empty(out)
            why = reason.partition(f"{NEVER_FITS}: ")[2]
            lacks_cpus = sum(pool.cpu * pool.replicas for pool in spec.pools.values()) > linux.usable_cores()
            raise UsageError(f"the job cannot run here: {why}" + "; ask for less, such as --cpu 0.5" * lacks_cpus)
        return job

    def _spec(
        self, given: dict[str, Any], parcels: Parcels, secret_values: dict[str, str], server: str | None
    ) -> CustomSpec:
        runtime = choose(read.word(given["runtime"], "runtime"), server) if "runtime" in given else None
        if runtime:
            check_holds(runtime, self._requirements)
        in_place = parcels.stays_here and not (runtime and runtime.image)  # an image's user may not read our folders
        inputs = {name: read.word(place, "inputs") for name, place in read.table(given, "inputs").items()}
        args, hyperparameters = read.words(given.get("args", ()), "args"), read.table(given, "hyperparameters")
        env = {name: read.word(value, "env") for name, value in read.table(given, "env").items()}
        words = [*args, *env.values(), *(value for value in hyperparameters.values() if isinstance(value, str))]
        return CustomSpec.model_validate(
            {
                "pools": (pools := read.pools_of(given)),
                "awaits_workers": len(pools) > 1 and self._is_for_sagemaker(),
                "args": args,
                "env": env,
                "secrets": list(secret_values),
                **read.hyperparameter_fields(hyperparameters),
                "directory": str(self._source or Path.cwd()) if in_place else None,
                "runtime": runtime,
                "requirements": self._requirements,
                "program": self._program(parcels, in_place, words),
                "inputs": {name: parcels.input(name, place) for name, place in inputs.items()},
            }
        )


class ScriptJob(_CustomJob):
    """A Python or shell script. It is sent with the modules beside it that it imports, or with all of `source`.

    `requirements` are packages, or requirements files. They add to those that the script declares.
    """

    def __init__(
        self, script: Place, *, requirements: Sequence[Place] | Place = (), source: Place | None = None
    ) -> None:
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
        self._requirements = [*needs.declared(self._script, may_be_dynamic=bool(given)), *given]

    def _is_for_sagemaker(self) -> bool:
        sources = local_sources(self._script, self._source or self._script.parent)
        code = b"\n".join(path.read_bytes() for path in sources)
        return bool(
            _SAGEMAKER_HOSTS.search(code) or (_SAGEMAKER_FOLDER.search(code) and not _VERTEX_VARIABLE.search(code))
        )

    def _program(self, parcels: Parcels, in_place: bool, words: Sequence[str]) -> dict[str, Any]:
        root = self._source or self._script.parent
        if in_place:
            code = url_of(root)
        elif self._source:
            code = parcels.pack(root, packing.choose(root), self._script)
        else:
            sources = local_sources(self._script, root)
            code = parcels.pack(root, sources | config_files(sources, root, words), self._script)
        return {"type": "script", "code": code, "entry": self._script.relative_to(root).as_posix()}


class PackageJob(_CustomJob):
    """A project's folder, a wheel or a source archive. It is installed, and `module` is run as by `python -m`."""

    def __init__(self, package: Place, module: str, *, requirements: Sequence[Place] | Place = ()) -> None:
        self._package = places.expanded(read.word(package, "package")).absolute()
        if not self._package.exists():
            raise UsageError(f"there is no package {package}")
        entries = [self._package / name for name in _BUILD_FILES if (self._package / name).is_file()]
        if not entries and not (self._package.is_file() and self._package.name.endswith(_ARCHIVES)):
            raise UsageError(
                f"{package} is not a wheel, a source archive, or a folder with a pyproject.toml or setup.py"
            )
        self._entry = entries[0] if entries else self._package
        self._name = self._module = read.word(module, "module")
        self._requirements = requirements_of(requirements)

    def _program(self, parcels: Parcels, in_place: bool, words: Sequence[str]) -> dict[str, Any]:
        paths = packing.choose(self._package) if self._package.is_dir() else [self._package]
        code = parcels.pack(self._entry.parent, paths, self._entry)
        return {"type": "package", "code": code, "entry": self._entry.name, "module": self._module}


class ContainerJob(_CustomJob):
    """An image, run under podman or Docker. `command` replaces its entrypoint; `sagemaker` gives it `train`."""

    def __init__(self, image: str, *, command: Sequence[str] = (), sagemaker: bool = False) -> None:
        self._image, self._command = read.word(image, "image"), read.words(command, "command")
        self._sagemaker = sagemaker
        self._name = self._image.partition("@")[0].rpartition("/")[2].partition(":")[0] or "container"

    def _is_for_sagemaker(self) -> bool:
        return self._sagemaker

    def _program(self, parcels: Parcels, in_place: bool, words: Sequence[str]) -> dict[str, Any]:
        return {"type": "container", "image": self._image, "command": self._command, "sagemaker": self._sagemaker}


def requirements_of(given: object, source: Path | None = None) -> list[str]:
    """Those given, or else those in the source folder's requirements.txt."""
    if source and not given and (source / "requirements.txt").is_file():
        given = source / "requirements.txt"
    found = []
    for line in read.words(given if isinstance(given, list | tuple) else [given], "requirements"):
        found += (
            needs.of_file(Path(line))
            if line.lower().endswith((".txt", ".in"))
            else needs.checked([line], "requirements")
        )
    return found


def _with_command(spec: CustomSpec) -> CustomSpec:
    """In a pod our own loop stands in for the entrypoint, and so has to be told what that is."""
    if not isinstance(program := spec.program, Container) or program.command:
        return spec
    first, *rest = command_of(program.image, [*["train"] * program.sagemaker, *spec.args])
    program = program.model_copy(update={"command": [first], "sagemaker": False})
    return spec.model_copy(update={"program": program, "args": rest})


def choose_out(given: dict[str, Any], name: str, *, is_here: bool) -> Path | str | None:
    """A folder on this machine, or a URL."""
    resume, place = given.get("resume", False), read.word(given.get("out", ""), "out")
    if not isinstance(resume, bool):
        raise UsageError("resume takes true or false")
    if "://" in place or not (place or is_here or resume):
        return place or None
    with files.using(Path(place)):
        if not (place or resume):
            return runs.claim_out(name)
        out = places.expanded(place) if place else runs.default_out(name, resume=True)
        if not is_here:
            if not resume:
                pulling.check_out(out, None)
        elif pulling.holds_a_run(out, KEPT_FOLDERS) and not resume:
            raise UsageError(
                f"{out} holds another run; go on from its checkpoints with --resume, or choose another --out"
            )
        elif resume and not pulling.holds_a_run(out, KEPT_FOLDERS):
            say(f"{out} {pulling.NOTHING_TO_RESUME}")
        out.mkdir(parents=True, exist_ok=True)
    return out


def out_fields(out: Path | str | None, given: Mapping[str, Any], *, in_place: bool) -> dict[str, Any]:
    """The fields of a spec that have the nodes write to the place that `choose_out` has given, if they can reach it."""
    if isinstance(out, str):
        return {"out": out, "resume": bool(given.get("resume"))}
    # Whatever a folder here holds, `choose_out` has allowed it.
    return {"out": url_of(out), "resume": True} if out and in_place else {}


def _remove_if_empty(out: Path | str | None) -> None:
    if isinstance(out, Path) and {path.name for path in out.iterdir()} <= {parameters.FILE}:
        shutil.rmtree(out)
