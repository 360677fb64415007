"""Taking an app from its folder to its model, on any fleet."""

import json
import logging
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.core.errors import CoveyError, UsageError, sample
from covey.core.storage import private_files
from covey.core.values.arrays import Arrays
from covey.federated.definition import AppDefinition
from covey.federated.exchange.fold import GROUPING
from covey.federated.fleet import Fleet
from covey.federated.journal import participation
from covey.federated.journal.commits import CommitTracker, RoundListener
from covey.federated.journal.data_files import DATA_FILES, DataFiles
from covey.federated.journal.database import FORCED, SAVED_MODEL
from covey.federated.journal.hidden_state.guard import AlreadyFinished
from covey.federated.journal.run_folder import ResumeRefused, RunFolder, as_model, claim, writing
from covey.federated.journal.timeline import SECRET_FAILURES, is_timeline
from covey.federated.lifecycle import ending
from covey.federated.lifecycle.identity import EARLIER_IDENTITIES, RunIdentity, differences, sealed
from covey.federated.lifecycle.interrupts import noticing_interrupts
from covey.federated.lifecycle.report import ReportWriter, is_report
from covey.federated.privacy.ledger import RELEASED
from covey.federated.run import Run
from covey.protocol.states import JOURNAL, METRICS, MODEL, REPORT, TIMELINE, JobState, new_id

logger = logging.getLogger("covey")


@dataclass(frozen=True)
class Outcome:
    """What a finished run gives back: its model, its metrics, and the clients that it has left out."""

    model: Arrays | None
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl
    left_out: Sequence[participation.LeftOut] = ()

    def __repr__(self) -> str:
        model = "no model" if self.model is None else f"a model of {len(self.model)} arrays"
        return f"<Outcome: {model}, last metrics {self.metrics[-1] if self.metrics else None}>"


@contextmanager
def open_run(
    out: Path,
    identity: RunIdentity,
    *,
    resume: bool,
    force: bool,
    restart: bool = False,
    site_configs: Iterable[Mapping[str, Any]] = (),
) -> Iterator[RunFolder]:
    """Claim the folder for a new run, or for the rest of the run that it holds.

    `force` is the user's word to go on whatever has changed. `restart` is for a job that resumes by itself: its code
    and settings are known to be the same, though a default such as the time of day may look different.
    """
    with claim(out, resume) as folder, ExitStack() as stack:
        journal = folder.journal
        if journal.was_migrated:
            with writing(folder.path):
                folder.adopt_model()
        old = sealed(journal.recall("identity"))
        last_commit = journal.last_commit()
        as_found = {
            key: journal.recall(key) for key in ("identity", EARLIER_IDENTITIES, DATA_FILES, FORCED, SAVED_MODEL)
        }
        data = DataFiles(journal, [identity["settings"], *site_configs], is_forced=force)
        stack.callback(data.close)
        identity = sealed(identity, like=old)
        with writing(folder.path):
            if old is None:
                data.record({"grouping": GROUPING, "identity": identity})
                for path, is_ours in ((folder.path / TIMELINE, is_timeline), (folder.path / REPORT, is_report)):
                    if is_ours(path):  # of a run that failed in its first round
                        path.unlink()
            else:
                _take_over(folder, old, identity, data.changed(), force, restart)
                data.record()
            journal.sweep()
        folder.is_forced, folder.before_commit = force, data.drop_outputs
        # A finished run's has more lines than the journal, which must outlast a resume that is refused later on.
        if not ((folder.path / METRICS).exists() and folder.has_model_of_last_commit()):
            folder.rewrite_metrics()
        try:
            try:
                yield folder
            finally:
                with suppress(OSError, sqlite3.Error):
                    data.drop_outputs(at_once=True)
        except Exception as error:
            # With nothing to keep, do not stand in the way of the same command after a fix. Privacy spent is kept.
            has_results = journal.checkpoints() or any(journal.lines()) or (folder.path / MODEL).exists()
            if old is None and not has_results and not journal.recall(RELEASED):
                (folder.path / METRICS).unlink(missing_ok=True)
                has_asked = (folder.path / TIMELINE).exists() or journal.charges()
                if isinstance(error, UsageError) and not has_asked and is_report(folder.path / REPORT):
                    (folder.path / REPORT).unlink()  # bad input leaves nothing
                _remove_journal(journal.folder)
                with suppress(OSError):
                    folder.path.rmdir()
            elif force and old is not None and journal.last_commit() == last_commit:
                with suppress(OSError, sqlite3.Error):  # no round has run with the changes, so the run is as it was
                    journal.record_all(as_found)
            raise
        finally:
            with suppress(OSError):
                journal.sweep()


