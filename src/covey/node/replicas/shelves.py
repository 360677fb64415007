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

from covey.core import remote
from covey.core.blobs import DamagedBlob
from covey.core.errors import CoveyError, Damaged
from covey.core.supervisor import describe_exit, python_command
from covey.node.replicas.errands import Errands
from covey.protocol import stored_files, url_outputs
from covey.protocol.link import Rejected
from covey.protocol.replicas import MAX_CHANGES, FileChange, FileChanges
from covey.protocol.stored_files import FileUpdate, StoredFile, Writer
from covey.runtimes.launcher import Launcher

_TURN_SECONDS = 0.2


class Shelf(Protocol):
    """The storage that a job's files are saved to and restored from."""

    def listing(self, folders: Sequence[str]) -> dict[str, StoredFile]:
        """The files that came from these folders."""

    def fetch(self, files: Mapping[str, StoredFile], folder: Path) -> list[str]:
        """Copy files into `folder`, with their times. Return those that are damaged or missing."""

    def store(self, changes: Mapping[str, FileUpdate], folder: Path, writer: Writer) -> None:
        """Make the changes, in their order. The new files lie in `folder`."""

    def discard(self, files: Mapping[str, StoredFile], writer: Writer) -> None:
        """Hear that these files are of no more use, because of damage."""


@dataclass
class CoordinatorShelf:
    """The coordinator's store of a job's files."""

    errands: Errands

    def listing(self, folders: Sequence[str]) -> dict[str, StoredFile]:
        return {
            one["name"]: StoredFile(one["digest"], one["size"], one["modified"], one["executable"])
            for one in self.errands.call("GET", "files")
            if stored_files.own_name(one["name"]).split("/")[0] in folders
        }

    def fetch(self, files: Mapping[str, StoredFile], folder: Path) -> list[str]:
        bad = []
        for name, file in files.items():
            try:
                self.errands.download(file.digest, folder / name)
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
                        self.errands.hand_in(folder / name, file.digest)
                except DamagedBlob:
                    raise Damaged(f"{name} was changed or damaged on the node while it was being saved") from None
            described = {name: FileChange.of(change) for name, change in batch.items()}
            self.errands.call("PATCH", "files", FileChanges(files=described, **writer._asdict()))

    def discard(self, files: Mapping[str, StoredFile], writer: Writer) -> None:
        self.store({name: FileUpdate(None, file.digest) for name, file in files.items()}, Path(), writer)


@dataclass
class UrlCaller:
    """Calls a function on a URL, in a process that has the job's variables, which may hold the credentials."""

    variables: Mapping[str, str]
    scratch: Path
    launcher: Launcher

    def __call__(self, function: Callable[..., Any], url: str, *arguments: Any) -> Any:
        if remote.local_path(url):
            return function(url, *arguments)
        path = self.scratch / f"call-{os.urandom(4).hex()}.json"
        path.write_text(json.dumps([function.__name__, url, *arguments]))
        run = partial(self.launcher.run, env=self.variables, cwd=self.scratch, grace=0)
        try:
            with Path(os.devnull).open("wb") as nowhere:
                status = run([*python_command(function.__module__), str(path)], output=nowhere.fileno())
            self.launcher.check()
            if status == remote.DISK_FULL_STATUS:
                raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} during the copy of {url}")
            if status:
                raise CoveyError(f"the copy of {url} {describe_exit(status)}")
            answer = json.loads(path.read_bytes())
        finally:
            path.unlink()
        if "error" in answer:
            raise (Damaged if answer["damaged"] else CoveyError)(answer["error"])
        return answer["value"]


@dataclass
class UrlShelf:
    """A job's `out` URL."""

    url: str
    job: str
    record: str  # the name of this writer's record there
    call: UrlCaller
    errands: Errands | None  # for taking turns with the job's other replicas, if it has any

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
        """They stay: the storage is the user's, who may have replaced them on purpose."""

    @contextmanager
    def _turn_at(self, names: list[str]) -> Iterator[None]:
        if not (self.errands and names):
            yield
            return
        while not self.errands.call("PUT", "file-locks", {"holder": self.record, "names": names}):
            self.call.launcher.check(wait=_TURN_SECONDS)
        try:
            yield
        finally:
            with suppress(CoveyError):  # they are also given up when the replica ends
                self.errands.call("PUT", "file-locks", {"holder": self.record, "names": []})


def _batches(changes: Mapping[str, FileUpdate]) -> Iterator[dict[str, FileUpdate]]:
    items = list(changes.items())
    return (dict(items[at : at + MAX_CHANGES]) for at in range(0, len(items), MAX_CHANGES))
