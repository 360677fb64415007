"""The folder of a run that has one command on each node. The nodes may share it, or each have their own.

OUT/.covey-run   RUN JOB: the ids of the run, and of the job that has last used the folder
"""

import fcntl
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from covey.core.errors import UsageError
from covey.core.storage import files, places, runs
from covey.elastic.messages.rendezvous import JobIdentity, NumberedRun
from covey.protocol import parameters
from covey.protocol.client.pulling import holds_a_run
from covey.protocol.states import OUTPUT_FOLDERS, new_id

_MARK = ".covey-run"
_LOCK_WAIT_SECONDS = 3.0


class FolderMark(NamedTuple):
    """Whose a folder is. Both ids are empty if it does not say."""

    run: str
    job: str


class SharedFolder:
    """One node's view of its run's folder: `place` if `--out` was given, and otherwise `runs/NAME-N`."""

    def __init__(self, place: str | None, name: str, *, resume: bool) -> None:
        self._place, self._name, self._resume = place, name, resume
        self.is_first = False  # of the job's nodes to use this folder

    def look(self) -> NumberedRun:
        """Return the folder that this node would choose by itself."""
        with files.using(Path(self._place or "runs")):
            number = 0 if self._place else runs.number_of(runs.default_out(self._name, self._resume))
            return NumberedRun(number, _read_mark(self._path(number)).run if self._resume else "")

    def begin_job(self, found: Sequence[NumberedRun]) -> JobIdentity:
        """Choose a new job's folder among those that its nodes have found, of which the first is this node's."""
        with files.using(Path(self._place or "runs")):
            if self._resume:
                has_run = holds_a_run(self._path(found[0].number))
                chosen = found[0] if has_run else max(found, key=lambda one: (bool(one.run), one.number))
                return JobIdentity(new_id(), NumberedRun(chosen.number, chosen.run or new_id()))
            least = max(one.number for one in found)
            number = 0 if self._place else runs.number_of(runs.claim_out(self._name, least))
            return JobIdentity(new_id(), NumberedRun(number, new_id()))

    @contextmanager
    def claimed(self, job: JobIdentity) -> Iterator[Path]:
        """Give the job's folder on this node, and keep other jobs out of it for the block."""
        with files.using(Path(self._place or "runs")):
            out = self._path(job.folder.number or self.look().number)
            if not self._place and self._is_another_runs(out, job):  # on the disk of a node that has come late
                ours = (mark.parent for mark in out.parent.glob(f"*/{_MARK}"))
                earlier = next((one for one in ours if _read_mark(one).run == job.folder.run), None)
                out = earlier or runs.claim_out(self._name)
            holds_a_run(out)  # which refuses a file
            out.mkdir(parents=True, exist_ok=True)
            fd = os.open(out, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with files.using(out):
                self._lock(fd, out, job)
                for name in OUTPUT_FOLDERS:
                    (out / name).mkdir(exist_ok=True)
            yield out
        finally:
            os.close(fd)

    def tidy(self, out: Path) -> None:
        """Remove what has stayed empty, once the job has finished on all nodes. Others may be doing the same."""
        for name in OUTPUT_FOLDERS:
            with suppress(OSError):
                (out / name).rmdir()
        with suppress(OSError):
            if not (self._place or self._resume or holds_a_run(out)):  # as under torchrun, it leaves no folder
                for name in (_MARK, parameters.FILE):
                    (out / name).unlink(missing_ok=True)
                out.rmdir()
                out.parent.rmdir()

    def _lock(self, fd: int, out: Path, job: JobIdentity) -> None:
        """The job's nodes share the lock. The first to come takes it alone for a moment, and marks the folder."""
        give_up = time.monotonic() + _LOCK_WAIT_SECONDS
        while _read_mark(out).job != job.id:
            if files.try_lock(fd):
                self._mark(out, job)
                break
            if time.monotonic() > give_up:
                raise files.InUse(f"{out} is in use by another job")
            time.sleep(0.02)
        fcntl.flock(fd, fcntl.LOCK_SH)

    def _mark(self, out: Path, job: JobIdentity) -> None:
        if self._is_another_runs(out, job):
            if self._resume:
                raise UsageError(
                    f"{out} holds another run than the one that the other nodes resume; choose another --out"
                )
            raise UsageError(
                f"{out} holds another run; go on from its checkpoints with --resume, or choose another --out"
            )
        with files.replacing(out / _MARK) as draft:
            draft.write_text(f"{job.folder.run} {job.id}\n")
        self.is_first = True

    def _is_another_runs(self, out: Path, job: JobIdentity) -> bool:
        run = _read_mark(out).run
        return run != job.folder.run and holds_a_run(out) and bool(run or not self._resume)

    def _path(self, number: int) -> Path:
        return places.expanded(self._place) if self._place else runs.numbered_out(self._name, number)


def _read_mark(out: Path) -> FolderMark:
    with suppress(FileNotFoundError, NotADirectoryError):
        match = re.fullmatch(rb"([0-9a-f]{1,32}) ([0-9a-f]{1,32})\n", (out / _MARK).read_bytes())
        if match:
            return FolderMark(match[1].decode(), match[2].decode())
    return FolderMark("", "")
