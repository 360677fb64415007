"""What custom and elastic jobs share: choosing the folder for their outputs, and keeping it fit for a resume."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.core.storage import files, places, remote, runs
from covey.jobs import connection, resuming
from covey.jobs import options as read
from covey.jobs.bundles import JobBundles, url_of
from covey.jobs.handle import Job
from covey.jobs.same_job import ResumableJob
from covey.jobs.submitting import submission_message, submit_job
from covey.protocol.client import pulling
from covey.protocol.client.link import Rejected
from covey.protocol.job_files.parameter_record import ParameterRecord
from covey.protocol.specs import CustomSpec, ElasticSpec, ReplicatedSpec
from covey.protocol.states import AWAITED_MARK, KEPT_FOLDERS, PULLED_MARK, JobState
from covey.protocol.submission import Scheduling, Submission


@dataclass(frozen=True)
class ReplicatedSubmission:
    """A custom or an elastic job that is being submitted: all of it but its spec, which is still being built."""

    name: str
    scheduling: Scheduling
    secrets: Mapping[str, str]
    bundles: JobBundles

    def check(self, spec: ReplicatedSpec) -> None:
        """Validate the job as the coordinator will, so that a mistake is heard of before anything is made."""
        Submission.model_validate(submission_message(self.name, spec, self.scheduling, self.secrets))

    def submit(
        self,
        spec: CustomSpec | ElasticSpec,
        given: Mapping[str, Any],
        server: str | None,
        out: Path | str | None,
        code: str | None,
    ) -> tuple[Job, str | None]:
        """Queue the job, unless it would resume with other parameters. Return it, and its `misfit_of`.

        `given` has the options of `submit()`, and `code` is the bundle that the job starts in.
        """
        folder = out if isinstance(out, Path) else None
        writes_here = self.bundles.stays_here and bool(remote.local_path(spec.out or ""))
        if writes_here:
            folder = remote.local_path(spec.out or "")
        record = self._record(spec, given, folder, code, writes_here)
        is_forced = read.is_forced(given)
        # Where the files are sent or kept for the job, it is known whether there are any to go on from.
        earlier = [spec.earlier_files, spec.checkpoints if isinstance(spec, ElasticSpec) else None]
        count = sum(len(self.bundles.contents(bundle)) for bundle in earlier)
        if folder and given.get("resume") and not is_forced and (writes_here or count):
            record.check(folder)
        if folder and given.get("resume") and server:
            resuming.announce(folder, count)
        if not writes_here:
            spec = spec.model_copy(update={"parameters": record.parameters, "force": is_forced})
        elif folder and (spec.resume or not pulling.holds_a_run(folder, KEPT_FOLDERS)):  # or its node refuses it
            with files.using(folder):
                folder.mkdir(parents=True, exist_ok=True)
                record.parameters.write(folder)
                (folder / AWAITED_MARK).unlink(missing_ok=True)
        with connection.connected(server, self.scheduling.engine) as link:
            queued = submit_job(
                link, self.name, spec, self.bundles, self.scheduling, secrets=self.secrets, key=given.get("sign")
            )
        job = Job._submitted(queued["id"], server, self.scheduling.engine, out)
        if folder and server:
            resuming.mark(folder, job.id)
        elif folder and given.get("resume") and not writes_here:
            (folder / PULLED_MARK).write_text(job.id)
        if writes_here:
            job._watcher = record.watch(job._has_ended)
        return job, queued.get("misfit")

    def resume(
        self, earlier: ResumableJob, spec: ElasticSpec, given: Mapping[str, Any], server: str, out: Path | str | None
    ) -> Job:
        """Have a job go on under its id, unless it had other parameters. The arguments are those of `submit`."""
        folder, is_forced = out if isinstance(out, Path) else None, read.is_forced(given)
        record = self._record(spec, given, folder, spec.code, writes_here=False)
        if earlier.parameters and not is_forced:
            record.check_against(earlier.parameters.encode(), folder or f"job {earlier.id}")
        spec = spec.model_copy(update={"parameters": record.parameters, "force": is_forced})
        request, key = earlier.request(self.bundles, spec.code), given.get("sign")
        with connection.connected(server) as link:
            try:
                queued = submit_job(
                    link, self.name, spec, self.bundles, self.scheduling, secrets=self.secrets, resume=request, key=key
                )
            except Rejected as error:
                if error.status == 409:
                    raise UsageError(str(error)) from None
                raise
        is_resumed = earlier.has_ended or queued["state"] == JobState.QUEUED
        say(f"resuming job {earlier.id}" if is_resumed else f"job {earlier.id} is still {queued['state']}")
        if folder:
            resuming.mark(folder, earlier.id)
        job = Job._submitted(earlier.id, server, self.scheduling.engine, out)
        job._log_offset = earlier.log_size if is_resumed else 0
        return job

    def _record(
        self, spec: ReplicatedSpec, given: Mapping[str, Any], out: Path | None, code: str | None, writes_here: bool
    ) -> ParameterRecord:
        """The record of the job's arguments and data, which a resume is compared with."""
        options: dict[str, Any] = {"args": spec.args}
        options["inputs"] = {name: read.word(place, "inputs") for name, place in read.table(given, "inputs").items()}
        directory = None
        if isinstance(spec, CustomSpec):
            options |= {"hyperparameters": spec.hyperparameters, "env": spec.env}
            directory = spec.directory
        if directory and writes_here:
            return ParameterRecord(options, self.secrets, out, directory=Path(directory))
        sent = self.bundles.contents(code).values()
        return ParameterRecord(options, self.secrets, out, sent=sent, directory=self.bundles.root(code))


def choose_out(given: dict[str, Any], name: str, *, is_here: bool) -> Path | str | None:
    """Check or make the place for a job's outputs: a folder on this machine, or a URL.

    None leaves them with the coordinator. `is_here` says that the job's coordinator is a private one.
    """
    resume, place = given.get("resume", False), read.word(given.get("out", ""), "out")
    if not isinstance(resume, bool):
        raise UsageError("resume takes true or false")
    if "://" in place or not (place or is_here or resume):
        return place or None
    with files.using(Path(place)):
        if not (place or resume):
            return runs.claim_out(name)
        out = places.expanded(place) if place else runs.default_out(name, resume=True)
        if not is_here:
            if not resume:
                pulling.check_out(out, None)
        elif pulling.holds_a_run(out, KEPT_FOLDERS) and not resume:
            raise UsageError(
                f"{out} holds another run; go on from its checkpoints with --resume, or choose another --out"
            )
        elif resume and not pulling.holds_a_run(out, KEPT_FOLDERS):
            say(f"{out} {pulling.NOTHING_TO_RESUME}")
        out.mkdir(parents=True, exist_ok=True)
    return out


def out_fields(out: Path | str | None, given: Mapping[str, Any], *, in_place: bool) -> dict[str, Any]:
    """The fields of a spec that have the nodes write to the place that `choose_out` has given, if they can reach it."""
    if isinstance(out, str):
        return {"out": out, "resume": bool(given.get("resume"))}
    # Whatever a folder here holds, `choose_out` has allowed it.
    return {"out": url_of(out), "resume": True} if out and in_place else {}
