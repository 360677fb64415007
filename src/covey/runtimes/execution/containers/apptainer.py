"""Apptainer, which most Slurm sites have. Its containers are plain children, and run as the user who starts them."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Self

from covey.core.process.hardware import VISIBLE_DEVICES, Accelerator
from covey.core.process.variables import inherited
from covey.core.storage.files import make_removable, remove_tree
from covey.runtimes.execution import tools
from covey.runtimes.execution.command_runner import CommandRunner
from covey.runtimes.execution.containers import workdir
from covey.runtimes.execution.containers.commands import mount_option
from covey.runtimes.execution.containers.engine import Container, ContainerEngine
from covey.runtimes.execution.containers.registry import error_from, is_plain_http

_DRIVERS = {Accelerator.NVIDIA: ["--nv"], Accelerator.AMD: ["--rocm"]}
_USER_NAMESPACES = Path("/proc/sys/user/max_user_namespaces")


class Apptainer(ContainerEngine):
    """Runs images with Apptainer. They are pulled into `folder`, as SIF files."""

    def __init__(self, program: str, folder: Path) -> None:
        super().__init__("apptainer", program)
        self._folder = folder

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """None unless Apptainer is installed."""
        program = shutil.which("apptainer")
        return cls(program, folder) if program else None

    def fetch(self, image: str, runner: CommandRunner, output: int) -> None:
        path = self._path(image)
        if path.exists():
            return
        argv = [self.program, "--quiet", "pull", "--force", *["--no-https"] * is_plain_http(image)]
        draft = path.with_suffix(".draft")
        argv += [str(draft), f"docker://{image}"]
        with tools.memory_output() as said:
            status = runner.run(argv, env=inherited(), cwd=self._folder, output=said.fileno())
            runner.check()
            if status:
                raise error_from(tools.cause_in(tools.text_of(said), status), f"apptainer could not pull {image!r}")
        draft.rename(path)

    def run(
        self,
        container: Container,
        runner: CommandRunner,
        secrets: Mapping[str, str],
        output: int | None,
        watch: Callable[[int], None] | None = None,
    ) -> int:
        start = partial(self._run, container, runner, secrets, output, watch)
        if not container.working_files:
            return start(["--writable-tmpfs", *[f"--pwd={container.directory}"] * bool(container.directory)])
        directory = self._workdir_of(container.image)
        # Where Apptainer is setuid, only root may use a folder as an overlay, unless it is in a user namespace.
        if os.geteuid() and not int(_USER_NAMESPACES.read_text()):
            os.write(
                output or 2, f"this node has no user namespaces, so the files of {directory} are not kept\n".encode()
            )
            return start(["--writable-tmpfs", f"--pwd={directory}"])
        with _overlay(container.working_files, directory) as overlay:
            return start([f"--overlay={overlay}", f"--pwd={directory}", *["--userns"] * bool(os.geteuid())])

    def _workdir_of(self, image: str) -> PurePosixPath:
        """Apptainer heeds no WORKDIR, but keeps the image's configuration among the JSON objects of its file."""
        path = str(self._path(image))
        ids = re.findall(r"^(\d+) .*JSON", tools.ask(self.program, "sif", "list", path), re.MULTILINE)
        objects = (tools.json_in(tools.ask(self.program, "sif", "dump", id, path)) for id in ids)
        return PurePosixPath("/", next((one["WorkingDir"] for one in objects if "WorkingDir" in one), ""))

    def _run(
        self,
        container: Container,
        runner: CommandRunner,
        secrets: Mapping[str, str],
        output: int | None,
        watch: Callable[[int], None] | None,
        writing_options: list[str],
    ) -> int:
        variables = {**container.variables, **{name: secrets[name] for name in container.secrets}}
        options = ["--cleanenv", "--no-eval", "--no-home", "--no-privs", *writing_options]
        options += map(mount_option, container.mounts)
        if container.accelerator and container.gpus:
            options += _DRIVERS.get(container.accelerator, [])
            variables[VISIBLE_DEVICES[container.accelerator]] = ",".join(container.gpus)
        argv = [
            self.program,
            "--quiet",
            "exec" if container.command else "run",
            *options,
            str(self._path(container.image)),
        ]
        env = inherited() | {f"APPTAINERENV_{name}": value for name, value in variables.items()}
        return runner.run(
            [*argv, *container.command, *container.arguments],
            env=env,
            cwd=Path("/"),
            output=output,
            grace=container.grace,
            in_charge=True,
            watch=watch,
        )

    def sweep(self, owner: str) -> None:
        """Do nothing: no container outlives its keeper."""

    def _path(self, image: str) -> Path:
        return self._folder / f"{hashlib.sha256(image.encode()).hexdigest()[:16]}.sif"


@contextmanager
def _overlay(folder: Path, directory: PurePosixPath) -> Iterator[Path]:
    """Give a folder for all that a container writes. It starts with the files of `folder`, and they go back there."""
    overlay = folder.absolute().with_name(f"overlay-{os.urandom(4).hex()}")
    upper = overlay / "upper"
    upper.joinpath(directory.relative_to("/")).mkdir(parents=True)
    for path in _files_in(folder):
        _move(path, upper / workdir.place_of(str(path.relative_to(folder)), directory).relative_to("/"))
    remove_tree(folder)
    folder.mkdir()
    try:
        yield overlay
    finally:
        make_removable(upper)
        for path in _files_in(upper):
            name = workdir.name_of(PurePosixPath("/", path.relative_to(upper)), directory)
            if name and not path.name.startswith(".wh."):  # which marks a deleted file
                _move(path, folder / name)
        remove_tree(overlay, ignore_errors=True)


def _files_in(folder: Path) -> list[Path]:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)
