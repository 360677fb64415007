"""`covey launch` on this machine alone."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from covey.cli import flags
from covey.cli.reporting import FAILED
from covey.core import files, linux, places, runs, units
from covey.core.errors import CoveyError, UsageError
from covey.core.terminal import say
from covey.elastic.launching.alone import run_alone
from covey.elastic.launching.history import History
from covey.elastic.launching.settings import Settings, input_variables
from covey.protocol import parameters
from covey.protocol.advice import suggestions
from covey.protocol.parameter_record import ParameterRecord
from covey.protocol.pulling import NOTHING_TO_RESUME, check_nothing_awaited, holds_a_run
from covey.protocol.states import AWAITED_MARK, OUTPUT_FOLDERS, Cause, new_id
from covey.protocol.training import LaunchOptions


def launch_here(entry: str, options: LaunchOptions, given: dict[str, Any]) -> None:
    grace = flags.read("--grace", units.seconds, given["grace"])
    timeout = flags.read("--timeout", units.seconds, given.get("timeout", 0))
    inputs = {name: places.expanded(place).absolute() for name, place in given["inputs"].items()}
    if missing := [name for name, folder in inputs.items() if not folder.is_dir()]:
        raise UsageError(f"the input {missing[0]!r}: there is no folder {given['inputs'][missing[0]]}")
    secrets = {}
    if "secrets" in given:  # the workers have all our variables as it is
        from covey.jobs.options import secrets_of

        secrets = secrets_of(given)
    if "://" in given.get("out", ""):
        raise UsageError("with no coordinator, --out takes a folder")
    # gloo would otherwise listen on the network, and at an address that a laptop loses with its Wi-Fi.
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo"} | os.environ | input_variables(inputs) | given["env"])
    name = given.get("name", options.name_of(entry))
    history = History([name, str(Path(entry).absolute())])
    with _claimed(given.get("out"), name, resume="resume" in given) as out:
        settings = Settings(new_id(), entry, given["args"], options, out.absolute(), grace, linux.usable_cores())
        with _recorded(out, given, secrets):
            if "resume" in given and not holds_a_run(out):
                say(f"covey: {out} {NOTHING_TO_RESUME}")
            launcher, outcome = asyncio.run(run_alone(settings, timeout))
        is_plain_run = not given.keys() & {"out", "resume"} and outcome.cause is Cause.FINISHED
        if is_plain_run and not holds_a_run(out):  # as under torchrun, it leaves no folder
            (out / parameters.FILE).unlink()
    record, step = launcher.record, launcher.vault.written_step
    if record.stateful:
        history.add(record)
        for line in suggestions(history.runs(), on_nodes=False):
            say(f"covey: advice: {line}")
    if outcome.cause is Cause.FINISHED:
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
def _recorded(out: Path, given: dict[str, Any], secrets: dict[str, str]) -> Iterator[None]:
    """Refuse to resume with other arguments or data, and record those of this run."""
    record = ParameterRecord({"args": given["args"], "inputs": given["inputs"]}, secrets, out)
    if "resume" in given and "force" not in given:
        check_nothing_awaited(out)
        record.check(out)
    with files.using(out):
        record.parameters.write(out)
        (out / AWAITED_MARK).unlink(missing_ok=True)
    has_ended = threading.Event()
    watcher = record.watch(has_ended.wait)
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


@contextmanager
def _claimed(place: str | None, name: str, *, resume: bool) -> Iterator[Path]:
    """The folders that we make and that stay empty are taken away again."""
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
