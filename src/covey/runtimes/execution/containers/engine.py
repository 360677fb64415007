"""Finding podman or Docker, and running one replica under it."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from covey.core.errors import CoveyError, UsageError
from covey.core.process.hardware import Accelerator
from covey.core.process.supervisor import as_status, python_command
from covey.core.process.variables import passed_on
from covey.core.secrets.secret_finder import secrets_in
from covey.runtimes.execution.command_runner import CommandRunner
from covey.runtimes.execution.containers.commands import (
    OWNER_LABEL,
    SECRET,
    common_options,
    label_of,
    mount_option,
    removal,
    share_with_group,
)
from covey.runtimes.execution.containers.registry import NotFound, error_from, is_plain_http
from covey.runtimes.execution.replica_context import Mount
from covey.runtimes.execution.tools import ask, cause_in, json_in, text_of

ENGINES = ("podman", "docker")
AS_OWNER = "owner"

_ENGINE_SECONDS = 10.0  # beyond the grace period, for the engine to deliver its signals
# A secret passes through the environment of the engine's client, where these would steer the client itself.
_STEERING = re.compile(
    r"PATH|HOME|TMPDIR|GCONV_PATH|GLIBC_TUNABLES|GODEBUG|REGISTRY_AUTH_FILE|(?i:(HTTPS?|ALL|NO)_PROXY)"
    r"|(LD|XDG|DBUS|SSL_CERT|_?CONTAINERS|_?PODMAN|BUILDAH|OTEL_EXPORTER)_.*|STORAGE_(DRIVER|OPTS)"
    r"|CONTAINER_(HOST|CONNECTION|SSHKEY)|SSH_(AUTH_SOCK|ASKPASS.*)"
    r"|DOCKER_(HOST|CONTEXT|CONFIG|CERT_PATH|TLS.*|API_VERSION|DEFAULT_PLATFORM|CONTENT_TRUST.*|CUSTOM_HEADERS|CLI_.*)"
)
_ASCEND_DEVICES = ("/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc")
_ASCEND_DRIVER = ("/usr/local/Ascend/driver", "/usr/local/dcmi", "/usr/local/bin/npu-smi", "/etc/ascend_install.info")


class ContainerRefused(CoveyError):
    """The engine could not start a container, so its program never ran."""


@dataclass(frozen=True)
class Container:
    """A container to run: its image, command, variables, mounts and limits."""

    name: str
    owner: str  # names the node's folder, for `sweep`
    image: str
    command: Sequence[str]  # if not empty, replaces the image's entrypoint
    arguments: Sequence[str]  # if not empty, replace the image's CMD
    variables: Mapping[str, str]
    secrets: Sequence[str]  # names alone
    mounts: Sequence[Mount]
    hosts: Mapping[str, str]
    cpu: float
    memory: int | None
    accelerator: Accelerator | None
    gpus: Sequence[str]  # as the node numbers them
    grace: float
    user: str | None = None  # in place of the image's. AS_OWNER is whoever runs the engine's client
    directory: Path | None = None
    offline: bool = False
    working_files: Path | None = None  # copied into its working directory before it starts, and back at its end


@dataclass(frozen=True)
class ContainerEngine:
    """podman or Docker on this machine. Subclasses run containers in other ways."""

    name: str
    program: str
    rootless: bool = False
    controllers: Sequence[str] = ("cpu", "memory")  # the cgroup controllers that it may use
    serves_one_job: ClassVar[bool] = False  # its machine goes with the job, and keeps nothing for the next

    @property
    def _owner(self) -> str:
        """Who we are, inside a container."""
        return "0:0" if self.rootless else f"{os.geteuid()}:{os.getegid()}"

    def fetch(self, image: str, runner: CommandRunner, output: int) -> None:
        """Pull the image, unless it is here."""
        relayed = 0

        def call(*arguments: str, into: int) -> int:
            status = runner.run([self.program, *arguments], env=os.environ, cwd=Path("/"), output=into, watch=relay)
            runner.check()
            return status

        def relay(_: int = 0) -> None:
            nonlocal relayed
            relayed += os.write(output, os.pread(said.fileno(), 1 << 20, relayed))

        with tempfile.TemporaryFile() as said:
            if not call("image", "inspect", "--", image, into=subprocess.DEVNULL):
                return
            if image.startswith("sha256:"):
                raise NotFound(f"{self.name} has no image {image[:19]} here, and it was built with no registry")
            insecure = ["--tls-verify=false"] * (self.name == "podman" and is_plain_http(image))
            status = call("pull", *insecure, "--", image, into=said.fileno())
            relay()
            if status:
                raise error_from(cause_in(text_of(said), status), f"{self.name} could not pull the image {image!r}")

    def run(
        self,
        container: Container,
        runner: CommandRunner,
        secrets: Mapping[str, str],
        output: int | None,
        watch: Callable[[int], None] | None = None,
    ) -> int:
        """Run a container. Return its program's exit status, negative for a signal, once the container is gone."""
        secrets = _secret_variables(container.variables) | {name: secrets[name] for name in container.secrets}
        container = replace(container, secrets=list(secrets))
        creation = self.creation(container)
        if container.memory and "memory" not in self.controllers:
            os.write(
                output or 2, f"{self.name} may not use the memory cgroup here, so memory is not limited\n".encode()
            )
        writable = [str(mount.source.absolute()) for mount in container.mounts if mount.writable]
        writable = [] if container.user == AS_OWNER else writable
        share_with_group(writable)
        shim = [*python_command("covey.runtimes.execution.containers.shim"), self.program, container.name]
        working = str(container.working_files.absolute()) if container.working_files else ""
        with tempfile.TemporaryFile() as refusal:
            status = runner.run(
                [*shim, "run", str(refusal.fileno()), str(container.grace), working, *creation],
                env={**os.environ, **{SECRET + name: secrets[name] for name in container.secrets}},
                cwd=Path("/"),
                output=output,
                pass_fds=[refusal.fileno()],
                grace=container.grace + _ENGINE_SECONDS,
                cleanup=[*shim, "remove", container.image, container.owner, self._owner, *writable],
                watch=watch,
            )
            cause = text_of(refusal)
            if cause:
                raise ContainerRefused(f"{self.name} could not start a container of {container.image!r}: {cause}")
        return as_status(status)

    def sweep(self, owner: str) -> None:
        """Remove the containers that a node with this folder has left behind."""
        listing = (self.program, "ps", "--all", "--quiet", f"--filter=label={OWNER_LABEL}={label_of(owner)}")
        for tries_left in reversed(range(5)):
            try:
                left = re.findall(r"^[0-9a-f]{12,}$", ask(*listing), re.MULTILINE)
                if left:
                    ask(*removal(self.program, *left))
                return
            except CoveyError as error:
                if not tries_left:
                    raise CoveyError(f"{self.name} could not remove the containers left by {owner}: {error}") from None
                time.sleep(1)  # the keepers of a node that has just been killed may be removing the same ones

    def creation(self, container: Container) -> list[str]:
        """The arguments of the engine's `create`."""
        podman = self.name == "podman"
        devices, visible = self._accelerators(container)
        options = [
            *common_options(container.name, container.owner),
            f"--network={'none' if container.offline else 'host'}",
            "--init",  # the kernel drops a signal for which PID 1 has no handler
            f"--shm-size={container.memory or os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') // 2}",
            *(["--env-host=false", "--http-proxy=false"] if podman else []),
            *_environment_options({**container.variables, **visible}, container.secrets),
            *map(mount_option, container.mounts),
            *(f"--add-host={name}:{_address(host)}" for name, host in container.hosts.items()),
            *devices,
        ]
        if container.user:
            options.append(f"--user={self._owner if container.user == AS_OWNER else container.user}")
        if container.directory:
            options.append(f"--workdir={container.directory}")
        if "--group-add=keep-groups" not in options:  # which podman takes only alone
            options.append(f"--group-add={0 if self.rootless else os.getegid()}")
        if "cpu" in self.controllers:  # a share and no ceiling, so that it may use idle cores as a script does
            options.append(f"--cpu-shares={min(max(round(container.cpu * 1024), 2), 1 << 18)}")
        if container.memory and "memory" in self.controllers:
            options += [f"--memory={container.memory}", f"--memory-swap={container.memory}"]
        if container.command:  # podman would read a name that looks like JSON as JSON
            options.append(f"--entrypoint={json.dumps([container.command[0]]) if podman else container.command[0]}")
        return [*options, "--", container.image, *container.command[1:], *container.arguments]

    def _accelerators(self, container: Container) -> tuple[list[str], dict[str, str]]:
        """The options and variables that give the container its own accelerators, and no others."""
        own, renumbered = ",".join(container.gpus), ",".join(map(str, range(len(container.gpus))))
        if container.accelerator == Accelerator.NVIDIA and own:
            if self.name == "podman":
                options = [f"--device=nvidia.com/gpu={gpu}" for gpu in container.gpus]
            else:
                options = [f'--gpus="device={own}"']
            return options, {"CUDA_VISIBLE_DEVICES": renumbered}
        # CUDA images say "all", which NVIDIA's runtime grants where it is the default.
        visible = {"NVIDIA_VISIBLE_DEVICES": "void"}
        if not container.accelerator or not own:
            return [], visible
        if container.accelerator == Accelerator.AMD:
            # Render nodes are not numbered as ROCm numbers GPUs. With all of them, the node's numbers hold inside.
            devices, options = ["/dev/kfd", "/dev/dri"], []
            visible["ROCR_VISIBLE_DEVICES"] = own
        else:
            devices = [*(f"/dev/davinci{gpu}" for gpu in container.gpus), *filter(os.path.exists, _ASCEND_DEVICES)]
            options = [mount_option(Mount(Path(path), path, False)) for path in filter(os.path.exists, _ASCEND_DRIVER)]
            visible["ASCEND_RT_VISIBLE_DEVICES"] = renumbered
        if self.rootless and self.name == "podman":
            options.append("--group-add=keep-groups")
        elif not self.rootless and Path(devices[0]).exists():
            options.append(f"--group-add={Path(devices[0]).stat().st_gid}")
        return [*options, *(f"--device={device}" for device in devices)], visible


