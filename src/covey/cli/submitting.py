"""`covey run` on a coordinator: bundle the app, submit it, and follow it."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from covey.cli import progress
from covey.cli.reporting import goes_on, reported
from covey.cli.tracking.feeds import Trackers
from covey.core import files, runs
from covey.core.blobs import digest_of
from covey.core.errors import CoveyError, UsageError, counted, sample
from covey.core.sources import local_sources
from covey.core.terminal import printable, say
from covey.federated.participation import LeftOut
from covey.federated.source import AppFile
from covey.protocol import bundle, following, packing, pulling, signing
from covey.protocol.configs import config_files, named_files
from covey.protocol.following import patiently
from covey.protocol.link import Link, Rejected, linked
from covey.protocol.runtimes import Runtime
from covey.protocol.specs import Bundle
from covey.protocol.states import METRICS, PULLED_MARK, State, checked_id, new_id
from covey.protocol.transfers import upload
from covey.runtimes import requirements
from covey.runtimes.choice import check_holds, choose


def deploy(
    server: str,
    app: Path,
    file: AppFile,
    request: dict[str, Any],
    runtime: str | None,
    key: Path | None,
    out: Path | None,
    detach: bool,
    trackers: Trackers,
) -> None:
    """Submit an app. Unless detached, follow the job and fetch what it leaves, however it ends."""
    with linked(server) as link:
        earlier = _job_of(out) if out and "resume" in request else None
        if out:
            pulling.check_out(out, earlier, folders=())
            request = {**request, "resume": {**request["resume"], "job": earlier}} if earlier else request
        job, sent = _submit(link, app, file, request, choose(runtime, server) if runtime else None, key)
        id, resumption = job["id"], job["resumption"]
        if "resume" in request and job["state"] == State.QUEUED:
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
        if job["state"] != State.SUCCEEDED:
            progress.say_left_out(left_out)
            _fetch_remains(link, job, out)
            _say_unsent(job, file, sent)
            raise CoveyError(f"job {id} {following.state_and_reason(job)}")
        out = out or runs.claim_out(request["name"])
        pulling.pull(link, id, out)
    progress.print_result(out, [json.loads(line) for line in (out / METRICS).read_text().splitlines()], left_out)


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
    """Fetch what a job has left that did not succeed. Trouble with that must not hide why it did not."""
    try:
        if patiently(lambda: link.call("GET", f"/v1/jobs/{job['id']}/outputs")):
            out = out or runs.claim_out(job["name"])
            pulling.pull(link, job["id"], out)
            say(f"what it had finished is in {out}")
    except (CoveyError, OSError) as error:
        say(str(error))


def _say_unsent(job: Mapping[str, Any], file: AppFile, sent: list[Path]) -> None:
    """If a job has missed a file, name those that its code names and that have stayed here.

    We cannot tell which it has missed, since a node keeps an exception's message to itself.
    """
    reasons = [job["reason"] or "", *(client["reason"] for client in job["left_out"])]
    if any(FileNotFoundError.__name__ in reason for reason in reasons):
        root, sources = file.path.parent.resolve(), [path for path in sent if path.suffix == ".py"]
        unsent = named_files(sources, root, job["spec"]["settings"].values()) - {path.resolve() for path in sent}
        if names := sorted(str(path.relative_to(root)) for path in unsent):
            say(
                f"the app names files beside it that were not sent: {printable(sample(names))}. To send them, give "
                "`covey run` the app's folder; that leaves out only secrets and what .gitignore names"
            )


def _submit(
    link: Link, given: Path, file: AppFile, request: Mapping[str, Any], runtime: Runtime | None, key: Path | None
) -> tuple[Any, list[Path]]:
    """Return the job, and the files that were sent with it."""
    needs = requirements.declared_in(file.path, file.source)  # a mistake in them is better heard of now
    if runtime:
        check_holds(runtime, needs)
    with bundled(given, file) as (archive, paths):
        digest, size = digest_of(archive)
        code = Bundle(digest=digest, runtime=runtime)
        if key:
            code.signer, code.signature = signing.sign(code.signed(), key)
        link.call("GET", f"/v1/uploads/{digest}")  # a wrong address is an error, not something to wait out
        say(f"sending {counted(len(paths), 'file')}, {size / 1e3:,.0f} kB")
        patiently(lambda: upload(link, archive, digest))
    submission = {
        **request,
        "id": new_id(),
        "spec": {**request["spec"], "bundle": code.model_dump(mode="json", exclude_none=True)},
    }
    try:
        return patiently(lambda: link.call("POST", "/v1/jobs", submission)), paths
    except Rejected as error:
        if error.status == 409 and "resume" in request:
            raise UsageError(str(error)) from None
        raise


@contextmanager
def bundled(given: Path, file: AppFile) -> Iterator[tuple[Path, list[Path]]]:
    """A folder goes whole; a file goes with what it imports, not with all that lies near it."""
    root = file.path.parent
    if given.is_dir():
        paths = packing.choose(root)
    else:
        sources = local_sources(file.path, root)
        paths = sorted({*sources, *config_files(sources, root), *root.glob("pyproject.toml")})
    with tempfile.TemporaryDirectory(prefix="covey-") as folder:
        if stand_in := None if file.path.exists() else Path(folder, "entry"):  # as for a Flower app
            stand_in.write_bytes(file.text)
        bundle.pack(root, paths, file.path, archive := Path(folder, "bundle"), stand_in)
        yield archive, paths


def _follow(link: Link, id: str, trackers: Trackers) -> Any:
    """Return the job once it has ended."""
    say(f"job {id}")
    with trackers.following_job(link.url, following.current(link, id)) as ending:
        with progress.shown() as shown:
            for _ in following.narrate(link, id, shown.relay):
                pass
        ending.state = (job := following.current(link, id))["state"]
    return job
