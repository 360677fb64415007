"""A job's outputs behind an `out` URL. A node runs this as a process of its own, with the job's variables and secrets.

URL/model/... and so on    the files, under their own names
URL/.covey-job             the id of the job that may write there
URL/.covey-parameters      the record of that job's arguments and data
URL/.covey/NAME            a record of the checksum and time of each file that one writer has saved or deleted

Each writer has a record of its own, because such storage has no locks. Of the entries for one file, that with the
highest number is the latest. A record also lists what its writer is about to save, so that a file whose writer was
lost right after saving it is not taken for damaged.
"""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from covey.core.errors import CoveyError, UsageError
from covey.core.storage import remote
from covey.core.storage.blobs import digest_of
from covey.protocol import parameters, stored_files
from covey.protocol.parameters import JobParameters
from covey.protocol.states import KEPT_FOLDERS, PULLED_MARK, REPLICAS_FOLDER, SIGNS_OF_A_RUN
from covey.protocol.stored_files import FileUpdate, StoredFile, Writer

FORMAT = 1
RECORDS = ".covey"

# These two pass between processes as JSON.
Fields = dict[str, Any]  # of a StoredFile
Changes = Mapping[str, tuple[Fields | None, str | None]]


def claim(
    url: str, job: str, resumes: bool, has_run: bool, given: Fields | None = None, is_forced: bool = False
) -> str | None:
    """Mark the folder as this job's, and record the parameters that it is `given`.

    If it holds another's files, and the job does not resume or has other parameters, return why not.
    """
    with remote.opened(url) as folder:
        owner = _owner(folder)
        is_ours = owner == job or (owner is None and has_run)
        is_anothers = not is_ours and _holds_files(folder)
        if is_anothers and not resumes:
            whose = f"job {owner}" if owner else "another job"
            return f"{url} holds the files of {whose}; go on from them with --resume, or choose another --out"
        is_resumed = owner == job and resumes and not has_run  # under its own id
        if given and not is_forced and (is_anothers or (is_resumed and _holds_files(folder))):
            try:
                with suppress(FileNotFoundError):
                    JobParameters(**given).check_against(folder.read(parameters.FILE), url)
            except UsageError as refusal:
                return str(refusal)
        if owner != job or is_resumed:
            if given:
                folder.write(parameters.FILE, JobParameters(**given).encode())
            folder.write(PULLED_MARK, job.encode())
        return None


def owner_of(url: str) -> str | None:
    """The job that has last claimed the folder, if any has."""
    with remote.opened(url) as folder:
        return _owner(folder)


def listing(url: str, job: str, folders: Sequence[str]) -> dict[str, Fields]:
    """The files that came from these folders, and those that this job has saved and that have gone missing."""
    with remote.opened(url) as folder:
        records, present = _Records(folder), folder.listing([*folders, REPLICAS_FOLDER])
    found = {name: file for name, file in records.latest.items() if name in present or file.job == job}
    for name in present.keys() - found.keys():  # it has no checksum, so its version stands in for one
        found[name] = StoredFile(sha256(present[name].encode()).hexdigest(), 0)
    return {name: vars(file) for name, file in found.items() if stored_files.own_name(name).split("/")[0] in folders}


def fetch(url: str, names: Sequence[str], target: str) -> list[str]:
    """Copy files into the folder `target`, with their times. Return those that are damaged or missing."""
    bad = []
    Path(target).mkdir(parents=True, exist_ok=True)
    with remote.opened(url) as folder, tempfile.TemporaryDirectory(prefix=".covey-", dir=target) as scratch:
        records, draft = _Records(folder), Path(scratch, "draft")
        for name in names:
            try:
                folder.get(name, draft)
            except FileNotFoundError:
                bad.append(name)
                continue
            if name in records.latest or name in records.pending:
                digest = digest_of(draft)[0]
                # A job that is running may have replaced it since the records were read.
                file = records.version(name, digest) or _Records(folder).version(name, digest)
                if not file:
                    bad.append(name)
                    continue
                stored_files.restore_status(draft, file)
            Path(target, name).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(Path(target, name))
    return bad


