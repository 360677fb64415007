"""The last steps of submitting a custom or an elastic job."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.core import files, remote
from covey.jobs import options as read
from covey.jobs import resuming, venue
from covey.jobs.handle import Job
from covey.jobs.parcels import Parcels
from covey.protocol import pulling, signing
from covey.protocol.following import patiently
from covey.protocol.parameter_record import ParameterRecord
from covey.protocol.specs import CustomSpec, ElasticSpec, ReplicatedSpec
from covey.protocol.states import AWAITED_MARK, KEPT_FOLDERS, PULLED_MARK, new_id
from covey.protocol.submission import Scheduling, Submission


@dataclass(frozen=True)
class Envelope:
    """All that goes with a spec."""

    name: str
    scheduling: Scheduling
    secrets: Mapping[str, str]
    parcels: Parcels

    def check(self, spec: ReplicatedSpec) -> None:
        """So that a mistake is heard of before anything is started, or any folder is made."""
        Submission.model_validate(self._around(spec))

    def submit(
        self,
        spec: CustomSpec | ElasticSpec,
        given: Mapping[str, Any],
        server: str | None,
        out: Path | str | None,
        code: str | None,
    ) -> tuple[Job, str]:
        """Queue the job, unless it would resume with other parameters. Return it, and why it waits, if it does.

        `code` is the bundle that it starts in.
        """
        folder = out if isinstance(out, Path) else None
        if writes_here := self.parcels.stays_here and bool(remote.local_path(spec.out or "")):
            folder = remote.local_path(spec.out or "")
        record = self._record(spec, given, folder, code, writes_here)
        is_forced = read.is_forced(given)
        # Where the files are sent or kept for the job, it is known whether there are any to go on from.
        earlier = [spec.earlier_files, spec.checkpoints if isinstance(spec, ElasticSpec) else None]
        count = sum(len(self.parcels.contents(bundle)) for bundle in earlier)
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
        queued = self._send(spec, server, given.get("sign"))
        job = Job._submitted(queued["id"], server, self.scheduling.engine, out)
        if folder and server:
            resuming.mark(folder, job.id)
        elif folder and given.get("resume") and not writes_here:
            (folder / PULLED_MARK).write_text(job.id)
        if writes_here:
            job._watcher = record.watch(job._has_ended)
        return job, queued["reason"] or ""

    def _record(
        self, spec: ReplicatedSpec, given: Mapping[str, Any], out: Path | None, code: str | None, writes_here: bool
    ) -> ParameterRecord:
        options: dict[str, Any] = {"args": spec.args}
        options["inputs"] = {name: read.word(place, "inputs") for name, place in read.table(given, "inputs").items()}
        directory = None
        if isinstance(spec, CustomSpec):
            options |= {"hyperparameters": spec.hyperparameters, "env": spec.env}
            directory = spec.directory
        if directory and writes_here:
            return ParameterRecord(options, self.secrets, out, directory=Path(directory))
        sent = self.parcels.contents(code).values()
        return ParameterRecord(options, self.secrets, out, sent=sent, directory=self.parcels.root(code))

    def _send(self, spec: ReplicatedSpec, server: str | None, key: str | Path | None) -> Any:
        """Return the job, as it has been queued."""
        if key:
            signer, signature = signing.sign(spec.digest(), Path(key))
            spec = spec.model_copy(update={"signer": signer, "signature": signature})
        message = self._around(spec)
        with venue.connected(server, self.scheduling.engine) as link:
            self.parcels.send(link)
            return patiently(lambda: link.call("POST", "/v1/jobs", message))

    def _around(self, spec: ReplicatedSpec) -> dict[str, Any]:
        """Not a `Submission`, which would hide the secrets' values."""
        parts = {"spec": spec.model_dump(mode="json"), "scheduling": self.scheduling.model_dump(mode="json")}
        return {"id": new_id(), "name": self.name, "secrets": self.secrets, **parts}