def find(preferred: str | None = None) -> ContainerEngine | None:
    """An engine that is installed and works, or None. If one is `preferred`, that one or a `UsageError`."""
    if preferred is not None:
        if preferred not in ENGINES:
            raise UsageError(f"unknown container engine {preferred!r}; choose one of: {', '.join(ENGINES)}")
        try:
            return _examine(preferred)
        except CoveyError as error:
            raise UsageError(f"{preferred} cannot run containers here: {error}") from None
    for name in ENGINES:
        with suppress(CoveyError):
            return _examine(name)
    return None


def _examine(name: str) -> ContainerEngine:
    program = shutil.which(name)
    if not program:
        raise CoveyError("it is not on PATH; install it")
    program = str(Path(program).absolute())
    said = ask(program, "info", "--format={{json .}}")
    try:
        info = json_in(said)
        host = info.get("host")
        if host:  # podman, under whichever name
            return ContainerEngine("podman", program, host["security"]["rootless"], host.get("cgroupControllers") or ())
        errors = info.get("ServerErrors")
        if errors:  # older clients exit with 0 all the same
            raise CoveyError(errors[0])
        return ContainerEngine(name, program, "name=rootless" in (info["SecurityOptions"] or ()))
    except (ValueError, KeyError):
        raise CoveyError(f"`{name} info` gave an answer that Covey cannot read; upgrade it") from None


def _secret_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that hold a secret though not given as one. Other users can read the engine's command line."""
    return {
        name: value for name, value in variables.items() if secrets_in({name: value}) and not _STEERING.fullmatch(name)
    }


def _environment_options(variables: Mapping[str, str], secrets: Sequence[str]) -> list[str]:
    for name in (*variables, *secrets):
        if not re.fullmatch(r"[^\s=*]+", name):  # to podman, a star asks for the node's own variables
            raise CoveyError(f"a container cannot have a variable named {name!r}; leave out spaces, '=' and '*'")
    name = next(filter(_STEERING.fullmatch, secrets), "")
    if name:
        raise CoveyError(f"a container cannot have a secret named {name}, which its engine would obey; rename it")
    plain = [f"--env={name}={value}" for name, value in variables.items() if name not in secrets]
    of_the_owner = [name for name in passed_on() if name not in variables and name not in secrets]
    return [*plain, *(f"--env={name}" for name in (*secrets, *of_the_owner))]  # the client has their values


def _address(host: str) -> str:
    try:
        return str(socket.getaddrinfo(host, None)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise CoveyError(f"this node cannot look up {host!r}, where another replica runs: {error}") from None
