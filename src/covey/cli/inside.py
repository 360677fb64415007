"""`run` and `launch` with a runtime and no coordinator: the same command starts again, inside it."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from covey.cli import flags
from covey.cli.reporting import interrupt_on_signals
from covey.core import places, units
from covey.core.keeper import USER_SIGNALS
from covey.core.supervisor import as_exit_code, signal_command
from covey.protocol.states import GRACE_SECONDS

_INSIDE = "COVEY_INSIDE"
_WRITING_SECONDS = 60.0  # for a last checkpoint


def runtime() -> str | None:
    """The one in which this command has been started again."""
    return os.environ.get(_INSIDE)


def start_again(
    reference: str,
    server: str | None,
    needs: Sequence[str],
    readable: Sequence[Path],
    out: Sequence[Path],
    secrets: Sequence[str] = (),
    grace: str | None = None,
) -> NoReturn:
    """In an image it runs as this user, and sees the current folder besides those that are given."""
    from covey.core.hardware import accelerators
    from covey.jobs.options import secrets_of
    from covey.runtimes.choice import check_holds, choose
    from covey.runtimes.containers.engine import AS_OWNER, find
    from covey.runtimes.housing import Command, Housing
    from covey.runtimes.launcher import Launcher

    check_holds(chosen := choose(reference, server), needs)
    interrupt_on_signals()
    housing = Housing.of(chosen, find() if chosen.image else None, places.environments(), Launcher(), 2)
    accelerator, gpus = accelerators() if chosen.cuda else (None, [])
    outside = [path for path in map(_plain, out) if not path.is_relative_to(Path.cwd())]
    for folder in outside if chosen.image else ():
        folder.mkdir(parents=True, exist_ok=True)
    command = Command(
        [housing.python, "-P", "-m", "covey", *sys.argv[1:]],
        Path.cwd(),
        variables={_INSIDE: f"{chosen.name}@{chosen.digest}"},
        secrets=secrets_of({"secrets": secrets}),
        accelerator=accelerator,
        gpus=gpus,
        grace=flags.read("--grace", units.seconds, grace or GRACE_SECONDS) + _WRITING_SECONDS,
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

    status = housing.run(command, Launcher(), None, pass_on)
    sys.exit(as_exit_code(status))


def _plain(path: Path) -> Path:
    return Path(os.path.normpath(places.expanded(path).absolute()))
