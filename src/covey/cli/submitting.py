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
from covey.core import runs
from covey.core.blobs import digest_of
from covey.core.errors import CoveyError, counted
from covey.core.sources import local_sources
from covey.core.terminal import say
from covey.federated.source import AppFile
from covey.protocol import bundle, following, packing, pulling, signing
from covey.protocol.configs import config_files
from covey.protocol.following import patiently
from covey.protocol.link import Link, linked
from covey.protocol.runtimes import Runtime
from covey.protocol.specs import Bundle
from covey.protocol.states import METRICS, MODEL, new_id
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
    with linked(server) as link:
        if out:
            pulling.check_out(out, None, folders=())
        id = _submit(link, app, file, request, choose(runtime, server) if runtime else None, key)
        if detach:
            print(id)
            return
        with reported(goes_on(id)):
            _follow(link, id, trackers)
        out = out or runs.claim_out(request["name"])
        paths = {str(path.relative_to(out)): path for path in pulling.pull(link, id, out)}
    lines = paths[METRICS].read_text().splitlines()
    progress.print_result(out, [json.loads(line) for line in lines], MODEL in paths)


def _submit(
    link: Link, given: Path, file: AppFile, request: Mapping[str, Any], runtime: Runtime | None, key: Path | None
) -> str:
    """Return the job's id."""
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
    return str(patiently(lambda: link.call("POST", "/v1/jobs", submission))["id"])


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


def _follow(link: Link, id: str, trackers: Trackers) -> None:
    say(f"job {id}")
    with trackers.following_job(link.url, following.current(link, id)) as ending:
        with progress.shown() as shown:
            for _ in following.narrate(link, id, shown.relay):
                pass
        ending.state = (job := following.current(link, id))["state"]
    if job["state"] != "succeeded":
        raise CoveyError(f"job {id} {following.state_and_reason(job)}")
