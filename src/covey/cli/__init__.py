"""The `covey` command: parse, call, print. Each verb imports what it needs only when it is called."""

from typing import Annotated, Any

import typer

import covey
from covey.cli import doctor, jobs, launch, new, node, run, runtime, services, submit, tokens
from covey.cli.repeats import CheckedCommand


class _Argument(typer.core.TyperArgument):
    """Shown as we spell it. Typer 0.20 loses its help under Click 8.5, and later ones add braces and Python types."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self._meaning = fields["help"]  # in `help`, Click would list it a second time

    def get_usage_pieces(self, ctx: object) -> list[str]:
        return [str(self.metavar)]

    def get_help_record(self, ctx: object) -> tuple[str, str]:
        return str(self.metavar), self._meaning


vars(typer.main)["TyperArgument"] = _Argument
typer.core.HAS_RICH = False  # or Typer 0.20 imports Rich for plain help too, and puts backslashes in it
cli = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for verb in (
    new.new,
    run.run,
    launch.launch,
    submit.submit,
    *(jobs.jobs, jobs.show, jobs.logs, jobs.events, jobs.wait, jobs.cancel, jobs.pull, jobs.nodes),
    *(services.up, services.server, node.node, services.worker),
    doctor.doctor,
):
    # What follows a launched script is its own.
    cli.command(context_settings={"allow_interspersed_args": verb is not launch.launch})(verb)
cli.command(hidden=True)(services.pilot)
cli.add_typer(runtime.cli, name="runtime")
cli.add_typer(tokens.cli, name="token")
for group in (cli, runtime.cli, tokens.cli):
    for command in group.registered_commands:
        command.cls = CheckedCommand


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
    cli(prog_name="covey")
