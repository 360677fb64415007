"""Carrying files between the working directory of an image's container in a pod, and a folder of the pilot's."""

import shlex
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from covey.core.errors import CoveyError
from covey.runtimes.execution.containers import workdir
from covey.runtimes.execution.containers.commands import share_with_group


class PodWorkdir:
    """The working directory of a pod's container.

    Make it before the image's program first runs, so that it sees the image's files as they were.

    `run` runs a shell script in the container and returns its exit status. Both containers see the folder `shared`.
    """

    def __init__(self, shared: Path, run: Callable[[str], int]) -> None:
        self._run, self._busybox = run, shared / "busybox"
        self._given, self._answer = shared / "given", shared / "answer"
        for path in (self._given, self._answer):
            path.touch()
        share_with_group([str(self._given), str(self._answer)])
        self._call("pwd -P", "find the image's working directory")
        self._path = PurePosixPath(self._answer.read_text().removesuffix("\n"))
        self._of_image = self._listing()

    def copy_in(self, folder: Path) -> None:
        """Put the folder's files into the container."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        if paths:
            with tarfile.open(self._given, "w") as archive:
                workdir.add(archive, paths, folder, self._path)
            self._call(f"{self._busybox} tar -xof {self._given} -C /", f"copy the job's earlier files to {self._path}")
            self._given.write_bytes(b"")

    def copy_out(self, folder: Path) -> None:
        """Make the folder hold what the container has made or changed."""
        paths = {PurePosixPath(line.partition(" ")[2]) for line in self._listing() - self._of_image}
        changed = {name: path for path in paths if path.is_absolute() and (name := workdir.name_of(path, self._path))}
        workdir.keep_only(changed, folder)
        if changed:
            self._given.write_text("".join(f"./{path.relative_to('/')}\0" for path in changed.values()), "utf-8")
            script = f"cd / && {self._busybox} xargs -0 {self._busybox} tar -c <{self._given}"
            self._call(script, f"fetch the files of {self._path}")
            with tarfile.open(self._answer, "r|", ignore_zeros=True) as archive:  # xargs may run tar several times
                workdir.extract(archive, folder, PurePosixPath("/"), self._path, changed)
            self._answer.write_bytes(b"")

    def _listing(self) -> set[str]:
        """A line for each file outside the system's folders, which changes when the file does."""
        skipped = [f"/{name}" for name in sorted(workdir.SYSTEM_FOLDERS) if not self._path.is_relative_to(f"/{name}")]
        prune = "".join(f" -path {path} -prune -o" for path in skipped) + " -name site-packages -prune -o"
        tops = shlex.join({"/", str(self._path)})  # the latter may be a volume
        describe = f"-exec {self._busybox} stat -c '%s:%Y:%Z %n' {{}} +"
        # Folders that the image's user cannot read hold nothing of its making.
        self._call(f"{self._busybox} find {tops} -xdev {prune} -type f {describe} 2>/dev/null; :", "list its files")
        return set(self._answer.read_text("utf-8", "surrogateescape").split("\n"))

    def _call(self, script: str, purpose: str) -> None:
        if self._run(f"exec >{self._answer}; {script}"):
            raise CoveyError(f"the pod's container could not {purpose}; the replica's log says why")