def _remove_journal(journal: Path) -> None:
    """Remove a journal, but for its log of secret failures, which alone says why the run has failed."""
    # In one step, since a part of a journal would look like a damaged one.
    removed = journal.rename(journal.with_name(f".removed-{new_id()}"))
    if (removed / SECRET_FAILURES).exists():
        with suppress(OSError):
            private_files.private_folder(journal)
            (removed / SECRET_FAILURES).rename(journal / SECRET_FAILURES)
    shutil.rmtree(removed, ignore_errors=True)


def _take_over(
    folder: RunFolder, old: RunIdentity, new: RunIdentity, changed_data: list[str], force: bool, restart: bool
) -> None:
    """Refuse to go on with a different run, or else record how it has been changed."""
    journal = folder.journal
    rounds = [checkpoint.round for checkpoint in journal.checkpoints().values()]
    changes = differences(old, new, max(rounds, default=0))
    objections = [] if restart else list(changes)
    if changed_data and rounds:
        objections.append(f"the data has changed: {sample(changed_data)}")
    if objections and not force:
        raise ResumeRefused(
            f"{folder.path} holds a different run: {'; '.join(objections)}. "
            "Add --force to go on from its last round anyway, or choose another --out"
        )
    if force:
        journal.record(FORCED, (journal.recall(FORCED) or 0) + 1)
    if changes and not restart:
        journal.forget_sites()
    if objections and rounds:
        earlier = journal.recall(EARLIER_IDENTITIES) or []
        if not earlier or earlier[-1]["until"] != sum(rounds):  # or else no round has run under `old`
            journal.record(EARLIER_IDENTITIES, [*earlier, {"identity": old, "until": sum(rounds)}])
    if force or old != new:
        folder.reopen_result()
    journal.record("identity", new)


def run_server_function(
    app: AppDefinition,
    fleet: Fleet,
    folder: RunFolder,
    seed: int,
    settings: Mapping[str, Any],
    progress: RoundListener | None,
    report: ReportWriter,
) -> Outcome:
    """Call the server function. However that ends, leave the run's model and its report."""
    report.describe(app._origin(settings))
    commits = CommitTracker(folder, fleet, progress, report.refresh)
    with ending.running(folder, report):
        model = _call_server(app, fleet, folder, seed, settings, commits)
    ending.end(folder, report, ending.INTERRUPTED if commits.interrupted else JobState.SUCCEEDED)
    with (folder.path / METRICS).open() as lines:
        return Outcome(model, [json.loads(line) for line in lines], participation.left_out(folder.journal))


def _call_server(
    app: AppDefinition,
    fleet: Fleet,
    folder: RunFolder,
    seed: int,
    settings: Mapping[str, Any],
    commits: CommitTracker,
) -> Arrays | None:
    run = Run(fleet, folder, commits, seed, folder.journal.recall("grouping"))
    try:
        try:
            with noticing_interrupts(commits.interrupt), app._running():
                returned = app._server_function()(run, **settings)
        except AlreadyFinished:
            logger.info("the run has finished already, and stays as it is")
            participation.check_sites(folder.journal)
            return folder.load_model()
        except SystemExit as stop:
            raise CoveyError(stop.code if isinstance(stop.code, str) else f"the app called exit({stop.code})") from None
        commits.finish()
    finally:
        commits.abandon()
    model = None if returned is None else _save_result(folder, as_model(returned), commits)
    if model is None and _has_trained_in_vain(folder):
        logger.warning("the server function has returned nothing, so no model is saved; end it with `return model`")
    if commits.interrupted:
        logger.warning("interrupted; %s", folder.resume_advice())
    else:
        participation.check_sites(folder.journal)
    return model


def _has_trained_in_vain(folder: RunFolder) -> bool:
    """Whether there have been rounds, and the folder has only the files that every run leaves."""
    has_rounds = any(checkpoint.round for checkpoint in folder.journal.checkpoints().values())
    return has_rounds and {path.name for path in folder.path.iterdir()} <= {JOURNAL, METRICS, REPORT, TIMELINE}


def _save_result(folder: RunFolder, model: Arrays, commits: CommitTracker) -> Arrays:
    """A finished run that is resumed with nothing changed keeps its model: no round has made a better one."""
    saved = folder.saved_model()
    if not (saved and saved.is_result and commits.loop):
        folder.save_model(model, is_result=not commits.interrupted)
        return model
    kept = folder.load_model()
    if kept.keys() != model.keys() or any(kept[name].tobytes() != model[name].tobytes() for name in kept):
        logger.warning(
            "the server function has returned another model than when this run finished, though no round has run "
            "since. The finished run's stays; --force would replace it"
        )
    return kept
