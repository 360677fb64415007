"""Running the jobs that a runtime's build and checks ask for."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from covey.core.console.terminal import say
from covey.core.errors import CoveyError
from covey.jobs import connection
from covey.jobs.bundles import temporary_bundles
from covey.jobs.submitting import follow_job, submit_job
from covey.protocol.client import following, pulling
from covey.protocol.client.link import Link
from covey.protocol.states import ExitCause, JobKind, JobState
from covey.protocol.submission import Submission
from covey.runtimes.runtime_job import RuntimeJob, RuntimeJobOutcome


def run_runtime_job(server: str | None, runtime_job: RuntimeJob, out: Path) -> RuntimeJobOutcome:
    """Run the job on that coordinator, or on a private one. If it succeeds, fetch its outputs into `out`."""
    with temporary_bundles() as bundles, connection.connected(server) as link:
        folder = runtime_job.entry.parent
        code = bundles.pack(folder, sorted(folder.iterdir()), runtime_job.entry)
        fields = {"name": runtime_job.name, "scheduling": runtime_job.scheduling, "spec": _spec(runtime_job, code)}
        submission = Submission.model_validate(fields)
        job = submit_job(link, submission.name, submission.spec, bundles, submission.scheduling)
        if job.get("misfit"):
            link.call("POST", f"/v1/jobs/{job['id']}/cancel")
            return RuntimeJobOutcome(job["reason"], has_run=False)
        job = _await(link, job["id"], runtime_job.is_followed)
        if job["state"] != JobState.SUCCEEDED:
            causes = {replica["cause"] for replica in job["replicas"]}
            is_mishap = job["state"] == JobState.CANCELLED or bool(causes & {ExitCause.SETUP, ExitCause.LOST})
            trouble = f"the job {following.state_and_reason(job)}"
            return RuntimeJobOutcome(trouble, job["state"] != JobState.EXPIRED, is_mishap=is_mishap)
        pulling.pull(link, job["id"], out)
        return RuntimeJobOutcome(None, True, len(set(job["nodes"])), "".join(following.log(link, job["id"], False)))


def _spec(runtime_job: RuntimeJob, code: str) -> dict[str, Any]:
    spec = dict(runtime_job.spec)
    if spec.get("kind") == JobKind.FEDERATED:
        return {"bundle": {"digest": code, "runtime": spec.pop("runtime")}, **spec}
    script = {"type": "script", "code": code, "entry": runtime_job.entry.name}
    return {"kind": JobKind.CUSTOM, "program": script, "inputs": {"code": code}, **spec}


def _await(link: Link, id: str, is_followed: bool) -> Any:
    """Return the job once it has ended. Ctrl-C cancels it."""
    try:
        if is_followed:
            say(f"job {id}")
        return follow_job(link, id, quiet=not is_followed)
    except KeyboardInterrupt:
        with suppress(CoveyError):
            link.call("POST", f"/v1/jobs/{id}/cancel")
        raise
