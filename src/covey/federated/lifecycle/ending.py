"""What a run leaves when it stops early: its committed metrics, its last committed model, and a true report.

All of that is made from the run's folder alone, so another process can do it for one that has been killed.
"""

import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from covey.core import clock, linux
from covey.core.console import terminal
from covey.core.errors import CoveyError, Damaged
from covey.core.process.supervisor import ProcessTree, python_command
from covey.core.storage import files
from covey.core.values import nested
from covey.core.values.arrays import Arrays
from covey.core.values.nested import Value
from covey.federated.journal import participation
from covey.federated.journal.database import DATABASE, Journal
from covey.federated.journal.run_folder import ResumeRefused, RunFolder, as_model, writing
from covey.federated.journal.timeline import SECRET_FAILURES, drop_damaged_lines
from covey.federated.lifecycle.report import ReportWriter, is_report
from covey.federated.tasks.runner import describe_failure
from covey.protocol.states import JOURNAL, METRICS, MODEL, REPORT, TIMELINE, JobState

logger = logging.getLogger("covey")

STATUS = "status"  # in the journal: the run's `state`, and what its report tells `about` it
NOT_ENDED = "could not write the last model and report"
INTERRUPTED = "interrupted"  # a state that only a simulation ends in
_UNWATCHED_SECONDS = 1.0  # so that short runs do not pay for a process
_MOST_DAMAGED_BYTES = 8
_MOST_SECONDS = 600.0
_NUMERIC = (np.ndarray, np.generic, int, float)


@contextmanager
def running(folder: RunFolder, report: ReportWriter) -> Iterator[None]:
    """Record that the run is going, with all that another process needs to end it. An exception ends it here."""
    before = folder.journal.recall(STATUS)
    with writing(folder.path):
        folder.journal.record(STATUS, {"state": JobState.RUNNING, "about": report.about})
    try:
        yield
    except ResumeRefused:
        with _warning_of_trouble(), writing(folder.path):
            folder.journal.record(STATUS, before)
        raise
    except files.DiskError as error:  # there is no room for a model, and a job on a coordinator will try again
        report.write(JobState.FAILED, str(error))
        raise
    except participation.SitesMissing as error:  # the server function has returned, and its model is saved
        end(folder, report, JobState.FAILED, str(error))
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, CoveyError) else describe_failure(error)[0]
        with _warning_of_trouble():
            _end_early(folder, report, JobState.FAILED, reason)
        raise
    except KeyboardInterrupt:
        with _warning_of_trouble():
            _end_early(folder, report, INTERRUPTED, None)
        raise


def end(folder: RunFolder, report: ReportWriter, state: str, reason: str | None = None) -> None:
    """Write the last report, and record that nothing is left to do for this run."""
    _erase_updates(folder)
    if state == JobState.SUCCEEDED and (folder.path / JOURNAL / SECRET_FAILURES).exists():
        where = f"{JOURNAL}/{SECRET_FAILURES} in the run's folder"
        logger.warning("some updates were left out. Under CentralDP, only %s says whose, and why", where)
    with _warning_of_trouble(), writing(folder.path):
        _mend_metrics(folder)
        drop_damaged_lines(folder.path / TIMELINE)
    if report.write(state, reason):
        with _warning_of_trouble(), writing(folder.path):
            folder.journal.record(STATUS, {"state": state, "about": report.about})


def has_ended(folder: RunFolder) -> bool:
    """Whether the last report of a run that has begun is written."""
    return bool(folder.journal.recall(STATUS)["state"] != JobState.RUNNING)


@contextmanager
def ended_if_we_die(folder: RunFolder) -> Iterator[None]:
    """Have another process end the run if this one dies meanwhile. For a program that has no keeper of its own."""
    with ExitStack() as stack:
        file = stack.enter_context(os.fdopen(linux.memory_file("ending"), "r+"))
        json.dump({"path": str(folder.path), "state": INTERRUPTED, "reason": "its process has died"}, file)
        file.seek(0)
        fd = file.fileno()
        wait = f"trap '[ -s /proc/self/fd/{fd} ] && exec \"$@\"; exit' TERM; sleep infinity & wait"
        command = ["sh", "-c", wait, "sh", *python_command(__name__), str(fd)]

        def start() -> None:
            stack.enter_context(ProcessTree(command, pass_fds=[fd], grace=_MOST_SECONDS, in_charge=True))

        timer = clock.after(_UNWATCHED_SECONDS, start)
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            file.truncate(0)


