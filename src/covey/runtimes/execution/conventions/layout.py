"""A replica's folders as its program sees them. They follow SageMaker's tree, as Vertex AI fixes no paths."""

import os
import shutil
import stat
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from covey.protocol.states import CHECKPOINTS, MODEL_FOLDER, TENSORBOARD
from covey.runtimes.execution.replica_context import Mount, ReplicaContext

FAILURE = "failure"
FAILURE_CHARACTERS = 1024  # as many as SageMaker reports

_ROOT = "/opt/ml"
_INPUT, _OUTPUT = "ml-input", "ml-output"  # in the scratch folder
_UNDER_OUTPUT = ("data", "intermediate", "tensorboard")


class Folders(NamedTuple):
    """The paths of a replica's folders, as its program sees them."""

    model: str
    checkpoints: str
    tensorboard: str
    data: str
    input: str  # holds config/ and data/
    output: str  # the replica's own, so that a failure file is never another's
    channels: Mapping[str, str]


def config_folder(scratch: Path) -> Path:
    """Where SageMaker's configuration files are written on the node."""
    return scratch / _INPUT / "config"


def lay_out(context: ReplicaContext, *, in_container: bool) -> tuple[Folders, list[Mount]]:
    """Make the replica's input and output folders.

    Return their paths, and for a container the mounts that give them.
    """
    config_folder(context.scratch).mkdir(parents=True)
    (context.scratch / _OUTPUT).mkdir()
    return _mounted(context) if in_container else (_linked(context), [])


def _linked(context: ReplicaContext) -> Folders:
    # The links serve code that joins "data" onto SM_INPUT_DIR or SM_OUTPUT_DIR.
    out, inputs, output = (
        context.out.absolute(),
        context.scratch.absolute() / _INPUT,
        context.scratch.absolute() / _OUTPUT,
    )
    channels = {name: str(folder.absolute()) for name, folder in context.inputs.items()}
    (inputs / "data").mkdir()
    for name, folder in channels.items():
        (inputs / "data" / name).symlink_to(folder)
    for name, source in _under_output(context).items():
        (output / name).symlink_to(source.absolute())
    model, checkpoints, tensorboard = (str(out / folder) for folder in (MODEL_FOLDER, CHECKPOINTS, TENSORBOARD))
    return Folders(model, checkpoints, tensorboard, str(context.data.absolute()), str(inputs), str(output), channels)


def _under_output(context: ReplicaContext) -> dict[str, Path]:
    return dict(zip(_UNDER_OUTPUT, (context.data, context.data, context.out / TENSORBOARD), strict=True))


def _mounted(context: ReplicaContext) -> tuple[Folders, list[Mount]]:
    folders = Folders(
        model=f"{_ROOT}/model",
        checkpoints=f"{_ROOT}/checkpoints",
        tensorboard=f"{_ROOT}/output/tensorboard",
        data=f"{_ROOT}/output/data",
        input=f"{_ROOT}/input",
        output=f"{_ROOT}/output",
        channels={name: f"{_ROOT}/input/data/{name}" for name in context.inputs},
    )
    # One by one, because a mount of the root would hide the code that images keep there.
    mounts = [
        Mount(config_folder(context.scratch), f"{folders.input}/config", writable=False),
        *(Mount(source, folders.channels[name], writable=False) for name, source in context.inputs.items()),
        Mount(context.model, folders.model, writable=True),
        Mount(context.out / CHECKPOINTS, folders.checkpoints, writable=True),
        Mount(context.scratch / _OUTPUT, folders.output, writable=True),
    ]
    for name, source in _under_output(context).items():
        (context.scratch / _OUTPUT / name).mkdir()  # or Docker would make the mount point, and root would own it
        mounts.append(Mount(source, f"{folders.output}/{name}", writable=True))
    return folders, mounts


def collect_output(context: ReplicaContext) -> None:
    """Move what the program has written straight into SM_OUTPUT_DIR to `output` in its data folder, to be saved."""
    move_output(context.scratch / _OUTPUT, context.data / "output", context.data)


def move_output(source: Path, target: Path, within: Path) -> None:
    """Move the program's own files from one output folder to another, which must not lead out of `within`."""
    for parent, folders, names in os.walk(source):
        place = target / Path(parent).relative_to(source)
        if Path(parent) == source:
            folders[:] = set(folders) - {*_UNDER_OUTPUT}
            names[:] = set(names) - {*_UNDER_OUTPUT, FAILURE}
        for name in names if place.resolve().is_relative_to(within.resolve()) else ():
            place.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                (place / name).unlink()
            shutil.move(Path(parent, name), place / name)


def failure_note(scratch: Path, redact: Callable[[str], str] = str) -> str | None:
    """The start of the failure file, if the program left one."""
    # The program chooses what is there: a link would have us read a file outside its container, a pipe would block.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    try:
        with ExitStack() as stack:
            folder = os.open(scratch / _OUTPUT, flags | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            file = os.open(FAILURE, flags, dir_fd=folder)
            stack.callback(os.close, file)
            if not stat.S_ISREG(os.fstat(file).st_mode):
                return None
            start = os.read(file, 1 << 18)  # enough for the whole of a secret that begins before the cut
    except OSError:
        return None
    text = redact(start.decode(errors="replace"))[:FAILURE_CHARACTERS]
    return text.replace("\0", "").strip() or None  # PostgreSQL stores no NUL
