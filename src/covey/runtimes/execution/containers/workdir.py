"""Carrying files between a container's working directory and a folder on the node.

The directory holds the image's own code, so nothing can be mounted there. Files are copied in before the container
starts, and out when it has ended.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from covey.core.storage import files
from covey.protocol.job_files import working_names
from covey.runtimes.execution.tools import cause_in

# Left out, unless the working directory is in one of them.
SYSTEM_FOLDERS = {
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
_INSTALLED = {"conda", "site-packages", "dist-packages", "__pycache__"}  # left out above the working directory
_MOUNTS = ("/opt/ml/model", "/opt/ml/checkpoints", "/opt/ml/input", "/opt/ml/output")


class Workdir:
    """A container that has been created, and the node's folder for the files that it makes or changes."""

    def __init__(self, program: str, container: str, folder: Path) -> None:
        self._program, self._container, self._folder = program, container, folder
        said = self._ask("container", "inspect", "--format={{.Config.WorkingDir}}", container)
        self._path = PurePosixPath("/", said.strip())

    def copy_in(self) -> None:
        """Put the folder's files into the container. Raises `OSError` if the engine cannot."""
        paths = sorted(self._folder.rglob("*"))
        if not paths:
            return
        # From the root, since the engine may make the working directory only when the container starts.
        argv = [self._program, "cp", "-", f"{self._container}:/"]
        with (
            subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=sys.stderr) as copy,
            tarfile.open(fileobj=copy.stdin, mode="w|") as archive,
        ):
            add(archive, paths, self._folder, self._path)
        if copy.returncode:
            raise OSError(f"the job's earlier files could not be copied to {self._path}")

    def copy_out(self) -> None:
        """Make the folder hold what the container has made or changed. Raises `OSError` if the engine cannot."""
        changed = self._changed()
        keep_only(changed, self._folder)
        leaves = changed - {str(PurePosixPath(name).parent) for name in changed}
        for top in sorted(set(map(_top_of, leaves))):
            argv = [self._program, "cp", f"{self._container}:{place_of(top, self._path)}", "-"]
            with subprocess.Popen(argv, stdout=subprocess.PIPE) as copy:
                with tarfile.open(fileobj=copy.stdout, mode="r|") as archive:
                    extract(archive, self._folder, place_of(top, self._path).parent, self._path, leaves)
                copy.communicate()
            if copy.returncode:
                raise OSError(f"{place_of(top, self._path)} could not be copied")

    def _changed(self) -> set[str]:
        """The files and folders that differ from the image's, by their names in the node's folder."""
        lines = [line for line in self._ask("diff", self._container).splitlines() if line.startswith(("A ", "C "))]
        return {name for line in lines if (name := name_of(PurePosixPath(line[2:]), self._path))}

    def _ask(self, *arguments: str) -> str:
        done = subprocess.run(
            [self._program, *arguments], capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            raise OSError(cause_in(done.stderr, done.returncode))
        return done.stdout


def name_of(path: PurePosixPath, workdir: PurePosixPath) -> str | None:
    """The name in the node's folder of a path in a container, unless it is a mount's, the system's or a cache's."""
    is_mount = any(path.is_relative_to(mount) or PurePosixPath(mount).is_relative_to(path) for mount in _MOUNTS)
    if is_mount or workdir.is_relative_to(path):
        return None
    common = PurePosixPath(os.path.commonpath([path, workdir]))
    parts = path.relative_to(common).parts
    is_systems = str(common) in ("/usr", "/var") or (str(common) == "/" and parts[0] in SYSTEM_FOLDERS)
    is_installed = common != workdir and (parts[0].startswith(".") or not _INSTALLED.isdisjoint(parts))
    name = working_names.name_of(os.path.relpath(path, workdir))
    return name if files.stays_inside(name) and not (is_systems or is_installed or parts[0] in _NOT_COPIED) else None


def place_of(name: str, workdir: PurePosixPath) -> PurePosixPath:
    """The reverse of `name_of`."""
    return PurePosixPath(os.path.normpath(workdir / working_names.path_of(name)))


def add(archive: tarfile.TarFile, paths: Iterable[Path], folder: Path, workdir: PurePosixPath) -> None:
    """Add these paths of the node's folder to an archive that is to be unpacked in a container's root."""
    for path in paths:
        place = place_of(str(path.relative_to(folder)), workdir)
        if not workdir.is_relative_to(place):
            archive.add(path, str(place).lstrip("/"), recursive=False, filter=_for_any_user)


def keep_only(names: Collection[str], folder: Path) -> None:
    """Delete the files of the node's folder that are not in `names`, since the container has deleted them."""
    for path in folder.rglob("*"):
        if path.is_file() and str(path.relative_to(folder)) not in names:
            path.unlink()


def extract(
    archive: tarfile.TarFile, folder: Path, root: PurePosixPath, workdir: PurePosixPath, names: Collection[str]
) -> None:
    """Put into the node's folder the files of `names` that are in an archive of the container's folder `root`.

    Only regular files are made, so that no name can lead out of the folder.
    """
    draft = folder.with_suffix(".draft")
    for member in archive:
        name, linked = (name_of(root / one, workdir) for one in (member.name, member.linkname))
        if not name or name not in names:
            continue
        source = archive.extractfile(member) if member.isfile() else None
        if source:
            with draft.open("wb") as sink:
                shutil.copyfileobj(source, sink, 1 << 20)
            draft.chmod(0o755 if member.mode & 0o100 else 0o644)
            os.utime(draft, (member.mtime, member.mtime))
        elif member.islnk() and linked and linked in names and (folder / linked).is_file():
            shutil.copy2(folder / linked, draft)
        else:
            continue
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            files.remove_tree(target)
        draft.replace(target)


def _top_of(name: str) -> str:
    """The part of a name up to its first file or folder that is not one above the working directory."""
    parts = name.split("/")
    return "/".join(parts[: working_names.path_of(name).split("/").count("..") + 1])


def _for_any_user(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """The image's user has to be able to change it."""
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode = 0o777 if member.mode & 0o100 else 0o666
    return member
