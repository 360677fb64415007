"""Snapshots on disk: `step-0000001200-CHECKSUM.safetensors`, where CHECKSUM begins the file's SHA-256."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from covey.core import linux
from covey.core.console.terminal import say
from covey.core.errors import CoveyError, sample
from covey.core.secrets import arguments
from covey.core.storage import files
from covey.core.storage.blobs import PIECE_BYTES, digest_of
from covey.elastic.header import read_header, reading
from covey.elastic.launcher.storage import plans, queues
from covey.protocol.job_files import metrics_files

_NAME = re.compile(r"step-(\d{10,})-([0-9a-f]{16})\.safetensors")


class CheckpointFile(NamedTuple):
    """A checkpoint on disk, with the step and the checksum that its name gives."""

    step: int
    checksum: str
    path: Path


def listed(folder: Path) -> list[CheckpointFile]:
    """List the checkpoints in a folder, the newest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("step-*"))
    return sorted((CheckpointFile(int(match[1]), match[2], path) for match, path in matches if match), reverse=True)


def checksum_in(name: str) -> str | None:
    """Return the checksum in a checkpoint's name, or None if the file has been given another."""
    match = _NAME.fullmatch(name)
    return match[2] if match else None


def is_whole(fd: int, checksum: str) -> bool:
    """Whether an open checkpoint can be read, and is as it was written."""
    digest, at = hashlib.sha256(), 0
    try:
        while piece := os.pread(fd, PIECE_BYTES, at):
            digest.update(piece)
            at += len(piece)
    except OSError:
        return False
    return digest.hexdigest().startswith(checksum)


def arguments_in(fd: int) -> arguments.Arguments | None:
    """The arguments of the script that saved an open checkpoint, if it has recorded them."""
    about = read_header(fd).about
    with reading():
        return arguments.read(about.get("arguments"))


def latest_files(folder: Path, words: Sequence[str] | None, secrets: Iterable[str] = ()) -> list[Path]:
    """Return the files that another job needs to go on from this folder.

    Refuses a folder whose script had other arguments than `words`.
    """
    shards = queues.ShardQueues()
    shards.load(folder)
    before = shards.arguments
    found = CheckpointFolder(folder, 1).open_newest(-1)
    if found:
        with os.fdopen(found[1]):
            before = arguments_in(found[1])
    if words is not None:
        arguments.check_unchanged(before, arguments.recorded(words, secrets))
    saved = [found[0].path, *metrics_files.listed(folder)[:1], *folder.glob(plans.FILE)] if found else []
    return [*saved, *folder.glob(queues.FILE)]


class CheckpointFolder:
    """A job's checkpoints, of which the newest `keep` stay. Those in `earlier`, another run's folder, are only read."""

    def __init__(self, folder: Path, keep: int, earlier: Path | None = None) -> None:
        self.folder, self._keep, self._earlier = folder, keep, earlier
        self._damaged: set[Path] = set()

    def open_newest(self, after: int) -> tuple[CheckpointFile, int] | None:
        """Open the newest undamaged checkpoint beyond the step `after`. Return it with its descriptor, or None."""
        found = sorted([*listed(self.folder), *(listed(self._earlier) if self._earlier else ())], reverse=True)
        for one in (one for one in found if one.step > after and one.path not in self._damaged):
            try:
                fd = os.open(one.path, os.O_RDONLY)
            except FileNotFoundError:  # on a shared disk, the leader has just cleared it away
                continue
            if is_whole(fd, one.checksum):
                return one, fd
            os.close(fd)
            say(f"covey: {one.path} does not match its checksum: it is damaged, and is passed over")
            self._damaged.add(one.path)
        if self._damaged and after < 0:
            names = sample(sorted(path.name for path in self._damaged))
            raise CoveyError(
                f"every checkpoint in {self.folder} is damaged ({names}); to start afresh, choose another --out"
            )
        return None

    def write(self, step: int, fill: Callable[[int], object]) -> None:
        """Write a checkpoint durably, and delete those that are no longer kept. `fill` writes into its descriptor."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for stale in self.folder.glob(".draft-*"):
            stale.unlink(missing_ok=True)
        draft = self.folder / f".draft-{os.urandom(4).hex()}"
        try:
            with draft.open("w+b") as file:  # for as long as it is open, a node does not send it on
                fill(file.fileno())
                linux.start_writeback(file.fileno())
                path = self.folder / f"step-{step:010}-{digest_of(draft)[0][:16]}.safetensors"
                os.fsync(file.fileno())
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        files.sync(self.folder)
        self._damaged.discard(path)
        older = [one for one in listed(self.folder) if one.step <= step and one.path != path]
        kept = [one for one in older if one.step < step and one.path not in self._damaged][: self._keep - 1]
        for one in set(older) - set(kept):
            one.path.unlink(missing_ok=True)
