"""How `covey submit` and `covey launch` wait for their job: what Ctrl-C does, and where the outputs go."""

import signal
import threading
from pathlib import Path

from covey.core.console.reporting import goes_on, interrupt_on_signals, reported
from covey.core.console.terminal import say
from covey.core.process.keeper import USER_SIGNALS
from covey.core.process.supervisor import outlive_user_signals
from covey.core.secrets.secret_finder import hide_urls
from covey.core.storage import runs
from covey.jobs import connection, resuming
from covey.jobs.handle import Job, JobFailed


def prepare_signals(server: str | None) -> None:
    """Set the command's signal handlers. Call it before the job is submitted."""
    if not server:
        interrupt_on_signals(once=False)
    outlive_user_signals()  # until there is a job to pass them on to


def wait_on_coordinator(job: Job, name: str) -> None:
    """Wait for a job on the user's coordinator, and print where its outputs are. After Ctrl-C the job goes on."""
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


def wait_here(job: Job, *, sends_checkpoints: bool = False) -> None:
    """Wait for a job on a private coordinator, and print where its outputs are.

    Ctrl-C stops the job, and a second one does not wait for that. `sends_checkpoints` says that the command can
    resume the job even on an engine that does not see this machine's folders.
    """
    _pass_signals_on(job)
    if sends_checkpoints or connection.shares_files(job._server, job._engine):
        advice = "the same command with --resume goes on from the job's checkpoints"
    else:
        advice = f"the job's checkpoints are in {job.out}"
    with reported(f"interrupted; {advice}"):
        try:
            job.wait()
        except KeyboardInterrupt:
            say("stopping the job")
            job.cancel()
            job._fetch_outputs()
            raise
    _print_out(job)


def _pass_signals_on(job: Job) -> None:
    def pass_on(number: int, _: object) -> None:
        threading.Thread(target=job._signal, args=(signal.Signals(number).name,), daemon=True).start()

    for number in USER_SIGNALS:
        signal.signal(number, pass_on)


def _print_out(job: Job) -> None:
    if isinstance(job.out, Path) and job.out.absolute().is_relative_to(Path.cwd()):
        print(job.out.absolute().relative_to(Path.cwd()))
    else:
        print(hide_urls(str(job.out)))
