"""`covey launch --resume` on a coordinator: finding the job that is to go on, from the files that it has there."""

import hashlib
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from covey.core.console.terminal import say
from covey.core.secrets.secret_finder import hide_urls
from covey.core.storage import files, places, private_files, runs
from covey.jobs import connection, resuming
from covey.jobs.bundles import JobBundles
from covey.protocol.client.following import patiently
from covey.protocol.client.link import Link, Rejected
from covey.protocol.client.pulling import awaited_job
from covey.protocol.parameters import JobParameters
from covey.protocol.states import CHECKPOINTS, KEPT_FOLDERS, PULLED_MARK, UNFINISHED, WORK, JobKind
from covey.protocol.submission import Resume


@dataclass(frozen=True)
class ResumableJob:
    """An elastic job that can go on under its own id.

    Attributes:
        id: Its id.
        has_ended: If not, it is only followed.
        out: The folder or URL for its outputs, if it has one yet.
        parameters: Those that a resume must have, if there is anything to go on from. A URL has its own record.
        modified: When each of its files on the coordinator was written, in nanoseconds since the epoch.
        log_size: The bytes of its log so far.
    """

    id: str
    has_ended: bool
    out: str | None
    parameters: JobParameters | None
    modified: dict[str, int]
    log_size: int

    def request(self, bundles: JobBundles, code: str | None) -> Resume:
        """Ask for the resume. Where its working folder and the new code have a file of one name, the newer counts."""
        sent = {f"{WORK}/{name.as_posix()}": path for name, path in bundles.contents(code).items()}
        shared = sorted(sent.keys() & self.modified.keys())
        return Resume(
            job=self.id, outdated=[name for name in shared if sent[name].stat().st_mtime_ns >= self.modified[name]]
        )


def remember(name: str, id: str) -> None:
    """Note the job that was launched with no `--out`, for a later `--resume` with none in the same working folder.

    The coordinator could not tell which that is: many projects have a `train.py`, and a team may share a token.
    """
    with suppress(OSError):
        path = _note_of_latest(name)
        private_files.private_folder(path.parent)
        with files.replacing(path) as draft:
            draft.write_text(id)


def find(server: str, name: str, out: str | None) -> ResumableJob | None:
    """The job that `--resume` means. None says that a new job has to go on from the folder or the URL."""
    with connection.connected(server) as link:
        if out and "://" in out:
            job = _get(link, f"/v1/resumable?{urlencode({'out': hide_urls(out)})}")
            return _resumable(link, job, out, {}) if job else None
        folder = places.expanded(out) if out else runs.default_out(name, resume=True)
        with files.using(folder):
            job = _job_named_in(link, folder / PULLED_MARK)
            latest = None if out else _job_named_in(link, _note_of_latest(name))
            if latest and not (job and job["id"] == latest["id"]) and _is_later(link, latest["submitted"], folder):
                outputs = _outputs(link, latest)  # it was detached, or has left nothing
                return _resumable(link, latest, None, outputs) if _can_go_on(latest, outputs) else None
            if not job:
                return None
            outputs = _outputs(link, job)
            if not _can_go_on(job, outputs):
                return None
            objection = _objection(link, folder, job, outputs)
            if objection:
                say(f"{objection}, so a new job goes on from the folder's files")
                return None
            return _resumable(link, job, str(folder), outputs)


def _note_of_latest(name: str) -> Path:
    key = hashlib.sha256(os.fsencode(f"{Path.cwd()}\0{name}")).hexdigest()[:24]
    return places.state() / "launches" / key


def _job_named_in(link: Link, path: Path) -> Any:
    """The elastic job whose id is in this file, if this coordinator has it and keeps its files."""
    id = path.read_text(errors="replace") if path.is_file() else ""
    if not (id.isascii() and id.isalnum()):
        return None
    try:
        job = _get(link, f"/v1/jobs/{id}")
    except Rejected as error:
        if error.status not in (404, 422):
            raise
        return None
    return job if job["kind"] == JobKind.ELASTIC and not job["spec"]["out"] else None


def _can_go_on(job: Any, outputs: dict[str, Any]) -> bool:
    """A checkpoint that was sent with a job is deleted at its end, so the job must have written one of its own."""
    has_checkpoint = any(name.startswith(f"{CHECKPOINTS}/step-") for name in outputs)
    return job["state"] in UNFINISHED or has_checkpoint or not job["spec"]["checkpoints"]


def _objection(link: Link, folder: Path, job: Any, outputs: dict[str, Any]) -> str | None:
    """Why going on with the folder's job would replace another's outputs, or start from other files than these."""
    id, has_ended = job["id"], job["state"] not in UNFINISHED
    if not awaited_job(folder):
        details = _get(link, f"/v1/jobs/{id}/pull")
        if has_ended and not details["is_yours"]:
            return f"{folder} has the outputs of job {id}, which was submitted by {job['submitter']}"
        if details["resumed"] and _is_later(link, details["resumed"], folder / PULLED_MARK):
            return f"job {id} has been resumed from elsewhere since it wrote to {folder}"
    if has_ended and _has_changed(link, folder, job, outputs):
        return f"{folder} has changed since job {id} wrote to it"
    return None


def _has_changed(link: Link, folder: Path, job: Any, outputs: dict[str, Any]) -> bool:
    """Whether the user, or a run on this machine, has written or deleted any of the job's files in the folder."""
    mark = folder / PULLED_MARK
    marked = mark.stat().st_ctime_ns
    for path in resuming.outputs_in(folder, KEPT_FOLDERS):
        status, theirs = path.stat(), outputs.get(path.relative_to(folder).as_posix())
        is_theirs = theirs and (theirs["size"], theirs["modified"]) == (status.st_size, status.st_mtime_ns)
        if status.st_ctime_ns > marked and not is_theirs:
            return True
    has_had_all = not (awaited_job(folder) or _is_later(link, job["ended"], mark))
    return has_had_all and not all((folder / name).exists() for name in outputs)


def _is_later(link: Link, moment: str, path: Path) -> bool:
    """Whether a moment by the coordinator's clock is after the last change to a path here, or there is no such path."""
    if not path.exists():
        return True
    age = time.time() - path.stat().st_mtime
    now = datetime.fromisoformat(_get(link, "/v1/me")["time"])
    return (now - datetime.fromisoformat(moment)).total_seconds() < age


def _outputs(link: Link, job: Any) -> dict[str, Any]:
    return {output["name"]: output for output in _get(link, f"/v1/jobs/{job['id']}/outputs")}


def _resumable(link: Link, job: Any, out: str | None, outputs: dict[str, Any]) -> ResumableJob:
    id, has_ended = job["id"], job["state"] not in UNFINISHED
    parameters = _get(link, f"/v1/jobs/{id}/pull")["parameters"] if outputs or not has_ended else None
    return ResumableJob(
        id=id,
        has_ended=has_ended,
        out=out,
        parameters=JobParameters(**parameters) if parameters else None,
        modified={name: output["modified"] or 0 for name, output in outputs.items()},
        log_size=_get(link, f"/v1/jobs/{id}/log?tail=0")["offset"],
    )


def _get(link: Link, path: str) -> Any:
    return patiently(partial(link.call, "GET", path))