def end_stopped_run(
    path: Path, state: str, reason: str | None, funnels: Sequence[Any] = (), overrule: bool = False
) -> list[participation.LeftOut]:
    """End the run in a folder, if its own process has not, and return the clients that it has left out.

    With `overrule`, the report gets this state even if the run has ended in another.
    """
    if not (path / JOURNAL / DATABASE).exists():
        return []
    # The first lock makes a resume wait for us, where it would find the second taken and give up.
    with writing(path), files.waiting_for_lock(path / JOURNAL), files.locked(path, "a run that is still going"):
        try:
            journal = Journal(path / JOURNAL, is_expected=True)
        except Damaged:
            if is_report(path / REPORT):  # it cannot be made true, and would show too small an epsilon
                (path / REPORT).unlink()
            raise
        try:
            status = journal.recall(STATUS)
            if status and (status["state"] == JobState.RUNNING or (overrule and status["state"] != state)):
                folder = RunFolder(path, journal)
                report = ReportWriter(folder, status["about"]["name"], lambda: funnels)
                report.about = status["about"]
                _end_early(folder, report, state, reason)
                is_the_apps = (path / REPORT).exists() and not is_report(path / REPORT)
                if not (has_ended(folder) or is_the_apps):
                    raise files.DiskError(f"cannot write to {path}")
            return participation.left_out(journal)
        finally:
            journal.close()


def model_in(states: Sequence[Mapping[str, Value]]) -> Arrays:
    """The model among the values of a run's states, of which the latest to hold any array counts.

    That is its attribute `model`, or else its only dict of arrays, or else all of its arrays, under dotted names.
    """
    for state in reversed(states):
        arrays = _arrays_in(state["model"]) if "model" in state else {}
        if arrays:
            return arrays
    for state in reversed(states):
        dicts = list(filter(None, (_arrays_in(value) for value in state.values() if isinstance(value, dict))))
        arrays = dicts[0] if len(dicts) == 1 else _arrays_in(dict(state))
        if arrays:
            return arrays
    return {}


def _arrays_in(value: Value) -> Arrays:
    """A value's arrays by their dotted names, or nothing if it has none.

    Numbers beside arrays count too, as a bias may be one.
    """
    leaves = {".".join(map(str, where)) or "model": leaf for where, leaf in nested.leaves(value)}
    if not any(isinstance(leaf, np.ndarray) for leaf in leaves.values()):
        return {}
    return as_model({name: leaf for name, leaf in leaves.items() if isinstance(leaf, _NUMERIC)})


def _end_early(folder: RunFolder, report: ReportWriter, state: str, reason: str | None) -> None:
    try:
        with writing(folder.path):
            _mend_metrics(folder)
        if state != JobState.SUCCEEDED:  # in which case only the report is owed
            _keep_last_model(folder)
    except CoveyError:
        _erase_updates(folder)
        report.write(state, reason)
        raise
    end(folder, report, state, reason)


def _erase_updates(folder: RunFolder) -> None:
    """A private run keeps no update of a round that it has not finished."""
    with _warning_of_trouble(), writing(folder.path):
        if folder.journal.charges():
            folder.journal.erase_updates()


@contextmanager
def _warning_of_trouble() -> Iterator[None]:
    """Turn an error into a warning, so that it does not take the place of what has ended the run."""
    try:
        yield
    except CoveyError as error:
        logger.warning("%s: %s", NOT_ENDED, error)


def _mend_metrics(folder: RunFolder) -> None:
    """Put the journal's lines back if the file has lost or changed any. Those logged after the last loop stay."""
    path, committed = folder.path / METRICS, "".join(f"{line}\n" for line in folder.journal.lines()).encode()
    is_lent = path.is_symlink()  # to a Flower app, as a link to the app's own file
    written = path.read_bytes() if path.exists() and not is_lent else None
    if written is None or not written.startswith(committed):
        if written and sum(a != b for a, b in zip(written, committed, strict=False)) > _MOST_DAMAGED_BYTES:
            aside = path.with_name(f"app_{METRICS}")  # the app has put a file of its own in its place
            while os.path.lexists(aside):
                aside = aside.with_name(f"app_{aside.name}")
            path.replace(aside)
            written = None
        later = (written or b"")[len(committed) :].decode(errors="replace").splitlines()
        folder.rewrite_metrics()
        folder.append_metrics(line for line in later if line.startswith('{"round": ') and line.endswith("}"))


def _keep_last_model(folder: RunFolder) -> None:
    journal = folder.journal
    with writing(folder.path):
        checkpoints = journal.checkpoints()
        if not any(point.round for point in checkpoints.values()) or folder.has_model_of_last_commit():
            return
        last = checkpoints[max(checkpoints)]
        model = model_in(journal.states(last)["states"])
        if model:
            folder.save_model(model, interim=True)
            logger.info("%s holds the model of round %d, the last to be committed", MODEL, last.round)


def main() -> None:
    """`end_stopped_run` as a process. It is passed an open file with the arguments, and leaves the answer there."""
    terminal.show_log()
    with os.fdopen(int(sys.argv[-1]), "r+") as file:
        request = json.load(file)
        try:
            left_out = end_stopped_run(Path(request.pop("path")), **request)
        except CoveyError as error:
            logger.error("%s: %s", NOT_ENDED, error)
            sys.exit(os.EX_TEMPFAIL if isinstance(error, files.DiskError | files.InUse) else 1)
        file.seek(0)
        file.truncate()
        json.dump([client._asdict() for client in left_out], file)
