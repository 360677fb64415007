"""The one path by which a job of any kind is queued on a coordinator, and followed to its end.

A module in `kinds/` builds the spec and packs its bundles. `submit_job` does the rest.
"""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from covey.jobs.bundles import JobBundles
from covey.protocol.bundles import signing
from covey.protocol.client import following
from covey.protocol.client.link import Link
from covey.protocol.specs import FederatedSpec, ReplicatedSpec
from covey.protocol.states import UNFINISHED, new_id
from covey.protocol.submission import Resume, Scheduling

_LONGEST_POLL_SECONDS = 5


def submit_job(
    link: Link,
    name: str,
    spec: FederatedSpec | ReplicatedSpec,
    bundles: JobBundles,
    scheduling: Scheduling,
    *,
    secrets: Mapping[str, str] | None = None,
    resume: Resume | None = None,
    key: str | Path | None = None,
) -> Any:
    """Sign the spec if there is a `key`, upload its bundles, and queue it. Return the coordinator's record of the job.

    A coordinator that is down is waited for. The id is chosen here, so that a repeated request queues no second job.
    """
    if key:
        spec = _signed(spec, Path(key))
    message = submission_message(name, spec, scheduling, secrets or {}, resume)
    bundles.upload(link)
    return following.patiently(lambda: link.call("POST", "/v1/jobs", message))


def submission_message(
    name: str,
    spec: FederatedSpec | ReplicatedSpec,
    scheduling: Scheduling,
    secrets: Mapping[str, str],
    resume: Resume | None = None,
) -> dict[str, Any]:
    """The JSON of a `Submission`. It is not made through that model, which would hide the secrets' values."""
    return {
        "id": new_id(),
        "name": name,
        "spec": spec.model_dump(mode="json"),
        "scheduling": scheduling.model_dump(mode="json"),
        "secrets": secrets,
        "resume": resume.model_dump(mode="json") if resume else None,
    }


def follow_job(
    link: Link,
    id: str,
    *,
    quiet: bool = False,
    write: Callable[[str], object] | None = None,
    give_up: float = math.inf,
    offset: int = 0,
) -> Any:
    """Show a job's log until it ends, and return the coordinator's record of it.

    Args:
        link: To the job's coordinator.
        id: The job's id.
        quiet: Only wait, and show nothing.
        write: Takes the log's text, in place of standard error.
        give_up: The time, by the monotonic clock, at which a job that goes on raises TimeoutError.
        offset: The bytes of the log to leave out.
    """
    if not quiet:
        for _ in following.narrate(link, id, write, offset):
            if time.monotonic() > give_up:
                break
    while True:
        seconds_left = max(give_up - time.monotonic(), 0)
        job = following.current(link, id, wait=min(seconds_left, _LONGEST_POLL_SECONDS))
        if job["state"] not in UNFINISHED:
            return job
        if time.monotonic() >= give_up:
            raise TimeoutError(f"job {id} is still {job['state']}")


def _signed(spec: FederatedSpec | ReplicatedSpec, key: Path) -> FederatedSpec | ReplicatedSpec:
    """A federated job's signature covers its code, which is all that its nodes get. Any other's covers the spec."""
    if isinstance(spec, FederatedSpec):
        signer, signature = signing.sign(spec.bundle.signed(), key)
        bundle = spec.bundle.model_copy(update={"signer": signer, "signature": signature})
        return spec.model_copy(update={"bundle": bundle})
    signer, signature = signing.sign(spec.digest(), key)
    return spec.model_copy(update={"signer": signer, "signature": signature})
