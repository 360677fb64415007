"""Where a job's files are kept between nodes: on the coordinator, or behind a URL."""

import errno
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from covey.core.errors import CoveyError, Damaged
from covey.core.process import variables
from covey.core.process.supervisor import describe_exit, python_command
from covey.core.storage import remote
from covey.core.storage.blobs import DamagedBlob
from covey.node.replicas.requests import ReplicaRequests
from covey.protocol import stored_files
from covey.protocol.client.link import Rejected
from covey.protocol.job_files import url_outputs
from covey.protocol.replicas import MAX_CHANGES, FileChange, FileChanges
from covey.protocol.stored_files import FileUpdate, StoredFile, Writer
from covey.runtimes.execution.command_runner import CommandRunner

_TURN_SECONDS = 0.2
_OF_CLOUDS = ("AWS_", "AZURE_", "GOOGLE_", "GCSFS_", "FSSPEC_")


class RemoteStorage(Protocol):
    """The storage that a job's files are saved to and restored from."""

    def listing(self, folders: Sequence[str]) -> dict[str, StoredFile]:
        """The files that came from these folders."""

    def fetch(self, files: Mapping[str, StoredFile], folder: Path) -> list[str]:
        """Copy files into `folder`, with their times. Return those that are damaged or missing."""

    def store(self, changes: Mapping[str, FileUpdate], folder: Path, writer: Writer) -> None:
        """Make the changes, in their order. The new files lie in `folder`."""

    def discard(self, files: Mapping[str, StoredFile], writer: Writer) -> None:
        """Drop these files, which are of no more use because of damage."""


@dataclass
class CoordinatorStorage:
    """The coordinator's store of a job's files."""

    requests: ReplicaRequests

    def listing(self, folders: Sequence[str]) -> dict[str, StoredFile]:
        return {
            one["name"]: StoredFile(one["digest"], one["size"], one["modified"], one["executable"])
            for one in self.requests.call("GET", "files")
            if stored_files.own_name(one["name"]).split("/")[0] in folders
        }

    def fetch(self, files: Mapping[str, StoredFile], folder: Path) -> list[str]:
        bad = []
        for name, file in files.items():
            try:
                self.requests.download(file.digest, folder / name)
                stored_files.restore_status(folder / name, file)
            except (DamagedBlob, Rejected) as error:
                if isinstance(error, Rejected) and error.status != 404:
                    raise
                bad.append(name)
        return bad

    def store(self, changes: Mapping[str, FileUpdate], folder: Path, writer: Writer) -> None:
        # One message at a time, since a blob that has no name yet may be the twin of one that is being replaced.
        for batch in _batches(changes):
            for name, (file, _) in batch.items():
                try:
                    if file:
                        self.requests.upload(folder / name, file.digest)
                except DamagedBlob:
                    raise Damaged(f"{name} was changed or damaged on the node while it was being saved") from None
            described = {name: FileChange.of(change) for name, change in batch.items()}
            self.requests.call("PATCH", "files", FileChanges(files=described, **writer._asdict()))

    def discard(self, files: Mapping[str, StoredFile], writer: Writer) -> None:
        self.store({name: FileUpdate(None, file.digest) for name, file in files.items()}, Path(), writer)


@dataclass
class UrlCaller:
    """Calls a function on a URL, in a process that has the job's variables, which may hold the credentials."""

    variables: Mapping[str, str]
    scratch: Path
    runner: CommandRunner

    def __call__(self, function: Callable[..., Any], url: str, *arguments: Any) -> Any:
        if remote.local_path(url):
            return function(url, *arguments)
        path = self.scratch / f"call-{os.urandom(4).hex()}.json"
        path.write_text(json.dumps([function.__name__, url, *arguments]))
        run = partial(self.runner.run, env=self.variables, cwd=self.scratch, grace=0)
        try:
            with Path(os.devnull).open("wb") as nowhere:
                status = run([*python_command(function.__module__), str(path)], output=nowhere.fileno())
            self.runner.check()
            if status == remote.DISK_FULL_STATUS:
                raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} during the copy of {url}")
            if status:
                raise CoveyError(f"the copy of {url} {describe_exit(status)}")
            answer = json.loads(path.read_bytes())
        finally:
            path.unlink()
        if "error" in answer:
            raise Damaged(answer["error"]) if answer["damaged"] else CoveyError(answer["error"] + self._advice())
        return answer["value"]

    def _advice(self) -> str:
        """The node's own keys to a cloud are not the job's, and may be what it lacks."""
        keys = {name for name in variables.withheld() if name.startswith(_OF_CLOUDS)}
        return variables.advice_on(keys - self.variables.keys())


@dataclass
class UrlStorage:
    """A job's `out` URL."""

    url: str
    job: str
    record: str  # the name of this writer's record there
    call: UrlCaller
    requests: ReplicaRequests | None  # for taking turns with the job's other replicas, if it has any

    def listing(self, folders: Sequence[str]) -> dict[str, StoredFile]:
        found = self.call(url_outputs.listing, self.url, self.job, folders)
        return {name: StoredFile(**fields) for name, fields in found.items()}

    def fetch(self, files: Mapping[str, StoredFile], folder: Path) -> list[str]:
        return list(self.call(url_outputs.fetch, self.url, list(files), str(folder)))

    def store(self, changes: Mapping[str, FileUpdate], folder: Path, writer: Writer) -> None:
        for batch in _batches(changes):
            described = {name: (file and vars(file), restored) for name, (file, restored) in batch.items()}
            with self._turn_at(list(filter(stored_files.may_conflict, batch))):
                self.call(url_outputs.store, self.url, self.job, self.record, writer, described, str(folder))

    def discard(self, files: Mapping[str, StoredFile], writer: Writer) -> None:
        """Do nothing: the storage is the user's, who may have replaced them on purpose."""

    @contextmanager
    def _turn_at(self, names: list[str]) -> Iterator[None]:
        if not (self.requests and names):
            yield
            return
        while not self.requests.call("PUT", "file-locks", {"holder": self.record, "names": names}):
            self.call.runner.check(wait=_TURN_SECONDS)
        try:
            yield
        finally:
            with suppress(CoveyError):  # they are also given up when the replica ends
                self.requests.call("PUT", "file-locks", {"holder": self.record, "names": []})


def _batches(changes: Mapping[str, FileUpdate]) -> Iterator[dict[str, FileUpdate]]:
    items = list(changes.items())
    return (dict(items[at : at + MAX_CHANGES]) for at in range(0, len(items), MAX_CHANGES))
