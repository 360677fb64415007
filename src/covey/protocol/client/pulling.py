"""Choosing the folder for a job's outputs, and bringing them there."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from covey.core.console.terminal import say
from covey.core.errors import CoveyError, Damaged, UsageError, counted, sample
from covey.core.secrets.redaction import HIDDEN
from covey.core.storage import files, remote
from covey.core.storage.blobs import digest_of
from covey.protocol import stored_files
from covey.protocol.client.following import current, patiently
from covey.protocol.client.link import Link, Rejected
from covey.protocol.client.transfers import download
from covey.protocol.job_files import metrics_files, url_outputs
from covey.protocol.parameters import JobParameters
from covey.protocol.states import (
    AWAITED_MARK,
    KEPT_FOLDERS,
    METRICS,
    OUTPUT_FOLDERS,
    PULLED_MARK,
    SIGNS_OF_A_RUN,
    UNFINISHED,
    WORK,
    JobKind,
)
from covey.protocol.stored_files import StoredFile

# For a job that runs in the user's own folder, where we cannot tell what it will load.
NOTHING_TO_RESUME = "holds nothing to go on from, so the job starts afresh unless it loads a checkpoint from elsewhere"
_NAMES_SHOWN = 1000


def holds_a_run(out: Path, folders: Sequence[str] = OUTPUT_FOLDERS) -> bool:
    """Whether `out` has a run's files. `folders` are those that the job at hand would write to."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file; --out takes a folder")
    has_files = any(any((out / name).glob("*")) for name in folders)
    return has_files or any((out / name).exists() for name in SIGNS_OF_A_RUN)


def check_out(out: Path, id: str | None, folders: Sequence[str] = KEPT_FOLDERS) -> None:
    """Refuse a folder that holds the outputs of another run."""
    if holds_a_run(out, folders) and not ((out / PULLED_MARK).exists() and (out / PULLED_MARK).read_text() == id):
        raise UsageError(
            f"{out} holds another run; {f'use: covey pull {id} --out DIR' if id else 'choose another --out'}"
        )


def awaited_job(out: Path) -> str | None:
    """The job on a coordinator that was submitted with this folder, and whose last outputs it does not have yet."""
    mark = out / AWAITED_MARK
    text = mark.read_text(errors="replace") if mark.is_file() else ""
    return text if text.isalnum() else None


def check_nothing_awaited(out: Path) -> None:
    """Refuse to resume on this machine from a folder that lacks the last files of its job on a coordinator."""
    id = awaited_job(out)
    if id:
        raise UsageError(
            f"{out} lacks the last files of job {id}, which was submitted to a coordinator. Fetch them with "
            f"`covey pull {id} --out {out}` once it has ended, or add --force to go on without them"
        )


def pull(link: Link, id: str, out: Path) -> list[Path]:
    """Bring a job's outputs into `out`, and return their paths.

    If any is missing or does not match its checksum, the others are fetched, and `Damaged` then names those.
    """
    job = current(link, id)
    details = patiently(lambda: link.call("GET", f"/v1/jobs/{id}/pull"))
    url, pulling = details["out"], _Pull(link, id, out)
    try:
        in_place = remote.local_path(url) if url else None
        if in_place:
            with suppress(FileNotFoundError):
                if in_place.samefile(out):
                    return [out / name for name in sorted(url_outputs.listing(url, id, KEPT_FOLDERS))]
        check_out(out, id, () if job["kind"] == JobKind.FEDERATED else KEPT_FOLDERS)
        patiently(pulling.from_coordinator)
        # With a URL, the coordinator has only the files of those replicas that could not write there.
        if url and (not pulling.names or len(job["replicas"]) > 1):
            if HIDDEN in url:
                raise CoveyError(f"only the submitter of job {id} or an admin may fetch its outputs from {url}")
            pulling.from_url(url)
        if job["kind"] == JobKind.ELASTIC:
            pulling.copy_metrics()
        parameters = details["parameters"]
        if pulling.names and parameters:
            JobParameters(**parameters).write(out)
        if pulling.names:  # so that a resume can tell which files have changed since
            (out / PULLED_MARK).touch()
        if job["state"] not in UNFINISHED and awaited_job(out) == id:
            (out / AWAITED_MARK).unlink(missing_ok=True)
    except OSError as error:
        raise CoveyError(
            f"cannot write to {out}: {error.strerror}. Mend that, then: covey pull {id} --out DIR"
        ) from None
    good = [out / name for name in pulling.names if name not in pulling.bad]
    bad = [name for name in pulling.names if name in pulling.bad]
    if bad:
        raise Damaged(
            f"of the outputs of job {id}, these are damaged or missing, and were not fetched: "
            f"{sample(bad, _NAMES_SHOWN)}. {out} has the other {counted(len(good), 'file')}"
        )
    if not good:
        say(f"job {id} has no outputs")
    return good


