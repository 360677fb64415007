"""`covey submit`."""

import shlex
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.cli import flags
from covey.cli.connection import Server
from covey.cli.flags import option
from covey.cli.reporting import goes_on, interrupt_on_signals, reported
from covey.core import runs
from covey.core.errors import UsageError
from covey.core.keeper import USER_SIGNALS
from covey.core.pairs import SpeltFloat, guess, split_pairs
from covey.core.supervisor import outlive_user_signals
from covey.core.terminal import say

if TYPE_CHECKING:
    from covey.jobs import Job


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
        from covey.jobs import job_file, venue

        given = {name: value for name, value in context.params.items() if value not in (None, (), [])}
        fields = _fields(given, words or [], names_program=bool(package or image))
        file = Path(fields.pop("script")) if fields.get("script", "").lower().endswith(".toml") else None
        program, options = job_file.split(job_file.merged(job_file.read(file) if file else {}, fields))
        if not server and (detach or sign):
            raise UsageError("--detach and --sign need a coordinator; name one with COVEY_SERVER or --server")
        if not (server or "engine" in options) and (idle := sorted(options.keys() & {"group", "priority", "strategy"})):
            say(f"with no coordinator this command has a queue of its own, so {idle[0]} has no effect")
        if detach and not options.get("resume") and "://" not in str(options.get("out", "://")):
            raise UsageError("--detach writes nothing; when the job is done, use `covey pull ID --out DIR`")
        if not server:
            interrupt_on_signals(once=False)
        outlive_user_signals()  # until there is a job to pass them on to
        job = program.submit(**options)
        if detach:
            return print(job.id)
        if server:
            return follow(job, options.get("name", program._name))
        return attend(job, can_resume=venue.shares_files(job._server, job._engine))


def _fields(given: dict[str, Any], words: Sequence[str], *, names_program: bool) -> dict[str, Any]:
    fields = {name: value for name, value in given.items() if name not in ("words", "detach")}
    after_dashes = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else None
    if words and (
        len(words) > after_dashes if after_dashes is not None else not names_program or words[0].endswith(".toml")
    ):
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


def follow(job: "Job", name: str) -> None:
    """The job runs on a coordinator, and goes on without us."""
    from covey.jobs import JobFailed, resuming

    _pass_signals_on(job)
    say(f"job {job.id}")
    claimed = None if job.out else runs.claim_out(name)
    if claimed:  # now, so that --resume finds the job after a Ctrl-C
        resuming.mark(claimed, job.id)
        job.out = claimed.absolute()
    with reported(goes_on(job.id)):
        try:
            job.wait()
        except JobFailed:
            if claimed and not resuming.remove_if_unused(claimed):
                say(f"what it had saved is in {claimed}")
            raise
    if not (claimed and resuming.remove_if_unused(claimed)):
        _print_out(job)


def attend(job: "Job", can_resume: bool = True) -> None:
    """The job runs here, so it ends when we are told to. A second Ctrl-C does not wait for it."""
    _pass_signals_on(job)
    resuming = "the same command with --resume goes on from the job's checkpoints"
    with reported(f"interrupted; {resuming}" if can_resume else f"interrupted; the job's checkpoints are in {job.out}"):
        try:
            job.wait()
        except KeyboardInterrupt:
            say("stopping the job")
            job.cancel()
            job._bring_home()
            raise
    _print_out(job)


def _pass_signals_on(job: "Job") -> None:
    def pass_on(number: int, _: object) -> None:
        threading.Thread(target=job._signal, args=(signal.Signals(number).name,), daemon=True).start()

    for number in USER_SIGNALS:
        signal.signal(number, pass_on)


def _print_out(job: "Job") -> None:
    is_near = isinstance(job.out, Path) and job.out.absolute().is_relative_to(Path.cwd())
    print(Path(job.out or "").absolute().relative_to(Path.cwd()) if is_near else job.out)
