"""`covey run --resume`: a new job that goes on with the run of a job that has ended.

The jobs of one run form a line, and only the last can be resumed. The journal moves along that line and is never
copied, so a run has one privacy ledger. Each job keeps the outputs that it ended with.
"""

import shutil
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from covey.coordinator.home import CoordinatorFolder, CoordinatorJobFolder
from covey.coordinator.job_files.archive import read_index
from covey.coordinator.store.database import Conflict
from covey.core.errors import sample
from covey.core.storage import files
from covey.core.storage.blobs import digest_of
from covey.protocol.messages import JobInfo, Resumption
from covey.protocol.specs import FederatedSpec
from covey.protocol.states import JOURNAL, METRICS, RESUMABLE_DAYS, UNFINISHED
from covey.protocol.submission import Submission


def oldest_resumable() -> datetime:
    """A run whose last job ended before this cannot be resumed, so nodes may delete what they hold for it."""
    return datetime.now(UTC) - timedelta(days=RESUMABLE_DAYS)


def resumption_of(home: CoordinatorFolder, last: JobInfo, submission: Submission) -> Resumption | None:
    """How a submission goes on from the last job of a run. None means from the start; `Conflict` says why it cannot."""
    assert submission.resume
    anew = "To start anew, leave out --resume"
    if not (isinstance(last.spec, FederatedSpec) and isinstance(submission.spec, FederatedSpec)):
        raise Conflict(f"job {last.id} is not a federated job. {anew}")
    if last.state in UNFINISHED:
        raise Conflict(f"job {last.id} is still {last.state}, as a different run; `covey cancel {last.id}` ends it")
    jobs = [*(last.resumption.jobs if last.resumption else ()), last.id]
    if not _journal_of(home, jobs):
        if any((home.job(id).run / METRICS).exists() for id in jobs):
            raise Conflict(f"the journal of job {last.id} is missing from the coordinator's folder. {anew}")
        return None
    if not last.nodes and not last.resumption:
        raise Conflict(
            f"job {last.id} ran on devices, which keep nothing of a job that has ended, so it cannot be resumed. "
            f"`covey pull {last.id}` fetches its last model. {anew}"
        )
    if submission.spec.on == "devices":
        raise Conflict(f"job {last.id} ran on nodes, and cannot go on with devices. {anew}")
    if last.ended and last.ended < oldest_resumable():
        raise Conflict(
            f"job {last.id} ended over {RESUMABLE_DAYS} days ago, and nodes keep a run's state no longer than that. "
            f"`covey pull {last.id}` fetches its last model. {anew}"
        )
    nodes, clients = last.nodes or (last.resumption.nodes if last.resumption else []), submission.spec.clients
    is_same = clients == len(nodes) if isinstance(clients, int) else set(clients) == set(nodes)
    if nodes and not (is_same or submission.resume.force):
        now = clients if isinstance(clients, int) else sample(sorted(clients))
        raise Conflict(
            f"job {last.id} holds a different run: the clients were {sample(nodes)}, now {now}. "
            f"Add --force to go on from its last round anyway. {anew}"
        )
    return Resumption(jobs=jobs, nodes=nodes if is_same else [], force=submission.resume.force)


def hand_over(home: CoordinatorFolder, job: JobInfo) -> None:
    """Give a job the folder of the run that it resumes. The journal moves last, so a crash only makes this repeat."""
    journal = _journal_of(home, job.resumption.jobs) if job.resumption else None
    if journal:
        source, target = journal.parent, home.job(job.id).run
        for folder in (*home.job(job.id).beside_run(), target):
            files.remove_tree(folder, ignore_errors=True) if folder.is_dir() else folder.unlink(missing_ok=True)
        _copy([path for path in source.glob("[!.]*") if path != journal], target)
        _copy(CoordinatorJobFolder(source.parent).beside_run(), target.parent)
        _drop_damaged(CoordinatorJobFolder(source.parent), home.job(job.id))
        journal.rename(target / JOURNAL)
        files.sync(target, target.parent, source)


def _drop_damaged(earlier: CoordinatorJobFolder, folder: CoordinatorJobFolder) -> None:
    """A damaged output must not get a new checksum when this job ends."""
    recorded, copies = read_index(earlier.files / "index.json"), folder.outputs()
    for name in sorted(recorded.keys() & copies.keys()):
        if digest_of(copies[name])[0] != recorded[name].digest:
            copies[name].unlink()
            folder.append_log("coordinator", f"{name} of job {earlier.path.name} is damaged, and is not carried over")


def _copy(paths: Iterable[Path], folder: Path) -> None:
    """Durably, and with a full disk's own error, which `shutil.copytree` would turn into text."""
    folder.mkdir(exist_ok=True)
    for path in paths:
        if path.is_symlink():
            shutil.copy2(path, folder, follow_symlinks=False)
        elif path.is_dir():
            _copy(path.iterdir(), folder / path.name)
        elif path.is_file():
            files.sync(Path(shutil.copy2(path, folder)))
    files.sync(folder)


def _journal_of(home: CoordinatorFolder, jobs: list[str]) -> Path | None:
    return next(filter(Path.is_dir, (home.job(id).run / JOURNAL for id in jobs)), None)
