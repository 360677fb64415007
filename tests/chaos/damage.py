"""Flipping a bit in a file that Covey has stored, and telling whether a message names that damage."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.chaos.programs.privacy import NOISE


class Target(NamedTuple):
    """A kind of stored file."""

    paths: str  # a pattern for its path below its host's folder
    nouns: str  # a pattern for what a message may call it, in place of its name


LEDGER, OUTPUT = "privacy ledger", "output"
# A file is of the first kind that fits, so one that Covey comes to store later is damaged too.
TARGETS = {
    "database": Target(r"\.db$", "database|journal"),
    "write-ahead log": Target(r"\.db-wal$", r"\.db|database|journal"),
    "client.state": Target(r"^jobs/\w+/states/", r"client\.state"),
    "run.state": Target(r"/journal/states/", r"run\.state"),
    "stored gather": Target(r"/journal/(spools|seals)/", "spools|seals"),
    "vault": Target(r"/vault-", "vault|key share"),
    "checkpoint": Target(r"/files/blobs/|/checkpoints/step-", "checkpoint|blob|saved (copy|file)"),
    "blob": Target(r"/blobs/|^cache/|^inbox/|/value$", "blob|bundle|arguments|result"),
    OUTPUT: Target(r"/run/[^/.][^/]*$|/files/index\.json$", "index|output"),
    "other file": Target(r"", "(?!)"),
    LEDGER: Target(r"(?!)", r"ledger|journal"),  # found by its content
}
# Covey does not vouch for logs, for installed or unpacked code, or for what a job's own program has in its folder.
_SPARED = re.compile(r"^address$|-shm$|(^|/)(logs?|apps?|environments)(/|$)|^work/(?!.*/checkpoints/step-)")
APPS_OWN_OUTPUT = "result.json"  # which Covey takes over only when the job ends
_CHARGE = re.compile(re.escape(str(NOISE)).encode())
_CONTEXT_BYTES = 24


class Stored(NamedTuple):
    """A file that may be damaged."""

    host: str
    path: Path
    target: str
    job: object  # whose it is, or None if it serves all the jobs of its host

    def __str__(self):
        return f"{self.target} {self.path}"

    @property
    def family(self):
        """The same for files that differ only in their ids, so that a rare kind is drawn as often as a common one."""
        return re.sub(r"\b[0-9a-f]+\b|\d", "", str(self.path.relative_to(self.path.parents[1])))

    def is_of(self, job):
        return job is self.job


def stored_files(folders, jobs):
    """What the hosts hold, by the `folders` of their names. Of a job that has ended, only its outputs."""
    by_id = {job.id: job for job in jobs if job.id}
    for host, folder in folders.items():
        for parent, inner, names in os.walk(folder):
            if Path(parent) == folder / "jobs":
                inner[:] = by_id.keys() & inner
            for path in (Path(parent, name) for name in names):
                if not _SPARED.search(name := str(path.relative_to(folder))):
                    job = next((job for id, job in by_id.items() if id in name), None)
                    yield from (Stored(host, path, target, job) for target in _targets(name, path, job))


def _targets(name, path, job):
    target = next(target for target, (paths, _) in TARGETS.items() if re.search(paths, name))
    if job and job.has_ended:
        if job.may_be_pulled_again and (target == OUTPUT or "/files/blobs/" in name):
            yield OUTPUT
        return
    if path.name != APPS_OWN_OUTPUT:
        yield target
    if job and job.kind == "private" and "/journal/" in name and _CHARGE.search(_content(path)):
        yield LEDGER


@dataclass(eq=False)
class Flip:
    """One flipped bit."""

    file: Stored
    start: int
    before: bytes  # the bytes around the bit, from `start`
    after: bytes

    @classmethod
    def make(cls, file, rng):
        """Flip a bit, in place. Return None if the file is empty or gone."""
        content = _content(file.path)
        if file.target == LEDGER:  # in a digit of a charge, where it leaves a number that is as good as any
            places, masks = [match.end() - 1 for match in _CHARGE.finditer(content)], [1, 2]
        else:  # and seldom in the zeros of which most of a database's pages consist
            places, masks = rng.sample(range(len(content)), min(len(content), 50)), [1 << bit for bit in range(8)]
            places = [at for at in places if content[at]] or places
        if not places:
            return None
        at, mask = rng.choice(places), rng.choice(masks)
        start = max(at - _CONTEXT_BYTES, 0)
        after = bytearray(before := content[start : at + _CONTEXT_BYTES])
        after[at - start] ^= mask
        flip = cls(file, start, before, bytes(after))
        return flip if flip._change(flip.before, flip.after) else None

    @property
    def may_hit_later_jobs(self):
        """What a job needs of a cache can be fetched again."""
        return not self.file.job and self.file.target != "blob" and self.is_in(self.file.path)

    def hits(self, job):
        """Whether the file is the job's, or serves it now. Jobs with the same bundle have links to one file."""
        if job is self.file.job or job.has_ended:
            return job is self.file.job
        if not self.file.job or (not job.id and self.file.target == "blob"):  # being submitted, so it may have a link
            return True
        with suppress(FileNotFoundError):
            return self.file.path.samefile(str(self.file.path).replace(self.file.job.id, str(job.id)))
        return False

    def is_in(self, path):
        """Whether the file, or this copy of it, has the flipped bit."""
        return _content(path)[self.start :].startswith(self.after)

    def undo(self):
        """Restore the file, as from a perfect backup. Return False if that part of it has been written since."""
        return self._change(self.after, self.before)

    def is_named_in(self, text):
        """Whether one line says that something is damaged, and that it is this file, or one of its kind."""
        names = f"{re.escape(self.file.path.name[:12])}|{TARGETS[self.file.target].nouns}"
        return any(says_damaged(line) and re.search(names, line) for line in text.splitlines())

    def _change(self, old, new):
        """The file keeps its time, as it does when a disk decays."""
        with suppress(FileNotFoundError), self.file.path.open("r+b", buffering=0) as file:
            status, at = os.fstat(fd := file.fileno()), next(at for at in range(len(old)) if old[at] != new[at])
            if os.pread(fd, len(old), self.start) == old:
                os.pwrite(fd, new[at : at + 1], self.start + at)
                os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
                return True
        return False


def says_damaged(text):
    return "damaged" in text or "does not match its checksum" in text


def says_full(text):
    return bool(re.search("No space left on device|disk is full|full disk", text))


def _content(path):
    with suppress(FileNotFoundError):
        if path.is_file():
            return path.read_bytes()
    return b""
