"""What jobs leave: blobs, and an index that gives them names and changes in one step.

jobs/ID/files/index.json   {"format": 2, "files": {NAME: {"digest": DIGEST, ...}}}, and a checksum of that
jobs/ID/files/indexed      is there once the index has been, so that its loss is noticed
jobs/ID/files/blobs/DIGEST

A federated job's files stay in its run's folder, and its index has their checksums as they were when it ended.
In format 1, the index has no checksum, and only the digest for each name.
No name of a job's choosing is ever a path on this machine.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from covey.coordinator.home import CoordinatorFolder
from covey.coordinator.job_files.file_locks import FileLocks
from covey.coordinator.store.database import Conflict
from covey.core.errors import CoveyError, Damaged
from covey.core.storage import files
from covey.core.storage.blobs import BlobStore, digest_of, is_digest
from covey.flower.digests import damaged_models
from covey.protocol import stored_files
from covey.protocol.job_files import earlier_files
from covey.protocol.messages import Output
from covey.protocol.states import MAX_OUTPUT_FILES
from covey.protocol.stored_files import FileUpdate, StoredFile, Writer

FORMAT = 2
_RECENT_INDEXES = 4


class Archive:
    """The files that the coordinator keeps for its jobs."""

    def __init__(self, home: CoordinatorFolder) -> None:
        self.locks = FileLocks()
        self._home = home
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._recent: dict[str, Mapping[str, StoredFile]] = {}

    def blobs(self, job: str) -> BlobStore:
        """The contents of the job's files."""
        return BlobStore(self._home.job(job).files / "blobs")

    async def index(self, job: str) -> Mapping[str, StoredFile]:
        """The job's files, by name. Raises `Damaged` if the index is."""
        return await asyncio.to_thread(read_index, self._index_path(job))

    async def find(self, job: str, name: str, digest: str | None) -> StoredFile | None:
        """One of the job's files. With the `digest` from an earlier listing, the index need not be read again."""
        file = self._recent.get(job, {}).get(name)
        if not (file and file.digest == digest):
            self._recent[job] = index = await self.index(job)
            self._recent = dict(list(self._recent.items())[-_RECENT_INDEXES:])
            file = index.get(name)
        return file if file and digest in (None, file.digest) else None

    async def change(self, job: str, changes: Mapping[str, FileUpdate], writer: Writer) -> None:
        """Make all the changes at once, and durably. The new files' blobs have been handed in."""
        async with self._turns[job]:
            await asyncio.to_thread(self._change, job, changes, writer)

    async def begin_with(self, job: str, bundle: Path, writer: Writer) -> None:
        """Give a job that is yet to be queued the files of an earlier one, for its nodes to restore."""
        async with self._turns[job]:
            found = await asyncio.to_thread(earlier_files.unpack, bundle, self.blobs(job))
            await asyncio.to_thread(self._change, job, {name: FileUpdate(file) for name, file in found.items()}, writer)

    async def drop(self, job: str, names: Collection[str]) -> None:
        """Take files out of a job that has ended. Their blobs go when it next ends."""
        async with self._turns[job]:
            kept = dict(await self.index(job))
            dropped = [kept.pop(name) for name in set(names) & kept.keys()]
            if dropped:
                await asyncio.to_thread(write_index, self._index_path(job), kept)

    def record_run(self, job: str, digests: Mapping[str, str] | None = None) -> None:
        """Record the checksums of a federated job's outputs. Call it when nothing writes to them any more.

        `digests` are those that some of them had when they were written.
        """
        index = describe(self._home.job(job).outputs())
        for name, digest in {**(digests or {}), **damaged_models(self._home.job(job).run, index)}.items():
            if name in index:
                index[name] = replace(index[name], digest=digest)
        if index:
            write_index(self._index_path(job), index)

    def has_index(self, job: str) -> bool:
        """Whether any of the job's files has ever been recorded."""
        return any(path.exists() for path in (self._index_path(job), self._index_path(job).with_name("indexed")))

    async def close(self, job: str) -> None:
        """Record an ended run's checksums, and delete the blobs that never got a name, unless the index is damaged."""
        async with self._turns[job]:
            with suppress(CoveyError, OSError):
                if not self.has_index(job):
                    await asyncio.to_thread(self.record_run, job)
                named = {file.digest for file in (await self.index(job)).values()}
                await asyncio.to_thread(self.blobs(job).sweep, named)
        self._turns.pop(job, None)
        self.locks.forget(job)

    def _change(self, job: str, changes: Mapping[str, FileUpdate], writer: Writer) -> None:
        blobs, before = self.blobs(job), read_index(self._index_path(job))
        after = dict(before)
        for name, change in changes.items():
            placement = stored_files.place(name, change, writer, after)
            if placement.moves_aside_to:
                after[placement.moves_aside_to] = after[name]
            if placement.target and change.file:
                path = blobs.path(change.file.digest)
                if not path.exists():
                    raise Conflict("a file's blob has not been handed in")
                after[placement.target] = replace(change.file, size=path.stat().st_size, replica=writer.replica)
            for deleted in placement.deletes:
                after.pop(deleted, None)
        # Counted apart, so that a crowded working folder cannot keep a model out.
        if max(Counter(map(stored_files.is_working_file, after)).values(), default=0) > MAX_OUTPUT_FILES:
            raise TooManyFiles(
                f"the coordinator keeps at most {MAX_OUTPUT_FILES:,} files of a job; give it an `out` URL"
            )
        if after != before:
            write_index(self._index_path(job), after)
        for digest in {file.digest for file in before.values()} - {file.digest for file in after.values()}:
            blobs.path(digest).unlink(missing_ok=True)

    def _index_path(self, job: str) -> Path:
        return self._home.job(job).files / "index.json"


