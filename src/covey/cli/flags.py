"""The flags that more than one verb takes."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.core.errors import UsageError


def option(metavar: str, help: str, *names: str) -> Any:
    """A flag that takes a value. Without `names`, it is named after its parameter."""
    return typer.Option(*names, metavar=metavar, help=help)


Detach = Annotated[bool, typer.Option("--detach", help="With a coordinator: print the job's id and leave.")]
Sign = Annotated[Path | None, typer.Option(metavar="FILE", help="With a coordinator: an Ed25519 key to sign with.")]

Timeout = Annotated[str | None, typer.Option(metavar="TIME", help="Running time over all attempts, such as 90m.")]
MaxWaitDuration = Annotated[str | None, typer.Option(metavar="TIME", help="How long it may be queued; 0 is for ever.")]
StartTime = Annotated[str | None, typer.Option(metavar="WHEN", help="Not before, as in '2027-01-31 22:00' or +2h.")]
Priority = Annotated[int | None, typer.Option(metavar="N", help="Higher goes first; 0 by default.")]
Group = Annotated[str | None, typer.Option(metavar="NAME", help="Of a group's jobs, one runs and the newest waits.")]
CancelInProgress = Annotated[
    bool | None, typer.Option("--cancel-in-progress", help="Cancel the group's running job too.")
]
Strategy = Annotated[str | None, option("NAME", "standard, or spot, which may be pre-empted.")]
Grace = Annotated[str | None, option("TIME", "From SIGTERM to SIGKILL; 10s by default.")]

Engine = Annotated[str | None, option("NAME", "slurm or kubernetes, in place of Covey's own nodes.")]
Partition = Annotated[str | None, option("NAME", "Slurm's partition.")]
Account = Annotated[str | None, option("NAME", "Slurm's account.")]

Name = Annotated[str | None, option("NAME", "For lists of jobs, and its folder under runs/.")]
Out = Annotated[Path | None, option("DIR", "For the outputs; runs/NAME-N by default.")]
OutOrUrl = Annotated[str | None, option("DIR", "For the outputs; runs/NAME-N by default. Or a URL.")]
Runtime = Annotated[str | None, option("NAME", "Run in this runtime. Also NAME:STAGE and NAME@DIGEST.")]
Containers = Annotated[str | None, option("NAME", "podman or docker; the first that works.")]
Mounts = Annotated[
    list[Path] | None,
    typer.Option(
        "--mount", metavar="PATH", exists=True, help="Federated tasks in a runtime's image may read it. Repeatable."
    ),
]
PassEnv = Annotated[list[str] | None, option("NAME", "One of your variables, for all jobs to inherit. Repeatable.")]
Source = Annotated[Path | None, option("DIR", "Send this folder's code and configuration with the script.")]
Include = Annotated[list[str] | None, option("PATTERN", "Send these files too, though they are not code. Repeatable.")]
Requirements = Annotated[
    list[str] | None,
    option("PACKAGE", "A package, or a requirements.txt. Repeatable.", "--requirement", "--requirements"),
]
Env = Annotated[list[str] | None, option("NAME=VALUE", "A variable. Repeatable.")]
Secrets = Annotated[
    list[str] | None,
    option("NAME", "One of your variables, passed on and never shown. Repeatable.", "--secret", "--secrets"),
]
Inputs = Annotated[list[str] | None, option("NAME=DIR", "A folder or a URL. Repeatable.", "--input", "--inputs")]
Resume = Annotated[bool | None, typer.Option("--resume", help="Go on from the checkpoints in --out.")]
Force = Annotated[bool | None, typer.Option("--force", help="Resume although the arguments or the data have changed.")]
Accelerator = Annotated[str | None, option("NAME", "nvidia, amd or ascend; any by default.")]

TensorBoard = Annotated[Path | None, option("DIR", "Also write the metrics for `tensorboard --logdir DIR`.")]
MLflow = Annotated[str | None, option("URI", "Also send the metrics to this MLflow tracking server.")]


def read(flag: str, reader: Callable[[Any], Any], given: object) -> Any:
    """Parse a flag's value with `reader`. An error names the flag."""
    try:
        return reader(given)
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None
