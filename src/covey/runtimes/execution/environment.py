"""Virtual environments that hold an app's dependencies, built with uv and kept for the next job.

environments/KEY/venv     the packages
environments/KEY/source   a link to this copy of Covey, and nothing else
environments/KEY/ready    written last: without it the folder is what a killed build left
environments/KEY.lock     held while the folder is checked or built

A job's own package is kept apart from its dependencies, in KEY/packages, so that a new version of it is quick to start.
The copy of Covey that is lent to an image's containers is in KEY/source too, with no KEY/venv.
"""

import hashlib
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import covey
from covey.core.process.variables import inherited
from covey.core.storage.files import remove_tree, try_lock
from covey.runtimes.execution import own_copy, uv
from covey.runtimes.execution.command_runner import CommandRunner

# What Covey's own worker side imports.
WORKER_NEEDS = ("numpy>=2", "ml_dtypes", "safetensors", "cryptography>=44")
# No job imports its packages' own tests, which are more than half of NumPy's code.
NOT_COMPILED = "/site-packages/.+/tests/"
_LOCK_RETRY_SECONDS = 0.05


class PythonEnvironment(NamedTuple):
    """A Python, and where it finds Covey."""

    python: Path
    root: Path  # the folder to import Covey from


def prepare(requirements: Sequence[str], environments: Path, runner: CommandRunner) -> PythonEnvironment:
    """Find the environment for these requirements, or build it."""
    return _environment(sys.executable, sorted(set(requirements)), [], environments, runner)


def locked(python: str, lock: Sequence[str], environments: Path, runner: CommandRunner) -> PythonEnvironment:
    """Find or build the environment with exactly the files of a lock, under a Python of this version."""
    ours = ".".join(platform.python_version_tuple()[:2])
    return _environment(sys.executable if python == ours else python, [*lock], uv.EXACTLY, environments, runner)


def _environment(
    python: str, wanted: list[str], options: list[str], environments: Path, runner: CommandRunner
) -> PythonEnvironment:
    def build(folder: Path, lock: int) -> None:
        _build(python, wanted, options, folder, runner, lock)

    what: dict[str, object] = {"requirements": wanted, **({} if python == sys.executable else {"under": python})}
    # The Python that it links to may be gone.
    with _built(what, "venv/bin/python", build, environments, runner) as folder:
        _link_covey(folder / "source")
    return PythonEnvironment(folder / "venv/bin/python", folder / "source")


def install_alone(digest: str, fetch: Callable[[], Path], environments: Path, runner: CommandRunner) -> Path:
    """Install a project or its archive without its dependencies, unless that is done. Return the folder."""

    def build(folder: Path, lock: int) -> None:
        install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", "packages"]
        uv.run([*install, "--", str(fetch())], "install the job's package", folder, runner, [lock])

    with _built({"package": digest}, "packages", build, environments, runner) as folder:
        return folder / "packages"


def covey_for(image: str, compile_in: Callable[[Path], None], environments: Path, runner: CommandRunner) -> Path:
    """The folder with a copy of this machine's Covey for the containers of an image.

    `compile_in` has the image's Python add bytecode to a new copy. So each image has its own, and none can change
    what another runs.
    """

    def build(folder: Path, _: int) -> None:
        folder.chmod(0o700)  # what is in it gets opened to the container's user
        own_copy.copy_to(folder / "source")
        compile_in(folder / "source")

    with _built({"covey": own_copy.digest(), "image": image}, "source", build, environments, runner) as folder:
        return folder / "source"


@contextmanager
def _built(
    what: dict[str, object], proof: str, build: Callable[[Path, int], None], environments: Path, runner: CommandRunner
) -> Iterator[Path]:
    recipe = json.dumps({**what, "python": sys.version, "machine": platform.machine()})
    folder = environments.absolute() / hashlib.sha256(recipe.encode()).hexdigest()[:24]
    environments.mkdir(parents=True, exist_ok=True)
    with _turn(folder.with_suffix(".lock"), runner) as lock:
        ready = folder / "ready"
        if not (ready.exists() and (folder / proof).exists()):
            ready.unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                remove_tree(folder)
            try:
                folder.mkdir()
                build(folder, lock)
                ready.write_text(recipe)
            except BaseException:
                remove_tree(folder, ignore_errors=True)
                raise
        yield folder


@contextmanager
def _turn(path: Path, runner: CommandRunner) -> Iterator[int]:
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        while not try_lock(fd):
            runner.check(wait=_LOCK_RETRY_SECONDS)
        yield fd
    finally:
        os.close(fd)


def _build(python: str, wanted: list[str], options: list[str], folder: Path, runner: CommandRunner, lock: int) -> None:
    (folder / "source").mkdir(parents=True)
    uv.run(["venv", "--no-project", "--python", python, "venv"], "find a Python for it", folder, runner, [lock])
    install = ["pip", "install", "--python", "venv/bin/python", *options]
    uv.run_on(wanted, install, "install", folder, runner, [lock])
    # With this, the Python processes that an app starts find Covey too.
    for packages in folder.glob("venv/lib/*/site-packages"):
        (packages / "covey.pth").write_text(os.path.relpath(folder / "source", packages) + "\n")
        _compile(folder / "venv/bin/python", packages, runner, lock)


def _compile(python: Path, packages: Path, runner: CommandRunner, lock: int) -> None:
    """Add bytecode, or every worker would compile its framework at once. A failure only costs them time."""
    argv = [str(python), "-I", "-m", "compileall", "-qq", "-j0", "-x", NOT_COMPILED, str(packages)]
    runner.run(argv, env=inherited(), cwd=packages, output=subprocess.DEVNULL, pass_fds=[lock])
    runner.check()


def _link_covey(root: Path) -> None:
    """Link `root/covey` to this copy.

    Covey may have been moved or upgraded since the build. Running apps never see the link missing.
    """
    package, link, draft = Path(covey.__file__).resolve().parent, root / "covey", root / ".draft"
    if not link.is_symlink() or link.readlink() != package:
        root.mkdir(exist_ok=True)
        draft.unlink(missing_ok=True)
        draft.symlink_to(package)
        draft.replace(link)