class TooManyFiles(Exception):
    """A change would give a job more files than the coordinator keeps."""


def as_outputs(index: Mapping[str, StoredFile]) -> list[Output]:
    """The files as the API lists them."""
    return [
        Output(name=name, size=file.size, digest=file.digest, modified=file.modified, executable=file.is_executable)
        for name, file in sorted(index.items())
    ]


def describe(paths: Mapping[str, Path]) -> dict[str, StoredFile]:
    """Read these files as they are now, less any that a running job has just deleted."""
    found = {}
    for name, path in paths.items():
        with suppress(FileNotFoundError):
            found[name] = StoredFile(*digest_of(path), path.stat().st_mtime_ns)
    return found


def write_index(path: Path, index: Mapping[str, StoredFile]) -> None:
    """Replace an index in one durable step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as draft:
        draft.write_bytes(stored_files.encode_index({"format": FORMAT, "files": index}))
    with suppress(OSError):
        path.with_name("indexed").touch()


def read_index(path: Path) -> Mapping[str, StoredFile]:
    """Read an index, which is empty if none has been written. Raises `Damaged` if it is damaged or lost."""
    was_written = path.with_name("indexed").exists()
    try:
        return _decoded(path.read_bytes(), path)
    except FileNotFoundError:
        if was_written:
            raise Damaged(f"{_described(path)} is damaged: it has gone missing") from None
        return {}


def _decoded(data: bytes, path: Path) -> Mapping[str, StoredFile]:
    fields = stored_files.decode_index(data, _described(path), unchecked_format=1)
    if fields["format"] > FORMAT:
        raise CoveyError(f"a newer Covey has written {path}; upgrade the coordinator")
    if fields["format"] == FORMAT:
        return {name: StoredFile(**file) for name, file in fields["files"].items()}
    digests = fields.get("files")
    if not (isinstance(digests, dict) and all(isinstance(one, str) and is_digest(one) for one in digests.values())):
        raise Damaged(f"{_described(path)} is damaged")
    blobs = {name: path.with_name("blobs") / digest for name, digest in digests.items()}
    return {name: StoredFile(blob.name, blob.stat().st_size if blob.exists() else 0) for name, blob in blobs.items()}


def _described(path: Path) -> str:
    return f"the coordinator's index of the job's files, {'/'.join(path.parts[-4:])},"
