"""`covey launch` with no coordinator: on this machine alone, or as one of the commands that form a job."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from covey.core import linux
from covey.core.console.masked_output import masked_output
from covey.core.console.reporting import FAILED
from covey.core.console.terminal import say
from covey.core.errors import CoveyError, UsageError
from covey.core.secrets.secret_finder import SecretFinder
from covey.core.storage import files, places, runs
from covey.core.text import units
from covey.elastic.launcher.alone import run_alone
from covey.elastic.launcher.rendezvous.settings import RendezvousSettings
from covey.elastic.launcher.settings import LauncherSettings, input_variables
from covey.elastic.launcher.storage.history import RunHistory
from covey.elastic.launcher.workers import secret_variables
from covey.jobs.tracking.trackers import Trackers, script_params
from covey.local import in_runtime
from covey.protocol import parameters
from covey.protocol.advice import suggestions
from covey.protocol.client.pulling import NOTHING_TO_RESUME, check_nothing_awaited, holds_a_run
from covey.protocol.job_files.parameter_record import ParameterRecord
from covey.protocol.states import AWAITED_MARK, OUTPUT_FOLDERS, PULLED_MARK, ExitCause, JobState, new_id
from covey.protocol.training import LaunchOptions


def launch_here(
    entry: str,
    options: LaunchOptions,
    given: dict[str, Any],
    grace: float,
    timeout: float,
    rendezvous: RendezvousSettings | None,
) -> None:
    """Run the launcher and its workers on this machine, and say how they ended.

    `given` has the flags of `covey launch`, by their parameters' names. `grace` and `timeout` are in seconds. With a
    `rendezvous`, this machine is one node of the job.
    """
    inputs = {name: places.expanded(place).absolute() for name, place in given["inputs"].items()}
    missing = [name for name, folder in inputs.items() if not folder.is_dir()]
    if missing:
        raise UsageError(f"the input {missing[0]!r}: there is no folder {given['inputs'][missing[0]]}")
    secrets = {}
    if "secrets" in given:  # the workers have all our variables as it is
        from covey.jobs.options import secrets_of

        secrets = secrets_of(given)
    if "://" in given.get("out", ""):
        raise UsageError("with no coordinator, --out takes a folder")
    if not rendezvous:
        # gloo would otherwise listen on the network, and at an address that a laptop loses with its Wi-Fi.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.update(input_variables(inputs) | given["env"])
    os.environ.update(secret_variables.naming(secrets, given["env"]))
    finder = SecretFinder(secrets.values())
    finder.arguments(given["args"])
    finder.settings(given["env"])
    name = given.get("name", options.name_of(entry))
    trackers = Trackers({}) if in_runtime.current_runtime() else Trackers.among(given)
    params = script_params(given["args"], finder.found)
    history = RunHistory([name, str(Path(entry).absolute())])
    place, resume, node = given.get("out"), "resume" in given, None
    with ExitStack() as stack:
        if rendezvous:
            from covey.local.per_node import joined
            from covey.local.shared_folder import SharedFolder

            node = stack.enter_context(joined(rendezvous, SharedFolder(place, name, resume=resume), timeout))
            if not node.rendezvous.report.is_host:  # whose folder has the metrics
                trackers = Trackers({})
        out = node.out if node else stack.enter_context(_claimed(place, name, resume=resume))
        settings = LauncherSettings(
            new_id(), entry, given["args"], options, out.absolute(), grace, linux.usable_cores()
        )
        recorded = _recorded(out, given, secrets) if not node or node.is_first_in_folder else nullcontext()
        with recorded, masked_output(finder.found):
            if resume and not holds_a_run(out) and (not node or node.begins_job):
                say(f"covey: {out} {NOTHING_TO_RESUME}")
            with trackers.following_folder(out, name, params) as ending:
                launcher, outcome = asyncio.run((node.run if node else run_alone)(settings, timeout))
                if outcome.cause is not ExitCause.FINISHED:
                    ending.state = JobState.FAILED if outcome.is_final else JobState.CANCELLED
        is_plain_run = not given.keys() & {"out", "resume"} and outcome.cause is ExitCause.FINISHED
        if is_plain_run and not (node or holds_a_run(out)):  # as under torchrun, it leaves no folder
            (out / parameters.FILE).unlink()
    record, step = launcher.record, launcher.buffers.written_step
    if record.stateful and not node:
        history.add(record)
        for line in suggestions(history.runs(), on_nodes=False):
            say(f"covey: advice: {line}")
    if outcome.cause is ExitCause.FINISHED:
        return say(f"covey: finished: {record.summary()}" + f"; the outputs are in {out}" * holds_a_run(out))
    if step is not None:
        record.step = max(record.step, step)
        say(f"covey: {record.summary()}; --resume goes on from step {step:,}, in {out}")
    if outcome.is_final:
        raise CoveyError(outcome.detail)
    assert launcher.stopped_by
    say(f"timed_out after {units.show_seconds(timeout)}" if launcher.stopped_by == signal.SIGALRM else "interrupted")
    sys.exit(FAILED if launcher.stopped_by == signal.SIGALRM else 128 + launcher.stopped_by)


@contextmanager
def tracked_from_outside(entry: str, options: LaunchOptions, given: dict[str, Any]) -> Iterator[None]:
    """Feed the trackers while the command runs again inside a runtime, which need not have their libraries."""
    from covey.jobs.options import secrets_of

    name, finder = given.get("name", options.name_of(entry)), SecretFinder(secrets_of(given).values())
    finder.settings(given["env"])
    out = Path(given["out"]) if "out" in given else runs.default_out(name, "resume" in given)
    with Trackers.among(given).following_folder(out, name, script_params(given["args"], finder.found)):
        yield


@contextmanager
def _recorded(out: Path, given: dict[str, Any], secrets: dict[str, str]) -> Iterator[None]:
    """Refuse to resume with other arguments or data, and record those of this run."""
    record = ParameterRecord({"args": given["args"], "inputs": given["inputs"]}, secrets, out)
    if "resume" in given and "force" not in given:
        check_nothing_awaited(out)
        record.check(out)
    with files.using(out):
        record.parameters.write(out)
        for mark in (AWAITED_MARK, PULLED_MARK):  # or a pull of that job would put its older files over this run's
            (out / mark).unlink(missing_ok=True)
    has_ended = threading.Event()
    watcher = record.watch(has_ended.wait)
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


@contextmanager
def _claimed(place: str | None, name: str, *, resume: bool) -> Iterator[Path]:
    """Choose the run's folder, and lock it for the block. Folders that we make and that stay empty are removed."""
    with ExitStack() as stack:
        with files.using(Path(place or "runs")):
            had_runs = Path("runs").exists()
            out = places.expanded(place) if place else runs.default_out(name, True) if resume else runs.claim_out(name)
            made = [*[out.parent] * (not (place or had_runs)), *[out] * (not (place and out.exists()))]
            has_run = holds_a_run(out)
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(files.locked(out, "another job"))
            if has_run and not resume:
                raise UsageError(
                    f"{out} holds another run; go on from its checkpoints with --resume, or choose another --out"
                )
            for folder in [*made, *(out / name for name in OUTPUT_FOLDERS if not (out / name).exists())]:
                folder.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, folder)
        yield out


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