class _Pull:
    """One pull's progress, which lasts over its tries."""

    def __init__(self, link: Link, id: str, out: Path) -> None:
        self._link, self._id, self._out = link, id, out
        self._fetched: dict[str, str] = {}  # each file's digest, so that a further try need not read it
        self._failed: dict[str, str] = {}
        self.names: list[str] = []
        self.bad: set[str] = set()

    def from_coordinator(self) -> None:
        """Make one try. A running job replaces its files, so one is bad only if it has failed and is still listed."""
        while True:
            outputs = {output["name"]: output for output in self._link.call("GET", f"/v1/jobs/{self._id}/outputs")}
            self.names = list(outputs)
            self.bad = {name for name, output in outputs.items() if self._failed.get(name) == output["digest"]}
            if outputs:
                self._claim(self.names)
            fetched = [self._fetch(name, output) for name, output in outputs.items() if name not in self.bad]
            if all(fetched):
                return

    def from_url(self, url: str) -> None:
        """Fetch what the job's `out` URL has besides."""
        owner = url_outputs.owner_of(url)
        if owner not in (None, self._id):
            raise CoveyError(f"the files in {url} are job {owner}'s, not job {self._id}'s; use: covey pull {owner}")
        names = sorted(url_outputs.listing(url, self._id, KEPT_FOLDERS).keys() - set(self.names))
        if names:
            self._claim(names)
            bad = url_outputs.fetch(url, names, str(self._out))
            if bad:
                self.bad |= set(bad) & url_outputs.listing(url, self._id, KEPT_FOLDERS).keys()
            self.names += [name for name in names if name in self.bad or name not in bad]

    def copy_metrics(self) -> None:
        """Make an elastic job's `metrics.jsonl` of the copy among its checkpoints."""
        newest = metrics_files.newest_among(name for name in self.names if name not in self.bad)
        if newest:
            with files.replacing(self._out / METRICS) as draft:
                shutil.copyfile(self._out / newest, draft)
            self.names.append(METRICS)

    def _fetch(self, name: str, output: Any) -> bool:
        path, digest = self._out / name, output["digest"]
        if self._fetched.get(name) == digest:
            return True
        if name.startswith(".") or not (files.stays_inside(name) and digest.isalnum()):
            raise CoveyError(f"the coordinator lists the oddly named {name!r}, which has no place in {self._out}")
        try:
            if not (path.is_file() and digest_of(path)[0] == digest):
                source = f"/v1/jobs/{self._id}/outputs/{quote(name)}?digest={digest}"
                download(self._link, source, digest, path, size=output["size"])
        except (Damaged, Rejected) as error:
            if isinstance(error, Rejected) and error.status != 404:
                raise
            path.with_name(f"{digest}.partial").unlink(missing_ok=True)
            self._failed[name] = digest
            return False
        stored_files.restore_status(path, StoredFile(digest, output["size"], output["modified"], output["executable"]))
        self._fetched[name] = digest
        return True

    def _claim(self, names: Sequence[str]) -> None:
        self._out.mkdir(parents=True, exist_ok=True)
        (self._out / PULLED_MARK).write_text(self._id)
        # A working folder may hold what its program never meant to publish.
        for name in filter(stored_files.is_working_file, names):
            if files.stays_inside(name):
                above = name.removesuffix(stored_files.own_name(name))
                (self._out / above / WORK).mkdir(0o700, parents=True, exist_ok=True)
