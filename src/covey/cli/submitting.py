"""`covey run` on a coordinator: bundle the app, submit it, and follow it."""

import secrets
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.cli import following
from covey.cli.connection import patiently
from covey.core.blobs import digest_of
from covey.core.errors import CoveyError
from covey.core.terminal import printable, say
from covey.federated.identity import local_sources
from covey.federated.source import AppFile
from covey.protocol import bundle, packing, signing
from covey.protocol.link import Link
from covey.protocol.states import UNFINISHED
from covey.protocol.transfers import upload
from covey.runtimes import requirements

_REASON_SECONDS = 1.0


def submit(link: Link, given: Path, file: AppFile, spec: Mapping[str, Any], key: Path | None) -> str:
    """Return the job's id. A folder goes whole; a file goes with what it imports, not with all that lies near it."""
    root = file.path.parent
    if given.is_dir():
        paths = packing.choose(root)
    else:
        paths = sorted({*local_sources(file.path, root), *root.glob("pyproject.toml")})
    requirements.declared_in(file.path, file.source)  # a mistake in them is better heard of now
    with tempfile.TemporaryDirectory(prefix="covey-") as folder:
        archive = Path(folder, "bundle")
        if stand_in := None if file.path.exists() else Path(folder, "entry"):  # as for a Flower app
            stand_in.write_bytes(file.text)
        bundle.pack(root, paths, file.path, archive, stand_in)
        digest, size = digest_of(archive)
        signed = dict(zip(("signer", "signature"), signing.sign(digest, key), strict=True)) if key else {}
        link.call("GET", f"/v1/uploads/{digest}")  # a wrong address is an error, not something to wait out
        say(f"sending {len(paths)} file{'s' * (len(paths) > 1)}, {size / 1e3:,.0f} kB")
        patiently(lambda: upload(link, archive, digest))
    name = printable(file.name).encode()[:80].decode(errors="ignore")
    submission = {"id": secrets.token_hex(5), "name": name, "spec": {**spec, "bundle": {"digest": digest, **signed}}}
    return str(patiently(lambda: link.call("POST", "/v1/jobs", submission))["id"])


def follow(link: Link, id: str) -> None:
    say(f"job {id}")
    reason, asked = None, 0.0
    for text in following.log(link, id, follow=True):
        sys.stderr.write(printable(text))
        if not text and time.monotonic() - asked > _REASON_SECONDS:
            job, asked = following.current(link, id), time.monotonic()
            if job["state"] in UNFINISHED and job["reason"] not in (None, reason):
                say(job["reason"])
            reason = job["reason"]
    job = following.current(link, id)
    if job["state"] != "succeeded":
        raise CoveyError(f"job {id} {following.state_and_reason(job)}")
