"""Carrying files between a container's working directory and a folder on the node.

The directory holds the image's own code, so nothing can be mounted there. Files are copied in before the container
starts, and out when it has ended.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from covey.core import files
from covey.runtimes.tools import cause_in

# For an image that starts in the root.
_SYSTEM = {
    "bin",
    "boot",
    "dev",
    "etc",
    "home",
    "lib",
    "lib64",
    "proc",
    "root",
    "run",
    "sbin",
    "sys",
    "tmp",
    "usr",
    "var",
}
_NOT_COPIED = {".cache", ".dockerenv"}
_MOUNTS = ("/opt/ml/model", "/opt/ml/checkpoints", "/opt/ml/input", "/opt/ml/output")


class Workdir:
    """A container that has been created, and the node's folder for the files that it makes or changes."""

    def __init__(self, program: str, container: str, folder: Path) -> None:
        self._program, self._container, self._folder = program, container, folder
        said = self._ask("container", "inspect", "--format={{.Config.WorkingDir}}", container)
        self._path = PurePosixPath("/", said.strip())

    def copy_in(self) -> None:
        """Put the folder's files into the container. Raises `OSError` if the engine cannot."""
        if not (paths := sorted(self._folder.rglob("*"))):
            return
        # From the root, since the engine may make the working directory only when the container starts.
        argv = [self._program, "cp", "-", f"{self._container}:/"]
        with (
            subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=sys.stderr) as copy,
            tarfile.open(fileobj=copy.stdin, mode="w|") as archive,
        ):
            for path in paths:
                name = self._path / path.relative_to(self._folder)
                archive.add(path, str(name).lstrip("/"), recursive=False, filter=_for_any_user)
        if copy.returncode:
            raise OSError(f"the job's earlier files could not be copied to {self._path}")

    def copy_out(self) -> None:
        """Make the folder hold what the container has made or changed. Raises `OSError` if the engine cannot."""
        changed = self._changed()
        for path in self._folder.rglob("*"):
            if path.is_file() and str(path.relative_to(self._folder)) not in changed:
                path.unlink()
        leaves = changed - {str(PurePosixPath(name).parent) for name in changed}
        for top in sorted({name.partition("/")[0] for name in leaves}):
            argv = [self._program, "cp", f"{self._container}:{self._path / top}", "-"]
            with subprocess.Popen(argv, stdout=subprocess.PIPE) as copy:
                with tarfile.open(fileobj=copy.stdout, mode="r|") as archive:
                    self._extract(archive, leaves)
                copy.communicate()
            if copy.returncode:
                raise OSError(f"{self._path / top} could not be copied")

    def _changed(self) -> set[str]:
        """The files and folders that differ from the image's, by their paths within the working directory."""
        names = set()
        for line in self._ask("diff", self._container).splitlines():
            path = PurePosixPath(line[2:])
            is_mount = any(path.is_relative_to(mount) or PurePosixPath(mount).is_relative_to(path) for mount in _MOUNTS)
            if line.startswith(("A ", "C ")) and self._path in path.parents and not is_mount:
                name = path.relative_to(self._path)
                is_systems = self._path == PurePosixPath("/") and name.parts[0] in _SYSTEM
                if files.stays_inside(str(name)) and not is_systems and name.parts[0] not in _NOT_COPIED:
                    names.add(str(name))
        return names

    def _extract(self, archive: tarfile.TarFile, names: Collection[str]) -> None:
        """Only regular files are made, so that no name can lead out of the folder."""
        draft = self._folder.with_suffix(".draft")
        for member in archive:
            if member.name not in names:
                continue
            target, twin = self._folder / member.name, member.islnk() and member.linkname in names
            if source := archive.extractfile(member) if member.isfile() else None:
                with draft.open("wb") as sink:
                    shutil.copyfileobj(source, sink, 1 << 20)
                draft.chmod(0o755 if member.mode & 0o100 else 0o644)
                os.utime(draft, (member.mtime, member.mtime))
            elif twin and (self._folder / member.linkname).is_file():
                shutil.copy2(self._folder / member.linkname, draft)
            else:
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.is_dir():
                shutil.rmtree(target)
            draft.replace(target)

    def _ask(self, *arguments: str) -> str:
        done = subprocess.run(
            [self._program, *arguments], capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            raise OSError(cause_in(done.stderr, done.returncode))
        return done.stdout


def _for_any_user(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """The image's user has to be able to change it."""
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = 0o777 if member.mode & 0o100 else 0o666
    return member
