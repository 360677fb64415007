"""A job's folder on this node, which its replicas here share and which lasts as long as they do."""

import os
import stat
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from covey.core.errors import CoveyError, Damaged
from covey.core.storage import files, remote
from covey.core.storage.blobs import DamagedBlob
from covey.node.replicas.claims import AcceleratorLock
from covey.node.replicas.job_files.mirror import Mirror
from covey.node.replicas.job_files.overwrites import SharedFolders
from covey.node.replicas.job_files.remote_storage import UrlCaller
from covey.node.replicas.job_files.working import WorkingLimits, WorkingMirror
from covey.node.replicas.requests import ReplicaRequests
from covey.protocol.bundles.bundle import unpack
from covey.protocol.specs import ContainerProgram, CustomSpec, ElasticSpec, Script
from covey.protocol.states import DATA, MODEL_FOLDER, OUTPUT_FOLDERS, WORK

_FOLDERS_ABOVE = 4  # that hold only the working folder, so that a path such as ../../save meets none of our files


class Workspace:
    """The job's code, inputs, working folder and output folders on this node."""

    def __init__(self, path: Path, spec: CustomSpec | ElasticSpec, out: Path | None = None) -> None:
        """The folders in `out` are mounted elsewhere, so they are emptied and not made anew."""
        if out:
            files.empty_each(out)
        self.path = path
        in_place = None if out else remote.local_path(spec.out or "")
        self.out = out or in_place or path / "out"
        self.own_folders = _own_folders(spec, is_mounted=bool(out))  # those of which each replica has its own
        shared = [name for name in OUTPUT_FOLDERS if name not in self.own_folders]
        self.mirror = None if in_place else Mirror(self.out, path / "staging", shared)
        self.working_folder = path.joinpath(*["start"] * _FOLDERS_ABOVE, WORK)
        self.working_top = self.working_folder.parents[_FOLDERS_ABOVE - 1]
        self.running: set[str] = set()  # the replicas that have processes
        self.ranks: set[int] = set()  # of all the replicas that it has had
        self.claim = AcceleratorLock()
        self._code, self.works_here = _code_of(spec), _works_in_workspace(spec)
        self.shared: SharedFolders | None = None
        if isinstance(spec, CustomSpec) and self.own_folders and not isinstance(spec.program, ContainerProgram):
            start = top = Path(spec.directory or remote.local_path(self._code or "") or self.working_folder)
            if self.works_here:
                start, top = self.working_folder, self.working_top
            self.shared = SharedFolders((in_place or path) / f".versions-{path.name}", self.out, start, top, path)
        self._working: WorkingMirror | None = None
        self._folders: dict[str, Path] = {}
        self._fetched_at: dict[Path, int] = {}  # of each input's copy, by the file system's clock
        self._turn = threading.Lock()

    def working_mirror(self, limits: WorkingLimits) -> WorkingMirror | None:
        """The working folder's mirror, or None if that folder is not ours. Call it once the job's code is in place."""
        with self._turn:
            if self.works_here and not self._working:
                self._working = WorkingMirror(
                    self.working_folder.parent, self.path / "working-staging", limits, _FOLDERS_ABOVE
                )
            return self._working

    def take_gpus(self, count: int, among: Sequence[str]) -> list[str] | None:
        """Lock GPUs for all of the job's replicas at once. None if too few are free."""
        with self._turn:
            return list(self.claim.held) if self.claim.take(count, among) else None

    def close(self) -> None:
        """Release the job's GPUs, and delete its folder."""
        self.claim.release()
        if self.shared:
            self.shared.close()
        files.remove_tree(self.path, ignore_errors=True)

    def folder(self, source: str, requests: ReplicaRequests, call: UrlCaller) -> Path:
        """The job's code or one of its inputs, from a bundle's digest or a URL."""
        path = remote.local_path(source)
        if path:
            if not path.is_dir():
                raise CoveyError(f"there is no folder {path} on this node")
            return path
        with self._turn:
            if source not in self._folders:
                is_code = source == self._code
                target = self.working_folder if is_code else self.path / "folders" / str(len(self._folders))
                files.remove_tree(target, ignore_errors=True)
                if "://" not in source:
                    archive = target.with_suffix(".zip")
                    _download_bundle(requests, source, archive)
                    unpack(archive, target, durable=False)
                    archive.unlink()
                elif not call(remote.fetch_all, source, str(target)):
                    raise CoveyError(f"there are no files at {source}")
                self._folders[source] = target
                if not is_code:
                    target.mkdir(parents=True, exist_ok=True)
                    os.utime(target)
                    self._fetched_at[target] = target.stat().st_ctime_ns
            return self._folders[source]

    def written_to_inputs(self, inputs: Mapping[str, Path]) -> dict[str, Path]:
        """The files that the job has made or changed in this node's copies of its inputs, named as `train/cache.pt`."""
        written = {}
        for name, folder in inputs.items():
            for path in folder.rglob("*") if folder in self._fetched_at else ():
                with suppress(OSError):
                    status = path.lstat()
                    if stat.S_ISREG(status.st_mode) and status.st_mtime_ns > self._fetched_at[folder]:
                        written[f"{name}/{path.relative_to(folder)}"] = path
        return written


def _download_bundle(requests: ReplicaRequests, digest: str, target: Path) -> None:
    try:
        requests.download(digest, target)
    except DamagedBlob:
        raise Damaged(
            f"the coordinator's copy of the job's code or inputs (the blob {digest}) is damaged; submit the job again"
        ) from None


def _own_folders(spec: CustomSpec | ElasticSpec, *, is_mounted: bool) -> list[str]:
    """The output folders of which each replica has its own.

    That is as on SageMaker, where each host has its own, and many write the same names there.
    """
    if not isinstance(spec, CustomSpec) or len(spec.needs()) == 1:
        return []
    is_sagemaker = isinstance(spec.program, ContainerProgram) and spec.program.sagemaker
    return [DATA, MODEL_FOLDER] if is_sagemaker and not is_mounted else [DATA]


def _code_of(spec: CustomSpec | ElasticSpec) -> str | None:
    """The folder in which the job starts, if it brings one."""
    if isinstance(spec, ElasticSpec):
        return spec.code
    return spec.program.code if isinstance(spec.program, Script) else None


def _works_in_workspace(spec: CustomSpec | ElasticSpec) -> bool:
    if isinstance(spec, CustomSpec) and isinstance(spec.program, ContainerProgram):
        return False
    if isinstance(spec, CustomSpec) and spec.directory and not spec.is_contained():
        return False
    return not remote.local_path(_code_of(spec) or "")
