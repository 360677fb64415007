"""The `covey` command: parse, call, print. Each verb imports what it needs only when it is called.

The verbs are listed below, with a module for each group. `flags.py` has the flags that they share, and `output.py`
prints tables. The work is done in `covey.jobs` for a job on a coordinator, and in `covey.local` for this machine.
A verb's docstring is its `--help`.
"""

from typing import Annotated

import typer

import covey
from covey.cli import doctor, jobs, launch, new, run, runtime, services, submit, tokens
from covey.cli.command import CheckedCommand
from covey.cli.torchrun import TorchrunCommand
from covey.protocol.tokens import take_from_environment

# Typer 0.20 has no setting for this. Left on, it imports Rich for plain help too, and puts backslashes in that help.
typer.core.HAS_RICH = False

cli = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for verb in (
    new.new,
    run.run,
    launch.launch,
    submit.submit,
    *(jobs.jobs, jobs.show, jobs.logs, jobs.stacks, jobs.events, jobs.wait, jobs.cancel, jobs.pull, jobs.nodes),
    *(services.up, services.server, services.node, services.worker),
    doctor.doctor,
):
    # What follows a launched script is its own.
    kind = TorchrunCommand if verb is launch.launch else CheckedCommand
    cli.command(cls=kind, context_settings={"allow_interspersed_args": verb is not launch.launch})(verb)
cli.command(cls=CheckedCommand, hidden=True)(services.pilot)
cli.add_typer(runtime.cli, name="runtime")
cli.add_typer(tokens.cli, name="token")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(covey.__version__)
        raise typer.Exit


@cli.callback()
def _covey(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train models across machines that nobody can rely on.

    Example: covey run my-app --clients 10
    """


def main() -> None:
    """Run the `covey` command."""
    take_from_environment()
    cli(prog_name="covey")
