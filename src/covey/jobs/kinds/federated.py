"""Federated jobs: `covey run` on a coordinator."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from covey.core.console.reporting import goes_on, reported
from covey.core.console.terminal import say
from covey.core.errors import CoveyError, UsageError, counted, sample
from covey.core.storage import files, runs
from covey.federated.journal.participation import LeftOut
from covey.jobs import progress
from covey.jobs.app_files import AppFiles
from covey.jobs.bundles import JobBundles, temporary_bundles
from covey.jobs.submitting import follow_job, submit_job
from covey.jobs.tracking.trackers import Trackers
from covey.protocol.bundles import server_files
from covey.protocol.bundles.named_files import named_files
from covey.protocol.bundles.selection import FileSelection
from covey.protocol.client import following, pulling
from covey.protocol.client.following import patiently
from covey.protocol.client.link import Link, linked
from covey.protocol.reading import explained
from covey.protocol.specs import Bundle, FederatedSpec
from covey.protocol.states import METRICS, PULLED_MARK, JobState, checked_id
from covey.protocol.submission import Resume, Scheduling
from covey.runtimes.choice import check_holds, choose
from covey.runtimes.execution import requirements

# The names of what Python, transformers, SQLite and an import raise for a file that is not there.
_MISSING_FILE_ERRORS = ("FileNotFoundError", "OSError", "OperationalError", "ModuleNotFoundError")


@dataclass(frozen=True)
class FederatedSubmission:
    """A federated job, as `covey run` describes it.

    Attributes:
        name: The job's name.
        app: The files to send.
        fields: Those of the `FederatedSpec` that are not about files.
        scheduling: When it may run.
        resume: Asks to go on with an earlier job's run.
        runtime: The reference of the runtime to run in.
        key: The key to sign the code with.
    """

    name: str
    app: AppFiles
    fields: Mapping[str, Any]
    scheduling: Scheduling
    resume: Resume | None
    runtime: str | None
    key: Path | None


def run_on_coordinator(
    server: str, submission: FederatedSubmission, out: Path | None, trackers: Trackers, *, detach: bool
) -> None:
    """Submit an app. Unless detached, follow the job and fetch what it leaves, however it ends."""
    with linked(server) as link:
        resume = submission.resume
        earlier = _job_of(out) if out and resume else None
        if out:
            pulling.check_out(out, earlier, folders=())
        if resume and earlier:
            submission = replace(submission, resume=resume.model_copy(update={"job": earlier}))
        job, selection = _submit(link, server, submission)
        id, resumption = job["id"], job["resumption"]
        if resume and job["state"] == JobState.QUEUED:
            say(f"resuming job {resumption['jobs'][-1]}" if resumption else "there is no run to resume, so one starts")
        if detach:
            print(id)
            return
        if out and not pulling.holds_a_run(out, folders=()):
            _mark(out, id)  # now, so that --resume finds the job after a Ctrl-C
        with reported(goes_on(id)):
            job = _follow(link, id, trackers)
        if job["resumption"] and job["resumption"]["refused"]:
            raise UsageError(following.shown(job["reason"]))
        if out and earlier and resumption:
            _mark(out, id)
        left_out = [LeftOut(**client) for client in job["left_out"]]
        if job["state"] != JobState.SUCCEEDED:
            progress.say_left_out(left_out)
            _fetch_remains(link, job, out)
            _say_unsent(job, selection)
            raise CoveyError(f"job {id} {following.state_and_reason(job)}")
        out = out or runs.claim_out(submission.name)
        pulling.pull(link, id, out)
    progress.print_result(out, [json.loads(line) for line in (out / METRICS).read_text().splitlines()], left_out)


def _submit(link: Link, server: str, submission: FederatedSubmission) -> tuple[Any, FileSelection]:
    """Build the spec, and queue it. Return the job, and which files were sent with it."""
    app = submission.app
    runtime = choose(submission.runtime, server) if submission.runtime else None
    needs = requirements.declared_in(app.file.path, app.file.source)  # a mistake in them is better heard of now
    if runtime:
        check_holds(runtime, needs)
    selection = app.select()
    app.advise_on_settings(selection)
    with app.bundled(selection) as archive, temporary_bundles() as bundles:
        code = Bundle(digest=bundles.add(archive, counted(len(selection.sent), "file")), runtime=runtime)
        for_server = {setting: _pack_server_file(bundles, path) for setting, path in app.for_server.items()}
        with explained("spec"):
            spec = FederatedSpec(**submission.fields, bundle=code, server_files=for_server)
        link.call("GET", f"/v1/uploads/{code.digest}")  # a wrong address is an error, not something to wait out
        job = submit_job(
            link, submission.name, spec, bundles, submission.scheduling, resume=submission.resume, key=submission.key
        )
    return job, selection


def _pack_server_file(bundles: JobBundles, path: Path) -> str:
    archive = bundles.new_path()
    server_files.pack(path, archive)
    return bundles.add(archive, f"{path.name} to the server function alone")


def _follow(link: Link, id: str, trackers: Trackers) -> Any:
    """Show the job's rounds and feed the trackers. Return the job once it has ended."""
    say(f"job {id}")
    with trackers.following_job(link.url, following.current(link, id)) as ending, progress.shown() as shown:
        job = follow_job(link, id, write=shown.relay)
        ending.state = job["state"]
    return job


def _job_of(out: Path) -> str | None:
    """The job whose outputs a folder holds, or is waiting for."""
    with files.using(out):
        mark = out / PULLED_MARK
        return checked_id(mark.read_text(errors="replace")) if mark.is_file() else None


def _mark(out: Path, id: str) -> None:
    with files.using(out):
        out.mkdir(parents=True, exist_ok=True)
        (out / PULLED_MARK).write_text(id)


def _fetch_remains(link: Link, job: Mapping[str, Any], out: Path | None) -> None:
    """Fetch the outputs of a job that did not succeed. Trouble with that must not hide why it did not."""
    try:
        if patiently(lambda: link.call("GET", f"/v1/jobs/{job['id']}/outputs")):
            out = out or runs.claim_out(job["name"])
            pulling.pull(link, job["id"], out)
            say(f"what it had finished is in {out}")
    except (CoveyError, OSError) as error:
        say(str(error))


def _say_unsent(job: Mapping[str, Any], selection: FileSelection) -> None:
    """If a job has missed a file, name those that have stayed here: the ones that its code names, or else all.

    We cannot tell which it has missed, since a node keeps an exception's message to itself.
    """
    reasons = [job["reason"] or "", *(client["reason"] for client in job["left_out"])]
    if not any(error in reason for error in _MISSING_FILE_ERRORS for reason in reasons):
        return
    program = selection.program
    named = set(map(program.name_of, named_files(program.sources, program.root, program.words)))
    names = sorted(named.intersection(selection.withheld))
    if names:
        how = program.how_to_include(names[0])
        say(f"the app names files beside it that were not sent: {sample(names)}. To send one, add {how}")
    else:
        for line in selection.listed():
            say(line)
