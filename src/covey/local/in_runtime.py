"""`run` and `launch` with a runtime and no coordinator: the same command starts again, inside it."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from covey.core.console.reporting import interrupt_on_signals
from covey.core.process.keeper import USER_SIGNALS
from covey.core.process.supervisor import as_exit_code, signal_command
from covey.core.storage import places
from covey.protocol.states import GRACE_SECONDS

_INSIDE = "COVEY_INSIDE"
_WRITING_SECONDS = 60.0  # for a last checkpoint


def current_runtime() -> str | None:
    """The runtime in which this command has been started again, as NAME@DIGEST. None in the first start."""
    return os.environ.get(_INSIDE)


def start_again(
    reference: str,
    server: str | None,
    needs: Sequence[str],
    readable: Sequence[Path],
    out: Sequence[Path],
    secrets: Sequence[str] = (),
    grace: float = GRACE_SECONDS,
) -> NoReturn:
    """Run this same command inside a runtime that has the packages in `needs`, and exit with its status.

    In an image it runs as this user. It can read the folders in `readable`, and write to `out` and the current one.
    """
    from covey.core.process.hardware import accelerators
    from covey.jobs.options import secrets_of
    from covey.runtimes.choice import check_holds, choose
    from covey.runtimes.execution.command_runner import CommandRunner
    from covey.runtimes.execution.containers.engine import AS_OWNER, find
    from covey.runtimes.execution.execution_environment import Command, ExecutionEnvironment

    chosen = choose(reference, server)
    check_holds(chosen, needs)
    interrupt_on_signals()
    execution = ExecutionEnvironment.of(
        chosen, find() if chosen.image else None, places.environments(), CommandRunner(), 2
    )
    accelerator, gpus = accelerators() if chosen.cuda else (None, [])
    outside = [path for path in map(_plain, out) if not path.is_relative_to(Path.cwd())]
    for folder in outside if chosen.image else ():
        folder.mkdir(parents=True, exist_ok=True)
    torchrun_flags = {name: value for name, value in os.environ.items() if name.startswith("PET_")}
    command = Command(
        [execution.python, "-P", "-m", "covey", *sys.argv[1:]],
        Path.cwd(),
        variables={_INSIDE: f"{chosen.name}@{chosen.digest}", **torchrun_flags},
        secrets=secrets_of({"secrets": secrets}),
        accelerator=accelerator,
        gpus=gpus,
        grace=grace + _WRITING_SECONDS,
        in_charge=True,
        readable=[path for path in map(_plain, readable) if path.exists()],
        writable=[Path.cwd(), *outside],
        user=AS_OWNER,
    )
    received: list[int] = []
    for number in USER_SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))

    def pass_on(tree: int) -> None:
        while received:
            signal_command(tree, received.pop(0))

    status = execution.run(command, CommandRunner(), None, pass_on)
    sys.exit(as_exit_code(status))


def _plain(path: Path) -> Path:
    return Path(os.path.normpath(places.expanded(path).absolute()))