def store(url: str, job: str, record: str, writer: tuple[str, bool], changes: Changes, source: str) -> None:
    """Make the changes in the order given, so that a file that points to others can come after them.

    The new files lie in the folder `source`. `record` names this writer's record.
    """
    by = Writer(*writer)
    with remote.opened(url) as folder:
        owner = _owner(folder)
        if owner not in (None, job):
            raise CoveyError(f"job {owner} has taken over {url}")
        records, puts, deletes = _Records(folder), dict[str, tuple[Path, StoredFile]](), list[str]()
        stored = {name: file for name, file in records.latest.items() if file.job == job}
        for name, (fields, restored) in changes.items():
            file = replace(StoredFile(**fields), replica=by.replica, job=job) if fields else None
            placement = stored_files.place(name, FileUpdate(file, restored), by, stored)
            aside = placement.moves_aside_to
            if aside:
                with suppress(FileNotFoundError):
                    Path(source, aside).parent.mkdir(parents=True, exist_ok=True)
                    folder.get(name, Path(source, aside))
                    puts[aside] = (Path(source, aside), stored[name])
            if placement.target and file:
                puts[placement.target] = (Path(source, name), file)
            deletes += placement.deletes
        saved = {name: file for name, (_, file) in puts.items()}
        records.write(record, dict.fromkeys(deletes), pending=saved)
        replaced = set(stored_files.in_the_way(deletes, puts))
        for name in replaced:
            folder.delete(name)
        for name, (path, _) in puts.items():
            folder.put(path, name)
        for name in deletes:
            if name not in replaced:
                folder.delete(name)
        records.write(record, saved, pending={})


class _Records:
    """The records of all the writers to a folder."""

    def __init__(self, folder: remote.RemoteFolder) -> None:
        self._folder = folder
        self._records = {name: self._decode(name, data) for name, data in folder.read_all(RECORDS).items()}
        entries = [(*entry, name) for record in self._records.values() for name, entry in record["files"].items()]
        entries.sort(key=lambda entry: entry[0])
        self._number = entries[-1][0] if entries else 0
        latest = {name: fields for _, fields, name in entries}
        self.pending = {name for record in self._records.values() for name in record["pending"]}
        self.latest = {name: StoredFile(**fields) for name, fields in latest.items() if fields}

    def version(self, name: str, digest: str) -> StoredFile | None:
        """What was recorded of the file's version with this digest, if any writer has saved one."""
        if name in self.latest and self.latest[name].digest == digest:
            return self.latest[name]
        for record in self._records.values():
            for fields in (record["pending"].get(name), record["files"].get(name, (0, None))[1]):
                if fields and fields["digest"] == digest:
                    return StoredFile(**fields)
        return None

    def write(self, name: str, done: Mapping[str, StoredFile | None], pending: Mapping[str, StoredFile]) -> None:
        """Add to one writer's record. In `done`, None stands for a file that is deleted."""
        record = self._records.setdefault(name, {"format": FORMAT, "files": {}})
        record["files"] |= {file_name: (self._number + 1, file) for file_name, file in done.items()}
        self._folder.write(f"{RECORDS}/{name}", stored_files.encode_index(record | {"pending": pending}))

    def _decode(self, name: str, data: bytes) -> Any:
        record = stored_files.decode_index(data, f"{self._folder.url}/{RECORDS}/{name}, a list of checksums,")
        if record["format"] > FORMAT:
            raise CoveyError(f"a newer Covey has written to {self._folder.url}; upgrade Covey here")
        return record


def _holds_files(folder: remote.RemoteFolder) -> bool:
    return any(map(folder.holds, (*KEPT_FOLDERS, *SIGNS_OF_A_RUN)))


def _owner(folder: remote.RemoteFolder) -> str | None:
    with suppress(FileNotFoundError):
        return os.fsdecode(folder.read(PULLED_MARK)[:64]).strip()
    return None


def main() -> None:
    """Answer one call from the node that has started this process."""
    remote.answer_call(claim, listing, fetch, store)
