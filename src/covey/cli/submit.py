"""`covey submit`, which turns its flags and a job.toml into a custom job."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.cli import flags
from covey.cli.flags import option
from covey.cli.output import Server
from covey.core.console.reporting import reported
from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.core.text.pairs import SpeltFloat, guess, split_pairs


def submit(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SCRIPT or job.toml] [-- ARGS]",
            show_default=False,
            help="None with --package or --image. What follows -- is the program's own.",
        ),
    ] = None,
    source: flags.Source = None,
    include: flags.Include = None,
    package: Annotated[Path | None, option("PATH", "A project's folder, a wheel or a source archive.")] = None,
    module: Annotated[str | None, option("NAME", "The package's module to run.")] = None,
    image: Annotated[str | None, option("IMAGE", "A container image.")] = None,
    command: Annotated[str | None, option("'WORDS'", "In place of the image's entrypoint.")] = None,
    sagemaker: Annotated[bool | None, typer.Option("--sagemaker", help="Give the image the argument `train`.")] = None,
    requirements: flags.Requirements = None,
    runtime: flags.Runtime = None,
    name: flags.Name = None,
    env: flags.Env = None,
    secrets: flags.Secrets = None,
    hyperparameters: Annotated[
        list[str] | None, option("NAME=VALUE", "As in SageMaker. Repeatable.", "--hyperparameter", "--hyperparameters")
    ] = None,
    inputs: flags.Inputs = None,
    out: flags.OutOrUrl = None,
    resume: flags.Resume = None,
    force: flags.Force = None,
    replicas: Annotated[int | None, option("N", "The primary and N-1 workers.")] = None,
    cpu: Annotated[float | None, option("N", "For each replica; 1 by default.")] = None,
    memory: Annotated[str | None, option("SIZE", "For each replica, such as 4G. It is also the limit.")] = None,
    gpus: Annotated[int | None, option("N", "For each replica.")] = None,
    accelerator: flags.Accelerator = None,
    pools: Annotated[
        list[str] | None,
        option("PART:PAIRS", "Such as parameter_server:replicas=2,cpu=4. Repeatable.", "--pool", "--pools"),
    ] = None,
    timeout: flags.Timeout = None,
    restart_job_on_worker_restart: Annotated[
        bool | None, typer.Option("--restart-job-on-worker-restart", help="When one replica restarts, all do.")
    ] = None,
    retries: Annotated[int | None, option("N", "After a replica's own failure; 0 by default.")] = None,
    disable_retries: Annotated[
        bool | None, typer.Option("--disable-retries", help="Fail on a lost node or a pre-emption.")
    ] = None,
    max_wait_duration: flags.MaxWaitDuration = None,
    start_time: flags.StartTime = None,
    priority: flags.Priority = None,
    strategy: flags.Strategy = None,
    grace: flags.Grace = None,
    group: flags.Group = None,
    cancel_in_progress: flags.CancelInProgress = None,
    engine: flags.Engine = None,
    partition: flags.Partition = None,
    account: flags.Account = None,
    server: Server = None,
    detach: flags.Detach = False,
    sign: flags.Sign = None,
) -> None:
    """Run a script, a package or a container.

    Here, or on a coordinator's nodes if one is named.

    Example: covey submit train.py --replicas 2 --timeout 2h -- --epochs 3
    """
    with reported():
        from covey.jobs import foreground, job_file

        given = {name: value for name, value in context.params.items() if value not in (None, (), [])}
        fields = _fields(given, words or [], names_program=bool(package or image))
        file = Path(fields.pop("script")) if fields.get("script", "").lower().endswith(".toml") else None
        program, options = job_file.split(job_file.merged(job_file.read(file) if file else {}, fields))
        if not server and (detach or sign):
            raise UsageError("--detach and --sign need a coordinator; name one with COVEY_SERVER or --server")
        idle = sorted(options.keys() & {"group", "priority", "strategy"})
        if idle and not (server or "engine" in options):
            say(f"with no coordinator this command has a queue of its own, so {idle[0]} has no effect")
        if detach and not options.get("resume") and "://" not in str(options.get("out", "://")):
            raise UsageError("--detach writes nothing; when the job is done, use `covey pull ID --out DIR`")
        foreground.prepare_signals(server)
        job = program.submit(**options)
        if detach:
            print(job.id)
        elif server:
            foreground.wait_on_coordinator(job, options.get("name", program._name))
        else:
            foreground.wait_here(job)


def _fields(given: dict[str, Any], words: Sequence[str], *, names_program: bool) -> dict[str, Any]:
    """The flags and words of the command, as the fields of a job.toml. `names_program` is for --package and --image."""
    fields = {name: value for name, value in given.items() if name not in ("words", "detach")}
    if words and _starts_with_script(words, names_program=names_program):
        fields["script"], *words = words
    fields |= {"args": list(words)} if words else {}
    for name, flag in (("env", "--env"), ("inputs", "--input"), ("hyperparameters", "--hyperparameter")):
        if name in fields:
            pairs = split_pairs(fields[name], flag)
            fields[name] = (
                {key: guess(text, SpeltFloat) for key, text in pairs.items()} if name == "hyperparameters" else pairs
            )
    if "pools" in fields:
        parts, fields["pools"] = [text.partition(":") for text in fields["pools"]], {}
        for part, _, text in parts:
            fields["pools"].setdefault(part, {}).update(split_pairs(filter(None, text.split(",")), f"--pool {part}:"))
    try:
        return fields | ({"command": shlex.split(fields["command"])} if "command" in fields else {})
    except ValueError as error:
        raise UsageError(f"--command: {str(error).lower()}") from None


def _starts_with_script(words: Sequence[str], *, names_program: bool) -> bool:
    """Whether the first word is a script or a job.toml, and not one of the program's own arguments."""
    if "--" in sys.argv:
        after_dashes = len(sys.argv) - sys.argv.index("--") - 1
        return len(words) > after_dashes
    return not names_program or words[0].endswith(".toml")
